//! Which differences in provenance one set of reads may contain.
//!
//! FP8 activations move logits about as much as FP8 weights do, so reads with and without them are
//! never mixed. The other arithmetics differ too little to matter to a fit, so a CPU and a GPU may
//! share one dataset.

use fulmen_formats::Arithmetic;
use fulmen_formats::identity::{ModelIdentity, without_model};
use fulmen_formats::stored::MadeFrom;

/// Whether reads with this provenance had their activations rounded to FP8. A provenance that
/// records no arithmetic counts as not rounded.
pub(super) fn has_fp8_activations(made_from: &MadeFrom) -> bool {
    Arithmetic::recorded_in(made_from) == Some(Arithmetic::Fp8)
}

/// Whether two provenances name the same model, and are equal in all else but their arithmetic.
pub(crate) fn have_same_inputs(left: &MadeFrom, right: &MadeFrom) -> bool {
    let without_arithmetic = |made_from: &MadeFrom| {
        let mut inputs = without_model(made_from);
        inputs.remove(Arithmetic::KEY);
        inputs
    };
    let difference =
        ModelIdentity::recorded_in(left).difference(&ModelIdentity::recorded_in(right));
    difference.is_none() && without_arithmetic(left) == without_arithmetic(right)
}
