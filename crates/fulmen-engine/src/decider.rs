//! A model on its devices, which answers requests.
//!
//! A request becomes an [`Inquiry`], which knows the prompts that still have to be run. An inquiry
//! may add prompts when it receives logits, for example to ask again after an unsure answer.
//!
//! A *replica* is one whole copy of the model. A *notice* is a warning for the user.

use std::sync::{Arc, RwLock};
use std::time::Instant;

use fulmen_decision::{
    AttentionMode, Calibration, Inquiry, Prompt, Request, RequestError, Response, ServingPolicy,
};
use fulmen_formats::Arithmetic;
use fulmen_loader::{ConvertedWeights, ModelFiles, ModelNotice};
use fulmen_models::Precision;

use crate::activations::arithmetic_of;
use crate::caller::{CacheOwner, Caller};
use crate::engine::Engine;
use crate::error::EngineError;
use crate::load::{load_converted_text_model, load_image_encoder, load_text_model};
use crate::placement::Placement;

/// Those who wait for a batch of inquiries.
#[derive(Clone, Copy)]
pub struct BatchCallers<'a> {
    /// Whose cached records and images the batch uses and adds to.
    pub owner: CacheOwner,
    /// Whether anyone still waits for the inquiry at an index.
    pub is_waiting: &'a (dyn Fn(usize) -> bool + Sync),
    /// Called between [steps](Caller). It may run other work on the same engine.
    pub between_steps: &'a (dyn Fn() + Sync),
}

impl BatchCallers<'_> {
    /// Whether any of the inquiries at `indices` is still wanted after the callers' turn.
    fn before_step(&self, indices: &[usize]) -> bool {
        let is_wanted = || indices.iter().any(|&index| (self.is_waiting)(index));
        if is_wanted() {
            (self.between_steps)();
        }
        is_wanted()
    }
}

/// A decision model that is ready to answer.
pub struct Decider {
    /// The model's files, tokenizer and contract. The calibration has been moved out of `files`;
    /// get it from [`calibration`](Self::calibration).
    pub files: ModelFiles,
    /// The settings by which requests are read and answered.
    pub policy: ServingPolicy,
    /// One engine for each replica of the model.
    pub engines: Vec<Engine>,
    /// The precision that the weights were converted to on loading, if any.
    pub precision: Option<Precision>,
    /// The coarsest arithmetic of any layer on any replica.
    pub arithmetic: Arithmetic,
    /// The warnings about the conversion on loading.
    conversion_notices: Vec<ModelNotice>,
    /// The calibration in force. It starts as the one in the model's files, and can be replaced.
    calibration: RwLock<Option<Arc<Calibration>>>,
}

impl Decider {
    /// Loads a copy of the model for each replica of `placement`, and prefills its system-prompt
    /// prefix. The `converted` weights, if there are any, take the place of the stored ones.
    pub fn new(
        files: ModelFiles,
        converted: Option<ConvertedWeights>,
        placement: &Placement,
    ) -> Self {
        let mut engines = Vec::new();
        let mut arithmetic = Arithmetic::F32;
        for ops in &placement.replicas {
            arithmetic = arithmetic.max(arithmetic_of(&files, converted.as_ref(), ops));
            let model = match &converted {
                Some(weights) => load_converted_text_model(&files, &weights.matrices, ops),
                None => load_text_model(&files, ops),
            };
            let encoder = load_image_encoder(&files, ops);
            let engine = Engine::new(model, encoder, files.prompter.system_prefix().to_vec())
                .with_mapped_files(&files.mapped_files);
            engines.push(engine.with_pass_tokens(placement.pass_tokens));
        }
        let precision = converted.as_ref().map(|weights| weights.precision);
        let decider = Self::from_engines(files, engines, precision, arithmetic, placement);
        match converted {
            Some(weights) => Self {
                conversion_notices: weights.notices,
                ..decider
            },
            None => decider,
        }
    }

    /// Returns a decider for the base model, followed by one for each adapter. They all share the
    /// base model's weights on the devices.
    pub fn with_adapters(
        base: ModelFiles,
        converted: Option<ConvertedWeights>,
        adapters: Vec<ModelFiles>,
        placement: &Placement,
    ) -> Vec<Self> {
        let mut deciders = vec![Self::new(base, converted, placement)];
        for adapter in adapters {
            let adapted = deciders[0].adapted(adapter, placement);
            deciders.push(adapted);
        }
        deciders
    }

    /// A decider that runs the adapter in `files` on this decider's weights.
    fn adapted(&self, files: ModelFiles, placement: &Placement) -> Self {
        let has_own_tower = files.vision.as_ref().is_some_and(|tower| tower.is_adapted);
        let mut engines = Vec::new();
        for base_engine in &self.engines {
            let mut model = base_engine.model.clone();
            let mut mapped_files = base_engine.mapped_files().clone();
            if let Some((adapter, _)) = &files.adapter {
                if adapter.replaces_token_matrices() {
                    model.load_token_matrices(&files.checkpoint);
                    mapped_files.merge(&files.mapped_files);
                }
                // `false` keeps the adapter frozen.
                model.attach(adapter, false);
            }
            let encoder = if has_own_tower {
                mapped_files.merge(&files.mapped_files);
                load_image_encoder(&files, base_engine.ops())
            } else {
                Arc::clone(&base_engine.encoder)
            };
            let engine = Engine::new(model, encoder, files.prompter.system_prefix().to_vec())
                .with_mapped_files(&mapped_files);
            engines.push(engine.with_pass_tokens(placement.pass_tokens));
        }
        Self::from_engines(files, engines, self.precision, self.arithmetic, placement)
    }

