//! Linear layers that share an input, and the gated activation that makes the input of another.

use burn::tensor::Tensor;
use fulmen_formats::Matrix;

#[cfg(feature = "cuda")]
use super::activations::InputLocation;
use super::activations::{Activations, InputFormat, LinearInput, RowSelection};
use crate::cpu;
#[cfg(feature = "cuda")]
use crate::gpu::PackedWeight;
#[cfg(feature = "cuda")]
use crate::gpu::cuda::{CudaInput, CudaLora, CudaMatrix, CudaWeight, launchers};
use crate::op_inputs::Activation;
use crate::ops::Ops;
use crate::ops::weights::{LinearWeight, LoraWeights, WeightStorage};
use crate::timings::TimedOp;

/// The weight of one linear layer.
#[derive(Debug)]
#[allow(
    clippy::large_enum_variant,
    reason = "a box would cost an allocation in every op"
)]
pub enum ProjectionWeight<'a> {
    /// A frozen weight, with any LoRA branch.
    Frozen(&'a LinearWeight, Option<LoraWeights>),
    /// A weight that may need a gradient: `[out_features, in_features]`
    Trained(Tensor<2>),
}

/// One of the layers of [`Ops::linears`].
#[derive(Debug)]
pub struct Projection<'a> {
    /// What the input is multiplied by.
    pub weight: ProjectionWeight<'a>,
    /// The tokens whose results are wanted, or `None` for all of them.
    pub rows: Option<&'a RowSelection<'a>>,
}

/// A layer that the fused kernels can compute.
#[cfg(feature = "cuda")]
struct QueueLayer<'a> {
    weight: &'a PackedWeight,
    lora: Option<&'a CudaLora>,
    is_fp8: bool,
}

impl ProjectionWeight<'_> {
    /// The format in which the layer reads its input.
    pub fn input_format(&self) -> InputFormat {
        #[cfg(feature = "cuda")]
        if let Some(layer) = self.on_queue() {
            return InputFormat {
                bf16: !layer.is_fp8 || layer.lora.is_some(),
                fp8: layer.is_fp8,
            };
        }
        InputFormat::VALUES
    }

    #[cfg(feature = "cuda")]
    fn on_queue(&self) -> Option<QueueLayer<'_>> {
        let Self::Frozen(frozen, lora) = self else {
            return None;
        };
        let WeightStorage::OnGpu(weight) = &frozen.storage else {
            return None;
        };
        let lora = match lora {
            Some(lora) => Some(lora.on_queue.as_deref()?),
            None => None,
        };
        let is_fp8 = weight
            .joined
            .as_ref()
            .is_some_and(|part| part.whole.is_fp8());
        // Only the plain ops round an input to FP8 for a matmul that is not in FP8.
        let is_fusable = is_fp8 || frozen.fp8_group_size.is_none();
        is_fusable.then_some(QueueLayer {
            weight,
            lora,
            is_fp8,
        })
    }
}

impl Projection<'_> {
    /// The weight, with how its input is rounded, if the CPU can multiply by it beside others.
    fn joinable_on_cpu(&self) -> Option<(&LinearWeight, &Matrix)> {
        let ProjectionWeight::Frozen(weight, None) = &self.weight else {
            return None;
        };
        match &weight.storage {
            WeightStorage::Host(matrix) if self.rows.is_none() => Some((weight, matrix)),
            _ => None,
        }
    }
}

impl Ops {
    /// `input · weightᵀ` for each layer. `input` must have the formats of all of them.
    ///
    /// Layers whose weights were [loaded together](Self::load_weights) are one matmul, if they are
    /// given in that order.
    pub fn linears(&self, input: LinearInput, layers: &[Projection]) -> Vec<Activations> {
        #[cfg(feature = "cuda")]
        if self.runs_fused_kernels() {
            match &input.0 {
                InputLocation::Queue(input) => return self.fused_linears(input, layers),
                InputLocation::Tensor(tensor) => {
                    if let Some(queue) = self.fused_queue_for(tensor.dims()[1]) {
                        let formats = layers.iter().map(|layer| layer.weight.input_format());
                        let format = formats.fold(InputFormat::default(), |all, one| all | one);
                        let input = CudaMatrix::from_tensor(queue, tensor).to_input(format);
                        return self.fused_linears(&input, layers);
                    }
                }
            }
        }
        let input = input.to_tensor();
        let rounding = |layer: &Projection| {
            let (weight, _) = layer.joinable_on_cpu()?;
            (!input.is_autodiff()).then_some(weight.fp8_group_size)
        };
        let mut outputs = Vec::with_capacity(layers.len());
        for run in layers.chunk_by(|a, b| rounding(a).is_some() && rounding(a) == rounding(b)) {
            match run {
                [layer] => outputs.push(self.plain_linear(input.clone(), layer)),
                _ => outputs.extend(self.joined_cpu_linears(input.clone(), run)),
            }
        }
        outputs
    }

