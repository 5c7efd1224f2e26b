//! A linear layer without a bias, whose weight may be quantized, adapted by LoRA or trained.
//!
//! An *importance matrix* is llama.cpp's statistics of each layer's inputs, which tell a quantizer
//! where errors matter most.

use std::sync::{Arc, Mutex};

use burn::module::{Module, Param, ParamId};
use burn::tensor::Tensor;
use fulmen_formats::Matrix;
use fulmen_kernels::{
    Activations, InputFormat, LinearInput, LinearWeight, LoraMatrices, LoraWeights, Ops,
    Projection, ProjectionWeight, RowSelection, to_vec,
};
use ndarray::Array2;

use crate::lora::{LoraPair, array_to_tensor};

/// A linear layer with an optional LoRA branch.
#[derive(Debug, Module)]
pub struct Linear {
    name: String,
    #[module(skip)]
    dims: [usize; 2],
    /// The frozen weight, in any encoding.
    #[module(skip)]
    weight: Option<LinearWeight>,
    /// Replaces `weight` during full fine-tuning.
    trainable_weight: Option<Param<Tensor<2>>>,
    #[module(skip)]
    frozen_lora: Option<LoraWeights>,
    /// Replaces `frozen_lora` while an adapter is trained.
    lora: Option<LoraBranch>,
    /// Set while an importance matrix is being collected.
    #[module(skip)]
    input_sums: Option<Arc<Mutex<InputSums>>>,
}

/// Statistics of a linear layer's inputs, from which an importance matrix is made.
#[derive(Debug)]
pub struct InputSums {
    /// For each input feature, the sum of its squares over the tokens.
    pub squares: Vec<f64>,
    /// How many tokens were summed.
    pub tokens: usize,
}

/// Adds `scale * lora_b(lora_a(x))` to a layer's output.
#[derive(Debug, Module)]
struct LoraBranch {
    /// `[rank, inputs]`
    lora_a: Param<Tensor<2>>,
    /// `[outputs, rank]`
    lora_b: Param<Tensor<2>>,
    scale: f32,
}

impl Linear {
    /// A frozen layer that shares its input with no other.
    pub(crate) fn new(name: String, matrix: Matrix, ops: &Ops) -> Self {
        let dims = matrix.dims();
        Self::frozen(name, dims, ops.load_weights(&[matrix]).remove(0))
    }

    pub(super) fn frozen(name: String, dims: [usize; 2], weight: LinearWeight) -> Self {
        Self {
            name,
            dims,
            weight: Some(weight),
            trainable_weight: None,
            frozen_lora: None,
            lora: None,
            input_sums: None,
        }
    }

    /// A layer for full fine-tuning.
    pub(super) fn trainable(name: String, weight: Param<Tensor<2>>) -> Self {
        Self {
            name,
            dims: weight.dims(),
            weight: None,
            trainable_weight: Some(weight),
            frozen_lora: None,
            lora: None,
            input_sums: None,
        }
    }

    fn lora_weights(&self) -> Option<LoraWeights> {
        let Some(lora) = &self.lora else {
            return self.frozen_lora.clone();
        };
        let matrices = LoraMatrices {
            down: lora.lora_a.val(),
            up: lora.lora_b.val(),
            scale: lora.scale,
        };
        Some(matrices.into())
    }

