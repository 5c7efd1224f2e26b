//! Each codec against what `tests/oracles/make_codecs.py` stored of ggml, gguf-py and PyTorch.

use std::path::{Path, PathBuf};

use serde_json::Value;
use sha2::{Digest, Sha256};

use super::*;
use crate::{Matrix, safetensors, sha256, text};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../tests/fixtures/codecs")
        .join(name)
}

fn numbers(name: &str) -> Vec<f32> {
    Matrix::from(safetensors::open(&fixture("numbers.safetensors")).unwrap()[name].clone()).to_f32()
}

/// Each block format, with ggml's results for it.
fn block_formats() -> impl Iterator<Item = (Encoding, Value)> {
    let results: Value = text::read_json(&fixture("ggml.json")).unwrap();
    let formats = Encoding::ALL
        .into_iter()
        .filter(|encoding| encoding.block_values() > 1);
    formats.map(move |encoding| (encoding, results[encoding.to_string()].clone()))
}

fn round_trip(encoding: Encoding, values: &[f32], importance: Option<&[f32]>) -> Vec<f32> {
    let mut decoded = vec![f32::NAN; values.len()];
    encoding.decode(
        &encoding.encode_weighted(values, importance),
        0,
        &mut decoded,
    );
    decoded
}

fn squared_error(got: &[f32], want: &[f32], weights: &[f32]) -> f64 {
    let errors = got.iter().zip(want).zip(weights.iter().cycle());
    errors
        .map(|((&got, &want), &weight)| f64::from(got - want).powi(2) * f64::from(weight))
        .sum()
}

#[test]
fn arbitrary_blocks_decode_as_in_gguf_py() {
    for (encoding, ggml) in block_formats() {
        // The stored hash is of 512 blocks, which are enough to reach every codebook entry.
        let mut values = vec![0.0; 512 * encoding.block_values()];
        // Hashes, of 32 bytes each, serve as reproducible arbitrary bytes.
        let digest_count = encoding.byte_len(values.len()).unwrap() / 32;
        let bytes: Vec<u8> = (0..digest_count)
            .flat_map(|index| Sha256::digest(index.to_string()))
            .collect();
        encoding.decode(&bytes, 0, &mut values);
        // Adding 0 turns -0 into 0, so that equal values have equal bytes.
        let plain: Vec<f32> = values
            .into_iter()
            .map(|value| if value.is_finite() { value + 0.0 } else { 0.0 })
            .collect();
        assert_eq!(
            sha256(Encoding::F32.encode(&plain)),
            ggml["decoded_sha256"],
            "{encoding}"
        );
    }
}

#[test]
fn no_encoder_leaves_more_error_than_ggmls() {
    let values = numbers("values");
    let importance = numbers("importance");
    for (encoding, ggml) in block_formats() {
        // The fixture has two errors for each format: without the importance, and with it.
        for (at, importance) in [None, Some(&importance[..])].into_iter().enumerate() {
            let error = squared_error(
                &round_trip(encoding, &values, importance),
                &values,
                importance.unwrap_or(&[1.0]),
            );
            let ratio = error / ggml["errors"][at].as_f64().unwrap();
            assert!(
                (0.5..=1.0001).contains(&ratio),
                "{encoding}, weighted {at}: {ratio}"
            );
        }
    }
}

#[test]
fn fp8_is_pytorchs_on_every_code_and_on_either_side_of_every_tie() {
    let inputs = numbers("fp8_inputs");
    let codes: Vec<u8> = numbers("fp8_codes")
        .into_iter()
        .map(|code| code as u8)
        .collect();
    assert_eq!(Encoding::F8_E4M3.encode(&inputs), codes);
    let mut decoded = [0.0; 256];
    let all_codes: Vec<u8> = (0..=255).collect();
    Encoding::F8_E4M3.decode(&all_codes, 0, &mut decoded);
    // The first 256 inputs are the values of the 256 codes, in order.
    for (got, want) in decoded.into_iter().zip(inputs) {
        assert!(
            got.to_bits() == want.to_bits() || (got.is_nan() && want.is_nan()),
            "{got} is not {want}"
        );
    }
}

