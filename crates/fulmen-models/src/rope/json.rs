//! Reads a [`Rope`] from `config.json`, as transformers does.

use std::f64::consts::TAU;

use super::{Rope, RopeScaling, Yarn};
use crate::config_error::ConfigError;
use crate::keys::ConfigSection;

const PARTIAL_FACTOR_KEY: &str = "partial_rotary_factor";
const ORIGINAL_CONTEXT_KEY: &str = "original_max_position_embeddings";

/// The values of `rope_type` that Fulmen runs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RopeType {
    Default,
    Linear,
    Yarn,
    Llama3,
    /// Gemma 4's, which has the frequencies of the whole head, but rotates only the first pairs.
    Proportional,
}

impl RopeType {
    fn name(self) -> &'static str {
        match self {
            Self::Default => "default",
            Self::Linear => "linear",
            Self::Yarn => "yarn",
            Self::Llama3 => "llama3",
            Self::Proportional => "proportional",
        }
    }
}

/// What an architecture's RoPE can be, and what it is where the config does not say.
#[derive(Clone, Copy)]
pub(crate) struct RopeRules {
    pub types: &'static [RopeType],
    pub head_dim: usize,
    pub max_position_embeddings: usize,
    /// The default `partial_rotary_factor`, or `None` if RoPE always spans a whole head.
    pub partial_rotary_factor: Option<f64>,
    /// The default `mrope_section`, or `None` if a token has only one position.
    pub sections: Option<[usize; 3]>,
}

impl RopeRules {
    /// Reads the RoPE that all layers of a text model share. Older configs have `rope_theta` and
    /// `rope_scaling` where newer ones have `rope_parameters`.
    pub fn read_shared(mut self, config: &ConfigSection) -> Result<Rope, ConfigError> {
        let theta = config.optional("rope_theta")?;
        let theta = Some(theta.unwrap_or(Rope::DEFAULT_THETA));
        self.partial_rotary_factor = self.read_partial_factor(config)?;

        let new_keys = config.section("rope_parameters")?;
        let old_keys = config.section("rope_scaling")?;
        let from_new_keys = self.read(&new_keys, theta)?;
        if old_keys.is_empty() {
            return Ok(from_new_keys);
        }
        // transformers lets `rope_scaling` replace all of `rope_parameters`, and llama.cpp's
        // converter prefers the latter. So the two may differ only in that `rope_scaling` scales.
        let rope = self.read(&old_keys, theta)?;
        let unscaled = Rope {
            sections: rope.sections,
            ..Rope::new(rope.theta.into(), rope.dims)
        };
        if !new_keys.is_empty() && from_new_keys != rope && from_new_keys != unscaled {
            return Err(ConfigError::TwoRopeSections);
        }
        Ok(rope)
    }

    /// Reads one object of RoPE keys. Without a `default_theta`, it must have a `rope_theta`.
    pub fn read(
        &self,
        keys: &ConfigSection,
        default_theta: Option<f64>,
    ) -> Result<Rope, ConfigError> {
        let theta = match default_theta {
            Some(default) => keys.optional("rope_theta")?.unwrap_or(default),
            None => keys.get("rope_theta")?,
        };
        let rope_type = self.read_type(keys)?;
        let mut rope = Rope::new(theta, self.head_dim);
        if rope_type != RopeType::Proportional
            && let Some(share) = self.read_partial_factor(keys)?
        {
            rope.dims = (self.head_dim as f64 * share) as usize;
        }
        if let Some(default) = self.sections {
            keys.require("mrope_interleaved", true)?;
            rope.sections = Some(keys.optional("mrope_section")?.unwrap_or(default));
        }

        match rope_type {
            RopeType::Default => {}
            RopeType::Linear => rope.scaling = RopeScaling::linear(keys.get("factor")?),
            RopeType::Yarn => self.read_yarn(keys, &mut rope)?,
            RopeType::Llama3 => rope.divisors = self.read_llama3_divisors(keys, &rope)?,
            RopeType::Proportional => {
                rope.divisors = self.read_proportional_divisors(keys)?;
                rope.scaling = RopeScaling::linear(keys.optional("factor")?.unwrap_or(1.0));
            }
        }
        Ok(rope)
    }

