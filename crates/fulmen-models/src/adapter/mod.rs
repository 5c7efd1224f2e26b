//! A LoRA adapter in PEFT's folder format, and what it changes in its base model.

mod config;
mod error;
mod names;
mod options;
mod patterns;
mod reading;
mod token_matrices;
mod writing;

use std::collections::BTreeMap;

use fulmen_formats::{Encoding, sha256};

pub use config::AdapterConfig;
use token_matrices::TokenMatrices;

use crate::checkpoint::{Checkpoint, text_name};
use crate::lora::LoraPair;
use crate::tensor_spec::{EMBEDDING, HEAD};

/// A LoRA adapter in host memory.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// The content of `adapter_config.json`.
    pub config: AdapterConfig,
    /// The LoRA branches. A module of the text model is keyed by its name within the text model,
    /// and any other module by its full name.
    pub pairs: BTreeMap<String, LoraPair>,
    /// The alpha of each branch that `alpha_pattern` matches, by its key in `pairs`.
    alphas: BTreeMap<String, f32>,
    token_matrices: TokenMatrices,
}

impl Adapter {
    /// The name of the weights file inside an adapter folder.
    pub const WEIGHTS: &str = "adapter_model.safetensors";
    /// The head's key in `pairs`. A head with a LoRA branch is no longer tied to the embedding.
    pub const HEAD: &str = names::HEAD_MODULE;

    /// An adapter for `base` that has no branches yet.
    pub fn new(config: AdapterConfig, base: &Checkpoint) -> Self {
        Self {
            config,
            pairs: BTreeMap::new(),
            alphas: BTreeMap::new(),
            token_matrices: TokenMatrices::unchanged(base),
        }
    }

    /// Gives the base model any embedding and head that the adapter holds whole. Unties the head if
    /// the adapter makes it differ from the embedding.
    pub fn prepare_base(&self, base: &mut Checkpoint) {
        let own = &self.token_matrices;
        let separates = own.are_separated && self.replaces_token_matrices();
        if separates || self.pair(Self::HEAD).is_some() {
            base.untie_head();
        }
        if let Some(embedding) = &own.embedding {
            base.replace_for_export(EMBEDDING, embedding);
        }
        if let Some(head) = &own.head
            && !base.config().tie_word_embeddings
        {
            base.replace_for_export(HEAD, head);
        }
    }

    /// Whether the adapter holds a whole embedding or head that differs from its base model's.
    pub fn replaces_token_matrices(&self) -> bool {
        self.token_matrices.embedding.is_some() || self.token_matrices.head.is_some()
    }

    /// The LoRA branch of a module, which is named with or without the text model's prefix.
    pub fn pair(&self, module: &str) -> Option<&LoraPair> {
        self.pairs.get(pair_key(module))
    }

    /// A module's LoRA branch, with the factor on its output.
    pub(crate) fn scaled_pair(&self, module: &str) -> Option<(&LoraPair, f32)> {
        let pair = self.pair(module)?;
        let alpha = self.alphas.get(pair_key(module));
        let alpha = alpha.copied().unwrap_or(self.config.alpha);
        Some((pair, self.config.scale_for(pair.rank(), alpha)))
    }

    /// How many branches have another rank or alpha than the config's own.
    pub fn patterned_count(&self) -> usize {
        self.pairs
            .iter()
            .filter(|(module, pair)| {
                let alpha = self.alphas.get(*module).unwrap_or(&self.config.alpha);
                pair.rank() != self.config.rank || *alpha != self.config.alpha
            })
            .count()
    }

    /// Whether the adapter has a LoRA branch for the weight called `name`.
    pub fn changes(&self, name: &str) -> bool {
        self.pair_for_weight(name).is_some()
    }

    /// Adds the adapter's change to `values`, which holds the given rows of the weight `name`.
    pub fn merge_into(&self, name: &str, rows: &[usize], values: &mut [f32]) {
        if let Some((pair, scale)) = self.pair_for_weight(name) {
            pair.merge_into(scale, rows, values);
        }
    }

    /// The seed for rounding the weight `name` stochastically, if the adapter changes that weight.
    ///
    /// The seed follows from the branch's values. With one seed for all adapters, a model that is
    /// trained and merged again and again would get every rounding error in the same few weights.
    pub(crate) fn rounding_seed(&self, name: &str) -> Option<u64> {
        let (pair, _) = self.pair_for_weight(name)?;
        let values: Vec<f32> = pair.up.iter().copied().collect();
        let hash = sha256(Encoding::F32.encode(&values));
        Some(u64::from_str_radix(&hash[..16], 16).expect("a hash is hexadecimal"))
    }

    fn pair_for_weight(&self, name: &str) -> Option<(&LoraPair, f32)> {
        self.scaled_pair(name.strip_suffix(".weight")?)
    }
}

/// A module's key in [`Adapter::pairs`].
fn pair_key(module: &str) -> &str {
    text_name(module).unwrap_or(module)
}
