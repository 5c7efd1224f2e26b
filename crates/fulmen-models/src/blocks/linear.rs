//! A linear layer without a bias, whose weight may be quantized, adapted by LoRA or trained.
//!
//! An *importance matrix* is llama.cpp's statistics of each layer's inputs, which tell a quantizer
//! where errors matter most.

use std::sync::{Arc, Mutex};

use burn::module::{Module, Param, ParamId};
use burn::tensor::Tensor;
use fulmen_formats::Matrix;
use fulmen_kernels::{LinearWeight, LoraMatrices, Ops, to_vec};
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
    weight: LinearWeight,
    /// Replaces `weight` during full fine-tuning.
    trainable_weight: Option<Param<Tensor<2>>>,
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
    pub(crate) fn new(
        name: String,
        matrix: Matrix,
        trainable_weight: Option<Param<Tensor<2>>>,
        ops: &Ops,
    ) -> Self {
        let dims = matrix.dims();
        // During full fine-tuning the frozen weight is never used, so it stays in its file, off the
        // device.
        let weight = if trainable_weight.is_some() {
            LinearWeight::Packed(matrix)
        } else {
            ops.load_weight(matrix)
        };
        Self {
            name,
            dims,
            weight,
            trainable_weight,
            lora: None,
            input_sums: None,
        }
    }

    /// Takes `[tokens, inputs]` and returns `[tokens, outputs]`.
    pub(crate) fn forward(&self, input: Tensor<2>, ops: &Ops) -> Tensor<2> {
        if let Some(sums) = &self.input_sums {
            add_to_sums(sums, &input, ops);
        }
        if let Some(weight) = &self.trainable_weight {
            return ops.trained_linear(input, weight.val());
        }
        let lora = self.lora.as_ref().map(|lora| LoraMatrices {
            down: lora.lora_a.val(),
            up: lora.lora_b.val(),
            scale: lora.scale,
        });
        ops.linear(input, &self.weight, lora)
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
        let to_parameter = |values: &Array2<f32>| {
            let tensor = array_to_tensor(values, ops);
            Param::from_tensor(if trainable { tensor.autodiff() } else { tensor })
        };
        self.lora = Some(LoraBranch {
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
        let lora = self.lora.as_ref()?;
        Some(LoraPair {
            down: parameter_to_array(&lora.lora_a),
            up: parameter_to_array(&lora.lora_b),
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

fn parameter_to_array(parameter: &Param<Tensor<2>>) -> Array2<f32> {
    Array2::from_shape_vec(parameter.dims(), to_vec(parameter.val()))
        .expect("the shape is the tensor's own")
}
