//! A release, or the forecast of one, for people.

use std::collections::BTreeMap;
use std::path::Path;

use fulmen_export::Forecast;
use fulmen_formats::manifest::{Artifact, Comparison, Limits};
use fulmen_formats::{Manifest, text};

use crate::output::table;

pub fn release(manifest: &Manifest, folder: &Path) -> String {
    let rows = manifest.artifacts.iter().map(|artifact| {
        [
            artifact.target.clone(),
            text::size(artifact.bytes()),
            folder.join(&artifact.path).display().to_string(),
        ]
    });
    let searches = manifest.artifacts.iter().filter_map(|artifact| {
        let candidates = artifact.search.as_ref()?.candidates.iter();
        let changes = Vec::from_iter(
            candidates.map(|candidate| format!("{} {:.4}", candidate.mix, candidate.mean_change)),
        );
        Some(format!(
            "{} is the first of these mixes, by mean change in probability: {}",
            artifact.target,
            changes.join(", ")
        ))
    });
    let sections = [table(&["format", "size", "path"], rows)]
        .into_iter()
        .chain(gates(&manifest.artifacts))
        .chain(searches);
    Vec::from_iter(sections).join("\n\n")
}

fn gates(artifacts: &[Artifact]) -> Option<String> {
    let gates = artifacts
        .iter()
        .filter_map(|artifact| Some((&artifact.target, artifact.gate.as_ref()?)));
    let Comparison {
        count,
        reference_accuracy,
        reference_ece,
        ..
    } = gates.clone().next()?.1.comparison;
    let rows = gates.map(|(target, gate)| {
        let Comparison {
            accuracy,
            accuracy_interval: [low, high],
            ..
        } = gate.comparison;
        let noise = if gate.comparison.within_noise {
            "within"
        } else {
            "beyond"
        };
        let verdict = if gate.limits == Limits::default() {
            "no limits"
        } else if gate.passed {
            "passed"
        } else {
            "FAILED"
        };
        [
            target.clone(),
            format!("{:.1}%", 100.0 * gate.comparison.same_answers),
            format!("{:.4}", gate.comparison.mean_change),
            format!("{:.4}", gate.comparison.p95_change),
            format!("{accuracy:.3}"),
            format!(
                "{:+.3} ({low:+.3} to {high:+.3}), {noise} noise",
                accuracy - reference_accuracy
            ),
            format!("{:.3}", gate.comparison.ece),
            verdict.into(),
        ]
    });
    let header = [
        "format",
        "same",
        "mean change",
        "p95",
        "accuracy",
        "difference (95% interval)",
        "ECE",
        "gate",
    ];
    let source = format!(
        "Against the source (accuracy {reference_accuracy:.3}, ECE {reference_ece:.3}) on {count} questions:"
    );
    Some(format!("{source}\n{}", table(&header, rows)))
}

pub fn forecast(forecast: &Forecast) -> String {
    let rows = forecast.artifacts.iter().map(|artifact| {
        let types = Vec::from_iter(
            artifact
                .tensor_types
                .iter()
                .map(|(encoding, count)| format!("{count} {encoding}")),
        );
        let types = if types.is_empty() {
            "chosen by measurement".into()
        } else {
            types.join(", ")
        };
        [
            artifact.target.clone(),
            text::size(artifact.bytes),
            artifact.path.clone(),
            types,
        ]
    });
    let mut sections = vec![table(&["format", "size", "path", "tensors"], rows)];

    let mut unquantized: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for artifact in forecast
        .artifacts
        .iter()
        .filter(|artifact| !artifact.unquantized.is_empty())
    {
        unquantized
            .entry(patterns(&artifact.unquantized))
            .or_default()
            .push(&artifact.target);
    }
    sections.extend(
        unquantized
            .iter()
            .map(|(names, targets)| format!("Unquantized in {}:\n{names}", targets.join(", "))),
    );
    let total = text::size(
        forecast
            .artifacts
            .iter()
            .map(|artifact| artifact.bytes)
            .sum(),
    );
    let basis = if forecast.from_config_alone {
        " The sizes are from the config alone."
    } else {
        ""
    };
    sections.push(format!(
        "Also {}. In all {total} on disk, and about {} of memory besides the mapped weights.{basis}",
        forecast.other_files.join(", "),
        text::size(forecast.peak_memory_bytes),
    ));
    sections.join("\n\n")
}

/// One line for all the names that differ only in their layer.
fn patterns(names: &[String]) -> String {
    let mut counts: BTreeMap<String, usize> = BTreeMap::new();
    for name in names {
        let parts = name.split('.').map(|part| {
            if part.parse::<usize>().is_ok() {
                "*"
            } else {
                part
            }
        });
        *counts.entry(Vec::from_iter(parts).join(".")).or_default() += 1;
    }
    Vec::from_iter(
        counts
            .iter()
            .map(|(pattern, count)| format!("{count:>5}  {pattern}")),
    )
    .join("\n")
}
