//! Lists a tower's tensors, with their names in a checkpoint and in an `mmproj` file.
//!
//! An `mmproj` file is the separate GGUF file in which llama.cpp keeps a model's vision tower (its
//! image encoder). A *kernel* here is a convolution's weight.

use super::config::{CHANNELS, VisionConfig};
use crate::family::VisionTowerKind;
use crate::tensor_spec::TensorSpec;

/// The kernel of the convolution that embeds each patch.
pub(super) const PATCH_KERNEL: &str = "v.patch_embd.weight";
/// Qwen3.5's kernel for a video's second frame. A still image fills both frames.
pub(super) const SECOND_FRAME_KERNEL: &str = "v.patch_embd.weight.1";
pub(super) const POSITION_EMBEDDING: &str = "v.position_embd.weight";
pub(super) const STD_BIAS: &str = "v.std_bias";
pub(super) const STD_SCALE: &str = "v.std_scale";
/// How many video frames one of Qwen3.5's patches spans.
pub(super) const QWEN_FRAMES: usize = 2;

/// Collects tensors whose checkpoint names start with `prefix`.
struct TowerPlan {
    prefix: &'static str,
    specs: Vec<TensorSpec>,
}

impl TowerPlan {
    fn new(prefix: &'static str) -> Self {
        Self {
            prefix,
            specs: Vec::new(),
        }
    }

    fn tensor(&mut self, name: &str, gguf_name: &str, shape: &[usize]) {
        let name = format!("{}{name}", self.prefix);
        self.specs.push(TensorSpec::new(&name, gguf_name, shape));
    }

    fn weight(&mut self, name: &str, gguf_name: &str, shape: &[usize]) {
        self.tensor(
            &format!("{name}.weight"),
            &format!("{gguf_name}.weight"),
            shape,
        );
    }

    fn weight_and_bias(&mut self, name: &str, gguf_name: &str, shape: &[usize]) {
        self.weight(name, gguf_name, shape);
        self.tensor(
            &format!("{name}.bias"),
            &format!("{gguf_name}.bias"),
            &shape[..1],
        );
    }
}

impl VisionConfig {
    /// The tensors of the tower and its projector, with their full names and their shapes in a
    /// checkpoint.
    pub fn plan(&self) -> Vec<TensorSpec> {
        match self.kind {
            VisionTowerKind::Qwen3_5 => self.plan_qwen(),
            VisionTowerKind::Gemma4 => self.plan_gemma(),
        }
    }

    /// The names and shapes of the same tensors in an `mmproj` file, which has a patch kernel for
    /// each frame.
    pub fn gguf_plan(&self) -> Vec<(String, Vec<usize>)> {
        let mut tensors = Vec::new();
        for spec in self.plan() {
            if spec.gguf_name == PATCH_KERNEL {
                for &name in self.gguf_kernel_names() {
                    tensors.push((name.to_owned(), self.gguf_kernel_shape()));
                }
            } else {
                tensors.push((spec.gguf_name, spec.shape));
            }
        }
        tensors
    }

