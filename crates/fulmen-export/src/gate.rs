//! The quality gate: whether an artifact's answers are still close enough to the source model's.
//!
//! A *change* is how far the artifact moves an answer's probabilities, and `p95_change` is the 95th
//! percentile of those changes. The *reference* is the model that the artifact is compared with.

use fulmen_formats::Arithmetic;
use fulmen_formats::manifest::{AnswerComparison, Gate, GateLimits};

use crate::error::ExportSettingsError;

/// Measurements are ratios of counts, so one that equals its limit may miss that limit by a
/// rounding error. This much excess is therefore allowed.
const ROUNDING_SLACK: f64 = 1e-12;

/// One of the limits that bound a number.
struct NumericLimit {
    /// The limit's key in a recipe.
    key: &'static str,
    /// `None` if the limit is not set.
    value: Option<f64>,
    is_minimum: bool,
    /// Picks the measurement that the limit bounds.
    measure: fn(&AnswerComparison) -> f64,
}

fn numeric_limits(limits: &GateLimits) -> [NumericLimit; 5] {
    [
        NumericLimit {
            key: "min_same_answers",
            value: limits.min_same_answers,
            is_minimum: true,
            measure: |comparison| comparison.same_answers,
        },
        NumericLimit {
            key: "max_mean_change",
            value: limits.max_mean_change,
            is_minimum: false,
            measure: |comparison| comparison.mean_change,
        },
        NumericLimit {
            key: "max_p95_change",
            value: limits.max_p95_change,
            is_minimum: false,
            measure: |comparison| comparison.p95_change,
        },
        NumericLimit {
            key: "max_accuracy_drop",
            value: limits.max_accuracy_drop,
            is_minimum: false,
            measure: |comparison| comparison.reference_accuracy - comparison.accuracy,
        },
        NumericLimit {
            key: "max_ece_increase",
            value: limits.max_ece_increase,
            is_minimum: false,
            measure: |comparison| comparison.ece - comparison.reference_ece,
        },
    ]
}

/// Checks that each limit of the gate called `gate_name` is between 0 and 1.
pub fn validate(gate_name: &str, limits: &GateLimits) -> Result<(), ExportSettingsError> {
    for limit in numeric_limits(limits) {
        if let Some(value) = limit.value
            && !(0.0..=1.0).contains(&value)
        {
            return Err(ExportSettingsError::LimitOutOfRange {
                gate: gate_name.into(),
                limit: limit.key,
                value,
            });
        }
    }
    Ok(())
}

/// Checks the comparison of an artifact with its source against `limits`. The artifact answered in
/// `arithmetic`.
pub fn evaluate(comparison: AnswerComparison, arithmetic: Arithmetic, limits: GateLimits) -> Gate {
    let mut failures = Vec::new();
    for limit in numeric_limits(&limits) {
        let Some(bound) = limit.value else {
            continue;
        };
        let measured = (limit.measure)(&comparison);
        let excess = if limit.is_minimum {
            bound - measured
        } else {
            measured - bound
        };
        if excess > ROUNDING_SLACK {
            failures.push(format!(
                "{} is {bound}, and {measured:.4} was measured",
                limit.key
            ));
        }
    }
    // This is the confidence interval of the change in accuracy. Only a fall counts as a failure.
    let [low, high] = comparison.accuracy_interval;
    if limits.within_noise == Some(true) && high < 0.0 {
        failures.push(format!(
            "accuracy fell beyond noise (the interval is {low:+.4} to {high:+.4})"
        ));
    }
    Gate {
        passed: failures.is_empty(),
        failures,
        limits,
        arithmetic: Some(arithmetic),
        comparison,
        llama_server: None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// The failures of a fixed comparison under `limits`. In that comparison the accuracy falls by
    /// 0.03, and the ECE rises by 0.02.
    fn failures(limits: Value, accuracy_interval: [f64; 2]) -> String {
        let comparison = AnswerComparison {
            count: 100,
            same_answers: 0.98,
            mean_change: 0.01,
            p95_change: 0.04,
            accuracy: 0.77,
            reference_accuracy: 0.8,
            accuracy_interval,
            within_noise: false,
            ece: 0.07,
            reference_ece: 0.05,
        };
        let limits = serde_json::from_value(limits).unwrap();
        evaluate(comparison, Arithmetic::F32, limits)
            .failures
            .join("; ")
    }

    #[test]
    fn each_limit_passes_at_its_value_and_fails_past_it() {
        for (key, met, broken) in [
            ("min_same_answers", 0.98, 0.981),
            ("max_mean_change", 0.01, 0.009),
            ("max_p95_change", 0.04, 0.039),
            ("max_accuracy_drop", 0.03, 0.029),
            ("max_ece_increase", 0.02, 0.019),
        ] {
            assert_eq!(failures(json!({key: met}), [0.0; 2]), "");
            assert!(failures(json!({key: broken}), [0.0; 2]).starts_with(key));
        }
    }

    #[test]
    fn within_noise_fails_only_if_the_whole_interval_is_below_zero() {
        let passes = |interval| failures(json!({"within_noise": true}), interval).is_empty();
        assert!(!passes([-0.05, -0.01]));
        assert!(passes([-0.05, 0.0]));
        assert!(passes([0.01, 0.05]));
    }
}
