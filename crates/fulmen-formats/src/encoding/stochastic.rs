//! Adds a small update to encoded values, by stochastic rounding on the scales that they have.
//!
//! Rounding to nearest takes a value that has moved by less than half a step back to where it was.
//! Stochastic rounding instead goes to one of the two levels around the moved value, with the
//! probabilities that make the expected result equal to it.

use rayon::prelude::*;

use super::block::Block;
use super::floats::{Bf16, F16};
use super::fp8::E4M3;
use super::iq4_nl::Iq4Nl;
use super::k_quants::{Q4K, Q5K, Q6K};
use super::q5::{Q5_0, Q5_1};
use super::q8_0::Q8_0;
use super::{Encoding, VALUES_PER_TASK};

/// The most values that a block has.
const MAX_BLOCK_VALUES: usize = 256;
/// The most by which a block's update is enlarged, to make up for the values that cannot move.
const MAX_GAIN: f64 = 1.25;

/// A block in which each value has a quant of its own, from 0 to `HIGHEST_QUANT`.
pub trait ScalarBlock: Block {
    const HIGHEST_QUANT: u8;

    /// The block with the same scales, and with these quants.
    fn with_quants(self, quants: &[u8]) -> Self;

    /// The quant, with its fraction, of the value that lies `share` of the way from the level of
    /// quant 0 to that of the highest quant.
    fn fractional_quant(share: f64) -> f64 {
        share * f64::from(Self::HIGHEST_QUANT)
    }
}

impl Encoding {
    /// `bytes` with `update` added to their values, which keep their scales. `draws` has a uniform
    /// random number in `0..1` for each value.
    ///
    /// Returns `None` for the formats with a codebook, whose values cannot move one at a time, for
    /// `F32`, which needs no rounding, and for the formats that no conversion has as its target.
    pub fn add_stochastically(
        self,
        bytes: &[u8],
        update: &[f32],
        draws: &[f32],
    ) -> Option<Vec<u8>> {
        let sum = match self {
            Self::F16 => map_blocks(bytes, update, draws, add_to_float::<F16>),
            Self::BF16 => map_blocks(bytes, update, draws, add_to_float::<Bf16>),
            Self::F8_E4M3 => map_blocks(bytes, update, draws, add_to_float::<E4M3>),
            Self::Q8_0 => map_blocks(bytes, update, draws, add_to_block::<Q8_0>),
            Self::Q6_K => map_blocks(bytes, update, draws, add_to_block::<Q6K>),
            Self::Q5_1 => map_blocks(bytes, update, draws, add_to_block::<Q5_1>),
            Self::Q5_0 => map_blocks(bytes, update, draws, add_to_block::<Q5_0>),
            Self::Q5_K => map_blocks(bytes, update, draws, add_to_block::<Q5K>),
            Self::Q4_K => map_blocks(bytes, update, draws, add_to_block::<Q4K>),
            Self::IQ4_NL => map_blocks(bytes, update, draws, add_to_block::<Iq4Nl>),
            Self::F32 | Self::IQ3_S | Self::IQ3_XXS | Self::IQ2_S => return None,
            Self::Q4_1 | Self::Q4_0 | Self::IQ4_XS | Self::Q3_K | Self::Q2_K => return None,
        };
        Some(sum)
    }
}

/// Applies `add` to each block that has an update, on all threads.
fn map_blocks<B: Block>(
    bytes: &[u8],
    update: &[f32],
    draws: &[f32],
    add: impl Fn(B, &[f32], &[f32]) -> B + Sync,
) -> Vec<u8> {
    let mut sum = bytes.to_vec();
    let blocks: &mut [B] = bytemuck::cast_slice_mut(&mut sum);
    blocks
        .par_iter_mut()
        .zip_eq(update.par_chunks(B::VALUES))
        .zip_eq(draws.par_chunks(B::VALUES))
        .with_min_len(VALUES_PER_TASK / B::VALUES)
        .for_each(|((block, update), draws)| {
            if update.iter().any(|&change| change != 0.0) {
                *block = add(*block, update, draws);
            }
        });
    sum
}

/// Adds to a float of one or two bytes. Its bits are a sign, followed by a code that counts up with
/// the magnitude.
fn add_to_float<B: Block>(float: B, update: &[f32], draws: &[f32]) -> B {
    let from_bits =
        |bits: u16| -> B { *bytemuck::from_bytes(&bits.to_le_bytes()[..size_of::<B>()]) };
    let value_of = |float: B| {
        let mut value = [0.0];
        B::decode(&[float], 0, &mut value);
        f64::from(value[0])
    };
    let sum = value_of(float) + f64::from(update[0]);
    let magnitude = sum.abs();

    let nearest = B::encode(&[magnitude as f32], None);
    let mut bytes = [0; 2];
    bytes[..size_of::<B>()].copy_from_slice(bytemuck::bytes_of(&nearest));
    let mut code = u16::from_le_bytes(bytes);
    if value_of(nearest) > magnitude {
        code -= 1;
    }
    let lower = value_of(from_bits(code));
    let upper = value_of(from_bits(code + 1));
    // After the largest float comes an infinity or a NaN, and either makes this comparison false.
    if f64::from(draws[0]) < (magnitude - lower) / (upper - lower) {
        code += 1;
    }
    let sign = u16::from(sum < 0.0) << (8 * size_of::<B>() - 1);
    from_bits(sign | code)
}

