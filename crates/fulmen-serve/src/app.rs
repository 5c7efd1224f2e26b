//! What the handlers share: the models once they are ready, the queue, the metrics and the logs.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use fulmen_data::ReadLog;
use fulmen_decision::{Attachments, Request, Response};
use fulmen_engine::{Decider, EngineError};
use tokio::sync::{Semaphore, SetOnce, oneshot};

use crate::Options;
use crate::access::{AccessLog, RequestId};
use crate::body::Payload;
use crate::error::ServeError;
use crate::metrics::{Metrics, Stage};
use crate::queue::{Job, Queue};

/// What SDKs and benchmark kits send when their user names no model.
const DEFAULT_NAMES: [&str; 2] = ["jev-latest", "default"];
/// Tokenizing more requests at once would only take time from the model and from `/health`.
const PREPARED_AT_ONCE: usize = 4;
const LARGE_BODIES_AT_ONCE: usize = 4;

pub struct App {
    /// Set when a GPU can no longer be used. The server then refuses new requests, and ends.
    pub device_fault: SetOnce<String>,
    pub options: Options,
    pub queue: Queue,
    pub metrics: Metrics,
    pub access_log: AccessLog,
    /// Empty while warming.
    readiness: OnceLock<Readiness>,
    preparing: Arc<Semaphore>,
    /// A place for each body that only images can make so large.
    pub large_bodies: Arc<Semaphore>,
}

pub enum Readiness {
    Ready(Models),
    /// A start-up check failed.
    Broken(String),
}

/// The default one first.
pub struct Models(pub Vec<Arc<Model>>);

pub struct Model {
    pub decider: Decider,
    pub checks_passed: usize,
    pub read_log: Option<Mutex<ReadLog>>,
}

impl Model {
    pub fn name(&self) -> &str {
        &self.decider.policy.model_name
    }
}

impl Models {
    pub fn names(&self) -> Vec<&str> {
        self.0.iter().map(|model| model.name()).collect()
    }

    /// The model of this name, with or without its owner.
    pub fn named(&self, name: &str) -> Result<&Arc<Model>, ServeError> {
        let exact = self.0.iter().find(|model| model.name() == name);
        let found = exact.or_else(|| {
            self.0.iter().find(|model| {
                model
                    .name()
                    .split_once('/')
                    .is_some_and(|(_, own)| own == name)
            })
        });
        found.ok_or_else(|| ServeError::Invalid {
            param: "model".into(),
            reason: format!(
                "the model {:?} is not served; use {}",
                String::from_iter(name.chars().take(100)),
                self.names().join(", ")
            ),
        })
    }

    /// As H2O's server does, a lone model answers to any name. Among several, a wrong name is a mistake.
    pub fn asked_for(&self, name: Option<&str>) -> Result<&Arc<Model>, ServeError> {
        match name.map(|name| (self.named(name), name)) {
            Some((found, name))
                if found.is_ok() || (self.0.len() > 1 && !DEFAULT_NAMES.contains(&name)) =>
            {
                found
            }
            _ => Ok(&self.0[0]),
        }
    }
}

/// The default model's log is at `path`, and an adapter's has its name before the extension.
fn log_path(path: &Path, adapter: Option<&str>) -> PathBuf {
    let extension = path
        .extension()
        .map_or("jsonl".into(), |extension| extension.to_string_lossy());
    adapter.map_or(path.into(), |name| {
        path.with_extension(format!("{}.{extension}", name.replace(['/', '\\'], "-")))
    })
}

impl App {
    pub fn new(options: Options) -> Self {
        Self {
            queue: Queue::new(options.queue),
            metrics: Metrics::new(),
            access_log: AccessLog::new(options.access_log),
            readiness: OnceLock::new(),
            device_fault: SetOnce::new(),
            large_bodies: Arc::new(Semaphore::new(LARGE_BODIES_AT_ONCE)),
            preparing: Arc::new(Semaphore::new(PREPARED_AT_ONCE)),
            options,
        }
    }

