//! An embedding or a head. It stays in its file until text is generated, as a decision reads only a few of its rows.

use std::sync::{Arc, OnceLock};

use burn::module::{Module, Param};
use burn::tensor::Tensor;
use fulmen_formats::Matrix;
use fulmen_kernels::{LowRank, Ops, Weight, to_vec};

use crate::LoraPair;

#[derive(Debug, Module)]
pub(crate) struct Table {
    #[module(skip)]
    stored: Matrix,
    /// A frozen side path, with its scale.
    #[module(skip)]
    side: Option<Arc<(LoraPair, f32)>>,
    /// All rows and the side path on the device, once they are needed.
    #[module(skip)]
    whole: Arc<OnceLock<(Weight, Option<LowRank>)>>,
    /// The rows that are being trained, in ascending order.
    #[module(skip)]
    trained_ids: Vec<u32>,
    /// What has been added to each of those.
    changes: Option<Param<Tensor<2>>>,
}

impl Table {
    pub fn new(stored: &Matrix) -> Self {
        Self {
            stored: stored.clone(),
            side: None,
            whole: Arc::default(),
            trained_ids: Vec::new(),
            changes: None,
        }
    }

    pub fn attach(&mut self, pair: &LoraPair, scale: f32) {
        (self.side, self.whole) = (Some(Arc::new((pair.clone(), scale))), Arc::default());
    }

    /// The product of `[outputs, hidden]` with every stored row: `[outputs, vocabulary]`.
    pub fn project(&self, hidden: Tensor<2>, ops: &Ops) -> Tensor<2> {
        let (weight, side) = self.whole.get_or_init(|| {
            let side = self.side.as_deref().map(|(pair, scale)| {
                let [down, up] = [&pair.down, &pair.up]
                    .map(|half| ops.tensor(half.iter().copied().collect(), half.dim().into()));
                LowRank {
                    down,
                    up,
                    scale: *scale,
                }
            });
            (ops.weight(self.stored.clone()), side)
        });
        ops.linear(hidden, weight, side.clone())
    }

    /// Makes these rows trainable, and returns their parameter.
    pub fn train_rows(
        &mut self,
        ids: impl IntoIterator<Item = u32>,
        ops: &Ops,
    ) -> &Param<Tensor<2>> {
        self.trained_ids = Vec::from_iter(ids);
        self.trained_ids.sort_unstable();
        self.trained_ids.dedup();
        let shape = [self.trained_ids.len(), self.stored.dims()[1]];
        self.changes.insert(Param::from_tensor(
            ops.tensor(vec![0.0; shape[0] * shape[1]], shape).autodiff(),
        ))
    }

    /// Each trained row's id, and what has been added to it.
    pub fn changes(&self) -> Vec<(usize, Vec<f32>)> {
        let values = self
            .changes
            .as_ref()
            .map(|changes| to_vec(changes.val()))
            .unwrap_or_default();
        self.trained_ids
            .iter()
            .zip(values.chunks(self.stored.dims()[1]))
            .map(|(&id, row)| (id as usize, row.into()))
            .collect()
    }

    /// Returns `[ids, hidden]`.
    pub fn rows(&self, ids: &[u32], ops: &Ops) -> Tensor<2> {
        let indices = Vec::from_iter(ids.iter().map(|&id| id as usize));
        let mut values = self.stored.gather(indices.iter().copied());
        self.side
            .as_deref()
            .into_iter()
            .for_each(|(pair, scale)| pair.merge_into(*scale, &indices, &mut values));
        let rows = ops.tensor(values, [ids.len(), self.stored.dims()[1]]);
        let Some(changes) = &self.changes else {
            return rows;
        };
        let places = ids.iter().map(|id| self.trained_ids.binary_search(id));
        let (places, is_trained): (Vec<_>, Vec<_>) = places
            .map(|place| (place.unwrap_or(0), f32::from(place.is_ok())))
            .unzip();
        ops.select(changes.val(), &places) * ops.tensor(is_trained, [ids.len(), 1]) + rows
    }
}
