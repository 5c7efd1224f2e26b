//! Reads and writes the `rope.scaling` keys of a GGUF file, as llama.cpp applies them to the layers
//! of full attention.

use super::{Rope, RopeScaling, Yarn};
use crate::config_error::{ConfigError, GgufExportError};
use crate::gguf_keys::{GgufKeyReader, GgufKeyWriter};

const TYPE_KEY: &str = "rope.scaling.type";
const FACTOR_KEY: &str = "rope.scaling.factor";
const ORIGINAL_CONTEXT_KEY: &str = "rope.scaling.original_context_length";

impl Rope {
    /// The GGUF key for a factor on the sines and cosines, on top of YaRN's own.
    pub const GGUF_MAGNITUDE_KEY: &str = "rope.scaling.attn_factor";

    pub fn read_gguf_scaling(&mut self, keys: &GgufKeyReader) -> Result<(), ConfigError> {
        let older_factor: Option<f64> = keys.optional("rope.scale_linear")?;
        let factor = keys.optional(FACTOR_KEY)?.or(older_factor);
        // To llama.cpp, a factor of 0 is the same as none.
        let factor = factor.filter(|&factor| factor != 0.0).unwrap_or(1.0) as f32;
        let original_context: Option<usize> = keys.optional(ORIGINAL_CONTEXT_KEY)?;
        let scaling_type: Option<String> = keys.optional(TYPE_KEY)?;
        self.scaling = match scaling_type.as_deref() {
            Some("none") => RopeScaling::None,
            None | Some("linear") => RopeScaling::linear(factor),
            Some("yarn") => {
                let original_context = match original_context {
                    None | Some(0) => keys.get("context_length")?,
                    Some(tokens) => tokens,
                };
                RopeScaling::Yarn(Yarn::new(factor, original_context))
            }
            Some(other) => {
                return Err(ConfigError::UnsupportedValue {
                    key: keys.name(TYPE_KEY),
                    found: other.into(),
                    supported: ["none", "linear", "yarn"].map(String::from).into(),
                });
            }
        };
        let extra_magnitude: f64 = keys.optional(Self::GGUF_MAGNITUDE_KEY)?.unwrap_or(1.0);
        self.magnitude = self.usual_magnitude() * extra_magnitude as f32;

        // llama.cpp's converter writes these keys, and llama.cpp then ignores them for these
        // architectures. With other values, there is no telling which of the two was meant.
        keys.require(
            "rope.scaling.yarn_beta_fast",
            f64::from(Yarn::DEFAULT_BETA_FAST),
        )?;
        keys.require(
            "rope.scaling.yarn_beta_slow",
            f64::from(Yarn::DEFAULT_BETA_SLOW),
        )?;
        keys.require("rope.scaling.yarn_ext_factor", 1.0)?;
        keys.require("rope.scaling.yarn_truncate", true)?;
        keys.require_absent(
            "rope.scaling.yarn_attn_factor",
            "a YaRN factor that llama.cpp ignores; use the model's safetensors",
        )?;
        keys.skip(&["rope.scaling.finetuned"]);
        Ok(())
    }

    pub fn write_gguf_scaling(&self, keys: &mut GgufKeyWriter) -> Result<(), GgufExportError> {
        match self.scaling {
            RopeScaling::None => {}
            RopeScaling::Linear { factor } => {
                keys.set(TYPE_KEY, "linear");
                keys.set(FACTOR_KEY, factor);
            }
            RopeScaling::Yarn(yarn) => {
                if yarn != Yarn::new(yarn.factor, yarn.original_context) {
                    return Err(GgufExportError::UnsupportedRope {
                        kind: "YaRN with another beta_fast, beta_slow or truncate than the default",
                    });
                }
                keys.set(TYPE_KEY, "yarn");
                keys.set(FACTOR_KEY, yarn.factor);
                keys.set(ORIGINAL_CONTEXT_KEY, yarn.original_context);
            }
        }
        if !self.has_usual_magnitude() {
            let extra_magnitude = self.magnitude / self.usual_magnitude();
            keys.set(Self::GGUF_MAGNITUDE_KEY, extra_magnitude);
        }
        Ok(())
    }

    /// Whether a GGUF file needs no [`GGUF_MAGNITUDE_KEY`](Self::GGUF_MAGNITUDE_KEY).
    pub fn has_usual_magnitude(&self) -> bool {
        self.magnitude == self.usual_magnitude()
    }

    fn usual_magnitude(&self) -> f32 {
        match self.scaling {
            RopeScaling::Yarn(yarn) => yarn.magnitude(1.0),
            RopeScaling::None | RopeScaling::Linear { .. } => 1.0,
        }
    }
}
