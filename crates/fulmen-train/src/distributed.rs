//! Data parallelism across processes, as with PyTorch's `DistributedDataParallel`.
//!
//! Each *rank* (process) takes a shard of a step's batch. The gradients are summed over all ranks,
//! and each rank then takes the same optimizer step, so the parameters never have to be sent. The
//! batches do not depend on the number of ranks, so any number can resume a run.

use burn::tensor::Tensor;
use fulmen_engine::EngineError;
use fulmen_kernels::{NcclGroup, Ops, try_to_vec};
use fulmen_models::{Parameters, TextModel};
use fulmen_ranks::Ranks;
use serde::{Deserialize, Serialize};

use crate::checkpoint::TrainingCheckpoint;
use crate::optimizer::OptimizerState;
use crate::replicas::StepOutput;
use crate::sample::TrainingSample;
use crate::shards::{in_batch_order, split_into_shards};

/// Tensors that go through the host are summed in buckets of about this many values, so that a
/// whole model's gradients are never copied at once.
const BUCKET_VALUES: usize = 1 << 24;

/// What a rank tells the others about its shard, besides the gradients.
#[derive(Deserialize, Serialize)]
struct ShardReport {
    loss: f32,
    option_logits: Vec<Vec<f64>>,
    tokens: usize,
}

/// The ranks of a run, and the way in which they sum tensors.
pub struct TrainingRanks<'a> {
    ranks: &'a Ranks,
    /// Without it, tensors go through the host and MPI.
    nccl: Option<NcclGroup>,
}

impl<'a> TrainingRanks<'a> {
    /// Starts NCCL, if every rank has it and runs on an NVIDIA GPU.
    pub fn connect(ranks: &'a Ranks, ops: &Ops) -> Result<Self, EngineError> {
        if ranks.is_single() {
            return Ok(Self { ranks, nccl: None });
        }
        if ranks.any(!NcclGroup::is_available(ops))? {
            if ops.is_gpu() {
                tracing::warn!(
                    "not every rank has NCCL, so gradients go through the host and MPI, which is \
                     slower"
                );
            }
            return Ok(Self { ranks, nccl: None });
        }
        let id = ranks.is_root().then(NcclGroup::new_id).transpose()?;
        let id = ranks.broadcast(id)?.expect("the root has made an id");
        let nccl = NcclGroup::join(ops, &id, ranks.rank(), ranks.count())?;
        Ok(Self {
            ranks,
            nccl: Some(nccl),
        })
    }

    /// Runs `forward_backward` on this rank's shard of `batch`, and returns the output for the
    /// whole batch.
    pub fn share_step(
        &self,
        model: &TextModel,
        batch: &[TrainingSample],
        forward_backward: impl FnOnce(&[TrainingSample]) -> Result<StepOutput, EngineError>,
    ) -> Result<StepOutput, EngineError> {
        if self.ranks.is_single() {
            return forward_backward(batch);
        }
        let shards = split_into_shards(batch, self.ranks.count());
        let own = forward_backward(&shards[self.ranks.rank()].samples)?;
        let reports = self.ranks.all_gather(ShardReport {
            loss: own.loss,
            option_logits: own.option_logits,
            tokens: own.tokens,
        })?;
        Ok(StepOutput {
            gradients: self.sum(own.gradients, model)?,
            loss: reports.iter().map(|report| report.loss).sum(),
            tokens: reports.iter().map(|report| report.tokens).sum(),
            option_logits: in_batch_order(&shards, reports.into_iter().map(|it| it.option_logits)),
        })
    }

    /// Gives every rank the checkpoint that the root has loaded, so that only the root needs to see
    /// the output folder. The best parameters stay with the root, which is to write them.
    pub fn share_checkpoint(
        &self,
        checkpoint: Option<TrainingCheckpoint>,
        model: &TextModel,
    ) -> Result<Option<TrainingCheckpoint>, EngineError> {
        if self.ranks.is_single() {
            return Ok(checkpoint);
        }
        let history = checkpoint.as_ref().map(|loaded| loaded.history.clone());
        let Some(history) = self.ranks.broadcast(history)? else {
            return Ok(None);
        };
        // The other ranks add only zeros, so the sums are exactly the root's values.
        let own = checkpoint.unwrap_or_default();
        Ok(Some(TrainingCheckpoint {
            history,
            parameters: self.sum(own.parameters, model)?,
            optimizer_state: OptimizerState {
                exp_avg: self.sum(own.optimizer_state.exp_avg, model)?,
                exp_avg_sq: self.sum(own.optimizer_state.exp_avg_sq, model)?,
            },
            best_parameters: own.best_parameters,
        }))
    }

    /// Sums one tensor for each of the model's parameters over all ranks. A rank whose `tensors`
    /// are empty adds zeros. Each sum ends up on its parameter's device.
    fn sum(&self, mut tensors: Parameters, model: &TextModel) -> Result<Parameters, EngineError> {
        let ops = model.ops();
        let parameters = model.parameters();
        let mut parts = Vec::new();
        for (name, parameter) in &parameters {
            let [length] = parameter.dims();
            let zeros = || ops.tensor(vec![0.0; length], [length]);
            parts.push(tensors.remove(name).unwrap_or_else(zeros));
        }
        let sums = match &self.nccl {
            Some(nccl) => {
                let parts: Vec<_> = parts.into_iter().map(|part| ops.to_device(part)).collect();
                self.ranks.barrier()?;
                nccl.all_reduce(&parts)?
            }
            None => self.sum_through_host(parts, ops)?,
        };
        let placed = parameters.into_iter().zip(sums);
        Ok(placed
            .map(|((name, parameter), sum)| (name, ops.move_to(sum, &parameter.device())))
            .collect())
    }

    fn sum_through_host(
        &self,
        tensors: Vec<Tensor<1>>,
        ops: &Ops,
    ) -> Result<Vec<Tensor<1>>, EngineError> {
        let mut sums = Vec::new();
        let mut tensors = tensors.into_iter().peekable();
        while tensors.peek().is_some() {
            let mut bucket = Vec::new();
            let mut lengths = Vec::new();
            while let Some(tensor) = tensors.next_if(|_| bucket.len() < BUCKET_VALUES) {
                lengths.push(tensor.dims()[0]);
                bucket.extend(try_to_vec(tensor)?);
            }
            let bucket = self.ranks.all_reduce(bucket)?;
            let mut start = 0;
            for length in lengths {
                sums.push(ops.tensor(bucket[start..][..length].to_vec(), [length]));
                start += length;
            }
        }
        Ok(sums)
    }
}
