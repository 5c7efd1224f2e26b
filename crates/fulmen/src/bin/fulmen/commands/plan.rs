use anyhow::{Result, anyhow};
use fulmen_decision::Contract;
use fulmen_engine::{MemoryPlan, Package, Work};
use fulmen_formats::Scaling;
use fulmen_formats::text::gibibytes;
use fulmen_models::{FolderConfig, Footprint, Precision, VisionConfig};
use serde_json::json;

use super::export::config_alone;
use super::serve::ServerArgs;
use crate::model_args::{OverrideArgs, size};
use crate::output::{Output, table};

#[derive(clap::Args)]
pub struct Args {
    /// A folder, a GGUF file, a config.json, or a checkpoint's hub id. No weights are downloaded
    #[arg(long)]
    model: String,
    /// Each device's memory, such as 80GB or 24GiB,24GiB
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = size, required = true)]
    device_memory: Vec<u64>,
    /// The format to plan for: fp8, fp8_block, or a GGUF format such as q8_0 [default: as it is stored]
    #[arg(long, value_name = "FORMAT")]
    weights: Option<Precision>,
    /// Spread one copy of the model over the devices, even if each could hold its own
    #[arg(long)]
    spread: bool,
    #[command(flatten)]
    overrides: OverrideArgs,
}

impl Args {
    pub fn run(self, output: Output) -> Result<()> {
        let (model, most) = self.footprint()?;
        let (asked, cache_bytes) = (
            self.overrides.context.map(usize::from),
            ServerArgs::quiet_options().cache_bytes as u64,
        );
        let work = Work::Reading {
            context: asked.unwrap_or(most),
            is_fixed: asked.is_some(),
            cache_bytes,
        };
        let plan = MemoryPlan::new(
            &model,
            work.within_gpu_limits(&model)?,
            &self.device_memory,
            self.spread,
        )
        .map_err(|refusal| anyhow!(refusal))?;

        let rows = plan.devices.iter().enumerate().map(|(at, share)| {
            let sizes =
                [share.weight_bytes, share.work_bytes, share.available_bytes].map(gibibytes);
            [at, share.layers.len()]
                .map(|count| count.to_string())
                .into_iter()
                .chain(sizes)
        });
        let text = format!(
            "{}\n\n{}, with a context of {} tokens and passes of {}",
            table(
                &["device", "layers", "weights", "to work in", "available"],
                rows
            ),
            if plan.spread {
                "one copy across the devices"
            } else {
                "a whole copy on each device"
            },
            plan.context.unwrap_or(most),
            plan.pass_tokens
        );
        let mut result = json!(plan);
        result["weight_bytes"] = json!(model.outer_weights + model.weights(0..model.layer_count()));
        output.show(&result, text)
    }

    /// The model's needs, and its own context.
    fn footprint(&self) -> Result<(Footprint, usize)> {
        let assign = |config, stored: Option<Precision>| {
            self.weights
                .or(stored)
                .map(|precision| precision.assign(config))
                .transpose()
                .map_err(|reason| anyhow!(reason))
        };
        let Some((path, _)) = config_alone(&self.model, &self.overrides)? else {
            let package = self.overrides.open(&self.model)?;
            return Ok((
                package.footprint(&assign(package.checkpoint.config(), None)?.unwrap_or_default()),
                package.prompter.context(),
            ));
        };
        let source = FolderConfig::open(&path)?;
        let tower = VisionConfig::of_folder(&source)
            .and_then(Result::ok)
            .filter(|_| !self.overrides.text_only);
        let stored = |shape: &[usize]| {
            source
                .encoding()
                .byte_len(shape.iter().product())
                .unwrap_or(0)
        };
        let tower_bytes = tower
            .iter()
            .flat_map(VisionConfig::plan)
            .map(|spec| stored(&spec.shape))
            .sum();
        let is_fp8 = !source.json["quantization_config"].is_null();
        let assignment = assign(
            &source.model,
            is_fp8.then_some(Precision::Fp8(Scaling::Channel)),
        )?
        .unwrap_or_default();
        let contract = Contract::open(
            self.overrides
                .contract
                .as_deref()
                .unwrap_or(Package::usual_contract(source.model.architecture)),
        )?;
        Ok((
            Footprint::new(&source.model, tower_bytes, &assignment, |spec| {
                stored(&spec.shape)
            }),
            source
                .model
                .max_position_embeddings
                .min(contract.context.unwrap_or(usize::MAX)),
        ))
    }
}
