//! The groups of matrices that share a type, and the sizes that their types lead to.

use fulmen_formats::gguf::{self, Metadata};
use fulmen_formats::{Encoding, TensorHeader, text};
use fulmen_models::{Assignment, Mix, ModelConfig, Precision, Storage, TensorSpec};
use indexmap::IndexMap;

use crate::target::Budget;
use crate::{ExportError, gguf as file};

/// The layers are divided into this many bands of depth.
const BANDS: usize = 6;
/// Matrices that work as a pair are measured as one.
const PAIRS: [[&str; 2]; 3] = [
    ["attn_q", "attn_k"],
    ["ffn_gate", "ffn_up"],
    ["ssm_alpha", "ssm_beta"],
];

pub struct Group {
    pub name: String,
    /// The types whose blocks fill its rows, smallest first.
    pub types: Vec<Encoding>,
    specs: Vec<TensorSpec>,
}

impl Group {
    fn new(kinds: String, specs: Vec<TensorSpec>) -> Self {
        let name = match (specs[0].layer(), specs[specs.len() - 1].layer()) {
            (Some(first), Some(last)) if first < last => format!("blk.{first}-{last}.{kinds}"),
            (Some(only), _) => format!("blk.{only}.{kinds}"),
            _ => kinds,
        };
        let fits = |encoding: &Encoding| {
            specs
                .iter()
                .all(|spec| spec.shape[1].is_multiple_of(encoding.block_values()))
        };
        let quantized = Encoding::ALL
            .into_iter()
            .filter(|encoding| encoding.block_values() > 1);
        let mut types = Vec::from_iter(quantized.chain([Encoding::BF16]).filter(fits));
        // The K-quants beat their stand-ins wherever they fit.
        if types.contains(&Encoding::Q4_K) {
            types.retain(|encoding| {
                ![Encoding::IQ4_NL, Encoding::Q5_0, Encoding::Q5_1].contains(encoding)
            });
        }
        types.sort_by_key(|encoding| encoding.byte_len(256));
        Self { name, types, specs }
    }

    pub fn values(&self) -> usize {
        self.specs
            .iter()
            .map(|spec| spec.shape[0] * spec.shape[1])
            .sum()
    }

    pub fn bytes(&self, encoding: Encoding) -> u64 {
        let header = |spec: &TensorSpec| TensorHeader {
            name: String::new(),
            encoding,
            shape: spec.shape.clone(),
        };
        self.specs
            .iter()
            .map(|spec| gguf::data_len(&header(spec)) as u64)
            .sum()
    }

    pub fn assign(&self, encoding: Encoding) -> Assignment {
        self.specs
            .iter()
            .map(|spec| (spec.name.clone(), Storage::Plain(encoding)))
            .collect()
    }

    /// The two quantized types nearest to so many bytes for each value, if there are two.
    pub fn types_around(&self, bytes_per_value: f64) -> Vec<Encoding> {
        let quantized = &self.types[..self.types.len() - 1];
        let within = quantized.partition_point(|&encoding| {
            self.bytes(encoding) as f64 <= bytes_per_value * self.values() as f64
        });
        quantized
            .iter()
            .skip(
                within
                    .saturating_sub(1)
                    .min(quantized.len().saturating_sub(2)),
            )
            .take(2)
            .copied()
            .collect()
    }
}

/// The sizes of one model's GGUF files.
pub struct Sizes<'a> {
    config: &'a ModelConfig,
    header: u64,
    /// The part of a file that no choice of types changes.
    pub fixed: u64,
    pub groups: Vec<Group>,
}

impl<'a> Sizes<'a> {
    /// `other_keys` is the size of any keys that `metadata` lacks.
    pub fn new(config: &'a ModelConfig, metadata: &Metadata, other_keys: u64) -> Self {
        let mut members: IndexMap<_, Vec<TensorSpec>> = IndexMap::new();
        for spec in config.plan().into_iter().filter(TensorSpec::is_matrix) {
            let kinds = PAIRS
                .iter()
                .find(|pair| pair.contains(&spec.kind()))
                .map_or(spec.kind().into(), |pair| pair.join("+"));
            let band = spec
                .layer()
                .map(|layer| layer * BANDS / config.layer_count());
            members.entry((band, kinds)).or_default().push(spec);
        }
        let groups = Vec::from_iter(
            members
                .into_iter()
                .map(|((_, kinds), specs)| Group::new(kinds, specs)),
        );
        let header = gguf::header_len(metadata, &file::headers(config, &Assignment::new())) as u64
            + other_keys;
        let mut sizes = Self {
            config,
            header,
            fixed: 0,
            groups,
        };
        sizes.fixed = sizes.file(&Assignment::new())
            - sizes
                .groups
                .iter()
                .map(|group| group.bytes(Encoding::F32))
                .sum::<u64>();
        sizes
    }

    pub fn assign(&self, mix: Mix) -> Assignment {
        Precision::Gguf(mix)
            .assign(self.config)
            .expect("a mix assigns every matrix")
    }

    pub fn file(&self, assignment: &Assignment) -> u64 {
        self.header
            + file::headers(self.config, assignment)
                .iter()
                .map(gguf::data_len)
                .sum::<usize>() as u64
    }

    pub fn largest_mix_within(&self, bytes: u64) -> Option<Mix> {
        let fitting = Mix::ALL
            .into_iter()
            .map(|mix| (self.file(&self.assign(mix)), mix))
            .filter(|(size, _)| *size <= bytes);
        fitting
            .filter(|(_, mix)| *mix != Mix::F32)
            .max_by_key(|(size, _)| *size)
            .map(|(_, mix)| mix)
    }

    /// The budget in bytes, if any file fits it.
    pub fn check(&self, budget: &Budget) -> Result<u64, ExportError> {
        let bytes = match budget {
            Budget::Bytes { count, .. } => *count,
            Budget::Like(mix) => self.file(&self.assign(*mix)),
        };
        let least = self.fixed
            + self
                .groups
                .iter()
                .map(|group| group.bytes(group.types[0]))
                .sum::<u64>();
        if bytes < least {
            let [asked, needed] = [bytes, least].map(text::size);
            return Err(ExportError::Settings(format!(
                "no file of this model fits {asked}; the smallest is {needed} (auto:{least})"
            )));
        }
        Ok(bytes)
    }
}
