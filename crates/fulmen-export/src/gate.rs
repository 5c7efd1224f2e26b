//! Whether an artifact still gives its source's answers.

use fulmen_formats::manifest::{Comparison, Gate, Limits};

/// Shares are ratios of counts, so one that equals its limit may miss it by a rounding error.
const SLACK: f64 = 1e-12;

fn numbers(limits: &Limits) -> [(&'static str, Option<f64>); 5] {
    [
        ("min_same_answers", limits.min_same_answers),
        ("max_mean_change", limits.max_mean_change),
        ("max_p95_change", limits.max_p95_change),
        ("max_accuracy_drop", limits.max_accuracy_drop),
        ("max_ece_increase", limits.max_ece_increase),
    ]
}

pub fn validate(limits: &Limits) -> Result<(), String> {
    numbers(limits)
        .into_iter()
        .try_for_each(|(key, limit)| match limit {
            Some(limit) if !(0.0..=1.0).contains(&limit) => {
                Err(format!("{key} is {limit}; write a share from 0 to 1"))
            }
            _ => Ok(()),
        })
}

pub fn judge(comparison: Comparison, limits: Limits) -> Gate {
    let Comparison {
        same_answers,
        mean_change,
        p95_change,
        accuracy_interval: [low, high],
        ..
    } = comparison;
    let accuracy_drop = comparison.reference_accuracy - comparison.accuracy;
    let found = [
        same_answers,
        mean_change,
        p95_change,
        accuracy_drop,
        comparison.ece - comparison.reference_ece,
    ];
    let broken = numbers(&limits)
        .into_iter()
        .zip(found)
        .filter_map(|((key, limit), found)| {
            let excess = if key.starts_with("min") {
                limit? - found
            } else {
                found - limit?
            };
            (excess > SLACK).then_some(format!("{key} is {}, and {found:.4} was measured", limit?))
        });
    let mut failures = Vec::from_iter(broken);
    // An artifact that scores better than its source, beyond noise, has not failed.
    if limits.within_noise == Some(true) && high < 0.0 {
        failures.push(format!(
            "accuracy fell beyond noise (the interval is {low:+.4} to {high:+.4})"
        ));
    }
    Gate {
        passed: failures.is_empty(),
        failures,
        limits,
        comparison,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_limit_passes_at_its_value_and_fails_past_it() {
        let failures = |limits, accuracy_interval| {
            let comparison = Comparison {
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
            judge(comparison, serde_json::from_value(limits).unwrap())
                .failures
                .join("; ")
        };
        for ((key, _), (met, broken)) in numbers(&Limits::default()).into_iter().zip([
            (0.98, 0.981),
            (0.01, 0.009),
            (0.04, 0.039),
            (0.03, 0.029),
            (0.02, 0.019),
        ]) {
            assert_eq!(failures(json!({key: met}), [0.0; 2]), "");
            assert!(failures(json!({key: broken}), [0.0; 2]).starts_with(key));
        }
        let noise = |interval| failures(json!({"within_noise": true}), interval).is_empty();
        assert_eq!(
            [[-0.05, -0.01], [-0.05, 0.0], [0.01, 0.05]].map(noise),
            [false, true, true]
        );
    }
}
