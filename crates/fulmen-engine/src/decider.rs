//! A package on its devices, which answers requests.

use std::sync::{Arc, RwLock};
use std::time::Instant;

use fulmen_decision::{
    AttentionMode, Calibration, Inquiry, Policy, Request, RequestError, Response,
};
use fulmen_kernels::Ops;

use crate::{Engine, EngineError, Package, Replacements};

/// A decision model that is ready to answer.
pub struct Decider {
    /// What it was made from.
    pub package: Package,
    /// How it answers.
    pub policy: Policy,
    /// The package's, until it is reloaded.
    calibration: RwLock<Option<Arc<Calibration>>>,
    /// What reads its prompts: one for each copy of the model.
    pub engines: Vec<Engine>,
}

impl Decider {
    /// Puts a copy of the model on each of `replicas`, and runs the text that all its prompts start with.
    pub fn new(package: Package, replicas: &[Ops]) -> Self {
        Self::on(
            replicas.iter().map(|ops| package.engine(ops)).collect(),
            package,
        )
    }

    /// The base model, and each adapter on the same copies of its weights.
    pub fn family(base: Package, adapters: Vec<Package>, replicas: &[Ops]) -> Vec<Self> {
        let base = Self::new(base, replicas);
        let adapted = Vec::from_iter(adapters.into_iter().map(|mut package| {
            package.converted = base
                .package
                .precision()
                .map(|precision| (precision, Replacements::new()));
            package.limit(base.package.most_context, base.package.pass_tokens);
            let has_own_tower = package
                .vision
                .as_ref()
                .is_some_and(|tower| tower.is_adapted);
            let engines = base.engines.iter().map(|engine| {
                let mut model = engine.model.clone();
                package
                    .adapter
                    .iter()
                    .for_each(|(adapter, _)| model.attach(adapter, false));
                package.engine_of(
                    model,
                    if has_own_tower {
                        package.image_encoder(engine.ops())
                    } else {
                        engine.encoder.clone()
                    },
                )
            });
            Self::on(engines.collect(), package)
        }));
        [base].into_iter().chain(adapted).collect()
    }

    fn on(engines: Vec<Engine>, package: Package) -> Self {
        let calibration = RwLock::new(package.decision.calibration.clone().map(Arc::new));
        Self {
            engines,
            calibration,
            policy: package.policy(),
            package,
        }
    }

    /// The calibration in force, if the model has one.
    pub fn calibration(&self) -> Option<Arc<Calibration>> {
        self.calibration
            .read()
            .expect("nothing panics under this lock")
            .clone()
    }

    /// Gives later requests another calibration.
    pub fn set_calibration(&self, calibration: Option<Calibration>) {
        *self
            .calibration
            .write()
            .expect("nothing panics under this lock") = calibration.map(Arc::new);
    }

    /// Answers a request.
    pub fn decide(&self, request: Request) -> Result<Response, EngineError> {
        let mut inquiry = self.prepare(request, Instant::now(), &|| true)?;
        self.complete(&self.engines[0], &mut [&mut inquiry], &|_| true)?;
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
        engine: &Engine,
        inquiries: &mut [&mut Inquiry],
        is_wanted: &dyn Fn(usize) -> bool,
    ) -> Result<(), EngineError> {
        for (at, inquiry) in inquiries
            .iter_mut()
            .enumerate()
            .filter(|(_, inquiry)| inquiry.is_generating())
        {
            match engine.generate(inquiry.generations(), &|| is_wanted(at)) {
                Err(EngineError::Abandoned) => {}
                outcome => outcome.and_then(|()| Ok(inquiry.generated(&self.package.prompter)?))?,
            }
        }
        loop {
            let mut open = Vec::from_iter(
                (0..inquiries.len())
                    .filter(|&at| is_wanted(at) && inquiries[at].pending().next().is_some()),
            );
            let Some(mode) = open.first().map(|&at| inquiries[at].pending_mode()) else {
                return Ok(());
            };
            open.retain(|&at| inquiries[at].pending_mode() == mode);
            let prompts = Vec::from_iter(open.iter().flat_map(|&at| inquiries[at].pending()));
            let mut logits =
                match engine.read_while(&prompts, mode, &|| open.iter().any(|&at| is_wanted(at))) {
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
            .chain(
                self.policy
                    .reads_two_way
                    .then_some(AttentionMode::Bidirectional),
            )
            .collect()
    }
}
