//! The report of `fulmen eval`.

use std::borrow::Cow;

use fulmen_data::{Read, Reads};
use fulmen_decision::{Calibration, QuestionType};
use minijinja::{Value, context};

use super::chart::Chart;
use super::plots::{PlottedAnswers, TemperatureMark, nll_chart, reliability_chart, risk_chart};
use super::{render, scope_name};
use crate::boxes::BoxScores;
use crate::compared_models::{ComparedModels, describe_calibration};
use crate::evaluation::Evaluation;
use crate::fit::curve::NllCurve;
use crate::metrics::{LabelKind, ScaledRead};
use crate::paired::PairedComparison;

const MISTAKES_SHOWN: usize = 15;

/// The second side of a comparison, which is called B.
#[derive(Clone, Copy)]
pub struct Comparison<'a> {
    /// B's reads.
    pub other_reads: &'a Reads,
    /// The names of both sides, and how they differ.
    pub models: &'a ComparedModels,
    /// The differences in the scores, unless there are only box questions.
    pub paired: Option<&'a PairedComparison>,
}

/// Renders the report of `fulmen eval`.
pub fn evaluation_page(
    reads: &Reads,
    warnings: &[String],
    evaluation: &Evaluation,
    comparison: Option<Comparison>,
) -> String {
    let own_name = match comparison {
        Some(comparison) => format!("A: {}", comparison.models.own),
        None => "the model".to_owned(),
    };
    let own = ScoredReads::new(reads, own_name);
    let other = comparison.map(|comparison| {
        let name = format!("B: {}", comparison.models.other);
        ScoredReads::new(comparison.other_reads, name)
    });
    let sections: Vec<Value> = evaluation
        .by_type
        .keys()
        .map(|&kind| context! { name => kind, charts => charts(&own, other.as_ref(), kind) })
        .collect();
    let thresholds: Vec<Value> = evaluation
        .thresholds
        .iter()
        .map(|check| context! { name => scope_name(&check.scope, check.attention_mode), check })
        .collect();
    let page = context! {
        evaluation,
        thresholds,
        sections,
        scored_at => describe_calibration(reads),
        boxes => evaluation.boxes.as_ref().map(BoxScores::text),
        mistakes => evaluation.commonest_mistakes(MISTAKES_SHOWN),
        comparison => comparison.map(comparison_values),
    };
    render("evaluation.html", &reads.header, warnings, page)
}

fn comparison_values(comparison: Comparison) -> Value {
    let other_reads = comparison.other_reads;
    context! {
        models => comparison.models,
        differences => comparison.models.differences(),
        paired => comparison.paired,
        rewording_note => comparison.paired.and_then(PairedComparison::rewording_note),
        other_header => &other_reads.header,
        other_boxes => BoxScores::of(&other_reads.boxes).as_ref().map(BoxScores::text),
    }
}

/// The charts of one question type. A type without any answer has none.
fn charts(own: &ScoredReads, other: Option<&ScoredReads>, kind: QuestionType) -> Vec<Chart> {
    let own_line = own.line("after", kind);
    if own_line.answers.is_empty() {
        return Vec::new();
    }
    let mut summed_curve = NllCurve::ZERO;
    let mut lowest = f64::INFINITY;
    let mut highest: f64 = 0.0;
    for answer in &own_line.answers {
        summed_curve.add_read(answer.read);
        lowest = lowest.min(answer.temperature);
        highest = highest.max(answer.temperature);
    }
    let mean_curve = summed_curve.mean(own_line.answers.len());
    // Bands, images, fits by question and a log's refits give one type several temperatures.
    let in_use = if lowest == highest {
        TemperatureMark::line("after", "in use", lowest)
    } else {
        TemperatureMark::span("in use", [lowest, highest])
    };
    let mut temperature_chart = nll_chart(&mean_curve, &[in_use]);

    let mut lines = vec![own_line];
    if let Some(other) = other {
        temperature_chart.title = "A's NLL over the temperature";
        lines.push(other.line("before", kind));
        lines.retain(|line| !line.answers.is_empty());
    }
    vec![
        reliability_chart(&lines, LabelKind::Hard),
        temperature_chart,
        risk_chart(&lines),
    ]
}

/// Reads with the biases of the calibration in their header.
pub(super) struct ScoredReads<'a> {
    /// The entry in a legend.
    name: String,
    reads: Cow<'a, [Read]>,
    calibration: Calibration,
}

impl<'a> ScoredReads<'a> {
    pub(super) fn new(raw: &'a Reads, name: String) -> Self {
        let calibration = raw.calibration();
        Self {
            name,
            reads: Read::all_biased(&raw.reads, &calibration),
            calibration,
        }
    }

    /// The answered reads of one question type, each with its temperature.
    fn line(&self, style: &'static str, kind: QuestionType) -> PlottedAnswers<'_> {
        let mut line = self.line_of_all_types(style);
        line.answers.retain(|answer| answer.read.kind == kind);
        line
    }

    /// All answered reads, each with its temperature.
    pub(super) fn line_of_all_types(&self, style: &'static str) -> PlottedAnswers<'_> {
        let mut line = PlottedAnswers::new(style, &self.name);
        for read in self.reads.iter() {
            if !read.is_refused() {
                line.answers.push(ScaledRead::new(read, &self.calibration));
            }
        }
        line
    }
}
