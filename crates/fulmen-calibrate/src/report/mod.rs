//! One HTML page that needs no other file and runs no script.

mod chart;

use fulmen_data::{Read, Reads, ReadsHeader};
use fulmen_decision::{QuestionType, TEMPERATURE_RANGE};
use minijinja::{Environment, Value, context};
use serde::Serialize;

use crate::fit::curve::{self, NODES};
use crate::metrics::{Truth, probabilities, reliability, risk_curve, tally};
use crate::{Against, Evaluation, Finding, Fit, PolicyRow};
use chart::{Axis, Chart};

/// The page says this of itself near its start, which is how an earlier report is known and replaced.
pub const FORMAT: &str = "fulmen-report";
const MISTAKES_SHOWN: usize = 15;
const CURVE_POINTS: usize = 200;
const MARKED_POINTS: usize = 30;

/// Some reads at some temperatures, with a style and a name.
type Side<'a> = (&'static str, &'a str, Vec<(&'a Read, f64)>);

/// The page of `fulmen calibrate`.
pub fn of_fits(
    reads: &Reads,
    findings: &[Finding],
    fits: &[Fit],
    policies: &[PolicyRow],
) -> String {
    let shipped = reads.calibration();
    let sections = fits.iter().map(|fit| {
        let refit = Vec::from_iter(
            fit.held_out
                .iter()
                .map(|&(at, temperature)| (&reads.reads[at], temperature)),
        );
        let before = refit
            .iter()
            .map(|&(read, _)| (read, read.temperature(&shipped)))
            .collect();
        let sides = [
            ("before", "shipped", before),
            ("after", "refitted, out of fold", refit),
        ];
        let charts = match fit.kept {
            None => vec![
                reliability_chart(&sides, Truth::Soft),
                nll_chart(&fit.curve, fit.previous, Some(fit)),
                risk_chart(&sides),
            ],
            Some(_) => Vec::new(),
        };
        context! { fit, charts }
    });
    render(
        &reads.header,
        findings,
        context! { title => "Calibration", fits, policies, sections => Vec::from_iter(sections) },
    )
}

/// The page of `fulmen eval`.
pub fn of_scores(
    reads: &Reads,
    findings: &[Finding],
    evaluation: &Evaluation,
    other: Option<(&Reads, &Against)>,
) -> String {
    fn of_type(reads: &Reads, kind: QuestionType) -> Vec<(&Read, f64)> {
        let calibration = reads.calibration();
        reads
            .reads
            .iter()
            .filter(|read| read.kind == kind)
            .map(|read| (read, read.temperature(&calibration)))
            .collect()
    }

    let sections = evaluation.by_type.keys().map(|&kind| {
        let (own, mut values) = (of_type(reads, kind), [0.0; NODES]);
        own.iter().for_each(|(read, _)| curve::add(&mut values, read));
        let nll = nll_chart(&values.map(|total| total / own.len() as f64), own[0].1, None);
        let rival = other.map(|(other, _)| ("before", "the other reads", of_type(other, kind)));
        let sides = Vec::from_iter(rival.into_iter().chain([("after", "these reads", own)]));
        context! { name => kind, charts => [reliability_chart(&sides, Truth::Hard), nll, risk_chart(&sides)] }
    });
    let boxes = evaluation.boxes.as_ref().map(crate::BoxScores::text);
    let (mistakes, against) = (
        evaluation.commonest_mistakes(MISTAKES_SHOWN),
        other.map(|(_, against)| against),
    );
    render(
        &reads.header,
        findings,
        context! { title => "Evaluation", evaluation, boxes, mistakes, against, sections => Vec::from_iter(sections) },
    )
}

/// A named line of `[step, value]` points.
pub type Curve = (String, Vec<[f64; 2]>);

