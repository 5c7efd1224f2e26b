//! A package on a device: answers requests, and reads labelled rows.

use std::time::Instant;

use fulmen_data::{Dataset, Read, Reads, ReadsHeader};
use fulmen_decision::{AttentionMode, Prompt, Request, Responder, Response};
use fulmen_kernels::Ops;

use crate::{Engine, EngineError, Package, Progress};

/// Rows read between two updates of the progress bar.
const ROWS_PER_STEP: usize = 8;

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
        Self {
            engine: Engine::new(package.load(ops), package.prompter.opening().to_vec()),
            responder,
            package,
        }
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
        let mut reads = Vec::new();
        for (rows, prompts) in data.rows.chunks(ROWS_PER_STEP).zip(prompts.chunks(ROWS_PER_STEP)) {
            let prompts: Vec<&Prompt> = prompts.iter().flatten().collect();
            let questions = rows
                .iter()
                .flat_map(|row| row.request.questions.iter().zip(&row.golds).map(move |q| (row, q)));
            for (((row, (question, gold)), prompt), logits) in
                questions.zip(&prompts).zip(self.engine.read(&prompts)?)
            {
                reads.push(Read {
                    id: row.id.clone(),
                    group: row.group.clone(),
                    family: row.family.clone(),
                    question: question.id.clone(),
                    kind: question.kind,
                    attention_mode: AttentionMode::Causal,
                    options: question.options.iter().map(|option| option.key.clone()).collect(),
                    logits: prompt.option_logits(&logits),
                    gold: gold.option,
                    target: gold.target.clone(),
                });
            }
            progress.advance(prompts.len());
        }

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
