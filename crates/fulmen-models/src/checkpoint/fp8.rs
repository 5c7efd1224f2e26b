//! FP8 checkpoints: compressed-tensors' `float-quantized` format, and the fine-grained `fp8` one.

use fulmen_formats::{Encoding, Matrix, Scales, StoredTensor};
use indexmap::IndexMap;
use serde_json::Value;

/// Despite its name, the second multiplies too.
const WEIGHT_SCALES: [&str; 2] = ["_scale", "_scale_inv"];
/// For engines that round activations or cached keys. Fulmen does not.
const ACTIVATION_SCALES: [&str; 6] = [
    ".input_scale",
    ".output_scale",
    ".activation_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
];

/// What `quantization_config` says about the scales.
#[derive(Clone, Debug, Default)]
pub struct Fp8Layout {
    /// Each block size that it names.
    blocks: Vec<[usize; 2]>,
}

impl Fp8Layout {
    /// Refuses every other kind of quantization by name.
    pub fn read(settings: &Value) -> Result<Self, String> {
        let refuse = |what: String| {
            Err(format!(
                "quantization_config has {what}; use the unquantized checkpoint, an FP8 one or a GGUF file"
            ))
        };
        let sizes = match settings["quant_method"].as_str() {
            _ if settings.is_null() => Vec::new(),
            Some("fp8") => vec![&settings["weight_block_size"]],
            Some("compressed-tensors") => {
                if settings["transform_config"]
                    .as_object()
                    .is_some_and(|transforms| !transforms.is_empty())
                {
                    return refuse("a transform_config".into());
                }
                let groups = settings["config_groups"]
                    .as_object()
                    .into_iter()
                    .flat_map(|groups| groups.values());
                let schemes = Vec::from_iter(
                    groups
                        .map(|group| &group["weights"])
                        .filter(|scheme| !scheme.is_null()),
                );
                let is_fp8 =
                    |scheme: &&&Value| scheme["type"] == "float" && scheme["num_bits"] == 8;
                if let Some(other) = schemes.iter().find(|scheme| !is_fp8(scheme)) {
                    return refuse(format!(
                        "{}-bit {} weights",
                        other["num_bits"], other["type"]
                    ));
                }
                schemes
                    .into_iter()
                    .map(|scheme| &scheme["block_structure"])
                    .collect()
            }
            _ => return refuse(format!("the quant_method {}", settings["quant_method"])),
        };
        Ok(Self {
            blocks: sizes
                .into_iter()
                .filter_map(|size| serde_json::from_value(size.clone()).ok())
                .collect(),
        })
    }

    /// Removes the scales from `stored`, which holds every file's tensors, and returns the weights that they scale.
    pub fn take_scales(
        &self,
        stored: &mut IndexMap<String, StoredTensor>,
    ) -> Result<IndexMap<String, Matrix>, String> {
        let mut weights = stored.clone();
        weights.retain(|_, tensor| tensor.encoding() == Encoding::F8_E4M3);
        let mut scaled = IndexMap::new();
        for (name, codes) in weights {
            let found = WEIGHT_SCALES
                .iter()
                .find_map(|suffix| stored.swap_remove(&format!("{name}{suffix}")));
            let scales = found
                .ok_or_else(|| format!("tensor {name} is FP8, and {name}_scale is missing"))?;
            let scales = self.scales(&name, codes.shape(), scales)?;
            scaled.insert(name, Matrix::scaled(codes, scales));
        }
        stored.retain(|name, _| {
            scaled.is_empty() || !ACTIVATION_SCALES.iter().any(|end| name.ends_with(end))
        });
        Ok(scaled)
    }

    fn scales(&self, name: &str, shape: &[usize], scales: StoredTensor) -> Result<Scales, String> {
        let misfit = format!(
            "tensor {name} is {shape:?} and its scales {:?}, which is not one for the tensor, each row, or each block of quantization_config",
            scales.shape()
        );
        let &[rows @ (1..), columns @ (1..)] = shape else {
            return Err(misfit);
        };
        let counts = match *scales.shape() {
            [] => [1, 1],
            [count] => [count, 1],
            [down, across] => [down, across],
            _ => return Err(misfit),
        };
        let mut tiles = [[rows, columns], [1, columns]]
            .into_iter()
            .chain(self.blocks.iter().copied());
        let tile = tiles.find(|tile| {
            !tile.contains(&0) && [rows.div_ceil(tile[0]), columns.div_ceil(tile[1])] == counts
        });
        let values = Matrix::from(scales).to_f32();
        if let Some(value) = values.iter().find(|value| !value.is_finite()) {
            return Err(format!(
                "the scales of tensor {name} hold {value}; the model's weights are damaged"
            ));
        }
        tile.and_then(|tile| Scales::new(values, tile, [rows, columns]))
            .ok_or(misfit)
    }
}
