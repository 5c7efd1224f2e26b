//! The keys and values that attention keeps from one pass to the next.

use burn::tensor::Tensor;

use crate::Ops;

/// One layer's keys, or its values, with a row for each token.
#[derive(Clone, Debug)]
pub struct KvRows {
    rows: Tensor<2>,
    /// On a GPU, the buffer that `rows` is the start of.
    #[cfg(feature = "gpu")]
    reservation: Option<std::sync::Arc<crate::gpu::Reservation>>,
}

impl From<Tensor<2>> for KvRows {
    fn from(rows: Tensor<2>) -> Self {
        Self {
            rows,
            #[cfg(feature = "gpu")]
            reservation: None,
        }
    }
}

impl KvRows {
    /// Returns `[tokens, kv_heads × head_dim]`.
    pub fn tensor(&self) -> Tensor<2> {
        self.rows.clone()
    }

    /// The `len` rows from `start` on.
    pub fn narrow(&self, start: usize, len: usize) -> Self {
        #[cfg(feature = "gpu")]
        if let Some(reservation) = &self.reservation
            && start == 0
        {
            return Self {
                rows: reservation.first_rows(len),
                reservation: Some(reservation.clone()),
            };
        }
        self.tensor().narrow(0, start, len).into()
    }
}

impl Ops {
    /// The rows of `earlier`, if any, and then those of `later`.
    ///
    /// Inference on a GPU reserves room for `capacity` rows, and later calls fill that without copying the earlier
    /// rows. `earlier` keeps its values either way, so several continuations can start from it.
    #[cfg_attr(not(feature = "gpu"), allow(unused_variables))]
    pub fn append(&self, earlier: Option<KvRows>, later: Tensor<2>, capacity: usize) -> KvRows {
        let parts = Vec::from_iter(earlier.iter().map(KvRows::tensor).chain([later.clone()]));
        #[cfg(feature = "gpu")]
        if self.infers_on_gpu(&parts) && (earlier.is_some() || capacity > later.dims()[0]) {
            let rows: usize = parts.iter().map(|part| part.dims()[0]).sum();
            let earlier_rows = rows - later.dims()[0];
            let reservation = match earlier.and_then(|earlier| earlier.reservation) {
                Some(reservation) if reservation.try_append(earlier_rows, &later) => reservation,
                _ => crate::gpu::Reservation::holding(&parts, capacity),
            };
            return KvRows {
                rows: reservation.first_rows(rows),
                reservation: Some(reservation),
            };
        }
        self.join(parts, 0).into()
    }
}
