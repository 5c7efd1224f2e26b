//! The flags that commands share, and opening what they name.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};

use fulmen_decision::{ProfileChoice, ScoreConfidence};
use fulmen_engine::{Devices, Overrides, Package};
use fulmen_kernels::DeviceName;
use fulmen_models::Precision;

use crate::output::notice;
use crate::profile_args::{ProfileArgs, give_flag};

pub const MODEL_HELP: &str = "A checkpoint, adapter or release folder, a .gguf file, or a hub id: owner/name[@revision][:TAG]";

/// What to use instead of what comes with the model.
#[derive(Clone, Default, clap::Args)]
pub struct OverrideArgs {
    /// The base model of an adapter, instead of the one that it names
    #[arg(long, value_name = "MODEL")]
    pub base: Option<String>,
    /// A contract file, or h2o-lightning-4b or h2o-lightning-31b
    #[arg(long)]
    pub contract: Option<String>,
    /// A calibration file, instead of the model's own temperatures
    #[arg(long, value_name = "FILE")]
    pub calibration: Option<PathBuf>,
    /// The most tokens in a prompt
    #[arg(long, value_name = "TOKENS")]
    pub context: Option<NonZeroUsize>,
    /// A GGUF model's vision tower [default: the one beside it]
    #[arg(long, value_name = "FILE")]
    pub mmproj: Option<PathBuf>,
    /// Leave the vision tower aside, and refuse images
    #[arg(long, conflicts_with = "mmproj")]
    pub text_only: bool,
}

impl OverrideArgs {
    pub fn open(&self, model: &str) -> Result<Package> {
        self.open_under(ProfileChoice::default(), model)
    }

    pub fn open_under(&self, mut profile: ProfileChoice, model: &str) -> Result<Package> {
        let Self {
            base,
            contract,
            calibration,
            context,
            mmproj,
            text_only,
        } = self.clone();
        context
            .iter()
            .try_for_each(|context| give_flag(&mut profile, "context", context))?;
        Ok(Package::open(
            model,
            &Overrides {
                base,
                contract,
                calibration,
                profile,
                mmproj,
                text_only,
            },
        )?)
    }
}

#[derive(Clone, clap::Args)]
pub struct DeviceArgs {
    /// cpu, cpu-exact, cpu-plain, cuda[:N], cuda-exact[:N] or wgpu; several, with commas, share the work [default: the best one present]
    #[arg(long, value_delimiter = ',')]
    device: Vec<DeviceName>,
    /// Spread one copy of the model over the devices, even if each could hold its own
    #[arg(long)]
    spread: bool,
    /// Plan for at most this much memory on each device, such as 40GB [default: what a GPU has free]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    device_memory: Option<u64>,
}

pub fn size(text: &str) -> Result<u64> {
    fulmen_formats::text::parse_size(text)
        .map(|(bytes, _)| bytes)
        .context("write a size such as 80GB or 23.5GiB")
}

impl DeviceArgs {
    pub fn open(&self) -> Result<Devices> {
        let devices = Devices::open(&self.device, self.device_memory, self.spread)?;
        devices.notice.iter().for_each(notice);
        Ok(devices)
    }
}

#[derive(Clone, clap::Args)]
pub struct WeightsArg {
    /// Quantize while loading: fp8, fp8_block, or a GGUF format such as q8_0 or q4_k_m
    #[arg(long, value_name = "FORMAT")]
    weights: Option<Precision>,
}

impl WeightsArg {
    pub fn apply(&self, mut package: Package) -> Result<Package> {
        self.weights
            .into_iter()
            .try_for_each(|precision| package.use_precision(precision))?;
        Ok(package)
    }
}

/// The flags of the commands that answer requests.
#[derive(clap::Args)]
pub struct AnsweringArgs {
    #[arg(long, help = MODEL_HELP)]
    model: String,
    #[command(flatten)]
    overrides: OverrideArgs,
    #[command(flatten)]
    weights: WeightsArg,
    #[command(flatten)]
    pub device: DeviceArgs,
    /// A score's confidence: top (probability) or spread [default: spread for a GGUF with decision keys, else top]
    #[arg(long, value_name = "FORMULA")]
    score_confidence: Option<ScoreConfidence>,
    #[command(flatten)]
    profile: ProfileArgs,
}

impl AnsweringArgs {
    pub fn open(&self) -> Result<Package> {
        let mut package = self
            .overrides
            .open_under(self.profile.choice()?, &self.model)?;
        package.score_confidence = self.score_confidence.unwrap_or(package.score_confidence);
        package.answering_notices().iter().for_each(notice);
        Ok(package)
    }

    /// The slow part of opening, if `--weights` asks for it.
    pub fn convert(&self, package: Package) -> Result<Package> {
        let said = package.notices.len();
        let package = self.weights.apply(package)?;
        package.notices[said..].iter().for_each(notice);
        Ok(package)
    }
}
