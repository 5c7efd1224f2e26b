//! The token embedding, or the output head.
//!
//! A decision needs only a few rows of the embedding or the head, so the matrix stays in its
//! memory-mapped file. The whole head goes to the device only when text is generated, as a server
//! does while it warms up. On a GPU, rows are then looked up in that copy.
//!
//! A *row* here is one token's row of the matrix. In shapes, `outputs` counts the positions whose
//! logits are wanted.

use std::sync::{Arc, OnceLock};

use burn::module::{Module, Param, ParamId};
use burn::tensor::Tensor;
use fulmen_formats::Matrix;
use fulmen_kernels::{LinearWeight, LoraMatrices, Ops, to_vec};

use crate::lora::{LoraPair, array_to_tensor};

/// A `[vocabulary, hidden]` matrix, of which some rows may be trainable.
#[derive(Debug, Module)]
pub(crate) struct EmbeddingTable {
    #[module(skip)]
    stored: Matrix,
    /// A frozen LoRA branch, with its scale.
    #[module(skip)]
    lora: Option<Arc<(LoraPair, f32)>>,
    /// The whole matrix and the LoRA branch on the device, from the first time they are needed.
    #[module(skip)]
    on_device: Arc<OnceLock<(LinearWeight, Option<LoraMatrices>)>>,
    /// The tokens whose rows are trainable, in ascending order.
    #[module(skip)]
    trainable_ids: Vec<u32>,
    /// What training has added to each of those rows, `[trainable_ids, hidden]`.
    row_deltas: Option<Param<Tensor<2>>>,
}

impl EmbeddingTable {
    pub fn new(stored: &Matrix) -> Self {
        Self {
            stored: stored.clone(),
            lora: None,
            on_device: Arc::default(),
            trainable_ids: Vec::new(),
            row_deltas: None,
        }
    }

    /// Adds a frozen LoRA branch, or replaces the current one.
    pub fn attach_lora(&mut self, pair: &LoraPair, scale: f32) {
        self.lora = Some(Arc::new((pair.clone(), scale)));
        self.on_device = Arc::default();
    }

    /// Multiplies `[outputs, hidden]` by every row, and returns `[outputs, vocabulary]`. Any LoRA
    /// branch is applied, but `row_deltas` are not.
    pub fn project(&self, hidden: Tensor<2>, ops: &Ops) -> Tensor<2> {
        let (weight, lora) = self.on_device.get_or_init(|| {
            let lora = self.lora.as_deref().map(|(pair, scale)| LoraMatrices {
                down: array_to_tensor(&pair.down, ops),
                up: array_to_tensor(&pair.up, ops),
                scale: *scale,
            });
            (ops.load_weight(self.stored.clone()), lora)
        });
        ops.linear(hidden, weight, lora.clone())
    }

    /// Makes the rows of these tokens trainable, and returns the id of their parameter.
    pub fn make_rows_trainable(&mut self, mut ids: Vec<u32>, ops: &Ops) -> ParamId {
        ids.sort_unstable();
        ids.dedup();
        let width = self.width();
        let zeros = ops.tensor(vec![0.0; ids.len() * width], [ids.len(), width]);
        let parameter = Param::from_tensor(zeros.autodiff());
        let parameter_id = parameter.id;
        self.trainable_ids = ids;
        self.row_deltas = Some(parameter);
        parameter_id
    }

    /// Each trainable row's token, and what training has added to that row.
    pub fn trained_deltas(&self) -> Vec<(usize, Vec<f32>)> {
        let Some(deltas) = &self.row_deltas else {
            return Vec::new();
        };
        let values: Vec<f32> = to_vec(deltas.val());
        self.trainable_ids
            .iter()
            .zip(values.chunks(self.width()))
            .map(|(&id, row)| (id as usize, row.to_vec()))
            .collect()
    }

    /// Looks up these tokens' rows, with any LoRA branch and trained deltas added. Returns
    /// `[ids, hidden]`.
    pub fn rows(&self, ids: &[u32], ops: &Ops) -> Tensor<2> {
        let indices: Vec<usize> = ids.iter().map(|&id| id as usize).collect();
        let rows = self.frozen_rows(&indices, ops);
        let Some(deltas) = &self.row_deltas else {
            return rows;
        };

        // A token that is not trainable selects the first delta, which the mask then zeroes.
        let mut delta_rows: Vec<usize> = Vec::with_capacity(ids.len());
        let mut mask: Vec<f32> = Vec::with_capacity(ids.len());
        for id in ids {
            let found = self.trainable_ids.binary_search(id);
            delta_rows.push(found.unwrap_or(0));
            mask.push(f32::from(found.is_ok()));
        }
        ops.select(deltas.val(), &delta_rows) * ops.tensor(mask, [ids.len(), 1]) + rows
    }

    fn frozen_rows(&self, indices: &[usize], ops: &Ops) -> Tensor<2> {
        if let Some((weight, None)) = self.on_device.get()
            && let Some(rows) = ops.look_up_rows(weight, indices)
        {
            return rows;
        }
        let mut values = self.stored.gather(indices.iter().copied());
        if let Some((pair, scale)) = self.lora.as_deref() {
            pair.merge_into(*scale, indices, &mut values);
        }
        ops.tensor(values, [indices.len(), self.width()])
    }

    fn width(&self) -> usize {
        self.stored.dims()[1]
    }
}
