use ndarray::{Array2, ArrayView2};

use super::bridge::Kernel;
use super::math::row;
use super::output::map_rows;
use super::{HostTensor, Isa};

#[derive(Debug)]
pub struct Rotary {
    pub isa: Isa,
    pub cos: HostTensor,
    pub sin: HostTensor,
    pub head_dim: usize,
    pub partner_offset: usize,
}

impl Rotary {
    /// `direction` is 1 to turn forwards and -1 to turn back.
    fn turn(&self, input: ArrayView2<f32>, direction: f32) -> Array2<f32> {
        let (cos, sin) = (self.cos.matrix(), self.sin.matrix());
        map_rows(
            self.isa,
            input.dim(),
            #[inline(always)]
            |token, output| {
                output.copy_from_slice(row(&input, token));
                let (cos, sin) = (row(&cos, token), row(&sin, token));
                for head in output.chunks_mut(self.head_dim) {
                    let (firsts, seconds) = head.split_at_mut(self.partner_offset);
                    for ((first, second), (cos, sin)) in
                        firsts.iter_mut().zip(seconds).zip(cos.iter().zip(sin))
                    {
                        let sin = sin * direction;
                        (*first, *second) =
                            (*first * cos - *second * sin, *second * cos + *first * sin);
                    }
                }
            },
        )
    }
}

impl Kernel<1> for Rotary {
    fn forward(&self, [input]: [ArrayView2<f32>; 1]) -> Array2<f32> {
        self.turn(input, 1.0)
    }

    fn backward(&self, _: [ArrayView2<f32>; 1], upstream: ArrayView2<f32>) -> [Array2<f32>; 1] {
        [self.turn(upstream, -1.0)]
    }
}
