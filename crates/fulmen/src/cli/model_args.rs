//! The flags that choose a model, its weight format and its devices, which many commands share.
//!
//! A contract says how a model is prompted, a calibration holds its temperatures, and a profile
//! holds its serving settings. A model comes with all three, and flags can replace each of them.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use fulmen_decision::{ProfileChoice, ScoreConfidence};
use fulmen_engine::{Devices, check_activations};
use fulmen_kernels::{ActivationFormat, DeviceName};
use fulmen_loader::{ConvertedWeights, ModelFiles, ModelOverrides, provenances_in};
use fulmen_models::Precision;

use crate::cli::hints;
use crate::cli::output::{model_notices, notice};
use crate::cli::profile_args::{ProfileArgs, set_from_flag};
use crate::cli::ranks;

/// The help text of every argument that names a model.
pub const MODEL_HELP: &str = "A checkpoint, adapter or release folder, a .gguf file, or a hub id: \
                              owner/name[/path][@revision][:TAG]";

/// The flags that replace files and settings that come with the model.
#[derive(Clone, Default, clap::Args)]
pub struct OverrideArgs {
    /// The base model for an adapter, instead of the one that the adapter's config names
    #[arg(long, value_name = "MODEL")]
    pub base: Option<String>,
    /// How the model is prompted: a contract file, h2o-lightning-4b or h2o-lightning-31b
    #[arg(long)]
    pub contract: Option<String>,
    /// A file of temperatures, as `fulmen calibrate` writes, to use instead of the model's own
    #[arg(long, value_name = "FILE")]
    pub calibration: Option<PathBuf>,
    /// Accept an adapter or a calibration that was made for another model
    #[arg(long)]
    pub allow_other_model: bool,
    #[command(flatten)]
    pub ignored: IgnoreKeyArg,
    /// The maximum number of tokens in a prompt
    #[arg(long, value_name = "TOKENS")]
    pub context: Option<NonZeroUsize>,
    /// The file with a GGUF model's vision tower [default: the one beside the model]
    #[arg(long, value_name = "FILE")]
    pub mmproj: Option<PathBuf>,
    /// Do not load the vision tower, and refuse images
    #[arg(long, conflicts_with = "mmproj")]
    pub text_only: bool,
    /// The files of stored work that the command continues, if they exist.
    #[arg(skip)]
    pub continued_files: Vec<PathBuf>,
}

/// The `--ignore-key` flag.
#[derive(Clone, Default, clap::Args)]
pub struct IgnoreKeyArg {
    /// Open the model although it has this config key or GGUF key, which Fulmen does not know.
    /// Repeat the flag, or separate several keys with commas
    #[arg(long = "ignore-key", value_name = "KEY", value_delimiter = ',')]
    pub keys: Vec<String>,
}

impl OverrideArgs {
    /// No override but these ignored keys.
    pub fn ignoring(ignored: &IgnoreKeyArg) -> Self {
        Self {
            ignored: ignored.clone(),
            ..Default::default()
        }
    }

    /// Opens the model's files with these overrides and the model's own profile.
    pub fn open(&self, model: &str) -> Result<ModelFiles> {
        self.open_with_profile(model, ProfileChoice::default())
    }

    /// Opens the model's files with these overrides and the given profile settings.
    pub fn open_with_profile(&self, model: &str, profile: ProfileChoice) -> Result<ModelFiles> {
        Ok(ModelFiles::open(model, &self.to_overrides(profile)?)?)
    }

    /// These flags and the given profile settings, in the form that the loader takes.
    pub fn to_overrides(&self, mut profile: ProfileChoice) -> Result<ModelOverrides> {
        if let Some(context) = self.context {
            set_from_flag(&mut profile, "context", context)?;
        }
        Ok(ModelOverrides {
            base: self.base.clone(),
            contract: self.contract.clone(),
            calibration: self.calibration.clone(),
            allows_other_model: self.allow_other_model,
            earlier_work: provenances_in(&self.continued_files),
            ignored_keys: self.ignored.keys.clone(),
            profile,
            mmproj: self.mmproj.clone(),
            text_only: self.text_only,
            score_confidence: None,
            as_llama_server: false,
            served_name: None,
            describe_no_tower: Some(hints::describe),
        })
    }
}

/// The flags that choose the devices on which a model runs.
#[derive(Clone, clap::Args)]
pub struct DeviceArgs {
    /// cpu, cpu-exact (always in f32), cpu-plain (the slow reference implementation), cuda[:N],
    /// cuda-exact[:N] (always in f32) or wgpu. Several devices, separated by commas, share the work
    /// [default: the best one present]
    #[arg(long, value_delimiter = ',')]
    device: Vec<DeviceName>,
    /// Spread one copy of the model over the devices, even if each could hold a whole copy
    #[arg(long)]
    spread: bool,
    /// Plan for at most this much memory on each device, such as 40GB [default: a GPU's free
    /// memory]
    #[arg(long, value_name = "SIZE", value_parser = parse_byte_size)]
    device_memory: Option<u64>,
}

/// Parses a flag's value such as `80GB` into a number of bytes.
pub fn parse_byte_size(text: &str) -> Result<u64> {
    fulmen_formats::text::parse_size(text)
        .map(|(bytes, _)| bytes)
        .context("write a size such as 80GB or 23.5GiB")
}

