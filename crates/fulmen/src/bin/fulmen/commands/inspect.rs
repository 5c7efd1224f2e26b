use std::collections::BTreeMap;

use anyhow::Result;
use fulmen_decision::Temperatures;
use fulmen_formats::text;
use serde_json::json;

use crate::model_args::{MODEL_HELP, OverrideArgs};
use crate::output::{Output, notice, table};

#[derive(clap::Args)]
pub struct Args {
    #[arg(help = MODEL_HELP)]
    model: String,
    #[command(flatten)]
    overrides: OverrideArgs,
}

impl Args {
    pub fn run(self, output: Output) -> Result<()> {
        let package = self.overrides.open(&self.model)?;
        let (checkpoint, decision) = (&package.checkpoint, &package.decision);
        let (config, contract) = (checkpoint.config(), &decision.contract);
        let (mut parameters, mut bytes, mut encodings) = (0, 0, BTreeMap::new());
        for (spec, matrix) in checkpoint.tensors() {
            parameters += spec.shape.iter().product::<usize>();
            bytes += matrix.byte_len() as u64;
            *encodings
                .entry(matrix.stored().encoding().to_string())
                .or_insert(0) += 1;
        }
        let adapter = package
            .adapter
            .as_ref()
            .map(|(adapter, _)| (&adapter.config, adapter.pairs.len()));
        let notices = package.answering_notices();
        notices.iter().for_each(notice);

        let mmproj = package
            .vision
            .as_ref()
            .and_then(|tower| Some(tower.file.as_ref()?.to_string_lossy()));
        let images = match package.prompter.sizing() {
            Ok(sizing) => format!(
                "up to {} tokens each; boxes are {}",
                sizing.tokens(),
                if package.finds_boxes() { "on" } else { "off" }
            ),
            Err(reason) => format!("none, as {reason}"),
        };
        let result = json!({
            "name": decision.name,
            "path": package.base.path.to_string_lossy(),
            "architecture": config.architecture.to_string(),
            "layers": config.layer_count(),
            "hidden_size": config.hidden_size,
            "vocab_size": config.vocab_size,
            "parameters": parameters,
            "weight_bytes": bytes,
            "tensors": encodings,
            "tensors_set_aside": checkpoint.set_aside(),
            "adapter": adapter.map(|(config, modules)| json!({"rank": config.rank, "alpha": config.alpha, "modules": modules})),
            "image_tokens": package.prompter.sizing().ok().map(|sizing| sizing.tokens()),
            "mmproj": mmproj,
            "context": package.prompter.context(),
            "attention_mode": decision.attention_mode,
            "calibration": decision.calibration,
            "contract": contract,
            "made_from": decision.made_from,
            "notices": notices,
        });
        let encodings = Vec::from_iter(
            encodings
                .iter()
                .map(|(encoding, count)| format!("{count} {encoding}")),
        )
        .join(", ");
        let calibration = package.calibration();
        let rows = [
            ("name", Some(decision.name.clone())),
            ("weights", Some(package.base.path.display().to_string())),
            (
                "architecture",
                Some(format!(
                    "{}, {} layers of width {}",
                    config.architecture,
                    config.layer_count(),
                    config.hidden_size
                )),
            ),
            (
                "parameters",
                Some(format!("{parameters} in {}", text::size(bytes))),
            ),
            (
                "tensors",
                Some(format!("{encodings}; {} set aside", checkpoint.set_aside())),
            ),
            (
                "adapter",
                adapter.map(|(lora, modules)| {
                    format!(
                        "rank {}, alpha {}, on {modules} modules",
                        lora.rank, lora.alpha
                    )
                }),
            ),
            (
                "contract",
                Some(format!(
                    "{}, up to {} options",
                    contract.name,
                    contract.labels.len()
                )),
            ),
            (
                "context",
                Some(format!("{} tokens", package.prompter.context())),
            ),
            ("images", Some(images)),
            ("mmproj", mmproj.map(String::from)),
            ("one-way", Some(describe(&calibration.causal))),
            ("two-way", calibration.bidirectional.as_ref().map(describe)),
        ];
        output.show(
            &result,
            table(
                &[],
                rows.into_iter()
                    .filter_map(|(name, text)| Some([name.into(), text?])),
            ),
        )
    }
}

fn describe(
    Temperatures {
        choice,
        noul,
        score,
        image,
        noul_floor,
        bands,
    }: &Temperatures,
) -> String {
    let bands = if bands.is_empty() {
        ""
    } else {
        ", with bands by option count"
    };
    let image = image.map_or(String::new(), |image| format!(", image {image:.3}"));
    format!(
        "temperatures choice {choice:.3}, noul {noul:.3}, score {score:.3}{image}{bands}; yes/no floor {noul_floor}"
    )
}
