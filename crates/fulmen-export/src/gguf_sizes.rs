//! The size of a model's GGUF file for any choice of tensor types, and the groups of matrices for
//! which `auto` chooses a type.
//!
//! The format `auto:SIZE` chooses each matrix's type by measurement, to fit a file size. A *mix*,
//! such as `Q4_K_M`, is llama.cpp's rule for which quantization type each matrix gets. A *row* here
//! is a row of a weight matrix.

use fulmen_formats::gguf::{self, Metadata};
use fulmen_formats::{Encoding, TensorHeader};
use fulmen_models::{Assignment, GgufMix, MatrixStorage, ModelConfig, Precision, TensorSpec};
use indexmap::IndexMap;

use crate::error::ExportError;
use crate::gguf::{data_len, headers};
use crate::target::SizeBudget;

/// The layers are divided into this many ranges, each of which has its own groups.
const LAYER_RANGES: usize = 6;
/// Kinds of matrices that work as a pair, and so are in one group.
const PAIRED_KINDS: [[&str; 2]; 3] = [
    ["attn_q", "attn_k"],
    ["ffn_gate", "ffn_up"],
    ["ssm_alpha", "ssm_beta"],
];
/// The types among which `auto` chooses.
const CANDIDATE_TYPES: [Encoding; 11] = [
    Encoding::Q8_0,
    Encoding::Q6_K,
    Encoding::Q5_1,
    Encoding::Q5_0,
    Encoding::Q5_K,
    Encoding::Q4_K,
    Encoding::IQ4_NL,
    Encoding::IQ3_S,
    Encoding::IQ3_XXS,
    Encoding::IQ2_S,
    Encoding::BF16,
];
/// The K-quants, such as `Q4_K`, store blocks of 256 values. These types replace them if a row's
/// length is no multiple of 256.
const K_QUANT_FALLBACKS: [Encoding; 3] = [Encoding::IQ4_NL, Encoding::Q5_0, Encoding::Q5_1];
/// A number of values that every type's block size divides.
const COMMON_BLOCK_VALUES: usize = 256;

/// Matrices of one kind in one range of layers, which all get the same type.
pub struct MatrixGroup {
    /// A name such as `blk.0-5.attn_q+attn_k`.
    pub name: String,
    /// The types whose blocks divide the group's rows, from the smallest to `BF16`.
    pub types: Vec<Encoding>,
    specs: Vec<TensorSpec>,
}

impl MatrixGroup {
    fn new(kinds: String, specs: Vec<TensorSpec>) -> Self {
        let first_layer = specs[0].layer();
        let last_layer = specs[specs.len() - 1].layer();
        let name = match (first_layer, last_layer) {
            (Some(first), Some(last)) if first < last => format!("blk.{first}-{last}.{kinds}"),
            (Some(only), _) => format!("blk.{only}.{kinds}"),
            _ => kinds,
        };
        let divides_rows = |encoding: &Encoding| {
            specs
                .iter()
                .all(|spec| spec.shape[1].is_multiple_of(encoding.block_values()))
        };
        let mut types: Vec<Encoding> = CANDIDATE_TYPES.into_iter().filter(divides_rows).collect();
        // Wherever the K-quants can be used, they are better than their fallbacks.
        if types.contains(&Encoding::Q4_K) {
            types.retain(|encoding| !K_QUANT_FALLBACKS.contains(encoding));
        }
        types.sort_by_key(|encoding| encoding.byte_len(COMMON_BLOCK_VALUES));
        Self { name, types, specs }
    }

    /// The number of weights in the group.
    pub fn weight_count(&self) -> usize {
        self.specs
            .iter()
            .map(|spec| spec.shape[0] * spec.shape[1])
            .sum()
    }

    /// The group's size in the file if it has the type `encoding`.
    pub fn bytes(&self, encoding: Encoding) -> u64 {
        let mut bytes = 0;
        for spec in &self.specs {
            let header = TensorHeader {
                name: String::new(),
                encoding,
                shape: spec.shape.clone(),
            };
            bytes += gguf::data_len(&header) as u64;
        }
        bytes
    }

    /// Assigns `encoding` to each matrix of the group.
    pub fn assign(&self, encoding: Encoding) -> Assignment {
        self.specs
            .iter()
            .map(|spec| (spec.name.clone(), MatrixStorage::Plain(encoding)))
            .collect()
    }

