use fulmen_formats::Matrix;
use ndarray::{Array2, ArrayView2};

use super::Isa;
use super::bridge::Kernel;
use super::matmul::Right::{AsIs, Transposed};

#[derive(Debug)]
pub struct Linear {
    pub isa: Isa,
    pub weight: Matrix,
}

impl Kernel<1> for Linear {
    fn forward(&self, [input]: [ArrayView2<f32>; 1]) -> Array2<f32> {
        self.isa.par_product(input, Transposed(&self.weight))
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
        self.base.isa.par_add_product(self.bottleneck(input, down).view(), Transposed(&up), &mut output);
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
