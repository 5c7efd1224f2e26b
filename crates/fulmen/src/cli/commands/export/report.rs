//! The text output of `fulmen export`: a release that was written, or a dry run's forecast.
//!
//! A mix gives each matrix a quantization type. For the format `auto:SIZE`, the export searches for
//! the mix that changes the answers least within that size.

use std::collections::BTreeMap;
use std::path::Path;

use fulmen_export::{ArtifactForecast, ReleaseForecast};
use fulmen_formats::manifest::{AnswerComparison, Artifact, Gate, GateLimits};
use fulmen_formats::{Arithmetic, Manifest, text};

use crate::cli::output::table;

/// Describes the artifacts of the release in `folder`, their gates, and any `auto` searches.
pub fn describe_release(manifest: &Manifest, folder: &Path) -> String {
    let rows = manifest.artifacts.iter().map(|artifact| {
        [
            artifact.target.clone(),
            text::size(artifact.bytes()),
            folder.join(&artifact.path).display().to_string(),
        ]
    });
    let mut sections = vec![table(&["format", "size", "path"], rows)];
    if let Some(gates) = describe_gates(manifest) {
        sections.push(gates);
    }
    sections.extend(manifest.artifacts.iter().filter_map(describe_search));
    sections.join("\n\n")
}

/// Lists the mixes of tensor types that an `auto` artifact was chosen from, best first. Returns
/// `None` for any other artifact.
fn describe_search(artifact: &Artifact) -> Option<String> {
    let search = artifact.search.as_ref()?;
    let candidates: Vec<String> = search
        .candidates
        .iter()
        .map(|candidate| format!("{} {:.4}", candidate.mix, candidate.mean_change))
        .collect();
    Some(format!(
        "{} is the first of these mixes, by mean change in probability: {}",
        artifact.target,
        candidates.join(", ")
    ))
}

/// Shows how each artifact compares with the source model. Returns `None` if none was compared.
fn describe_gates(manifest: &Manifest) -> Option<String> {
    let artifacts = &manifest.artifacts;
    let compared_with = match manifest.made_from.get(Manifest::REFERENCE_NAME_KEY) {
        Some(name) => format!("reference {name}"),
        None => "source".into(),
    };
    // Every gate has the same source model and rows, so the source's scores come from the first
    // gate.
    let first_gate = artifacts
        .iter()
        .find_map(|artifact| artifact.gate.as_ref())?;
    let first = &first_gate.comparison;
    let source_accuracy = first.reference_accuracy;

    let mut rows = Vec::new();
    for artifact in artifacts {
        if let Some(gate) = &artifact.gate {
            rows.push(gate_row(&artifact.target, gate, source_accuracy));
            if let Some(comparison) = &gate.llama_server {
                let name = format!("{} as llama-server", artifact.target);
                rows.push(gate_row(
                    &name,
                    &without_limits(gate, comparison),
                    source_accuracy,
                ));
            }
        }
    }
    let header = [
        "format",
        "arithmetic",
        "same",
        "mean change",
        "p95",
        "accuracy",
        "difference (95% interval)",
        "ECE",
        "gate",
    ];
    Some(format!(
        "Against the {compared_with} (accuracy {source_accuracy:.3}, ECE {:.3}) on {} \
         questions:\n{}",
        first.reference_ece,
        first.count,
        table(&header, rows)
    ))
}

/// `comparison` as a gate that has no limits, and was measured in the arithmetic of `gate`.
fn without_limits(gate: &Gate, comparison: &AnswerComparison) -> Gate {
    Gate {
        limits: GateLimits::default(),
        comparison: comparison.clone(),
        ..gate.clone()
    }
}

fn gate_row(format_name: &str, gate: &Gate, source_accuracy: f64) -> Vec<String> {
    let comparison = &gate.comparison;
    let difference = comparison.accuracy - source_accuracy;
    let [low, high] = comparison.accuracy_interval;
    let significance = if comparison.within_noise {
        "within noise"
    } else {
        "beyond noise"
    };
    let verdict = if gate.limits == GateLimits::default() {
        "no limits"
    } else if gate.passed {
        "passed"
    } else {
        "FAILED"
    };
    vec![
        format_name.to_owned(),
        gate.arithmetic.map_or("", Arithmetic::name).to_owned(),
        format!("{:.1}%", 100.0 * comparison.same_answers),
        format!("{:.4}", comparison.mean_change),
        format!("{:.4}", comparison.p95_change),
        format!("{:.3}", comparison.accuracy),
        format!("{difference:+.3} ({low:+.3} to {high:+.3}), {significance}"),
        format!("{:.3}", comparison.ece),
        verdict.to_owned(),
    ]
}

/// Describes the files that an export would write, and the disk space and memory that it needs.
pub fn describe_forecast(forecast: &ReleaseForecast) -> String {
    let rows = forecast.artifacts.iter().map(|artifact| {
        [
            artifact.target.clone(),
            text::size(artifact.bytes),
            artifact.path.clone(),
            describe_tensor_types(artifact),
        ]
    });
    let mut sections = vec![table(&["format", "size", "path", "tensors"], rows)];
    sections.extend(describe_unquantized(&forecast.artifacts));

    let total_bytes = forecast
        .artifacts
        .iter()
        .map(|artifact| artifact.bytes)
        .sum();
    let mut summary = format!(
        "Also {}. In all {} on disk, and about {} of memory besides the mapped weights.",
        forecast.other_files.join(", "),
        text::size(total_bytes),
        text::size(forecast.peak_memory_bytes),
    );
    if forecast.from_config_alone {
        summary += " The sizes are from the config alone.";
    }
    sections.push(summary);
    sections.join("\n\n")
}

fn describe_tensor_types(artifact: &ArtifactForecast) -> String {
    // The types of an `auto` artifact are not known until the export has measured them.
    if artifact.tensor_types.is_empty() {
        return "chosen by measurement".into();
    }
    let counts: Vec<String> = artifact
        .tensor_types
        .iter()
        .map(|(encoding, count)| format!("{count} {encoding}"))
        .collect();
    counts.join(", ")
}

/// Lists the tensors that stay unquantized. Formats with the same list share one section.
fn describe_unquantized(artifacts: &[ArtifactForecast]) -> Vec<String> {
    let mut formats_by_list: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for artifact in artifacts {
        if !artifact.unquantized.is_empty() {
            let list = count_by_pattern(&artifact.unquantized);
            formats_by_list
                .entry(list)
                .or_default()
                .push(&artifact.target);
        }
    }
    formats_by_list
        .iter()
        .map(|(list, formats)| format!("Unquantized in {}:\n{list}", formats.join(", ")))
        .collect()
}

/// Counts the tensor names that differ only in their layer number, with one line for each pattern,
/// such as `blk.*.attn_norm.weight`.
fn count_by_pattern(tensor_names: &[String]) -> String {
    let mut counts: BTreeMap<String, usize> = BTreeMap::new();
    for name in tensor_names {
        let parts: Vec<&str> = name
            .split('.')
            .map(|part| {
                if part.parse::<usize>().is_ok() {
                    "*"
                } else {
                    part
                }
            })
            .collect();
        *counts.entry(parts.join(".")).or_default() += 1;
    }
    let lines: Vec<String> = counts
        .iter()
        .map(|(pattern, count)| format!("{count:>5}  {pattern}"))
        .collect();
    lines.join("\n")
}