    /// The quantized types just below and just above `bytes_per_weight`, or the two at that end of
    /// the range. There are fewer if the group has fewer.
    pub fn types_around(&self, bytes_per_weight: f64) -> Vec<Encoding> {
        // The last type is `BF16`, which is not quantized.
        let quantized = &self.types[..self.types.len() - 1];
        let group_budget = bytes_per_weight * self.weight_count() as f64;
        let first_above =
            quantized.partition_point(|&encoding| self.bytes(encoding) as f64 <= group_budget);
        let start = first_above
            .saturating_sub(1)
            .min(quantized.len().saturating_sub(2));
        quantized[start..].iter().take(2).copied().collect()
    }
}

fn group_matrices(config: &ModelConfig) -> Vec<MatrixGroup> {
    let mut members: IndexMap<(Option<usize>, String), Vec<TensorSpec>> = IndexMap::new();
    for spec in config.plan().into_iter().filter(TensorSpec::is_matrix) {
        let kinds = match PAIRED_KINDS.iter().find(|pair| pair.contains(&spec.kind())) {
            Some(pair) => pair.join("+"),
            None => spec.kind().into(),
        };
        let layer_range = spec
            .layer()
            .map(|layer| layer * LAYER_RANGES / config.layer_count());
        members.entry((layer_range, kinds)).or_default().push(spec);
    }
    members
        .into_iter()
        .map(|((_, kinds), specs)| MatrixGroup::new(kinds, specs))
        .collect()
}

/// Computes the sizes of one model's GGUF files.
pub struct GgufSizes<'a> {
    config: &'a ModelConfig,
    header_bytes: u64,
    /// The part of a file that no choice of types changes: the header, and all but the matrices.
    pub fixed_bytes: u64,
    pub groups: Vec<MatrixGroup>,
}

impl<'a> GgufSizes<'a> {
    /// `missing_key_bytes` is the size of any keys that the file will have and `metadata` lacks.
    pub fn new(config: &'a ModelConfig, metadata: &Metadata, missing_key_bytes: u64) -> Self {
        let groups = group_matrices(config);
        let f32_headers = headers(config, &Assignment::new());
        let header_bytes = gguf::header_len(metadata, &f32_headers) as u64 + missing_key_bytes;
        let f32_matrix_bytes: u64 = groups.iter().map(|group| group.bytes(Encoding::F32)).sum();
        let fixed_bytes = header_bytes + data_len(&f32_headers) - f32_matrix_bytes;
        Self {
            config,
            header_bytes,
            fixed_bytes,
            groups,
        }
    }

    /// The types that a standard mix gives this model's matrices.
    pub fn assign(&self, mix: GgufMix) -> Assignment {
        Precision::Gguf(mix)
            .assign(self.config)
            .expect("a mix assigns every matrix")
    }

    /// The size of the file with these types.
    pub fn file_bytes(&self, assignment: &Assignment) -> u64 {
        self.header_bytes + data_len(&headers(self.config, assignment))
    }

    /// The largest standard mix, other than `F32`, whose file has at most `budget_bytes`.
    pub fn largest_mix_within(&self, budget_bytes: u64) -> Option<GgufMix> {
        GgufMix::ALL
            .into_iter()
            .filter(|mix| *mix != GgufMix::F32)
            .map(|mix| (mix, self.file_bytes(&self.assign(mix))))
            .filter(|(_, bytes)| *bytes <= budget_bytes)
            .max_by_key(|(_, bytes)| *bytes)
            .map(|(mix, _)| mix)
    }

    /// Converts `budget` to bytes. Fails if even the smallest types exceed it.
    pub fn budget_bytes(&self, budget: &SizeBudget) -> Result<u64, ExportError> {
        let budget_bytes = match budget {
            SizeBudget::Bytes { count, .. } => *count,
            SizeBudget::SameAs(mix) => self.file_bytes(&self.assign(*mix)),
        };
        let smallest_matrix_bytes: u64 = self
            .groups
            .iter()
            .map(|group| group.bytes(group.types[0]))
            .sum();
        let smallest_bytes = self.fixed_bytes + smallest_matrix_bytes;
        if budget_bytes < smallest_bytes {
            return Err(ExportError::BudgetTooSmall {
                budget_bytes,
                smallest_bytes,
            });
        }
        Ok(budget_bytes)
    }
}
