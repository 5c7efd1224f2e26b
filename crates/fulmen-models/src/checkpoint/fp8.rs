//! FP8 checkpoints: compressed-tensors' `float-quantized` format, and the fine-grained `fp8` one.

use fulmen_formats::{Encoding, Matrix, Scales, StoredTensor};
use indexmap::IndexMap;

use super::quantization_config::{UnsupportedQuantization, read_block_sizes};
use crate::keys::ConfigSection;

/// What follows a weight's name in the name of its scales. In spite of its name, `_scale_inv` also
/// holds factors to multiply by.
const WEIGHT_SCALE_SUFFIXES: [&str; 2] = ["_scale", "_scale_inv"];
/// The scales for engines that quantize activations or the KV cache. Fulmen ignores them.
const ACTIVATION_SCALE_SUFFIXES: [&str; 6] = [
    ".input_scale",
    ".output_scale",
    ".activation_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
];

/// What is wrong with the scales of an FP8 weight.
#[derive(Debug, thiserror::Error)]
pub(super) enum Fp8ScaleError {
    #[error("tensor {name} is FP8, and {name}_scale is missing")]
    Missing { name: String },
    #[error(
        "tensor {name} is {weight_shape:?} and its scales {scale_shape:?}, which is not one for \
         the tensor, each row, or each block of quantization_config"
    )]
    WrongShape {
        name: String,
        weight_shape: Vec<usize>,
        scale_shape: Vec<usize>,
    },
    #[error("the scales of tensor {name} hold {value}; the model's weights are damaged")]
    NotFinite { name: String, value: f32 },
}

/// What `quantization_config` says about the scales.
#[derive(Clone, Debug, Default)]
pub(super) struct Fp8Layout {
    /// The `[rows, columns]` of each block size that the config names.
    block_sizes: Vec<[usize; 2]>,
}

impl Fp8Layout {
    /// Reads the `quantization_config` of a `config.json`. An unquantized checkpoint has none.
    pub fn read(root: &ConfigSection) -> Result<Self, UnsupportedQuantization> {
        let block_sizes = read_block_sizes(&root.section("quantization_config")?)?;
        Ok(Self { block_sizes })
    }

    /// Removes the scales from `stored`, which holds the tensors of all shards. Returns each FP8
    /// weight, joined with its scales.
    pub fn take_scales(
        &self,
        stored: &mut IndexMap<String, StoredTensor>,
    ) -> Result<IndexMap<String, Matrix>, Fp8ScaleError> {
        let mut fp8_tensors = stored.clone();
        fp8_tensors.retain(|_, tensor| tensor.encoding() == Encoding::F8_E4M3);

        let mut weights = IndexMap::new();
        for (name, codes) in fp8_tensors {
            let scale_tensor = WEIGHT_SCALE_SUFFIXES
                .iter()
                .find_map(|suffix| stored.swap_remove(&format!("{name}{suffix}")));
            let Some(scale_tensor) = scale_tensor else {
                return Err(Fp8ScaleError::Missing { name });
            };
            let scales = self.read_scales(&name, codes.shape(), scale_tensor)?;
            weights.insert(name, Matrix::scaled(codes, scales));
        }
        if !weights.is_empty() {
            stored.retain(|name, _| {
                !ACTIVATION_SCALE_SUFFIXES
                    .iter()
                    .any(|suffix| name.ends_with(suffix))
            });
        }
        Ok(weights)
    }

    /// Checks a weight's scales, and infers from their shape which tile of the weight each covers.
    fn read_scales(
        &self,
        name: &str,
        weight_shape: &[usize],
        scale_tensor: StoredTensor,
    ) -> Result<Scales, Fp8ScaleError> {
        let wrong_shape = Fp8ScaleError::WrongShape {
            name: name.into(),
            weight_shape: weight_shape.into(),
            scale_shape: scale_tensor.shape().into(),
        };
        let &[rows @ (1..), columns @ (1..)] = weight_shape else {
            return Err(wrong_shape);
        };
        let scale_grid = match *scale_tensor.shape() {
            [] => [1, 1],
            [count] => [count, 1],
            [grid_rows, grid_columns] => [grid_rows, grid_columns],
            _ => return Err(wrong_shape),
        };
        let values = Matrix::from(scale_tensor).to_f32();
        if let Some(&value) = values.iter().find(|value| !value.is_finite()) {
            return Err(Fp8ScaleError::NotFinite {
                name: name.into(),
                value,
            });
        }

        let per_tensor = [rows, columns];
        let per_row = [1, columns];
        let mut candidates = vec![per_tensor, per_row];
        candidates.extend_from_slice(&self.block_sizes);
        let tile = candidates.into_iter().find(|&[tile_rows, tile_columns]| {
            tile_rows > 0
                && tile_columns > 0
                && [rows.div_ceil(tile_rows), columns.div_ceil(tile_columns)] == scale_grid
        });
        tile.and_then(|tile| Scales::new(values, tile, [rows, columns]))
            .ok_or(wrong_shape)
    }
}
