//! The threads that run the models. There is one worker for each replica (copy) of the weights.
//!
//! A batch pauses by running another batch from within its own `between_steps` callback, so a
//! paused batch's state simply waits on the stack. `time_share` has the rules.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use fulmen_engine::{BatchCallers, EngineError};

use crate::api_error::ApiError;
use crate::app::AppState;
use crate::error::DeviceFault;
use crate::metrics::RequestStage;
use crate::queue::{Answered, QueuedRequest};
use crate::request_id::id_text;
use crate::time_share::{LONGEST_TURN, RunningBatch, run_time_after};

/// Takes batches from the queue and answers them on one replica, for as long as the process runs.
pub fn run(app: &AppState, replica: usize) {
    let worker = Worker {
        app,
        replica,
        next_pause: Mutex::new(Instant::now()),
    };
    loop {
        let batch = app.queue.next_batch(app.options.batch_tokens);
        // A memory plan has room for one prompt that fills the context, and for one more pass.
        let decider = &batch[0].model.decider;
        let room = decider.files.prompter.context() + decider.engines[replica].pass_tokens();
        worker.answer_batch(batch, room);
    }
}

struct Worker<'a> {
    app: &'a AppState,
    replica: usize,
    /// No batch pauses before this time.
    next_pause: Mutex<Instant>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics under this lock")
}

impl Worker<'_> {
    /// Runs the model on a batch, and replies to each of its requests. `room_tokens` is the memory
    /// for this batch and for those that it pauses for.
    fn answer_batch(&self, mut batch: Vec<QueuedRequest>, room_tokens: usize) {
        let app = self.app;
        for request in &batch {
            app.metrics
                .record_stage(RequestStage::Waiting, request.queued_at.elapsed());
        }
        let tokens = batch.iter().map(|request| request.size.work_tokens).sum();
        app.metrics.record_batch(batch.len(), tokens);

        let model = batch[0].model.clone();
        let started = Instant::now();
        let finish = |request: QueuedRequest, outcome: Result<(), ApiError>| {
            app.metrics
                .record_stage(RequestStage::Reading, started.elapsed());
            send_reply(app, request, outcome);
        };
        match self.run_model(&mut batch, room_tokens) {
            Ok(()) => {
                for request in batch {
                    finish(request, Ok(()));
                }
            }
            Err(error) if batch.len() == 1 => finish(batch.remove(0), Err(error)),
            // One request's failure must not fail the others, so each is run again on its own.
            Err(_) => {
                for mut request in batch {
                    let outcome = self.run_model(std::slice::from_mut(&mut request), room_tokens);
                    finish(request, outcome);
                }
            }
        }
        // Compacting the KV cache takes time, so it comes after the replies have been sent.
        if app.device_fault.get().is_none() {
            model.decider.engines[self.replica].compact_cache();
        }
    }

    /// Computes the logits of every prompt in the batch, and stores them in each request's
    /// `inquiry`, which holds the request's prompts.
    fn run_model(&self, batch: &mut [QueuedRequest], room_tokens: usize) -> Result<(), ApiError> {
        let app = self.app;
        if let Some(fault) = app.device_fault.get() {
            return Err(ApiError::DeviceFailed(fault.clone()));
        }
        let mut work_tokens = 0;
        let mut memory_tokens = 0;
        for request in batch.iter() {
            work_tokens = work_tokens.max(request.size.work_tokens);
            memory_tokens = memory_tokens.max(request.size.memory_tokens);
        }
        let started = Instant::now();
        let paused = Mutex::new(Duration::ZERO);
        let between_steps = || {
            let running = RunningBatch {
                work_tokens,
                free_memory_tokens: room_tokens.saturating_sub(memory_tokens),
                elapsed: started.elapsed(),
                paused: *lock(&paused),
            };
            let pause = self.let_smaller_requests_run(&running);
            *lock(&paused) += pause;
        };

        let model = batch[0].model.clone();
        let owner = batch[0].owner;
        let engine = &model.decider.engines[self.replica];
        let (mut inquiries, replies): (Vec<_>, Vec<_>) = batch
            .iter_mut()
            .map(|request| (&mut request.inquiry, &request.reply))
            .unzip();
        let callers = BatchCallers {
            owner,
            is_waiting: &|index| !replies[index].is_closed(),
            between_steps: &between_steps,
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            model.decider.complete_for(callers, engine, &mut inquiries)
        }));
        let failure = match outcome {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(EngineError::Request(error))) => return Err(error.into()),
            Ok(Err(error)) => ApiError::Engine(Box::new(error)),
            Err(_panic) => ApiError::Crashed,
        };
        // Whatever form the failure took, only the driver can say if the device will work again.
        if let Some(cause) = engine.ops().permanent_fault() {
            let fault = DeviceFault::new(cause);
            // Another replica may have recorded its fault first. Either fault stops the server.
            _ = app.device_fault.set(fault.clone());
            return Err(ApiError::DeviceFailed(fault));
        }
        engine.ops().release_memory();
        app.check_files()?;
        Err(failure)
    }

    /// Answers the waiting requests that the `running` batch pauses for, if a pause is due. Returns
    /// how long that took.
    fn let_smaller_requests_run(&self, running: &RunningBatch) -> Duration {
        let began = Instant::now();
        if began < *lock(&self.next_pause) {
            return Duration::ZERO;
        }
        let batch_tokens = self.app.options.batch_tokens;
        // Later arrivals wait for the next pause, or a busy client could keep this one going.
        let is_eligible = |request: &QueuedRequest| {
            request.queued_at <= began && running.pauses_for(request.size, batch_tokens)
        };
        let mut pause = Duration::ZERO;
        let mut short_time = Duration::ZERO;
        while pause < LONGEST_TURN {
            let batch = self.app.queue.try_next_batch(batch_tokens, is_eligible);
            if batch.is_empty() {
                break;
            }
            self.app.metrics.record_overtaking(batch.len());
            let is_short = batch[0].size.work_tokens <= batch_tokens;
            self.answer_batch(batch, running.free_memory_tokens);
            if is_short {
                short_time += began.elapsed() - pause;
            }
            pause = began.elapsed();
        }
        if !pause.is_zero() {
            *lock(&self.next_pause) = Instant::now() + run_time_after(pause, short_time);
        }
        pause
    }
}

/// Sends a request's response or error to its handler, unless the client has gone.
fn send_reply(app: &AppState, request: QueuedRequest, outcome: Result<(), ApiError>) {
    let QueuedRequest {
        id,
        model,
        inquiry,
        memory,
        reply,
        ..
    } = request;
    if reply.is_closed() {
        return;
    }
    let outcome = outcome.map(|()| inquiry.respond(&model.decider.policy));
    if let Ok(response) = &outcome {
        app.metrics.record_answer(&inquiry, &response.usage);
        if let Some(mut read_log) = model.lock_read_log()
            && let Err(error) = read_log.append(id_text(&id), &inquiry, &model.decider.policy)
        {
            app.access_log.warn(&id, error);
        }
    }
    // Sending fails if the client has disconnected since the check above, which does no harm.
    let _ = reply.send(outcome.map(|response| Answered { response, memory }));
}
