use fulmen_calibrate::{Fit, Metrics, PolicyRow};
use fulmen_decision::{AttentionMode, QuestionType};
use fulmen_export::Applied;

use crate::output::{notice, table};

/// Those that could not be fitted give a notice.
pub fn fits(fits: &[Fit]) -> String {
    let span = |[low, high]: [f64; 2]| format!("{low:.2} to {high:.2}");
    let rows = fits.iter().flat_map(|fit| {
        if let Some(reason) = &fit.kept {
            notice(format!(
                "{} keeps temperature {}: {reason}",
                fit.kind, fit.temperature
            ));
        }
        let scores = |of: fn(&Metrics) -> f64| {
            fit.out_of_fold
                .iter()
                .map(|sides| format!("{:.3} -> {:.3}", of(&sides.shipped), of(&sides.refit)))
                .collect()
        };
        let (fitted, interval) = if fit.kept.is_some() {
            ("none".into(), String::new())
        } else {
            (format!("{:.3}", fit.temperature), span(fit.interval))
        };
        let own = vec![
            fit.kind.to_string(),
            fit.attention_mode.to_string(),
            fit.count.to_string(),
            format!("{:.3}", fit.previous),
            fitted,
            interval,
            scores(|scores| scores.nll),
            scores(|scores| scores.brier),
            scores(|scores| scores.ece),
            fit.verdict.to_string(),
        ];
        let bands = fit.bands.iter().map(|band| {
            let name = format!("  {} to {} options", band.options[0], band.options[1]);
            vec![
                name,
                String::new(),
                band.count.to_string(),
                String::new(),
                format!("{:.3}", band.temperature),
                span(band.interval),
            ]
        });
        [own].into_iter().chain(bands)
    });
    table(
        &[
            "type",
            "mode",
            "count",
            "shipped",
            "fitted",
            "95% interval",
            "NLL out of fold",
            "Brier",
            "ECE",
            "verdict",
        ],
        rows,
    )
}

pub fn policies(policies: &[PolicyRow], mode: AttentionMode) -> String {
    let rows = policies.iter().map(
        |PolicyRow {
             policy,
             estimate,
             temperatures,
         }| {
            let own = temperatures.for_mode(mode);
            let [choice, noul, score] =
                QuestionType::ALL.map(|kind| format!("{:.3}", own.of_type(kind)));
            let floor = if own.noul_floor > 0.0 {
                own.noul_floor.to_string()
            } else {
                "none".into()
            };
            let [intelligence, calibration] =
                [estimate.intelligence, estimate.calibration].map(|axis| format!("{axis:.1}"));
            [
                policy.to_string(),
                choice,
                noul,
                score,
                floor,
                intelligence,
                calibration,
                format!("{:.1}%", 100.0 * estimate.coverage_at_5_percent_error),
            ]
        },
    );
    let header = [
        "policy",
        "choice",
        "noul",
        "score",
        "floor",
        "Intelligence",
        "Calibration",
        "coverage at 5% error",
    ];
    format!(
        "Estimates for JevBench v1.6, on these rows:\n{}",
        table(&header, rows)
    )
}

pub fn changes(applied: &Applied, dry_run: bool) -> String {
    if applied.changes.is_empty() {
        return "No value that the model holds would differ, so nothing was changed.".into();
    }
    let shown = |value: Option<f64>| value.map_or("none".into(), |value| format!("{value:.4}"));
    let rows = applied.changes.iter().map(|change| {
        [
            change.file.clone(),
            change.key.clone(),
            format!("{} -> {}", shown(change.before), shown(change.after)),
        ]
    });
    format!(
        "{}:\n{}",
        if dry_run {
            "Without --dry-run, this would change"
        } else {
            "Changed"
        },
        table(&[], rows)
    )
}