fn add_to_block<B: ScalarBlock>(block: B, update: &[f32], draws: &[f32]) -> B {
    let decode = |block: B| {
        let mut values = [0.0; MAX_BLOCK_VALUES];
        B::decode(&[block], 0, &mut values[..B::VALUES]);
        values
    };
    let with_all_quants = |quant: u8| block.with_quants(&[quant; MAX_BLOCK_VALUES][..B::VALUES]);
    let values = decode(block);
    // The two ends of each value's levels. A negative scale makes the first level the highest.
    let first_levels = decode(with_all_quants(0));
    let last_levels = decode(with_all_quants(B::HIGHEST_QUANT));

    // A value at an end of its levels cannot move outwards, which would lose about 5% of the update
    // at four bits. The block's other values move that much further instead.
    let mut wanted = 0f64;
    let mut possible = 0f64;
    for (i, &change) in update.iter().enumerate() {
        let room_below = first_levels[i].min(last_levels[i]) - values[i];
        let room_above = first_levels[i].max(last_levels[i]) - values[i];
        wanted += f64::from(change).powi(2);
        possible += f64::from(change) * f64::from(change.max(room_below).min(room_above));
    }
    let gain = (wanted / possible.abs()).min(MAX_GAIN);

    let mut quants = [0; MAX_BLOCK_VALUES];
    for (i, &change) in update.iter().enumerate() {
        let first_level = f64::from(first_levels[i]);
        let range = f64::from(last_levels[i]) - first_level;
        // With a scale of zero, every quant stands for the same value.
        if range == 0.0 {
            continue;
        }
        let sum = f64::from(values[i]) + gain * f64::from(change);
        let share = ((sum - first_level) / range).clamp(0.0, 1.0);
        // The cast rounds down.
        quants[i] = (B::fractional_quant(share) + f64::from(draws[i])) as u8;
    }
    block.with_quants(&quants[..B::VALUES])
}

#[cfg(test)]
mod tests {
    use super::*;

    const DRAW_COUNT: usize = 200;

    fn decode(encoding: Encoding, bytes: &[u8]) -> Vec<f32> {
        let mut values = vec![0.0; MAX_BLOCK_VALUES];
        encoding.decode(bytes, 0, &mut values);
        values
    }

    fn scalar_encodings() -> Vec<Encoding> {
        let mut encodings = Encoding::ALL.to_vec();
        encodings.retain(|encoding| encoding.add_stochastically(&[], &[], &[]).is_some());
        assert_eq!(encodings.len(), 10);
        encodings
    }

    #[test]
    fn the_mean_over_all_draws_is_the_sum_and_other_values_stay() {
        let values: Vec<f32> = (0..MAX_BLOCK_VALUES).map(|i| (i as f32).sin()).collect();
        // These values lie well inside their blocks' levels.
        let is_updated = |i: usize| i.is_multiple_of(2) && values[i].abs() < 0.6;
        let update: Vec<f32> = (0..MAX_BLOCK_VALUES)
            .map(|i| f32::from(is_updated(i)) * 0.03 * (1.7 * i as f32).cos())
            .collect();
        for encoding in scalar_encodings() {
            let bytes = encoding.encode(&values);
            let start = decode(encoding, &bytes);
            let mut mean_changes = vec![0.0; MAX_BLOCK_VALUES];
            for index in 0..DRAW_COUNT {
                let draws = [(index as f32 + 0.5) / DRAW_COUNT as f32; MAX_BLOCK_VALUES];
                let sum = encoding.add_stochastically(&bytes, &update, &draws);
                for (i, value) in decode(encoding, &sum.unwrap()).into_iter().enumerate() {
                    assert!(is_updated(i) || value == start[i], "{encoding} at {i}");
                    mean_changes[i] += (value - start[i]) / DRAW_COUNT as f32;
                }
            }
            for (got, want) in mean_changes.iter().zip(&update) {
                assert!((got - want).abs() < 5e-4, "{encoding}: {got}, not {want}");
            }
        }
    }

    #[test]
    fn an_update_past_the_last_level_stops_there() {
        for encoding in scalar_encodings() {
            for sign in [1.0, -1.0] {
                let bytes = encoding.encode(&[sign * encoding.limit(); MAX_BLOCK_VALUES]);
                let update = [sign * encoding.limit() / 2.0; MAX_BLOCK_VALUES];
                for draw in [0.0, 0.999] {
                    let draws = [draw; MAX_BLOCK_VALUES];
                    let sum = encoding.add_stochastically(&bytes, &update, &draws);
                    for value in decode(encoding, &sum.unwrap()) {
                        let share = value / (sign * encoding.limit());
                        assert!((0.99..1.6).contains(&share), "{encoding}: {value}");
                    }
                }
            }
        }
    }
}
