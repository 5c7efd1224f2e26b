//! A tower's tensors, with their names in a checkpoint and in an `mmproj` file.

use super::VisionConfig;
use crate::{Architecture, TensorSpec};

pub const PATCHES: &str = "v.patch_embd.weight";
/// Qwen3.5's kernel for a video's second frame. A still image fills both.
pub const SECOND_FRAME: &str = "v.patch_embd.weight.1";
pub const POSITIONS: &str = "v.position_embd.weight";
pub const STANDARD_BIAS: &str = "v.std_bias";

struct Plan(Vec<TensorSpec>);

impl Plan {
    fn tensor(&mut self, name: String, gguf_name: &str, shape: &[usize]) {
        self.0.push(TensorSpec {
            name,
            gguf_name: gguf_name.into(),
            shape: shape.into(),
            ..Default::default()
        });
    }

    fn weight(&mut self, name: String, gguf_name: &str, shape: &[usize]) {
        self.tensor(name + ".weight", &format!("{gguf_name}.weight"), shape);
    }

    fn biased(&mut self, name: String, gguf_name: &str, shape: &[usize]) {
        self.weight(name.clone(), gguf_name, shape);
        self.tensor(name + ".bias", &format!("{gguf_name}.bias"), &shape[..1]);
    }
}

impl VisionConfig {
    /// The tower's and its projector's tensors, by their full names and shapes in a checkpoint.
    pub fn plan(&self) -> Vec<TensorSpec> {
        let mut plan = Plan(Vec::new());
        match self.architecture {
            Architecture::Gemma4 => self.plan_gemma(&mut plan),
            _ => self.plan_qwen(&mut plan),
        }
        plan.0
    }

    /// The same under an `mmproj` file's names, where a patch kernel is `[outputs, colours, y, x]` for one frame.
    pub fn gguf_plan(&self) -> Vec<(String, Vec<usize>)> {
        let mut tensors = Vec::from_iter(
            self.plan()
                .into_iter()
                .map(|spec| (spec.gguf_name, spec.shape)),
        );
        let kernel = vec![self.width, 3, self.patch, self.patch];
        tensors[0] = (PATCHES.into(), kernel.clone());
        if self.architecture == Architecture::Qwen3_5 {
            tensors.insert(1, (SECOND_FRAME.into(), kernel));
        }
        tensors
    }

    fn plan_qwen(&self, plan: &mut Plan) {
        let Self {
            width, mlp, patch, ..
        } = *self;
        let (own, merged) = (
            |name: &str| format!("model.visual.{name}"),
            width * self.merge.pow(2),
        );
        plan.biased(
            own("patch_embed.proj"),
            "v.patch_embd",
            &[width, 3, 2, patch, patch],
        );
        plan.tensor(
            own("pos_embed.weight"),
            POSITIONS,
            &[self.positions.pow(2), width],
        );
        for layer in 0..self.layers {
            for (name, gguf_name, shape) in [
                ("norm1", "ln1", &[width][..]),
                ("attn.qkv", "attn_qkv", &[3 * width, width]),
                ("attn.proj", "attn_out", &[width, width]),
                ("norm2", "ln2", &[width]),
                ("mlp.linear_fc1", "ffn_up", &[mlp, width]),
                ("mlp.linear_fc2", "ffn_down", &[width, mlp]),
            ] {
                plan.biased(
                    own(&format!("blocks.{layer}.{name}")),
                    &format!("v.blk.{layer}.{gguf_name}"),
                    shape,
                );
            }
        }
        plan.biased(own("merger.norm"), "v.post_ln", &[width]);
        plan.biased(own("merger.linear_fc1"), "mm.0", &[merged, merged]);
        plan.biased(own("merger.linear_fc2"), "mm.2", &[self.output, merged]);
    }

    fn plan_gemma(&self, plan: &mut Plan) {
        let Self { width, mlp, .. } = *self;
        let own = |name: &str| format!("model.vision_tower.{name}");
        plan.tensor(
            own("patch_embedder.input_proj.weight"),
            PATCHES,
            &[width, 3 * self.patch.pow(2)],
        );
        plan.tensor(
            own("patch_embedder.position_embedding_table"),
            POSITIONS,
            &[2, self.positions, width],
        );
        for layer in 0..self.layers {
            for (name, gguf_name, shape) in [
                ("input_layernorm", "ln1", &[width][..]),
                ("self_attn.q_proj.linear", "attn_q", &[width, width]),
                ("self_attn.k_proj.linear", "attn_k", &[width, width]),
                ("self_attn.v_proj.linear", "attn_v", &[width, width]),
                ("self_attn.o_proj.linear", "attn_out", &[width, width]),
                ("self_attn.q_norm", "attn_q_norm", &[self.head_dim()]),
                ("self_attn.k_norm", "attn_k_norm", &[self.head_dim()]),
                ("post_attention_layernorm", "attn_post_norm", &[width]),
                ("pre_feedforward_layernorm", "ln2", &[width]),
                ("mlp.gate_proj.linear", "ffn_gate", &[mlp, width]),
                ("mlp.up_proj.linear", "ffn_up", &[mlp, width]),
                ("mlp.down_proj.linear", "ffn_down", &[width, mlp]),
                ("post_feedforward_layernorm", "ffn_post_norm", &[width]),
            ] {
                plan.weight(
                    own(&format!("encoder.layers.{layer}.{name}")),
                    &format!("v.blk.{layer}.{gguf_name}"),
                    shape,
                );
            }
        }
        if self.is_standardized {
            plan.tensor(own("std_bias"), STANDARD_BIAS, &[width]);
            plan.tensor(own("std_scale"), "v.std_scale", &[width]);
        }
        plan.weight(
            "model.embed_vision.embedding_projection".into(),
            "mm.input_projection",
            &[self.output, width],
        );
    }
}