/// The page of `fulmen train`: a chart for each title, with up to four lines.
pub fn of_training(
    header: &ReadsHeader,
    lead: &str,
    warnings: &[String],
    charts: &[(&'static str, Vec<Curve>)],
) -> String {
    let charts = charts
        .iter()
        .filter(|(_, curves)| !curves.is_empty())
        .map(|(title, curves)| {
            let range = |axis: usize| {
                let values = curves
                    .iter()
                    .flat_map(|(_, points)| points)
                    .map(|point| point[axis]);
                values.fold([f64::INFINITY, 0.0], |[least, most], value| {
                    [value.min(least), value.max(most)]
                })
            };
            let mut chart = Chart::new(
                title,
                [
                    Axis::linear("step", [0.0, range(0)[1].max(5.0)]),
                    Axis::linear("", range(1)),
                ],
            );
            for (style, (name, points)) in ["curve", "after", "before", "third"]
                .into_iter()
                .zip(curves)
            {
                let marks = points
                    .iter()
                    .filter(|_| points.len() <= MARKED_POINTS)
                    .map(|[step, value]| (2.5, format!("step {step}: {value:.3}")));
                chart.line(style, name, points.iter().copied(), marks.collect());
            }
            chart
        });
    let findings = Vec::from_iter(warnings.iter().map(|message| context! { message }));
    render(
        header,
        findings,
        context! { title => "Training", lead, curves => Vec::from_iter(charts) },
    )
}

fn render(header: &ReadsHeader, findings: impl Serialize, page: impl Serialize) -> String {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.add_filter("fixed", |number: f64, digits: usize| {
        format!("{number:.digits$}")
    });
    environment.add_filter("signed", |number: f64| format!("{number:+.3}"));
    environment.add_filter("percent", |share: f64| format!("{:.1}%", 100.0 * share));
    let values = context! { header, findings, version => env!("CARGO_PKG_VERSION"), format => FORMAT, ..Value::from_serialize(page) };
    // The name's ending turns on escaping, for every value.
    environment
        .render_named_str("page.html", include_str!("page.html"), values)
        .expect("the built-in page renders")
}

fn reliability_chart(sides: &[Side], truth: Truth) -> Chart {
    let mut chart = Chart::new(
        "Reliability",
        [
            Axis::linear("top probability", [0.0, 1.0]),
            Axis::linear("share right", [0.0, 1.0]),
        ],
    );
    chart.line("ideal", "", [[0.0, 0.0], [1.0, 1.0]], Vec::new());
    for (style, name, answers) in sides {
        let bins = reliability(&tally(answers.iter().copied(), truth));
        let marks = bins.iter().map(|bin| {
            let radius =
                (20.0 + 60.0 * (bin.count as f64 / answers.len() as f64).sqrt()).round() / 10.0;
            (
                radius,
                format!(
                    "{} answers: said {:.3}, right {:.3}",
                    bin.count, bin.confidence, bin.accuracy
                ),
            )
        });
        chart.line(
            style,
            name,
            bins.iter().map(|bin| [bin.confidence, bin.accuracy]),
            marks.collect(),
        );
    }
    chart
}

fn nll_chart(values: &[f64], shipped: f64, fit: Option<&Fit>) -> Chart {
    let (best, (coldest, hottest)) = (curve::minimum(values), TEMPERATURE_RANGE.into_inner());
    let [low, high] = [
        (best.min(shipped) / 2.0).max(coldest),
        (best.max(shipped) * 2.0).min(hottest),
    ];
    let temperatures =
        (0..=CURVE_POINTS).map(|at| low * (high / low).powf(at as f64 / CURVE_POINTS as f64));
    let points = Vec::from_iter(
        temperatures.map(|temperature| [temperature, curve::at(values, temperature.ln()).max(0.0)]),
    );
    let [least, most] = points
        .iter()
        .fold([f64::INFINITY, 0.0], |[least, most], [_, nll]| {
            [nll.min(least), nll.max(most)]
        });
    let mut chart = Chart::new(
        "NLL over the temperature",
        [
            Axis::log("temperature", [low, high]),
            Axis::linear("NLL", [least, most]),
        ],
    );
    if let Some(fit) = fit {
        chart.upright("interval", "95% interval", fit.interval);
        chart.upright("after", "fitted", [fit.temperature; 2]);
    }
    chart.upright("before", "shipped", [shipped; 2]);
    chart.line("curve", "", points, Vec::new());
    chart
}

fn risk_chart(sides: &[Side]) -> Chart {
    // The first few answers make a spike that says nothing.
    const LEAST_COVERAGE: f64 = 0.05;

    let curves = Vec::from_iter(sides.iter().map(|(.., answers)| {
        let mut points = risk_curve(
            answers
                .iter()
                .map(|&(read, temperature)| (read, probabilities(read, temperature, 0.0))),
        );
        points.retain(|[coverage, _]| *coverage >= LEAST_COVERAGE);
        Vec::from_iter(
            points
                .iter()
                .rev()
                .step_by(points.len() / CURVE_POINTS + 1)
                .copied(),
        )
    }));
    let most = curves
        .iter()
        .flatten()
        .map(|[_, risk]| *risk)
        .fold(0.08, f64::max);
    let mut chart = Chart::new(
        "Risk against coverage",
        [
            Axis::linear("share answered, surest first", [0.0, 1.0]),
            Axis::linear("share wrong", [0.0, most]),
        ],
    );
    chart.line("ideal", "", [[0.0, 0.05], [1.0, 0.05]], Vec::new());
    sides
        .iter()
        .zip(curves)
        .for_each(|((style, name, _), points)| chart.line(style, name, points, Vec::new()));
    chart
}
