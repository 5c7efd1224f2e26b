//! All of a Gated DeltaNet layer between its input projections and its output projection.
//!
//! A *token tree* packs sequences into one forward pass, with each shared prefix stored once. Its
//! *trunk* is its first branch, from whose end a later pass can continue.

#[cfg(feature = "cuda")]
use std::sync::OnceLock;

use burn::tensor::Tensor;

use super::activations::{Activations, InputFormat, LinearInput, RowSelection};
use super::resident::{Norm, ResidentTensor};
#[cfg(feature = "cuda")]
use crate::gpu::cuda::CudaQueue;
#[cfg(feature = "cuda")]
use crate::gpu::cuda::launchers::{
    CudaDeltaNet, CudaDeltaState, CudaTreeTables, fits_delta_net, gated_norm,
};
use crate::op_inputs::{Activation, DeltaRuleInputs};
use crate::ops::Ops;
#[cfg(feature = "cuda")]
use crate::ops::convolution::convolution_windows;
use crate::tree::TokenTree;

/// The results of a layer's input projections.
#[derive(Debug)]
pub struct DeltaNetProjections {
    /// The queries, the keys and then the values: `[tokens, channels]`
    pub qkv: Activations,
    /// The output gate, for the tokens whose output is wanted: `[outputs, value_heads × value_dim]`
    pub z: Activations,
    /// The input of each head's decay: `[tokens, value_heads]`
    pub a: Activations,
    /// The input of each head's write strength: `[tokens, value_heads]`
    pub b: Activations,
}

/// A layer's small weights.
#[derive(Debug)]
pub struct DeltaNetWeights {
    /// `[kernel_size, channels]`, with the oldest token's row first.
    pub conv_weight: ResidentTensor<2>,
    /// `[value_heads]`
    pub dt_bias: ResidentTensor<1>,
    /// `[value_heads]`
    pub decay_rates: ResidentTensor<1>,
    /// The norm of each query head, whose gain has `key_dim` values.
    pub query_norm: Norm,
    /// The norm of each key head.
    pub key_norm: Norm,
    /// The norm of each head of the delta rule's output, whose gain has `value_dim` values.
    pub output_norm: Norm,
}

/// What a layer keeps between forward passes, in `f32`.
#[derive(Clone, Debug)]
pub struct DeltaNetState {
    /// The last inputs of the convolution: `[kernel_size - 1, channels]`
    pub conv_state: Activations,
    /// The delta rule's state for each value head: `[value_heads × key_dim, value_dim]`
    pub recurrent_state: Activations,
}

impl DeltaNetState {
    /// The size of both states.
    pub fn byte_len(&self) -> usize {
        self.conv_state.byte_len() + self.recurrent_state.byte_len()
    }
}

/// A pass's token tree, with the tables that the fused kernels make of it. The layers of one model
/// on one device share them.
#[derive(Debug)]
pub struct TreeTables<'a> {
    tree: &'a TokenTree,
    /// With the size of the convolution that they are for.
    #[cfg(feature = "cuda")]
    uploaded: OnceLock<(usize, CudaTreeTables)>,
}

impl<'a> TreeTables<'a> {
    /// The tables are made when a layer first needs them.
    pub fn new(tree: &'a TokenTree) -> Self {
        Self {
            tree,
            #[cfg(feature = "cuda")]
            uploaded: OnceLock::new(),
        }
    }

    #[cfg(feature = "cuda")]
    fn on(&self, queue: &'static CudaQueue, kernel_size: usize) -> &CudaTreeTables {
        let (uploaded_size, tables) = self.uploaded.get_or_init(|| {
            let windows = convolution_windows(self.tree, kernel_size);
            (kernel_size, CudaTreeTables::new(queue, self.tree, windows))
        });
        assert_eq!(*uploaded_size, kernel_size);
        tables
    }
}

