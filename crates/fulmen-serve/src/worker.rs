//! The threads that run the models: one for each copy of them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use fulmen_engine::EngineError;

use crate::app::App;
use crate::error::ServeError;
use crate::metrics::Stage;
use crate::queue::Job;

pub fn run(app: &App, replica: usize) {
    loop {
        let mut jobs = app.queue.next_batch(app.options.batch_tokens);
        jobs.iter()
            .for_each(|job| app.metrics.time(Stage::Waiting, job.queued.elapsed()));
        app.metrics
            .batch(jobs.len(), jobs.iter().map(Job::tokens).sum());
        let (started, model) = (Instant::now(), jobs[0].model.clone());
        let (together, is_alone) = (read(app, &mut jobs, replica), jobs.len() == 1);
        let mut failure = together.err();
        let is_suspect = failure.is_some() && !is_alone;
        for mut job in jobs {
            // One request's failure must not be its neighbours'.
            if is_suspect {
                failure = read(app, std::slice::from_mut(&mut job), replica).err();
            }
            app.metrics.time(Stage::Reading, started.elapsed());
            answer(app, job, failure.take());
        }
        if app.device_fault.get().is_none() {
            model.decider.engines[replica].compact_cache();
        }
    }
}

fn read(app: &App, jobs: &mut [Job], replica: usize) -> Result<(), ServeError> {
    if let Some(cause) = app.device_fault.get() {
        return Err(ServeError::Engine(cause.clone()));
    }
    let model = jobs[0].model.clone();
    let engine = &model.decider.engines[replica];
    let (mut inquiries, replies): (Vec<_>, Vec<_>) = jobs
        .iter_mut()
        .map(|job| (&mut job.inquiry, &job.reply))
        .unzip();
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        model
            .decider
            .complete(engine, &mut inquiries, &|at| !replies[at].is_closed())
    }));
    let failure = match outcome {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(EngineError::Request(error))) => return Err(error.into()),
        Ok(Err(error)) => ServeError::Engine(error.to_string()),
        Err(_) => ServeError::crashed(),
    };
    // Whatever form the failure took, only the driver can say whether the device will work again.
    if let Some(fault) = engine.ops().permanent_fault() {
        // Another replica may have been first, and either cause will do.
        _ = app.device_fault.set(fault.to_string());
        return Err(ServeError::Engine(fault.to_string()));
    }
    engine.ops().release_memory();
    Err(failure)
}

fn answer(
    app: &App,
    Job {
        id,
        model,
        inquiry,
        reply,
        ..
    }: Job,
    failure: Option<ServeError>,
) {
    if reply.is_closed() {
        return;
    }
    let outcome = failure.map_or_else(|| Ok(inquiry.respond(&model.decider.policy)), Err);
    if let Ok(response) = &outcome {
        app.metrics.answered(&inquiry, &response.usage);
        let logged = model.read_log.iter().try_for_each(|log| {
            log.lock()
                .expect("nothing panics under this lock")
                .append(&id.0, &inquiry)
        });
        logged.unwrap_or_else(|error| app.access_log.warn(&id, error));
    }
    // The caller may have left just now.
    let _ = reply.send(outcome);
}
