//! A package on a device: answers requests, and reads labelled rows.

use std::time::Instant;

use fulmen_data::{Dataset, Reads, ReadsHeader};
use fulmen_decision::{Prompt, Request, Responder, Response};
use fulmen_kernels::Ops;

use crate::{Engine, EngineError, Package, Progress, self_check};

/// A decision model that is ready to answer.
pub struct Decider {
    /// What it was made from.
    pub package: Package,
    responder: Responder,
    engine: Engine,
}

impl Decider {
    /// Puts the model on a device and runs the text that all its prompts start with.
    pub fn new(package: Package, ops: &Ops) -> Self {
        let responder = Responder {
            model_name: package.decision.name.clone(),
            calibration: package.calibration(),
            score_confidence: package.score_confidence,
            default_mode: package.decision.attention_mode,
        };
        Self { engine: package.engine(ops), responder, package }
    }

    /// Runs the self-checks of the model's release on this device, and returns how many there were.
    pub fn check_self(&self) -> Result<usize, EngineError> {
        self_check::replay(&self.package, &self.engine)
    }

    /// Answers a request.
    pub fn decide(&self, request: &Request) -> Result<Response, EngineError> {
        let arrived = Instant::now();
        self.answer(request, self.package.prompter.prompts(request)?, arrived)
    }

    /// Answers a request whose prompts were rendered elsewhere.
    pub fn answer(
        &self,
        request: &Request,
        prompts: Vec<Prompt>,
        arrived: Instant,
    ) -> Result<Response, EngineError> {
        let logits = self.engine.read(&Vec::from_iter(&prompts))?;
        Ok(self.responder.respond(request, prompts, logits, arrived.elapsed()))
    }

    /// Reads every labelled question of `data`.
    pub fn read(&self, data: &Dataset) -> Result<Reads, EngineError> {
        let prompts = data.prompts(&self.package.prompter)?;
        let mut made_from = self.package.made_from()?;
        made_from.insert("data_sha256".into(), data.sha256.clone());
        let progress = Progress::steps(&format!("reading {}", data.path.display()), data.question_count());
        let reads = self.engine.read_rows(&data.rows, &prompts, &progress)?;
        let decision = &self.package.decision;
        let header = ReadsHeader {
            model: decision.name.clone(),
            made_from,
            calibration: decision.calibration.clone(),
            count: reads.len(),
        };
        Ok(Reads { header, reads })
    }
}
