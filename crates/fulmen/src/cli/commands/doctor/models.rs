//! Runs the same prompts through a model on a device and on the CPU, and compares logits and times.

use std::time::{Duration, Instant};

use anyhow::Result;
use fulmen_engine::{Devices, Engine, arithmetic_of, load_text_model};
use fulmen_formats::{Arithmetic, Encoding};
use fulmen_kernels::{ActivationFormat, DeviceName, Ops};
use fulmen_loader::ModelFiles;
use fulmen_models::{Architecture, Checkpoint, ModelConfig, TextModel};
use serde::Serialize;

const MAX_TIMED_RUNS: usize = 5;
/// No further run is started once the timed runs have taken this long.
const TIMING_BUDGET: Duration = Duration::from_secs(2);

// Each test prompt is a system-prompt prefix, a record, and one of three questions.
const PREFIX_TOKENS: u32 = 40;
const RECORD_TOKENS: u32 = 300;
const QUESTION_TOKENS: u32 = 30;
const QUESTION_COUNT: usize = 3;
const LABEL_COUNT: u32 = 8;

/// How one model's results on the device differ from its results on the CPU.
#[derive(Serialize)]
pub struct ModelComparison {
    pub architecture: String,
    /// The format of the weights.
    pub weights: String,
    /// The largest absolute difference in any logit.
    pub largest_difference: f32,
    /// If activations are rounded to FP8, the most that this moves any logit on the CPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fp8_effect: Option<f32>,
    pub cpu_ms: f64,
    pub device_ms: f64,
}

/// The device that is being checked, and the CPU backend that it is compared with.
pub struct DeviceAndCpu<'a> {
    pub device_name: DeviceName,
    pub device: &'a Ops,
    pub cpu: &'a Ops,
}

impl DeviceAndCpu<'_> {
    /// Compares a model of the user's.
    pub fn compare_model(&self, model_files: &ModelFiles) -> Result<ModelComparison> {
        // Placing the model fails with a clear message if it does not fit in the device's memory.
        Devices::open(&[self.device_name], None, false)?
            .with_activations(self.device.activations())
            .place_packed(model_files)?;
        let weights = match model_files.quantized_type() {
            Some(encoding) => encoding.to_string(),
            None => "floats".to_owned(),
        };
        let rounds_to_fp8 = arithmetic_of(model_files, None, self.device) == Arithmetic::Fp8;
        self.compare(
            model_files.checkpoint.config(),
            weights,
            rounds_to_fp8,
            |ops| load_text_model(model_files, ops),
        )
    }

    /// Compares a tiny random model of each architecture, with float and with quantized weights.
    pub fn compare_tiny_models(&self) -> Result<Vec<ModelComparison>> {
        let mut comparisons = Vec::new();
        for architecture in Architecture::ALL {
            for encoding in [Encoding::BF16, Encoding::Q8_0] {
                let checkpoint = Checkpoint::tiny(architecture, encoding);
                let load = |ops: &Ops| TextModel::load(&checkpoint, ops);
                let weights = encoding.to_string();
                let rounds_to_fp8 = false;
                comparisons.push(self.compare(
                    checkpoint.config(),
                    weights,
                    rounds_to_fp8,
                    load,
                )?);
            }
        }
        Ok(comparisons)
    }

    /// If the device `rounds_to_fp8`, it is compared with a CPU that does so too.
    fn compare(
        &self,
        config: &ModelConfig,
        weights: String,
        rounds_to_fp8: bool,
        load: impl Fn(&Ops) -> TextModel,
    ) -> Result<ModelComparison> {
        let vocab_size = config.vocab_size as u32;
        let mut on_cpu = run_test_prompts(load(self.cpu), vocab_size)?;
        let mut fp8_effect = None;
        if rounds_to_fp8 {
            let rounding_cpu = self.cpu.with_activations(ActivationFormat::Fp8);
            let rounded = run_test_prompts(load(&rounding_cpu), vocab_size)?;
            fp8_effect = Some(rounded.largest_difference(&on_cpu));
            on_cpu = rounded;
        }
        let on_device = run_test_prompts(load(self.device), vocab_size)?;
        Ok(ModelComparison {
            architecture: config.architecture.to_string(),
            weights,
            largest_difference: on_device.largest_difference(&on_cpu),
            fp8_effect,
            cpu_ms: on_cpu.median_ms,
            device_ms: on_device.median_ms,
        })
    }
}

struct TimedLogits {
    /// The label logits of all the test prompts, one prompt after another.
    logits: Vec<f32>,
    median_ms: f64,
}

impl TimedLogits {
    fn largest_difference(&self, other: &Self) -> f32 {
        self.logits
            .iter()
            .zip(&other.logits)
            .map(|(own, others)| (own - others).abs())
            .fold(0.0, f32::max)
    }
}

/// Runs three questions about one record. The system-prompt prefix is prefilled only once, as it is
/// in a server.
fn run_test_prompts(model: TextModel, vocab_size: u32) -> Result<TimedLogits> {
    // Each part of the prompts has a seed of its own, so that the parts differ.
    let prefix = arbitrary_tokens(1, PREFIX_TOKENS, vocab_size);
    let record = arbitrary_tokens(2, RECORD_TOKENS, vocab_size);
    let labels = arbitrary_tokens(3, LABEL_COUNT, vocab_size);
    let question_seeds: [u32; QUESTION_COUNT] = [4, 5, 6];
    let prompts = question_seeds.map(|seed| {
        let question = arbitrary_tokens(seed, QUESTION_TOKENS, vocab_size);
        [prefix.as_slice(), &record, &question].concat()
    });
    let prompts = prompts.each_ref().map(Vec::as_slice);
    let labels_by_prompt = [labels.as_slice(); QUESTION_COUNT];
    let engine = Engine::new(model, Default::default(), prefix);

    // The first run also compiles a GPU's kernels, so it is not timed.
    let logits = engine.run(&prompts, &labels_by_prompt)?;
    let mut times: Vec<Duration> = Vec::new();
    while times.len() < MAX_TIMED_RUNS && times.iter().sum::<Duration>() < TIMING_BUDGET {
        let started = Instant::now();
        engine.run(&prompts, &labels_by_prompt)?;
        times.push(started.elapsed());
    }
    times.sort();
    let median = times[times.len() / 2];
    Ok(TimedLogits {
        logits,
        median_ms: median.as_secs_f64() * 1e3,
    })
}

/// Returns `count` token ids that look random, and are the same on every run. The formula's
/// constants have no meaning.
fn arbitrary_tokens(seed: u32, count: u32, vocab_size: u32) -> Vec<u32> {
    (0..count)
        .map(|position| (seed + position * position * 31 + position * 7) % vocab_size)
        .collect()
}