    /// Warms and checks the models. A failed check leaves the server broken; any other failure ends it.
    pub fn start(&self, deciders: Vec<Decider>) -> Result<&Readiness, String> {
        let (mut models, cache_bytes) = (Vec::new(), self.options.cache_bytes / deciders.len());
        for (at, mut decider) in deciders.into_iter().enumerate() {
            let open_log = |path: &PathBuf| {
                let path = log_path(path, (at > 0).then_some(&decider.policy.model_name));
                Ok::<_, EngineError>(Mutex::new(ReadLog::open(&path, decider.reads_header()?)?))
            };
            let read_log = self
                .options
                .read_log
                .as_ref()
                .map(open_log)
                .transpose()
                .map_err(|error| error.to_string())?;
            decider.warm_up().map_err(|error| error.to_string())?;
            match if self.options.self_check {
                decider.check_self()
            } else {
                Ok(0)
            } {
                Ok(checks_passed) => {
                    decider
                        .engines
                        .iter_mut()
                        .for_each(|engine| engine.cache_records(cache_bytes));
                    models.push(Arc::new(Model {
                        decider,
                        checks_passed,
                        read_log,
                    }));
                }
                Err(error) => {
                    // A new start may cure a device's fault, but not a wrong answer.
                    if let Some(fault) = decider
                        .engines
                        .iter()
                        .find_map(|engine| engine.ops().permanent_fault())
                    {
                        return Err(fault.to_string());
                    }
                    return Ok(self
                        .readiness
                        .get_or_init(|| Readiness::Broken(error.to_string())));
                }
            }
        }
        Ok(self
            .readiness
            .get_or_init(|| Readiness::Ready(Models(models))))
    }

    pub fn models(&self) -> Result<&Models, ServeError> {
        if let Some(cause) = self.device_fault.get() {
            return Err(ServeError::Broken(cause.clone()));
        }
        match self.readiness.get() {
            None => Err(ServeError::Warming),
            Some(Readiness::Broken(reason)) => Err(ServeError::Broken(reason.clone())),
            Some(Readiness::Ready(models)) => Ok(models),
        }
    }

    /// Takes a place in the queue, has `parse` read the body off the server's threads, and waits for the answer.
    /// Dropping the future gives the place up, and the work with it.
    pub async fn decide<T: Send + 'static>(
        self: &Arc<Self>,
        id: RequestId,
        mut payload: Payload,
        parse: impl FnOnce(&str, Attachments, &Models) -> Result<(Request, Arc<Model>, T), ServeError>
        + Send
        + 'static,
    ) -> Result<(Response, T), ServeError> {
        self.models()?;
        let (arrived, place) = (
            Instant::now(),
            self.queue.reserve().ok_or(ServeError::Busy)?,
        );
        let _large = payload.take_large_place();
        let answered = async {
            let (app, turn) = (self.clone(), self.preparing.clone().acquire_owned().await);
            let (reply, answer) = oneshot::channel();
            let prepare = move || {
                let _turn = turn;
                let (text, attachments) = payload.open()?;
                let (request, model, rest) = parse(&text, attachments, app.models()?)?;
                drop(text);
                let inquiry = model
                    .decider
                    .prepare(request, arrived, &|| !reply.is_closed())?;
                Ok::<_, ServeError>((inquiry, model, rest, reply))
            };
            let (inquiry, model, rest, reply) = tokio::task::spawn_blocking(prepare)
                .await
                .map_err(|_| ServeError::crashed())??;
            self.metrics.time(Stage::Preparing, arrived.elapsed());
            self.queue.push(Job {
                id,
                model,
                inquiry,
                queued: Instant::now(),
                reply,
            });
            Ok((answer.await.map_err(|_| ServeError::crashed())??, rest))
        };
        let outcome = match self.options.timeout {
            Some(limit) => tokio::time::timeout(limit, answered)
                .await
                .unwrap_or(Err(ServeError::TimedOut(limit))),
            None => answered.await,
        };
        drop(place);
        outcome
    }

    /// Reads every model's calibration again. If any cannot be read, none changes.
    pub fn reload(&self) -> Result<(), ServeError> {
        let fresh = self
            .models()?
            .0
            .iter()
            .map(|model| model.decider.package.current_calibration())
            .collect::<Result<Vec<_>, _>>();
        let fresh = fresh.map_err(|error| ServeError::NotReloaded(error.to_string()))?;
        for (model, calibration) in self.models()?.0.iter().zip(fresh) {
            if let Some(log) = &model.read_log {
                let noted = log
                    .lock()
                    .expect("nothing panics under this lock")
                    .note_calibration(calibration.as_ref());
                noted.unwrap_or_else(|error| fulmen_engine::log(format_args!("notice: {error}")));
            }
            model.decider.set_calibration(calibration);
        }
        Ok(())
    }
}