    fn plain_linear(&self, input: Tensor<2>, layer: &Projection) -> Activations {
        let input = self.select_rows(input.into(), layer.rows).into_tensor();
        let output = match &layer.weight {
            ProjectionWeight::Frozen(weight, lora) => {
                let lora = lora.as_ref().map(|lora| lora.matrices().clone());
                self.linear(input, weight, lora)
            }
            ProjectionWeight::Trained(weight) => self.trained_linear(input, weight.clone()),
        };
        output.into()
    }

    /// The layers must all be [joinable](Projection::joinable_on_cpu), and round their input alike.
    fn joined_cpu_linears(&self, input: Tensor<2>, layers: &[Projection]) -> Vec<Activations> {
        let [tokens, _] = input.dims();
        let weights: Vec<(&LinearWeight, &Matrix)> = layers
            .iter()
            .filter_map(Projection::joinable_on_cpu)
            .collect();
        let (first_weight, _) = weights[0];
        let input = cpu::HostTensor::new(first_weight.round_input(self, input));

        let _timer = self.start_timer(TimedOp::Linear);
        let kernels: Vec<cpu::FrozenLinearKernel> = weights
            .iter()
            .map(|(_, matrix)| self.cpu_linear_kernel(matrix, tokens))
            .collect();
        cpu::joined_linear(&kernels, input.matrix())
            .into_iter()
            .map(|output| cpu::into_tensor::<2>(output).into())
            .collect()
    }

    #[cfg(feature = "cuda")]
    fn fused_linears(&self, input: &CudaInput, layers: &[Projection]) -> Vec<Activations> {
        // The joined matrix that was multiplied last, and its result.
        let mut joined: Option<(*const CudaWeight, CudaMatrix)> = None;
        let mut multiply = |weight: &PackedWeight| {
            let Some(part) = &weight.joined else {
                let unpacked = CudaWeight::from_unpacked(weight.unpack_whole()?);
                return Some(input.times(&unpacked));
            };
            let whole: &CudaWeight = &part.whole;
            joined.take_if(|(known, _)| !std::ptr::eq(*known, whole));
            let (_, result) = joined.get_or_insert_with(|| (whole, input.times(whole)));
            let [out_features, _] = weight.dims();
            Some(result.columns(part.first_row..part.first_row + out_features))
        };

        let mut outputs = Vec::with_capacity(layers.len());
        for layer in layers {
            let output = layer.weight.on_queue().and_then(|on_queue| {
                let output = multiply(on_queue.weight)?;
                Some(match on_queue.lora {
                    Some(lora) => output.plus(input.through_lora(lora)),
                    None => output,
                })
            });
            outputs.push(match output {
                Some(output) => self.select_rows(output.into(), layer.rows),
                None => self.plain_linear(input.values().to_tensor(), layer),
            });
        }
        outputs
    }

    /// `activation(gate) · value`, for the layer that reads `format`.
    ///
    /// # Shapes
    /// - `gate`, `value` and the result: `[tokens, width]`
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub fn gated_input(
        &self,
        activation: Activation,
        gate: Activations,
        value: Activations,
        format: InputFormat,
    ) -> LinearInput {
        #[cfg(feature = "cuda")]
        if let Some(queue) = self.fused_queue_for(gate.dims()[1])
            && matches!(activation, Activation::Silu | Activation::GeluTanh)
        {
            let gate = gate.on(queue);
            return launchers::gated_input(activation, &gate, &value.on(queue), format).into();
        }
        self.gated(activation, gate.into_tensor(), value.into_tensor())
            .into()
    }
}
