//! A model on its devices, which answers requests.
//!
//! A request becomes an [`Inquiry`], which knows the prompts that still have to be run. An inquiry
//! may add prompts when it receives logits, for example to ask again after an unsure answer.

use std::sync::{Arc, RwLock};
use std::time::Instant;

use fulmen_decision::{
    AttentionMode, Calibration, Inquiry, Prompt, Request, RequestError, Response, ServingPolicy,
};
use fulmen_kernels::Ops;

use crate::engine::Engine;
use crate::error::EngineError;
use crate::package::{ConvertedMatrices, ConvertedWeights, Package};

/// A decision model that is ready to answer.
pub struct Decider {
    /// The model's files, tokenizer and contract.
    pub package: Package,
    /// The settings by which requests are read and answered.
    pub policy: ServingPolicy,
    /// The calibration in force. It starts as the package's, and can be replaced.
    calibration: RwLock<Option<Arc<Calibration>>>,
    /// One engine for each replica of the model.
    pub engines: Vec<Engine>,
}

impl Decider {
    /// Loads a copy of the model for each of `replicas`, and prefills its system-prompt prefix.
    pub fn new(package: Package, replicas: &[Ops]) -> Self {
        let engines = replicas.iter().map(|ops| package.engine(ops)).collect();
        Self::from_engines(package, engines)
    }

    /// Returns a decider for the base model, followed by one for each adapter. They all share the
    /// base model's weights on the devices.
    pub fn with_adapters(base: Package, adapters: Vec<Package>, replicas: &[Ops]) -> Vec<Self> {
        let mut deciders = vec![Self::new(base, replicas)];
        for adapter in adapters {
            let adapted = deciders[0].adapted(adapter);
            deciders.push(adapted);
        }
        deciders
    }

    /// A decider that runs the adapter of `package` on this decider's weights.
    fn adapted(&self, mut package: Package) -> Self {
        // The converted matrices are the base model's, so the adapter records only their precision.
        package.converted = self.package.precision().map(|precision| ConvertedWeights {
            precision,
            matrices: ConvertedMatrices::new(),
        });
        package.set_token_limits(self.package.max_context, self.package.pass_tokens);
        let has_own_tower = package
            .vision
            .as_ref()
            .is_some_and(|tower| tower.is_adapted);

        let mut engines = Vec::new();
        for base_engine in &self.engines {
            let mut model = base_engine.model.clone();
            if let Some((adapter, _)) = &package.adapter {
                model.attach(adapter, false);
            }
            let encoder = if has_own_tower {
                package.image_encoder(base_engine.ops())
            } else {
                Arc::clone(&base_engine.encoder)
            };
            engines.push(package.engine_of(model, encoder));
        }
        Self::from_engines(package, engines)
    }

    fn from_engines(package: Package, engines: Vec<Engine>) -> Self {
        let calibration = RwLock::new(package.decision.calibration.clone().map(Arc::new));
        let policy = package.policy();
        Self {
            package,
            policy,
            calibration,
            engines,
        }
    }

    /// The calibration in force, if the model has one.
    pub fn calibration(&self) -> Option<Arc<Calibration>> {
        self.calibration
            .read()
            .expect("nothing panics under this lock")
            .clone()
    }

    /// Replaces the calibration for later requests.
    pub fn set_calibration(&self, calibration: Option<Calibration>) {
        let mut current = self
            .calibration
            .write()
            .expect("nothing panics under this lock");
        *current = calibration.map(Arc::new);
    }

    /// Answers a request.
    pub fn decide(&self, request: Request) -> Result<Response, EngineError> {
        let mut inquiry = self.prepare(request, Instant::now(), &|| true)?;
        self.complete(&self.engines[0], &mut [&mut inquiry], &|_| true)?;
        Ok(inquiry.respond(&self.policy))
    }

    /// Renders a request's prompts and picks its attention mode. This does not use the device.
    pub fn prepare(
        &self,
        request: Request,
        arrived: Instant,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Inquiry, RequestError> {
        let calibration = self.calibration().unwrap_or_default();
        Inquiry::new(
            request,
            &self.package.prompter,
            &self.policy,
            &calibration,
            arrived,
            is_wanted,
        )
    }

    /// Runs the model until each of `inquiries` has all its logits. They share forward passes.
    ///
    /// `is_wanted(i)` says whether anyone still waits for `inquiries[i]`; if not, it is left
    /// incomplete. After an error, each inquiry can be tried again.
    pub fn complete(
        &self,
        engine: &Engine,
        inquiries: &mut [&mut Inquiry],
        is_wanted: &dyn Fn(usize) -> bool,
    ) -> Result<(), EngineError> {
        self.run_generations(engine, inquiries, is_wanted)?;
        self.read_pending_prompts(engine, inquiries, is_wanted)
    }

    /// Generates the text that inquiries need before their prompts are read: boxes and reasoning.
    fn run_generations(
        &self,
        engine: &Engine,
        inquiries: &mut [&mut Inquiry],
        is_wanted: &dyn Fn(usize) -> bool,
    ) -> Result<(), EngineError> {
        for (index, inquiry) in inquiries.iter_mut().enumerate() {
            if !inquiry.is_generating() {
                continue;
            }
            match engine.generate(inquiry.generations(), &|| is_wanted(index)) {
                Ok(()) => inquiry.finish_generation(&self.package.prompter)?,
                Err(EngineError::Cancelled) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Reads the pending prompts in rounds, each of one attention mode, until none is left.
    fn read_pending_prompts(
        &self,
        engine: &Engine,
        inquiries: &mut [&mut Inquiry],
        is_wanted: &dyn Fn(usize) -> bool,
    ) -> Result<(), EngineError> {
        loop {
            let mut round: Vec<usize> = (0..inquiries.len())
                .filter(|&index| is_wanted(index) && inquiries[index].pending().next().is_some())
                .collect();
            let Some(&first) = round.first() else {
                return Ok(());
            };
            let mode = inquiries[first].pending_mode();
            round.retain(|&index| inquiries[index].pending_mode() == mode);

            let prompts: Vec<&Prompt> = round
                .iter()
                .flat_map(|&index| inquiries[index].pending())
                .collect();
            let is_any_wanted = || round.iter().any(|&index| is_wanted(index));
            let mut logits = match engine.read_while(&prompts, mode, &is_any_wanted) {
                Ok(logits) => logits.into_iter(),
                Err(EngineError::Cancelled) => continue,
                Err(error) => return Err(error),
            };
            for index in round {
                inquiries[index].receive_logits(
                    &mut logits,
                    &self.package.prompter,
                    &self.policy,
                )?;
            }
        }
    }

    /// The attention modes that a request may ask for.
    pub fn modes(&self) -> Vec<AttentionMode> {
        let mut modes = vec![AttentionMode::Causal];
        if self.policy.reads_two_way {
            modes.push(AttentionMode::Bidirectional);
        }
        modes
    }
}
