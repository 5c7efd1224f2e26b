//! One thread runs the model. Requests wait for it in a bounded queue.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use fulmen_decision::{Prompt, Request, Response};
use fulmen_engine::Decider;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::error::ServeError;

/// Requests being tokenized, waiting or running.
const CAPACITY: usize = 128;

struct Job {
    request: Request,
    prompts: Vec<Prompt>,
    arrived: Instant,
    reply: oneshot::Sender<Result<Response, ServeError>>,
    _place: OwnedSemaphorePermit,
}

#[derive(Clone)]
pub struct Queue {
    decider: Arc<Decider>,
    places: Arc<Semaphore>,
    jobs: mpsc::Sender<Job>,
}

impl Queue {
    /// Starts the model's thread, which ends when the last clone of the queue is dropped.
    pub fn start(decider: Arc<Decider>) -> Self {
        let (jobs, waiting) = mpsc::channel::<Job>();
        let model = decider.clone();
        std::thread::spawn(move || {
            for job in waiting.into_iter().filter(|job| !job.reply.is_closed()) {
                let outcome =
                    catch_unwind(AssertUnwindSafe(|| model.answer(&job.request, job.prompts, job.arrived)));
                if let Ok(answer) = outcome {
                    // The caller may have left in the meantime.
                    let _ = job.reply.send(answer.map_err(|error| ServeError::Engine(error.to_string())));
                }
            }
        });
        Self { decider, places: Arc::new(Semaphore::new(CAPACITY)), jobs }
    }

    /// Parses and tokenizes off the model's thread, then waits for the answer.
    pub async fn decide(self, body: String) -> Result<Response, ServeError> {
        let arrived = Instant::now();
        let place = self.places.try_acquire_owned().map_err(|_| ServeError::Busy)?;
        let (reply, answer) = oneshot::channel();
        let prepare = move || {
            let request = Request::parse(&body)?;
            let prompts = self.decider.package.prompter.prompts(&request)?;
            self.jobs
                .send(Job { request, prompts, arrived, reply, _place: place })
                .map_err(|_| ServeError::crashed())
        };
        tokio::task::spawn_blocking(prepare).await.map_err(|_| ServeError::crashed())??;
        answer.await.map_err(|_| ServeError::crashed())?
    }
}
