//! The threads that run the models. There is one worker for each replica (copy) of the weights.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use fulmen_engine::EngineError;

use crate::api_error::ApiError;
use crate::app::AppState;
use crate::error::DeviceFault;
use crate::metrics::RequestStage;
use crate::queue::QueuedRequest;

/// Takes batches from the queue and answers them on one replica, for as long as the process runs.
pub fn run(app: &AppState, replica: usize) {
    loop {
        let batch = app.queue.next_batch(app.options.batch_tokens);
        for request in &batch {
            app.metrics
                .record_stage(RequestStage::Waiting, request.queued_at.elapsed());
        }
        let tokens = batch.iter().map(QueuedRequest::pending_tokens).sum();
        app.metrics.record_batch(batch.len(), tokens);

        let model = batch[0].model.clone();
        answer_batch(app, batch, replica);
        // Compacting the KV cache takes time, so it comes after the replies have been sent.
        if app.device_fault.get().is_none() {
            model.decider.engines[replica].compact_cache();
        }
    }
}

/// Runs the model on a batch, and replies to each of its requests.
fn answer_batch(app: &AppState, mut batch: Vec<QueuedRequest>, replica: usize) {
    let started = Instant::now();
    let finish = |request: QueuedRequest, outcome: Result<(), ApiError>| {
        app.metrics
            .record_stage(RequestStage::Reading, started.elapsed());
        send_reply(app, request, outcome);
    };
    match run_model(app, &mut batch, replica) {
        Ok(()) => {
            for request in batch {
                finish(request, Ok(()));
            }
        }
        Err(error) if batch.len() == 1 => finish(batch.remove(0), Err(error)),
        // One request's failure must not fail the others, so each is run again on its own.
        Err(_) => {
            for mut request in batch {
                let outcome = run_model(app, std::slice::from_mut(&mut request), replica);
                finish(request, outcome);
            }
        }
    }
}

/// Computes the logits of every prompt in the batch, and stores them in each request's `inquiry`,
/// which holds the request's prompts.
fn run_model(app: &AppState, batch: &mut [QueuedRequest], replica: usize) -> Result<(), ApiError> {
    if let Some(fault) = app.device_fault.get() {
        return Err(ApiError::DeviceFailed(fault.clone()));
    }
    let model = batch[0].model.clone();
    let engine = &model.decider.engines[replica];
    let (mut inquiries, replies): (Vec<_>, Vec<_>) = batch
        .iter_mut()
        .map(|request| (&mut request.inquiry, &request.reply))
        .unzip();
    let is_wanted = |index: usize| !replies[index].is_closed();
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        model.decider.complete(engine, &mut inquiries, &is_wanted)
    }));
    let failure = match outcome {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(EngineError::Request(error))) => return Err(error.into()),
        Ok(Err(error)) => ApiError::Engine(Box::new(error)),
        Err(_panic) => ApiError::Crashed,
    };
    // Whatever form the failure took, only the driver can say whether the device will work again.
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

/// Sends a request's response or error to its handler, unless the client has gone.
fn send_reply(app: &AppState, request: QueuedRequest, outcome: Result<(), ApiError>) {
    let QueuedRequest {
        id,
        model,
        inquiry,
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
            && let Err(error) = read_log.append(id.as_str(), &inquiry, &model.decider.policy)
        {
            app.access_log.warn(&id, error);
        }
    }
    // Sending fails if the client has disconnected since the check above, which does no harm.
    let _ = reply.send(outcome);
}
