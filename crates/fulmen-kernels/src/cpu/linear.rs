use fulmen_formats::Matrix;
use ndarray::{Array2, ArrayView2};

use super::bridge::Kernel;
use super::matmul::Products;
use super::matmul::Right::{AsIs, Transposed};
use super::{Isa, rounded};

#[derive(Debug)]
pub struct Linear {
    pub isa: Isa,
    pub weight: Matrix,
    /// Whether the forward pass is in 16-bit integers.
    pub is_rounded: bool,
}

impl Kernel<1> for Linear {
    fn forward(&self, [input]: [ArrayView2<f32>; 1]) -> Array2<f32> {
        if self.is_rounded {
            rounded::product(self.isa, input, &self.weight)
        } else {
            self.isa.par_product(input, Transposed(&self.weight))
        }
    }

    fn backward(&self, _: [ArrayView2<f32>; 1], upstream: ArrayView2<f32>) -> [Array2<f32>; 1] {
        [self.isa.par_product(upstream, AsIs(&self.weight))]
    }
}

/// A linear layer whose side path adds into the same output. Its inputs are the tokens, `down` and `up`.
#[derive(Debug)]
pub struct LoraLinear {
    pub base: Linear,
    pub scale: f32,
}

impl LoraLinear {
    fn bottleneck(&self, input: ArrayView2<f32>, down: ArrayView2<f32>) -> Array2<f32> {
        self.base.isa.par_product(input, Transposed(&down)) * self.scale
    }
}

impl Kernel<3> for LoraLinear {
    fn forward(&self, [input, down, up]: [ArrayView2<f32>; 3]) -> Array2<f32> {
        let mut output = self.base.forward([input]);
        self.base.isa.par_add_product(
            self.bottleneck(input, down).view(),
            Transposed(&up),
            &mut output,
        );
        output
    }

    fn backward(
        &self,
        [input, down, up]: [ArrayView2<f32>; 3],
        upstream: ArrayView2<f32>,
    ) -> [Array2<f32>; 3] {
        let isa = self.base.isa;
        let bottleneck_gradient = isa.par_product(upstream, AsIs(&up)) * self.scale;
        let [mut input_gradient] = self.base.backward([input], upstream);
        isa.par_add_product(bottleneck_gradient.view(), AsIs(&down), &mut input_gradient);
        [
            input_gradient,
            isa.par_product(bottleneck_gradient.t(), AsIs(&input)),
            isa.par_product(upstream.t(), AsIs(&self.bottleneck(input, down).view())),
        ]
    }
}

/// A linear layer whose weight is its second input.
#[derive(Debug)]
pub struct TrainedLinear(pub Isa);

impl Kernel<2> for TrainedLinear {
    fn forward(&self, [input, weight]: [ArrayView2<f32>; 2]) -> Array2<f32> {
        self.0.par_product(input, Transposed(&weight))
    }

    fn backward(
        &self,
        [input, weight]: [ArrayView2<f32>; 2],
        upstream: ArrayView2<f32>,
    ) -> [Array2<f32>; 2] {
        [
            self.0.par_product(upstream, AsIs(&weight)),
            self.0.par_product(upstream.t(), AsIs(&input)),
        ]
    }
}