impl Ops {
    /// The causal convolution, the gated delta rule, and the norm and gate of its output. Returns
    /// the rows `output_rows` of that output for the layer that reads `format`, and the state at
    /// the end of each of the tree's [saved branches](TokenTree::saved_branches).
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub fn gated_delta_net(
        &self,
        projections: DeltaNetProjections,
        weights: &DeltaNetWeights,
        past: Option<DeltaNetState>,
        tree: &TreeTables,
        output_rows: Option<&RowSelection>,
        format: InputFormat,
    ) -> (LinearInput, Vec<DeltaNetState>) {
        let DeltaNetProjections { qkv, z, a, b } = projections;
        let [_, channels] = qkv.dims();
        let [_, value_heads] = a.dims();
        let [key_dim] = weights.key_norm.gain.tensor().dims();
        let [value_dim] = weights.output_norm.gain.tensor().dims();
        let key_width = (channels - value_heads * value_dim) / 2;

        #[cfg(feature = "cuda")]
        if let Some(queue) = self.fused_queue()
            && let [taps, _] = weights.conv_weight.tensor().dims()
            && fits_delta_net(key_dim, value_dim, taps)
        {
            let layer = CudaDeltaNet {
                qkv: qkv.on(queue),
                a: a.on(queue),
                b: b.on(queue),
                conv_weight: weights.conv_weight.on(queue),
                dt_bias: weights.dt_bias.on(queue),
                decay_rates: weights.decay_rates.on(queue),
                query_norm: weights.query_norm.on(queue, key_dim),
                key_norm: weights.key_norm.on(queue, key_dim),
                taps,
                key_heads: key_width / key_dim,
                key_dim,
                value_dim,
            };
            let past = past.map(|past| CudaDeltaState {
                history: past.conv_state.on(queue),
                recurrent: past.recurrent_state.on(queue),
            });
            let (heads, states) = layer.run(tree.on(queue, taps), past.as_ref());
            let heads = self.select_rows(heads.into(), output_rows).on(queue);
            let norm = weights.output_norm.on(queue, value_dim);
            let states = states.into_iter().map(|state| DeltaNetState {
                conv_state: state.history.into(),
                recurrent_state: state.recurrent.into(),
            });
            return (
                gated_norm(&z.on(queue), &heads, &norm, value_dim, format).into(),
                states.collect(),
            );
        }

        let recur = |[qkv, a, b]: [Tensor<2>; 3], tree: &TokenTree| {
            let (history, initial_state) = match past.clone() {
                Some(past) => {
                    let by_head = [value_heads, key_dim, value_dim];
                    let recurrent_state = past.recurrent_state.into_tensor().reshape(by_head);
                    (Some(past.conv_state.into_tensor()), Some(recurrent_state))
                }
                None => (None, None),
            };
            let conv_weight = weights.conv_weight.tensor();
            let (qkv, conv_state) = self.causal_conv_silu(qkv, conv_weight, history, tree);
            let by_head =
                [&weights.dt_bias, &weights.decay_rates].map(|weight| weight.tensor().clone());
            let [log_decay, beta] = self.delta_gates([a, b], by_head);
            let widths = [key_width, key_width, value_heads * value_dim];
            let [query, key, value] = self.split_columns(qkv, widths);
            let inputs = DeltaRuleInputs {
                query: weights.query_norm.apply(query, self),
                key: weights.key_norm.apply(key, self),
                value,
                log_decay,
                beta,
            };
            let (heads, recurrent_state) = self.delta_rule(inputs, key_dim, initial_state, tree);
            let state = DeltaNetState {
                conv_state: conv_state.into(),
                recurrent_state: recurrent_state.flatten::<2>(0, 1).into(),
            };
            (heads, state)
        };

        // These ops return only the trunk's state, so each other saved branch is run again as the
        // trunk of a tree of its own. That costs little beside the projections.
        let inputs = [qkv, a, b].map(Activations::into_tensor);
        let mut states = Vec::new();
        for branch in tree.tree.saved_branches().skip(1) {
            let rows = tree.tree.sequence_rows(branch);
            let mut sequence = TokenTree::new(tree.tree.cached_tokens());
            sequence.push(None, rows.len());
            let own_inputs = inputs.clone().map(|input| self.select(input, &rows));
            let (_, state) = recur(own_inputs, &sequence);
            states.push(state);
        }
        let (heads, trunk_state) = recur(inputs, tree.tree);
        states.insert(0, trunk_state);

        let heads = self.select_rows(heads.into(), output_rows).into_tensor();
        let normed = weights.output_norm.apply(heads, self);
        let gated = self.gated(Activation::Silu, z.into_tensor(), normed);
        (gated.into(), states)
    }
}
