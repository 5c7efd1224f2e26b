//! How far a GPU's results may be from the oracle's.

use super::*;

/// The device that computes in `f32` with the plain kernels, and the one that uses tensor cores.
pub const DEVICES: [&str; 2] = ["cuda-exact", "cuda"];
/// The most that a logit may differ from the oracle's, in `f32`.
const F32_LIMIT: f64 = 1e-3;
/// An error in `bf16` may be this many times that of PyTorch's own `bf16`.
pub const BF16_FACTOR: f64 = 2.0;

/// What `make_bfloat16.py` has stored about PyTorch in `bf16`.
pub fn bf16_reference(architecture: &str) -> Value {
    read_json(&fixture("bfloat16.json"))[architecture].take()
}

/// The largest difference between PyTorch's logits in `bf16` and in `f32`.
#[track_caller]
pub fn pytorch_bf16_error(architecture: &str, case: &str) -> f64 {
    bf16_reference(architecture)[case].as_f64().unwrap()
}

/// Asserts that logits from one of [`DEVICES`] are close enough to the oracle's, and prints the
/// difference. For `cuda`, `case` names the entry of `bfloat16.json` that has the same input.
#[track_caller]
pub fn assert_within_limit(
    got: &[f64],
    want: &[f64],
    device: &str,
    architecture: &str,
    case: &str,
) {
    let limit = if device == "cuda" {
        BF16_FACTOR * pytorch_bf16_error(architecture, case)
    } else {
        F32_LIMIT
    };
    let title = format!("{architecture} {case} on {device}");
    println!("{title}: {:.1e}, limit {limit:.1e}", largest_gap(got, want));
    assert_close(got, want, limit, &title);
}

/// `|got - want| / |want|`, in the L2 norm.
#[track_caller]
pub fn relative_error<T: Copy + Into<f64>>(got: &[T], want: &[T]) -> f64 {
    assert_eq!(got.len(), want.len());
    let mut squared_error = 0.0;
    let mut squared_norm = 0.0;
    for (&got, &want) in got.iter().zip(want) {
        let want: f64 = want.into();
        squared_error += (got.into() - want).powi(2);
        squared_norm += want.powi(2);
    }
    (squared_error / squared_norm).sqrt()
}
