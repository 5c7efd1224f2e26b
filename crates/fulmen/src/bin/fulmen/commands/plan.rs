//! `fulmen plan`: shows how a served model would fit on GPUs of given sizes. It needs neither the
//! GPUs nor the weights.

use std::path::Path;

use anyhow::Result;
use fulmen_decision::Contract;
use fulmen_engine::{MemoryDemand, MemoryPlan};
use fulmen_formats::Scaling;
use fulmen_formats::text::gibibytes;
use fulmen_models::{Assignment, FolderConfig, Footprint, ModelConfig, Precision, VisionConfig};
use serde_json::json;

use crate::model_args::{OverrideArgs, parse_byte_size};
use crate::model_config::ConfigOnlyModel;
use crate::output::{OutputFormat, table};
use crate::server_args::DEFAULT_CACHE_BYTES;

#[derive(clap::Args)]
pub struct PlanCommand {
    /// A folder, a GGUF file, a config.json, or a checkpoint's hub id. No weights are downloaded
    #[arg(long)]
    model: String,
    /// The memory of each device, such as 80GB or 24GiB,24GiB
    #[arg(
        long,
        value_name = "SIZES",
        value_delimiter = ',',
        value_parser = parse_byte_size,
        required = true
    )]
    device_memory: Vec<u64>,
    /// The weight format to plan for: fp8, fp8_block, or a GGUF format such as q8_0 [default: the
    /// stored format]
    #[arg(long, value_name = "FORMAT")]
    weights: Option<Precision>,
    /// Spread one copy of the model over the devices, even if each could hold a whole copy
    #[arg(long)]
    spread: bool,
    #[command(flatten)]
    overrides: OverrideArgs,
}

/// What a memory plan needs to know about a model.
struct ModelRequirements {
    /// The sizes of the model's weights, KV cache and activations.
    footprint: Footprint,
    /// The longest prompt that the model and its contract allow, in tokens.
    max_context: usize,
}

impl PlanCommand {
    pub fn run(self, output: OutputFormat) -> Result<()> {
        let ModelRequirements {
            footprint,
            max_context,
        } = match ConfigOnlyModel::find(&self.model, &self.overrides)? {
            Some(model) => self.requirements_from_config(&model.config_path)?,
            None => self.requirements_from_weights()?,
        };
        let requested_context = self.overrides.context.map(usize::from);
        let work = MemoryDemand::Inference {
            context: requested_context.unwrap_or(max_context),
            is_fixed: requested_context.is_some(),
            cache_bytes: DEFAULT_CACHE_BYTES as u64,
        };
        let work = work.within_gpu_limits(&footprint)?;
        let plan = MemoryPlan::new(&footprint, work, &self.device_memory, self.spread)?;

        let layer_bytes = footprint.weights(0..footprint.layer_count());
        let mut result = json!(plan);
        // `outer_weights` is the size of the head, the vision tower and any adapter.
        result["weight_bytes"] = json!(footprint.outer_weights + layer_bytes);
        output.show(&result, describe_plan(&plan, max_context))
    }

    /// Measures a model whose weights are on this machine.
    fn requirements_from_weights(&self) -> Result<ModelRequirements> {
        let model_files = self.overrides.open(&self.model)?;
        let formats = tensor_formats(model_files.checkpoint.config(), self.weights)?;
        Ok(ModelRequirements {
            footprint: model_files.footprint(&formats, None),
            max_context: model_files.prompter.context(),
        })
    }

    /// Computes a model's sizes from its `config.json`.
    fn requirements_from_config(&self, config_path: &Path) -> Result<ModelRequirements> {
        let config = FolderConfig::open(config_path)?;
        let stored_bytes = |shape: &[usize]| {
            let value_count = shape.iter().product();
            config.encoding().byte_len(value_count).unwrap_or(0)
        };

        // The size of the vision tower's weights.
        let mut tower_bytes = 0;
        if !self.overrides.text_only
            && let Some(Ok(tower)) = VisionConfig::of_folder(&config)
        {
            for spec in tower.plan() {
                tower_bytes += stored_bytes(&spec.shape);
            }
        }

        let is_stored_as_fp8 = !config.json["quantization_config"].is_null();
        let stored_precision = is_stored_as_fp8.then_some(Precision::Fp8(Scaling::Channel));
        let formats = tensor_formats(&config.model, self.weights.or(stored_precision))?;

        let default_contract = config.model.architecture.decision_defaults().contract;
        let contract_name = self
            .overrides
            .contract
            .as_deref()
            .unwrap_or(default_contract);
        let contract = Contract::open(contract_name)?;
        let mut max_context = config.model.max_position_embeddings;
        if let Some(contract_context) = contract.context {
            max_context = max_context.min(contract_context);
        }

        let footprint = Footprint::new(&config.model, tower_bytes, &formats, |spec| {
            stored_bytes(&spec.shape)
        });
        Ok(ModelRequirements {
            footprint,
            max_context,
        })
    }
}

/// Returns the format that `precision` gives each tensor. `None` keeps the stored formats.
fn tensor_formats(config: &ModelConfig, precision: Option<Precision>) -> Result<Assignment> {
    match precision {
        Some(precision) => Ok(precision.assign(config)?),
        None => Ok(Assignment::default()),
    }
}

fn describe_plan(plan: &MemoryPlan, max_context: usize) -> String {
    let rows = plan.devices.iter().enumerate().map(|(index, device)| {
        [
            index.to_string(),
            device.layers.len().to_string(),
            gibibytes(device.weight_bytes),
            gibibytes(device.work_bytes),
            gibibytes(device.available_bytes),
        ]
    });
    let devices = table(
        &["device", "layers", "weights", "to work in", "available"],
        rows,
    );
    let layout = if plan.spread {
        "one copy across the devices"
    } else {
        "a whole copy on each device"
    };
    let context = plan.context.unwrap_or(max_context);
    format!(
        "{devices}\n\n{layout}, with a context of {context} tokens and passes of {}",
        plan.pass_tokens
    )
}