impl DeviceArgs {
    /// Opens the devices, and prints a notice if a CUDA build has to fall back to the CPU.
    pub fn open(&self, activations: ActivationFormat) -> Result<Devices> {
        let devices = Devices::open_for_rank(
            &self.device,
            self.device_memory,
            self.spread,
            ranks::current(),
        )?;
        if let Some(cpu_fallback) = &devices.notice {
            notice(hints::describe(cpu_fallback));
        }
        Ok(devices.with_activations(activations))
    }
}

/// The `--activations` flag.
#[derive(Clone, clap::Args)]
pub struct ActivationsArg {
    /// How the inputs of FP8 weights are rounded: fp8 (on any device, as vLLM does), bf16 (like
    /// those of other weights) or auto (fp8 on a GPU that multiplies in FP8, and in export's gate)
    #[arg(
        id = "activations",
        long = "activations",
        value_name = "FORMAT",
        default_value = "auto",
        value_parser = activation_format_parser(),
        hide_possible_values = true
    )]
    pub format: ActivationFormat,
}

fn activation_format_parser() -> impl TypedValueParser<Value = ActivationFormat> {
    PossibleValuesParser::new(["auto", "bf16", "fp8"]).map(|name| match name.as_str() {
        "bf16" => ActivationFormat::Bf16,
        "fp8" => ActivationFormat::Fp8,
        _ => ActivationFormat::Auto,
    })
}

impl ActivationsArg {
    /// Whether the flag asks for FP8, so that a command which would round nothing must refuse it.
    pub fn is_fp8(&self) -> bool {
        self.format == ActivationFormat::Fp8
    }

    /// Fails if the flag asks for FP8, and the model has no FP8 matrix after `--weights`.
    pub fn check(&self, model_files: &ModelFiles, weights: &WeightsArg) -> Result<()> {
        Ok(check_activations(
            self.format,
            model_files,
            weights.weights,
        )?)
    }
}

/// The `--weights` flag.
#[derive(Clone, clap::Args)]
pub struct WeightsArg {
    /// Quantize the weights while loading: fp8, fp8_block, or a GGUF format such as q8_0 or q4_k_m
    #[arg(long, value_name = "FORMAT")]
    weights: Option<Precision>,
}

impl WeightsArg {
    /// Converts the weights in memory, if the flag was given.
    pub fn quantize(&self, model_files: &ModelFiles) -> Result<Option<ConvertedWeights>> {
        match self.weights {
            Some(precision) => Ok(Some(model_files.convert_to(precision)?)),
            None => Ok(None),
        }
    }
}

/// The flags of the commands that answer requests: `serve`, `decide` and `bench`.
#[derive(clap::Args)]
pub struct InferenceArgs {
    #[arg(long, help = MODEL_HELP)]
    model: String,
    #[command(flatten)]
    overrides: OverrideArgs,
    #[command(flatten)]
    weights: WeightsArg,
    #[command(flatten)]
    activations: ActivationsArg,
    #[command(flatten)]
    device: DeviceArgs,
    /// How a score's confidence is computed: top (the top probability) or spread (how closely the
    /// probability gathers around the top level) [default: spread for a GGUF file that has only
    /// llama-server's metadata for /v1/systemone, otherwise top]
    #[arg(long, value_name = "FORMULA")]
    score_confidence: Option<ScoreConfidence>,
    /// Answer from a GGUF file as llama-server does, and not as the file's source model does
    #[arg(long)]
    as_llama_server: bool,
    #[command(flatten)]
    profile: ProfileArgs,
}

impl InferenceArgs {
    /// Names a server's log of reads, which the model is to continue.
    pub fn continue_log(&mut self, log: &Path) {
        self.overrides.continued_files.push(log.into());
    }

    /// Opens the devices, with the activations that the flags ask for.
    pub fn open_devices(&self) -> Result<Devices> {
        self.device.open(self.activations.format)
    }

    /// Opens the model's files, and prints the notices about the model. The slow conversion for
    /// `--weights` is left to `quantize`, so that a server can start to listen first.
    pub fn open(&self) -> Result<ModelFiles> {
        let profile = self.profile.resolve()?;
        let overrides = ModelOverrides {
            score_confidence: self.score_confidence,
            as_llama_server: self.as_llama_server,
            ..self.overrides.to_overrides(profile)?
        };
        let model_files = ModelFiles::open(&self.model, &overrides)?;
        model_files.check_own_calibration()?;
        self.activations.check(&model_files, &self.weights)?;
        model_notices(&model_files.answering_notices());
        Ok(model_files)
    }

    /// Opens the devices and the model, and loads the model onto them.
    pub fn load(&self) -> Result<fulmen_engine::Decider> {
        let devices = self.open_devices()?;
        let model_files = self.open()?;
        let converted = self.quantize(&model_files)?;
        Ok(devices.load(model_files, converted)?)
    }

    /// Converts the weights as `--weights` asks, and prints the notices about the conversion.
    pub fn quantize(&self, model_files: &ModelFiles) -> Result<Option<ConvertedWeights>> {
        let converted = self.weights.quantize(model_files)?;
        if let Some(weights) = &converted {
            model_notices(&weights.notices);
        }
        Ok(converted)
    }
}
