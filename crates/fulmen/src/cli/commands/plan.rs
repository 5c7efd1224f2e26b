//! `fulmen plan`: shows how a served model would fit on GPUs of given sizes. It needs neither the
//! GPUs nor the weights, and plans for NVIDIA GPUs that have FP8 tensor cores.

use anyhow::Result;
use fulmen_decision::Contract;
use fulmen_engine::{DeviceCapacity, MemoryDemand, MemoryPlan, ServerDemand, Unpacking};
use fulmen_formats::Scaling;
use fulmen_formats::text::gibibytes;
use fulmen_models::{
    Assignment, DeviceArithmetic, FolderConfig, Footprint, MatrixSize, MatrixStorage, ModelConfig,
    Precision, TensorSpec, VisionConfig, WeightSizes,
};
use serde_json::{Value, json};

use crate::cli::model_args::{OverrideArgs, parse_byte_size};
use crate::cli::model_config::ConfigOnlyModel;
use crate::cli::output::{OutputFormat, table};
use crate::cli::server_args::DEFAULT_CACHE_BYTES;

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
            Some(model) => self.requirements_from_config(&model)?,
            None => self.requirements_from_weights()?,
        };
        let requested_context = self.overrides.context.map(usize::from);
        let work = MemoryDemand::Inference {
            context: requested_context.unwrap_or(max_context),
            is_fixed: requested_context.is_some(),
            server: Some(ServerDemand {
                cache_bytes: DEFAULT_CACHE_BYTES as u64,
                adapter_bytes: 0,
            }),
        };
        let work = work.within_gpu_limits(&footprint)?;
        let devices: Vec<DeviceCapacity> = self
            .device_memory
            .iter()
            .map(|&available_bytes| DeviceCapacity {
                available_bytes,
                arithmetic: DeviceArithmetic::of_fp8_gpu(),
            })
            .collect();
        let plan = MemoryPlan::new(&footprint, work, &devices, self.spread)?;

        let mut result = json!(plan);
        result["weight_bytes"] = json!(footprint.stored_bytes(&footprint.whole()));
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
    fn requirements_from_config(&self, model: &ConfigOnlyModel) -> Result<ModelRequirements> {
        let config = model.open_config(&self.overrides)?;
        let stored_size = |spec: &TensorSpec| {
            let storage = MatrixStorage::Plain(config.encoding());
            MatrixSize::new(storage, [spec.shape[0], spec.shape[1]])
        };

        let mut tower_weights = WeightSizes::default();
        if !self.overrides.text_only
            && let Some(Ok(tower)) = VisionConfig::of_folder(&config)
        {
            for spec in tower.plan() {
                if spec.is_matrix() {
                    tower_weights.linears.push(stored_size(&spec));
                } else {
                    let bytes = config.encoding().byte_len(spec.shape.iter().product());
                    tower_weights.other_bytes += bytes.unwrap_or(0) as u64;
                }
            }
        }

        let formats = match self.weights {
            Some(precision) => precision.assign(&config.model)?,
            None => declared_formats(&config)?,
        };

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

        let mut footprint = Footprint::new(&config.model, tower_weights, &formats, stored_size);
        // A conversion merges the adapter into the weights.
        if model.has_adapter && self.weights.is_none() {
            footprint = footprint.with_unmerged_adapter();
        }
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

/// Returns the format of each matrix that a config declares to be FP8.
fn declared_formats(config: &FolderConfig) -> Result<Assignment> {
    let quantization = &config.json["quantization_config"];
    if quantization.is_null() {
        return Ok(Assignment::default());
    }
    let mut formats = Precision::Fp8(Scaling::Channel).assign(&config.model)?;
    if declares_block_scales(quantization) {
        for storage in formats.values_mut() {
            *storage = MatrixStorage::Fp8(Scaling::Block);
        }
    }
    Ok(formats)
}

/// Whether a `quantization_config` has blocks, in transformers' form or in compressed-tensors'.
fn declares_block_scales(quantization: &Value) -> bool {
    if let Some(groups) = quantization["config_groups"].as_object() {
        return groups
            .values()
            .any(|group| group["weights"]["block_structure"].is_array());
    }
    quantization["weight_block_size"].is_array()
}

fn describe_plan(plan: &MemoryPlan, max_context: usize) -> String {
    let rows = plan.devices.iter().enumerate().map(|(index, device)| {
        [
            index.to_string(),
            device.layers.len().to_string(),
            gibibytes(device.loaded_weight_bytes()),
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
    let unpacking = match plan.unpacking {
        Unpacking::NotNeeded => "",
        Unpacking::AtLoad => "\nthe weights are unpacked to bf16 at load",
        Unpacking::PerMatmul => {
            "\nthe weights are unpacked for each matmul, which is slower, to leave room for prompts"
        }
    };
    format!(
        "{devices}\n\n{layout}, with a context of {context} tokens and passes of {}{unpacking}",
        plan.pass_tokens
    )
}
