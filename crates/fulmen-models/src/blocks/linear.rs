use std::sync::{Arc, Mutex};

use burn::module::{Module, Param};
use burn::tensor::Tensor;
use fulmen_formats::Matrix;
use fulmen_kernels::{LowRank, Ops, Weight, to_vec};
use ndarray::Array2;

use crate::LoraPair;

/// A weight of any kind, with an optional LoRA side path.
#[derive(Debug, Module)]
pub struct Linear {
    name: String,
    #[module(skip)]
    dims: [usize; 2],
    #[module(skip)]
    weight: Weight,
    /// Takes the place of `weight` while all weights are trained.
    trained: Option<Param<Tensor<2>>>,
    lora: Option<Lora>,
    #[module(skip)]
    observer: Option<Arc<Mutex<InputSums>>>,
}

/// What a linear layer has been given so far.
#[derive(Debug)]
pub struct InputSums {
    /// For each input, the sum of its squares.
    pub squares: Vec<f64>,
    /// How many tokens were summed.
    pub tokens: usize,
}

#[derive(Debug, Module)]
struct Lora {
    lora_a: Param<Tensor<2>>,
    lora_b: Param<Tensor<2>>,
    scale: f32,
}

impl Linear {
    pub(crate) fn new(
        name: String,
        matrix: Matrix,
        trained: Option<Param<Tensor<2>>>,
        ops: &Ops,
    ) -> Self {
        let (dims, weight) = (
            matrix.dims(),
            if trained.is_some() {
                Weight::Packed(matrix)
            } else {
                ops.weight(matrix)
            },
        );
        Self {
            name,
            dims,
            weight,
            trained,
            lora: None,
            observer: None,
        }
    }

    pub(crate) fn forward(&self, input: Tensor<2>, ops: &Ops) -> Tensor<2> {
        if let Some(observer) = &self.observer {
            let squares = ops.read_within_pass(input.clone().square().sum_dim(0));
            let mut sums = observer.lock().expect("nothing panics under this lock");
            sums.squares
                .iter_mut()
                .zip(squares)
                .for_each(|(sum, square)| *sum += f64::from(square));
            sums.tokens += input.dims()[0];
        }
        if let Some(weight) = &self.trained {
            return ops.trained_linear(input, weight.val());
        }
        let side = self.lora.as_ref().map(|lora| LowRank {
            down: lora.lora_a.val(),
            up: lora.lora_b.val(),
            scale: lora.scale,
        });
        ops.linear(input, &self.weight, side)
    }

    /// The module's name within the text model, such as `layers.0.mlp.up_proj`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// `[outputs, inputs]`.
    pub fn dims(&self) -> [usize; 2] {
        self.dims
    }

    /// Starts to sum the squares of the layer's inputs.
    pub fn observe(&mut self) -> Arc<Mutex<InputSums>> {
        let sums = InputSums {
            squares: vec![0.0; self.dims[1]],
            tokens: 0,
        };
        self.observer.insert(Arc::new(Mutex::new(sums))).clone()
    }

    /// Adds a side path, or replaces the one there is.
    pub(crate) fn attach(&mut self, pair: &LoraPair, scale: f32, ops: &Ops, trainable: bool) {
        let parameter = |values: &Array2<f32>| {
            let tensor = ops.tensor(values.iter().copied().collect(), values.dim().into());
            Param::from_tensor(if trainable { tensor.autodiff() } else { tensor })
        };
        self.lora = Some(Lora {
            lora_a: parameter(&pair.down),
            lora_b: parameter(&pair.up),
            scale,
        });
    }

    /// The side path's parameters: `down`, then `up`.
    pub(crate) fn lora_parameters(&self) -> Option<[&Param<Tensor<2>>; 2]> {
        self.lora.as_ref().map(|lora| [&lora.lora_a, &lora.lora_b])
    }

    /// The side path's current values.
    pub fn lora_pair(&self) -> Option<LoraPair> {
        let [down, up] = self.lora_parameters()?.map(|parameter| {
            Array2::from_shape_vec(parameter.dims(), to_vec(parameter.val()))
                .expect("the shape is the tensor's own")
        });
        Some(LoraPair { down, up })
    }
}