    /// A decider whose `engines` run the weights in `precision`, or else as they are stored.
    fn from_engines(
        files: ModelFiles,
        engines: Vec<Engine>,
        precision: Option<Precision>,
        arithmetic: Arithmetic,
        placement: &Placement,
    ) -> Self {
        let (files, calibration) = files
            .with_context_limit(placement.context)
            .split_off_calibration();
        let decider = Self {
            policy: files.serving.policy(),
            files,
            engines,
            precision,
            arithmetic,
            conversion_notices: Vec::new(),
            calibration: RwLock::new(None),
        };
        decider.set_calibration(calibration);
        decider
    }

    /// The warnings about the model, if `calibration` is the calibration in force. The caller
    /// passes the calibration, so that a report stays consistent even if another thread replaces
    /// the model's own.
    pub fn notices(&self, calibration: Option<&Calibration>) -> Vec<ModelNotice> {
        let serving = &self.files.serving;
        let mut notices = self.files.notices.clone();
        notices.extend_from_slice(&self.conversion_notices);
        if let Some(notice) = serving.attention_notice() {
            notices.push(notice);
        }
        if let Some(notice) = serving.calibration_notice(calibration.is_some()) {
            notices.push(notice);
        }
        notices
    }

    /// The calibration in force, if the model has one.
    pub fn calibration(&self) -> Option<Arc<Calibration>> {
        self.calibration
            .read()
            .expect("nothing panics under this lock")
            .clone()
    }

    /// Replaces the calibration for later requests. Its thresholds are withdrawn if they were
    /// tested with another conversion of the weights.
    pub fn set_calibration(&self, mut calibration: Option<Calibration>) {
        let weights_format = self.precision.map(|precision| precision.to_string());
        if let Some(calibration) = &mut calibration
            && calibration.automates()
            && calibration.made_from.get(Calibration::WEIGHTS_FORMAT_KEY) != weights_format.as_ref()
        {
            tracing::warn!("{}", ModelNotice::UntestedThresholds);
            calibration.withdraw_thresholds();
        }
        let mut current = self
            .calibration
            .write()
            .expect("nothing panics under this lock");
        *current = calibration.map(Arc::new);
    }

    /// Answers a request.
    pub fn decide(&self, request: Request) -> Result<Response, EngineError> {
        let mut inquiry = self.prepare(request, Instant::now(), &|| true)?;
        self.complete(&self.engines[0], &mut [&mut inquiry])?;
        Ok(inquiry.respond(&self.policy))
    }

    /// Renders a request's prompts and picks its attention mode. This does not use the device.
    /// `is_wanted` says whether anyone still waits for the answer.
    pub fn prepare(
        &self,
        request: Request,
        arrived: Instant,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Inquiry, RequestError> {
        let calibration = self.calibration().unwrap_or_default();
        Inquiry::new(
            request,
            &self.files.prompter,
            &self.policy,
            &calibration,
            arrived,
            is_wanted,
        )
    }

    /// Runs the model until each of `inquiries` has all its logits. The inquiries share forward
    /// passes. After an error, each inquiry can be tried again.
    pub fn complete(
        &self,
        engine: &Engine,
        inquiries: &mut [&mut Inquiry],
    ) -> Result<(), EngineError> {
        let patient = BatchCallers {
            owner: CacheOwner::default(),
            is_waiting: &|_| true,
            between_steps: &|| {},
        };
        self.complete_for(patient, engine, inquiries)
    }

    /// Like [`complete`](Self::complete), but an inquiry that nobody waits for is left incomplete.
    pub fn complete_for(
        &self,
        callers: BatchCallers,
        engine: &Engine,
        inquiries: &mut [&mut Inquiry],
    ) -> Result<(), EngineError> {
        self.run_generations(engine, inquiries, callers)?;
        self.read_pending_prompts(engine, inquiries, callers)
    }

    /// Generates the text that inquiries need before their prompts are read: boxes and reasoning.
    fn run_generations(
        &self,
        engine: &Engine,
        inquiries: &mut [&mut Inquiry],
        callers: BatchCallers,
    ) -> Result<(), EngineError> {
        for (index, inquiry) in inquiries.iter_mut().enumerate() {
            if !inquiry.is_generating() {
                continue;
            }
            let caller = Caller {
                owner: callers.owner,
                before_step: &|| callers.before_step(&[index]),
            };
            match engine.generate(inquiry.generations(), caller) {
                Ok(()) => inquiry.finish_generation(&self.files.prompter)?,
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
        callers: BatchCallers,
    ) -> Result<(), EngineError> {
        loop {
            let mut round: Vec<usize> = (0..inquiries.len())
                .filter(|&index| (callers.is_waiting)(index))
                .filter(|&index| inquiries[index].pending().next().is_some())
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
            let caller = Caller {
                owner: callers.owner,
                before_step: &|| callers.before_step(&round),
            };
            let mut logits = match engine.read_for(caller, &prompts, mode) {
                Ok(logits) => logits.into_iter(),
                Err(EngineError::Cancelled) => continue,
                Err(error) => return Err(error),
            };
            for index in round {
                let prompter = &self.files.prompter;
                let is_wanted = &|| callers.before_step(&[index]);
                match inquiries[index].receive_logits(
                    &mut logits,
                    prompter,
                    &self.policy,
                    is_wanted,
                ) {
                    Ok(()) | Err(RequestError::Abandoned) => {}
                    Err(error) => return Err(error.into()),
                }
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
