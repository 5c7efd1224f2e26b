//! A package on a device, which answers requests.

use std::sync::{Arc, RwLock};
use std::time::Instant;

use fulmen_decision::{AttentionMode, Calibration, Inquiry, Policy, Request, RequestError, Response};
use fulmen_kernels::Ops;
use fulmen_models::TextModel;

use crate::{Engine, EngineError, ImageEncoder, Package, Replacements};

/// A decision model that is ready to answer.
pub struct Decider {
    /// What it was made from.
    pub package: Package,
    /// How it answers.
    pub policy: Policy,
    /// The package's, until it is reloaded.
    calibration: RwLock<Option<Arc<Calibration>>>,
    /// What reads its prompts.
    pub engine: Engine,
}

impl Decider {
    /// Puts the model on a device and runs the text that all its prompts start with.
    pub fn new(package: Package, ops: &Ops) -> Self {
        Self::on(package.load(ops), package.image_encoder(ops), package)
    }

    /// The base model, and each adapter on the same copy of its weights.
    pub fn family(base: Package, adapters: Vec<Package>, ops: &Ops) -> Vec<Self> {
        let (model, encoder) = (base.load(ops), base.image_encoder(ops));
        let adapted = Vec::from_iter(adapters.into_iter().map(|mut package| {
            package.converted = base.precision().map(|precision| (precision, Replacements::new()));
            let mut model = model.clone();
            package.adapter.iter().for_each(|(adapter, _)| model.attach(adapter, false));
            let has_own_tower = package.vision.as_ref().is_some_and(|tower| tower.is_adapted);
            Self::on(model, if has_own_tower { package.image_encoder(ops) } else { encoder.clone() }, package)
        }));
        [Self::on(model, encoder, base)].into_iter().chain(adapted).collect()
    }

    fn on(model: TextModel, encoder: Arc<ImageEncoder>, package: Package) -> Self {
        Self {
            engine: Engine::new(model, encoder, package.prompter.opening().to_vec()),
            calibration: RwLock::new(package.decision.calibration.clone().map(Arc::new)),
            policy: package.policy(),
            package,
        }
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

    /// Generates what several inquiries need, and reads their prompts in shared passes, until none that `is_wanted` has
    /// any pending. After an error, each can be tried again.
    pub fn complete(
        &self,
        inquiries: &mut [&mut Inquiry],
        is_wanted: &dyn Fn(usize) -> bool,
    ) -> Result<(), EngineError> {
        for (at, inquiry) in inquiries.iter_mut().enumerate().filter(|(_, inquiry)| inquiry.is_generating()) {
            match self.engine.generate(inquiry.generations(), &|| is_wanted(at)) {
                Err(EngineError::Abandoned) => {}
                outcome => outcome.and_then(|()| Ok(inquiry.generated(&self.package.prompter)?))?,
            }
        }
        loop {
            let mut open = Vec::from_iter(
                (0..inquiries.len()).filter(|&at| is_wanted(at) && inquiries[at].pending().next().is_some()),
            );
            let Some(mode) = open.first().map(|&at| inquiries[at].pending_mode()) else { return Ok(()) };
            open.retain(|&at| inquiries[at].pending_mode() == mode);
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

    /// The modes that a request may ask for.
    pub fn modes(&self) -> Vec<AttentionMode> {
        [AttentionMode::Causal]
            .into_iter()
            .chain(self.policy.reads_two_way.then_some(AttentionMode::Bidirectional))
            .collect()
    }
}