    /// The name of each frame's patch kernel in an `mmproj` file.
    pub(super) fn gguf_kernel_names(&self) -> &'static [&'static str] {
        match self.kind {
            VisionTowerKind::Qwen3_5 => &[PATCH_KERNEL, SECOND_FRAME_KERNEL],
            VisionTowerKind::Gemma4 => &[PATCH_KERNEL],
        }
    }

    /// `[hidden, channels, y, x]`
    pub(super) fn gguf_kernel_shape(&self) -> Vec<usize> {
        vec![self.hidden_size, CHANNELS, self.patch_size, self.patch_size]
    }

    fn plan_qwen(&self) -> Vec<TensorSpec> {
        let hidden = self.hidden_size;
        let intermediate = self.intermediate_size;
        let mut plan = TowerPlan::new("model.visual.");

        let kernel_shape = [
            hidden,
            CHANNELS,
            QWEN_FRAMES,
            self.patch_size,
            self.patch_size,
        ];
        plan.weight_and_bias("patch_embed.proj", "v.patch_embd", &kernel_shape);
        let positions = self.positions_per_axis.pow(2);
        plan.tensor("pos_embed.weight", POSITION_EMBEDDING, &[positions, hidden]);

        for layer in 0..self.layer_count {
            let mut add = |name: &str, gguf_name: &str, shape: &[usize]| {
                let name = format!("blocks.{layer}.{name}");
                plan.weight_and_bias(&name, &format!("v.blk.{layer}.{gguf_name}"), shape);
            };
            add("norm1", "ln1", &[hidden]);
            add("attn.qkv", "attn_qkv", &[3 * hidden, hidden]);
            add("attn.proj", "attn_out", &[hidden, hidden]);
            add("norm2", "ln2", &[hidden]);
            add("mlp.linear_fc1", "ffn_up", &[intermediate, hidden]);
            add("mlp.linear_fc2", "ffn_down", &[hidden, intermediate]);
        }

        let merged = hidden * self.patches_per_token();
        plan.weight_and_bias("merger.norm", "v.post_ln", &[hidden]);
        plan.weight_and_bias("merger.linear_fc1", "mm.0", &[merged, merged]);
        plan.weight_and_bias(
            "merger.linear_fc2",
            "mm.2",
            &[self.text_hidden_size, merged],
        );
        plan.specs
    }

    fn plan_gemma(&self) -> Vec<TensorSpec> {
        let hidden = self.hidden_size;
        let intermediate = self.intermediate_size;
        let head_dim = self.head_dim();
        let mut plan = TowerPlan::new("model.vision_tower.");

        let patch_values = CHANNELS * self.patch_size.pow(2);
        plan.tensor(
            "patch_embedder.input_proj.weight",
            PATCH_KERNEL,
            &[hidden, patch_values],
        );
        plan.tensor(
            "patch_embedder.position_embedding_table",
            POSITION_EMBEDDING,
            &[2, self.positions_per_axis, hidden],
        );

        for layer in 0..self.layer_count {
            let mut add = |name: &str, gguf_name: &str, shape: &[usize]| {
                let name = format!("encoder.layers.{layer}.{name}");
                plan.weight(&name, &format!("v.blk.{layer}.{gguf_name}"), shape);
            };
            add("input_layernorm", "ln1", &[hidden]);
            add("self_attn.q_proj.linear", "attn_q", &[hidden, hidden]);
            add("self_attn.k_proj.linear", "attn_k", &[hidden, hidden]);
            add("self_attn.v_proj.linear", "attn_v", &[hidden, hidden]);
            add("self_attn.o_proj.linear", "attn_out", &[hidden, hidden]);
            add("self_attn.q_norm", "attn_q_norm", &[head_dim]);
            add("self_attn.k_norm", "attn_k_norm", &[head_dim]);
            add("post_attention_layernorm", "attn_post_norm", &[hidden]);
            add("pre_feedforward_layernorm", "ln2", &[hidden]);
            add("mlp.gate_proj.linear", "ffn_gate", &[intermediate, hidden]);
            add("mlp.up_proj.linear", "ffn_up", &[intermediate, hidden]);
            add("mlp.down_proj.linear", "ffn_down", &[hidden, intermediate]);
            add("post_feedforward_layernorm", "ffn_post_norm", &[hidden]);
        }

        if self.is_standardized {
            plan.tensor("std_bias", STD_BIAS, &[hidden]);
            plan.tensor("std_scale", STD_SCALE, &[hidden]);
        }
        // The projector is not under the tower's prefix.
        plan.specs.push(TensorSpec::new(
            "model.embed_vision.embedding_projection.weight",
            "mm.input_projection.weight",
            &[self.text_hidden_size, hidden],
        ));
        plan.specs
    }
}
