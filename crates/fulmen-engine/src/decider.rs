//! A package on a device: answers requests, and reads labelled rows.

use std::path::Path;
use std::sync::{Arc, RwLock};
use std::time::Instant;

use fulmen_data::{Dataset, Journal, Reads, ReadsHeader};
use fulmen_decision::{AttentionMode, Calibration, Inquiry, Policy, Request, RequestError, Response};
use fulmen_kernels::Ops;
use fulmen_models::TextModel;

use crate::engine::ROWS_PER_STEP;
use crate::{Engine, EngineError, Package, Progress, Replacements};

/// A decision model that is ready to answer.
pub struct Decider {
    /// What it was made from.
    pub package: Package,
    /// How it answers.
    pub policy: Policy,
    /// The package's, until it is reloaded.
    calibration: RwLock<Option<Arc<Calibration>>>,
    pub(crate) engine: Engine,
}

impl Decider {
    /// Puts the model on a device and runs the text that all its prompts start with.
    pub fn new(package: Package, ops: &Ops) -> Self {
        let model = package.load(ops);
        Self::on(model, package)
    }

    /// The base model, and each adapter on the same copy of its weights.
    pub fn family(base: Package, adapters: Vec<Package>, ops: &Ops) -> Vec<Self> {
        let model = base.load(ops);
        let adapted = Vec::from_iter(adapters.into_iter().map(|mut package| {
            package.converted = base.precision().map(|precision| (precision, Replacements::new()));
            let mut model = model.clone();
            package.adapter.iter().for_each(|(adapter, _)| model.attach(adapter, false));
            Self::on(model, package)
        }));
        [Self::on(model, base)].into_iter().chain(adapted).collect()
    }

    fn on(model: TextModel, package: Package) -> Self {
        Self {
            engine: Engine::new(model, package.prompter.opening().to_vec()),
            calibration: RwLock::new(package.decision.calibration.clone().map(Arc::new)),
            policy: package.policy(),
            package,
        }
    }

    /// From now on, keeps the states after recent records in up to `bytes` of memory.
    pub fn cache_records(&mut self, bytes: usize) {
        self.engine.cache_records(bytes);
    }

    /// See [`Engine::compact_cache`].
    pub fn compact_cache(&self) {
        self.engine.compact_cache();
    }

    /// How many records are cached, and their size in bytes.
    pub fn cached_records(&self) -> [usize; 2] {
        self.engine.cached_records()
    }

    /// The calibration in force, if the model has one.
    pub fn calibration(&self) -> Option<Arc<Calibration>> {
        self.calibration.read().expect("nothing panics under this lock").clone()
    }

    /// Gives later requests another calibration.
    pub fn set_calibration(&self, calibration: Option<Calibration>) {
        *self.calibration.write().expect("nothing panics under this lock") = calibration.map(Arc::new);
    }

    /// Answers a request.
    pub fn decide(&self, request: Request) -> Result<Response, EngineError> {
        let mut inquiry = self.prepare(request, Instant::now(), &|| true)?;
        self.complete(&mut [&mut inquiry], &|_| true)?;
        Ok(inquiry.respond(&self.policy))
    }

    /// Renders and routes a request. It does not use the device.
    pub fn prepare(
        &self,
        request: Request,
        arrived: Instant,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Inquiry, RequestError> {
        Inquiry::new(
            request,
            &self.package.prompter,
            &self.policy,
            &self.calibration().unwrap_or_default(),
            arrived,
            is_wanted,
        )
    }

    /// Reads the prompts of several inquiries in shared passes, until none that `is_wanted` has any pending.
    /// After an error, each can be tried again.
    pub fn complete(
        &self,
        inquiries: &mut [&mut Inquiry],
        is_wanted: &dyn Fn(usize) -> bool,
    ) -> Result<(), EngineError> {
        loop {
            let mut open = Vec::from_iter(
                (0..inquiries.len()).filter(|&at| is_wanted(at) && inquiries[at].pending().next().is_some()),
            );
            let Some(mode) = open.first().map(|&at| inquiries[at].attention_mode) else { return Ok(()) };
            open.retain(|&at| inquiries[at].attention_mode == mode);
            let prompts = Vec::from_iter(open.iter().flat_map(|&at| inquiries[at].pending()));
            let mut logits =
                match self.engine.read_while(&prompts, mode, &|| open.iter().any(|&at| is_wanted(at))) {
                    Err(EngineError::Abandoned) => continue,
                    logits => logits?.into_iter(),
                };
            open.into_iter().try_for_each(|at| {
                inquiries[at].receive(&mut logits, &self.package.prompter, &self.policy)
            })?;
        }
    }

    /// Reads every labelled question of `data` once, whole, and in the model's usual mode.
    pub fn read(&self, data: &Dataset) -> Result<Reads, EngineError> {
        self.read_resuming(data, None)
    }

    /// As [`read`](Self::read), with a journal beside `out` from which an interrupted read goes on.
    pub fn read_resuming(&self, data: &Dataset, out: Option<&Path>) -> Result<Reads, EngineError> {
        let (prompts, mode) = (data.prompts(&self.package.prompter)?, self.package.attention_mode());
        let mut header = self.reads_header()?;
        header.made_from.extend(data.made_from());
        let trained_on = self.package.trained_on()?;
        let mut journal = Journal::open(out, &header, Some(mode), data)?;
        let progress = Progress::steps(&format!("reading {}", data.path.display()), data.question_count());
        progress.advance(journal.count());
        for (step, (rows, prompts)) in
            data.rows.chunks(ROWS_PER_STEP).zip(prompts.chunks(ROWS_PER_STEP)).enumerate()
        {
            if !journal.has(step) {
                journal.add(
                    step,
                    header.model.clone(),
                    self.engine.read_rows(rows, prompts, mode, &progress)?,
                )?;
            }
        }
        let mut reads = Reads::new(header, journal.into_reads());
        trained_on.iter().for_each(|trained_on| trained_on.mark(&mut reads.reads));
        if trained_on.is_none()
            && self.package.decision.made_from.get("train_data_sha256") == Some(&data.sha256)
        {
            reads.header.notes.push(
                "the model was trained on this very file, where it is right too often; use held-out rows"
                    .into(),
            );
        }
        Ok(reads)
    }

    /// What identifies this model's reads. It hashes the weights.
    pub fn reads_header(&self) -> Result<ReadsHeader, EngineError> {
        let decision = &self.package.decision;
        Ok(ReadsHeader {
            model: decision.name.clone(),
            made_from: self.package.made_from()?,
            calibration: decision.calibration.clone(),
            ..Default::default()
        })
    }

    /// The modes that a request may ask for.
    pub fn modes(&self) -> Vec<AttentionMode> {
        [AttentionMode::Causal]
            .into_iter()
            .chain(self.policy.reads_two_way.then_some(AttentionMode::Bidirectional))
            .collect()
    }
}
