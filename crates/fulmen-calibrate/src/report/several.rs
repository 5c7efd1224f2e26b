//! The report of `fulmen eval` on several models, each of which is paired with the first.

use minijinja::{Value, context};

use super::chart::Chart;
use super::evaluation::ScoredReads;
use super::plots::{reliability_chart, risk_chart};
use super::render;
use crate::boxes::BoxScores;
use crate::compared_models::{ComparedModels, describe_calibration};
use crate::listed_model::ListedModel;
use crate::metrics::LabelKind;

/// Renders the report on `models`, which must not be empty.
pub fn several_models_page(models: &[ListedModel], warnings: &[String]) -> String {
    let first = &models[0];
    let entries: Vec<Value> = models
        .iter()
        .map(|model| {
            context! {
                model,
                header => &model.reads.header,
                scored_at => describe_calibration(model.reads),
                differences => model.compared.as_ref().map(ComparedModels::differences),
                pairing_note => model.pairing_note(),
                boxes => model.scores.boxes.as_ref().map(BoxScores::text),
                charts => charts(first, model),
            }
        })
        .collect();
    let page = context! { entries };
    render("several.html", &first.reads.header, warnings, page)
}

/// The charts of `model` beside the `first`. One chart of all models would have too many lines.
fn charts(first: &ListedModel, model: &ListedModel) -> Vec<Chart> {
    if model.against.is_none() {
        return Vec::new();
    }
    let first_reads = ScoredReads::new(first.reads, legend_entry(first));
    let own_reads = ScoredReads::new(model.reads, legend_entry(model));
    let lines = [
        first_reads.line_of_all_types("after"),
        own_reads.line_of_all_types("before"),
    ];
    vec![
        reliability_chart(&lines, LabelKind::Hard),
        risk_chart(&lines),
    ]
}

fn legend_entry(model: &ListedModel) -> String {
    format!("{}: {}", model.label, model.name)
}