    fn read_type(&self, keys: &ConfigSection) -> Result<RopeType, ConfigError> {
        // `type` is the older name, and counts only where the newer one is absent.
        keys.skip(&["type"]);
        let key = if keys.value("rope_type").is_null() {
            "type"
        } else {
            "rope_type"
        };
        keys.require_one_of(key, self.types.iter().map(|known| known.name()))?;
        let name = keys.value(key);
        let found = self.types.iter().find(|known| *name == known.name());
        Ok(found.copied().unwrap_or(RopeType::Default))
    }

    /// Where RoPE always spans a whole head, transformers ignores another factor and vLLM applies
    /// it. There is then no telling which was meant.
    fn read_partial_factor(&self, keys: &ConfigSection) -> Result<Option<f64>, ConfigError> {
        let Some(default) = self.partial_rotary_factor else {
            keys.require(PARTIAL_FACTOR_KEY, 1.0)?;
            return Ok(None);
        };
        Ok(Some(keys.optional(PARTIAL_FACTOR_KEY)?.unwrap_or(default)))
    }

    fn read_original_context(&self, keys: &ConfigSection) -> Result<usize, ConfigError> {
        let context = keys.optional(ORIGINAL_CONTEXT_KEY)?;
        Ok(context.unwrap_or(self.max_position_embeddings))
    }

    fn read_yarn(&self, keys: &ConfigSection, rope: &mut Rope) -> Result<(), ConfigError> {
        // To transformers, a 0 in one of these keys is the same as no value.
        let nonzero = |key: &str| -> Result<Option<f32>, ConfigError> {
            Ok(keys.optional::<f32>(key)?.filter(|&value| value != 0.0))
        };
        let original_context = self.read_original_context(keys)?;
        let context_ratio = self.max_position_embeddings as f32 / original_context as f32;
        let yarn = Yarn {
            factor: keys.optional("factor")?.unwrap_or(context_ratio),
            original_context,
            beta_fast: nonzero("beta_fast")?.unwrap_or(Yarn::DEFAULT_BETA_FAST),
            beta_slow: nonzero("beta_slow")?.unwrap_or(Yarn::DEFAULT_BETA_SLOW),
            truncate: keys.is_true_or_absent("truncate")?,
        };
        let default_magnitude = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
            (Some(mscale), Some(all_dim)) => yarn.magnitude(mscale) / yarn.magnitude(all_dim),
            _ => yarn.magnitude(1.0),
        };
        // This only records that the model was trained at the longer context.
        keys.skip(&["finetuned"]);
        rope.scaling = RopeScaling::Yarn(yarn);
        rope.magnitude = keys
            .optional("attention_factor")?
            .unwrap_or(default_magnitude);
        Ok(())
    }

    /// A pair that makes fewer than `low_freq_factor` rotations within the original context is
    /// divided by `factor`. A pair that makes more than `high_freq_factor` is left alone, and the
    /// pairs in between are interpolated.
    fn read_llama3_divisors(
        &self,
        keys: &ConfigSection,
        rope: &Rope,
    ) -> Result<Vec<f32>, ConfigError> {
        let factor: f64 = keys.get("factor")?;
        let low: f64 = keys.get("low_freq_factor")?;
        let high: f64 = keys.get("high_freq_factor")?;
        let original_context = self.read_original_context(keys)? as f64;
        let mut divisors = Vec::new();
        for frequency in rope.frequencies() {
            let rotations = original_context * f64::from(frequency) / TAU;
            let smooth = ((rotations - low) / (high - low)).clamp(0.0, 1.0);
            divisors.push((1.0 / ((1.0 - smooth) / factor + smooth)) as f32);
        }
        Ok(divisors)
    }

    fn read_proportional_divisors(&self, keys: &ConfigSection) -> Result<Vec<f32>, ConfigError> {
        let share: f64 = keys.optional(PARTIAL_FACTOR_KEY)?.unwrap_or(1.0);
        let rotated_pairs = (share * self.head_dim as f64 / 2.0) as usize;
        let mut divisors = vec![Rope::UNROTATED_DIVISOR; self.head_dim / 2];
        let Some(rotated) = divisors.get_mut(..rotated_pairs) else {
            return Err(ConfigError::UnpairedRopeDims {
                dims: rotated_pairs.saturating_mul(2),
                head_dim: self.head_dim,
            });
        };
        rotated.fill(1.0);
        Ok(divisors)
    }
}
