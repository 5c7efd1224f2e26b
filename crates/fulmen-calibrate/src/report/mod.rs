//! The HTML reports of `calibrate`, `eval` and `train`. Each is a single page that needs no other
//! file and runs no script. All three are rendered from the template `page.html`.

mod chart;
mod plots;

use std::borrow::Cow;

use fulmen_data::{Read, Reads, ReadsHeader};
use fulmen_decision::{Calibration, QuestionType};
use minijinja::{Environment, Value, context};
use serde::Serialize;

pub use plots::TrainingCurve;

use crate::boxes::BoxScores;
use crate::evaluation::Evaluation;
use crate::findings::Finding;
use crate::fit::TemperatureFit;
use crate::fit::curve::NllCurve;
use crate::metrics::{LabelKind, ScaledRead};
use crate::paired::PairedComparison;
use crate::policy::PolicyRow;
use crate::questions::QuestionEvidence;
use chart::Chart;
use plots::{
    PlottedAnswers, coverage_chart, nll_chart, reliability_chart, risk_chart, training_chart,
};

/// A marker near the start of every page. It identifies a file as an earlier report, which may be
/// overwritten.
pub const FORMAT: &str = "fulmen-report";
const MISTAKES_SHOWN: usize = 15;

/// Renders the report of `fulmen calibrate`.
pub fn calibration_page(
    reads: &Reads,
    findings: &[Finding],
    fits: &[TemperatureFit],
    policies: &[PolicyRow],
    evidence: &QuestionEvidence,
) -> String {
    let shipped = reads.calibration().without_questions();
    let sections: Vec<Value> = fits
        .iter()
        .map(|fit| {
            let charts = fit_charts(reads, &shipped, fit);
            context! { fit, charts }
        })
        .collect();
    let questions = &evidence.questions;
    let thresholds: Vec<Value> = evidence
        .thresholds
        .iter()
        .map(|test| context! { test, chart => coverage_chart(test) })
        .collect();
    let page = context! { title => "Calibration", fits, policies, sections, questions, thresholds };
    render(&reads.header, findings, page)
}

/// The charts that compare a fit with the shipped temperature. A failed fit has none.
fn fit_charts(reads: &Reads, shipped: &Calibration, fit: &TemperatureFit) -> Vec<Chart> {
    if !fit.succeeded() {
        return Vec::new();
    }
    let mut before = Vec::new();
    let mut after = Vec::new();
    for held_out in &fit.held_out {
        let read = &reads.reads[held_out.index];
        before.push(ScaledRead::new(read, shipped));
        after.push(ScaledRead {
            read,
            temperature: held_out.temperature,
        });
    }
    let lines = [
        PlottedAnswers {
            style: "before",
            name: "shipped",
            answers: before,
        },
        PlottedAnswers {
            style: "after",
            name: "refitted, out of fold",
            answers: after,
        },
    ];
    vec![
        reliability_chart(&lines, LabelKind::Soft),
        nll_chart(&fit.curve, fit.previous, Some(fit)),
        risk_chart(&lines),
    ]
}

/// Renders the report of `fulmen eval`. `other` holds the reads of `--against`, and the comparison
/// with them.
pub fn evaluation_page(
    reads: &Reads,
    findings: &[Finding],
    evaluation: &Evaluation,
    other: Option<(&Reads, &PairedComparison)>,
) -> String {
    let (other_reads, against) = other.unzip();
    let own_biased = BiasedReads::new(reads);
    let other_biased = other_reads.map(BiasedReads::new);
    let sections: Vec<Value> = evaluation
        .by_type
        .keys()
        .map(|&kind| {
            let charts = evaluation_charts(&own_biased, other_biased.as_ref(), kind);
            context! { name => kind, charts }
        })
        .collect();
    let boxes = evaluation.boxes.as_ref().map(BoxScores::text);
    let mistakes = evaluation.commonest_mistakes(MISTAKES_SHOWN);
    let page = context! { title => "Evaluation", evaluation, boxes, mistakes, against, sections };
    render(&reads.header, findings, page)
}

/// The charts of one question type. A type without any answer has none.
fn evaluation_charts(
    reads: &BiasedReads,
    other_reads: Option<&BiasedReads>,
    kind: QuestionType,
) -> Vec<Chart> {
    let answers = reads.answers_of_type(kind);
    if answers.is_empty() {
        return Vec::new();
    }
    let mut summed_curve = NllCurve::ZERO;
    for answer in &answers {
        summed_curve.add_read(answer.read);
    }
    let mean_curve = summed_curve.mean(answers.len());
    let shipped_temperature = answers[0].temperature;

    let mut lines = Vec::new();
    if let Some(other_reads) = other_reads {
        lines.push(PlottedAnswers {
            style: "before",
            name: "the other reads",
            answers: other_reads.answers_of_type(kind),
        });
    }
    lines.push(PlottedAnswers {
        style: "after",
        name: "these reads",
        answers,
    });
    vec![
        reliability_chart(&lines, LabelKind::Hard),
        nll_chart(&mean_curve, shipped_temperature, None),
        risk_chart(&lines),
    ]
}

/// Reads with the biases of the calibration in their header.
struct BiasedReads<'a> {
    reads: Cow<'a, [Read]>,
    calibration: Calibration,
}

impl<'a> BiasedReads<'a> {
    fn new(raw: &'a Reads) -> Self {
        let calibration = raw.calibration();
        Self {
            reads: Read::all_biased(&raw.reads, &calibration),
            calibration,
        }
    }

    /// The answered reads of one question type, each with its temperature.
    fn answers_of_type(&self, kind: QuestionType) -> Vec<ScaledRead<'_>> {
        self.reads
            .iter()
            .filter(|read| read.kind == kind && !read.is_refused())
            .map(|read| ScaledRead::new(read, &self.calibration))
            .collect()
    }
}

/// Renders the report of `fulmen train`. `lead` is its opening paragraph, and each entry of
/// `charts` is a title with up to four curves.
pub fn training_page(
    header: &ReadsHeader,
    lead: &str,
    warnings: &[String],
    charts: &[(&'static str, Vec<TrainingCurve>)],
) -> String {
    let training_charts: Vec<Chart> = charts
        .iter()
        .filter(|(_, curves)| !curves.is_empty())
        .map(|(title, curves)| training_chart(title, curves))
        .collect();
    let findings: Vec<Value> = warnings
        .iter()
        .map(|message| context! { message })
        .collect();
    let page = context! { title => "Training", lead, curves => training_charts };
    render(header, findings, page)
}

/// Renders the template with the values that every report has, and those of `page`.
fn render(header: &ReadsHeader, findings: impl Serialize, page: impl Serialize) -> String {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.add_filter("fixed", |number: f64, digits: usize| {
        format!("{number:.digits$}")
    });
    environment.add_filter("signed", |number: f64| format!("{number:+.3}"));
    environment.add_filter("percent", |fraction: f64| {
        format!("{:.1}%", 100.0 * fraction)
    });
    let values = context! {
        header,
        findings,
        version => env!("CARGO_PKG_VERSION"),
        format => FORMAT,
        ..Value::from_serialize(page)
    };
    // The `.html` extension of the template's name turns on HTML escaping for every value.
    environment
        .render_named_str("page.html", include_str!("page.html"), values)
        .expect("the built-in page renders")
}