#[test]
fn floats_round_to_the_nearest() {
    let values: Vec<f32> = (0..256).map(|index| (index as f32 * 0.37).sin()).collect();
    // No value is larger than 1, so each limit is half of the format's step just below 1.
    for (encoding, limit) in [
        (Encoding::F32, 0.0),
        (Encoding::F16, 2f32.powi(-12)),
        (Encoding::BF16, 2f32.powi(-9)),
    ] {
        assert!(
            round_trip(encoding, &values, None)
                .iter()
                .zip(&values)
                .all(|(got, want)| (got - want).abs() <= limit)
        );
    }
}

#[test]
fn the_vectorized_threaded_encoder_writes_the_bytes_of_a_plain_loop() {
    let values = numbers("values");
    let importance = numbers("importance");
    for (encoding, _) in block_formats() {
        let plain = with_block!(encoding, B => {
            let blocks: Vec<B> = values
                .chunks(B::VALUES)
                .zip(importance.chunks(B::VALUES).cycle())
                .map(|(values, weights)| B::encode(values, Some(weights)))
                .collect();
            bytemuck::cast_slice::<B, u8>(&blocks).to_vec()
        });
        assert!(
            encoding.encode_weighted(&values, Some(&importance)) == plain,
            "{encoding}"
        );
    }
}

#[test]
fn degenerate_blocks_stay_finite_and_near() {
    let usual = &numbers("values")[..256];
    let block_of = |value: &dyn Fn(usize) -> f32| -> Vec<f32> { (0..256).map(value).collect() };
    // An importance that is zero for every column but one.
    let one_column = block_of(&|at| f32::from(at == 9) * 1e30);
    for (encoding, _) in block_formats() {
        // The last column is the largest allowed squared error, as a share of the sum of squares.
        for (case, values, limit) in [
            ("zeros", block_of(&|_| 0.0), 0.0),
            ("positive", block_of(&|_| 0.3), 0.1),
            ("negative", block_of(&|_| -0.3), 0.1),
            ("offset", block_of(&|at| 1.0 + usual[at]), 0.1),
            // No point of a codebook has a zero, so an outlier drags its group along.
            (
                "one outlier",
                block_of(&|at| if at == 70 { -50.0 } else { usual[at] }),
                0.5,
            ),
            (
                "some zero sub-blocks",
                block_of(&|at| usual[at] * f32::from(at / 32 % 2 == 0)),
                0.2,
            ),
            ("small", block_of(&|at| usual[at] * 0.01), 0.2),
            (
                "too small for any scale",
                block_of(&|at| usual[at] * 1e-36),
                1.0,
            ),
            (
                "at the limit",
                block_of(&|at| encoding.limit().copysign(usual[at])),
                0.3,
            ),
        ] {
            for importance in [None, Some(&[0.0; 256][..]), Some(&one_column[..])] {
                let decoded = round_trip(encoding, &values, importance);
                let error = squared_error(&decoded, &values, &[1.0]);
                let energy = squared_error(&[0.0; 256], &values, &[1.0]);
                // `error` counts all columns alike, but the encoder was told that only one of them
                // matters.
                let limit = if importance == Some(&one_column) {
                    4.0
                } else {
                    limit
                };
                assert!(
                    error <= limit * energy,
                    "{encoding}, {case}: {error} of {energy}"
                );
            }
        }
    }
}

#[test]
fn any_range_decodes_as_part_of_the_whole_even_at_an_odd_address() {
    let values = &numbers("values")[..512];
    for encoding in Encoding::ALL {
        let shifted = [vec![0], encoding.encode(values)].concat();
        let whole = round_trip(encoding, values, None);
        for range in [0..0, 0..1, 5..9, 16..48, 31..97, 32..64, 200..300, 511..512] {
            let mut part = vec![f32::NAN; range.len()];
            encoding.decode(&shifted[1..], range.start, &mut part);
            assert_eq!(part, whole[range], "{encoding}");
        }
    }
}