    fn projection_weight(&self) -> ProjectionWeight<'_> {
        if let Some(weight) = &self.trainable_weight {
            return ProjectionWeight::Trained(weight.val());
        }
        let weight = self.weight.as_ref().expect("it is frozen or trainable");
        ProjectionWeight::Frozen(weight, self.lora_weights())
    }

    /// The format in which this layer reads its input.
    pub(crate) fn input_format(&self) -> InputFormat {
        let format = self.projection_weight().input_format();
        match self.input_sums {
            Some(_) => format | InputFormat::VALUES,
            None => format,
        }
    }

    /// Runs layers on one input, `[tokens, inputs]`, in one matmul if they were loaded together.
    /// Each layer comes with the rows of its output that are wanted, or `None` for all of them.
    pub(crate) fn project_all<const N: usize>(
        layers: [(&Self, Option<&RowSelection>); N],
        input: LinearInput,
        ops: &Ops,
    ) -> [Activations; N] {
        let projections = layers.map(|(layer, rows)| {
            if let Some(sums) = &layer.input_sums {
                let seen = ops.select_rows(input.to_tensor().into(), rows);
                add_to_sums(sums, &seen.into_tensor(), ops);
            }
            Projection {
                weight: layer.projection_weight(),
                rows,
            }
        });
        let outputs = ops.linears(input, &projections);
        outputs.try_into().expect("each layer has an output")
    }

    /// Takes `[tokens, inputs]` and returns `[tokens, outputs]`.
    pub(crate) fn project(&self, input: LinearInput, ops: &Ops) -> Activations {
        let [output] = Self::project_all([(self, None)], input, ops);
        output
    }

    /// As [`project`](Self::project), for a frozen layer between ops that are not fused.
    pub(crate) fn forward(&self, input: Tensor<2>, ops: &Ops) -> Tensor<2> {
        let weight = self.weight.as_ref().expect("the layer is frozen");
        let lora = self.lora_weights().map(|lora| lora.matrices().clone());
        ops.linear(input, weight, lora)
    }

    /// The module's name within the text model, such as `layers.0.mlp.up_proj`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The weight's shape, `[outputs, inputs]`.
    pub fn dims(&self) -> [usize; 2] {
        self.dims
    }

    /// Starts to sum the squares of the layer's inputs. Each forward pass adds to the returned
    /// sums.
    pub fn observe(&mut self) -> Arc<Mutex<InputSums>> {
        let [_, inputs] = self.dims;
        let sums = Arc::new(Mutex::new(InputSums {
            squares: vec![0.0; inputs],
            tokens: 0,
        }));
        self.input_sums = Some(Arc::clone(&sums));
        sums
    }

    /// Adds a LoRA branch, or replaces the current one.
    pub(crate) fn attach_lora(&mut self, pair: &LoraPair, scale: f32, ops: &Ops, trainable: bool) {
        let to_parameter = |values| Param::from_tensor(array_to_tensor(values, ops).autodiff());
        self.frozen_lora = (!trainable).then(|| ops.load_lora(&pair.down, &pair.up, scale));
        self.lora = trainable.then(|| LoraBranch {
            lora_a: to_parameter(&pair.down),
            lora_b: to_parameter(&pair.up),
            scale,
        });
    }

    /// The id of each of the LoRA branch's parameters, with the name that PEFT gives it.
    pub(crate) fn lora_parameter_names(&self) -> Vec<(ParamId, String)> {
        let Some(lora) = &self.lora else {
            return Vec::new();
        };
        vec![
            (lora.lora_a.id, format!("{}.lora_A.weight", self.name)),
            (lora.lora_b.id, format!("{}.lora_B.weight", self.name)),
        ]
    }

    /// The current values of the LoRA branch, if there is one.
    pub fn lora_pair(&self) -> Option<LoraPair> {
        let lora = self.lora_weights()?;
        Some(LoraPair {
            down: tensor_to_array(&lora.matrices().down),
            up: tensor_to_array(&lora.matrices().up),
        })
    }
}

fn add_to_sums(sums: &Mutex<InputSums>, input: &Tensor<2>, ops: &Ops) {
    let squares = ops.read_within_pass(input.clone().square().sum_dim(0));
    let mut sums = sums.lock().expect("nothing panics under this lock");
    for (sum, square) in sums.squares.iter_mut().zip(squares) {
        *sum += f64::from(square);
    }
    sums.tokens += input.dims()[0];
}

fn tensor_to_array(tensor: &Tensor<2>) -> Array2<f32> {
    Array2::from_shape_vec(tensor.dims(), to_vec(tensor.clone()))
        .expect("the shape is the tensor's own")
}
