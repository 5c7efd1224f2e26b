//! The charts of answers, which the reports of `calibrate` and `eval` show.

use fulmen_decision::TEMPERATURE_RANGE;

use super::chart::{Chart, ChartAxis, ChartMarker, ChartPoint};
use crate::automation::ThresholdTest;
use crate::board::MAX_RISK;
use crate::fit::curve::NllCurve;
use crate::metrics::{LabelKind, MetricSums, Prediction, ScaledRead, risk_coverage_curve};

/// The approximate number of points with which a smooth curve is drawn.
const CURVE_POINTS: usize = 200;

/// A set of answers that is drawn as one line.
pub struct PlottedAnswers<'a> {
    /// A class of the page's style sheet.
    style: &'static str,
    /// The entry in the legend.
    name: String,
    pub answers: Vec<ScaledRead<'a>>,
}

impl PlottedAnswers<'_> {
    /// A line that has no answers yet.
    pub fn new(style: &'static str, name: &str) -> Self {
        Self {
            style,
            name: name.to_owned(),
            answers: Vec::new(),
        }
    }
}

/// A temperature, or a range of them, that is marked in an [`nll_chart`].
pub struct TemperatureMark {
    /// A class of the page's style sheet.
    style: &'static str,
    /// The entry in the legend.
    name: String,
    range: [f64; 2],
}

impl TemperatureMark {
    pub fn line(style: &'static str, name: &str, temperature: f64) -> Self {
        Self {
            style,
            name: format!("{name}: {temperature:.3}"),
            range: [temperature; 2],
        }
    }

    pub fn span(name: &str, [low, high]: [f64; 2]) -> Self {
        Self {
            style: "interval",
            name: format!("{name}: {low:.3} to {high:.3}"),
            range: [low, high],
        }
    }
}

/// A reliability diagram: the accuracy of each confidence bin against its mean confidence.
pub fn reliability_chart(lines: &[PlottedAnswers], labels: LabelKind) -> Chart {
    let mut chart = Chart::new(
        "Reliability",
        "Each dot is a group of answers that were about equally sure, and a larger dot holds more \
         of them. A dot under the dashed line was too sure, and one over it not sure enough.",
        ChartAxis::linear("top probability", 0.0, 1.0),
        ChartAxis::linear("share right", 0.0, 1.0),
    );
    let diagonal = [ChartPoint::new(0.0, 0.0), ChartPoint::new(1.0, 1.0)];
    chart.add_line("ideal", "perfect calibration", &diagonal);
    for line in lines {
        let mut points = Vec::new();
        let mut markers = Vec::new();
        for bin in MetricSums::new(line.answers.iter().copied(), labels).reliability() {
            let fraction_in_bin = bin.count as f64 / line.answers.len() as f64;
            points.push(ChartPoint::new(bin.confidence, bin.accuracy));
            markers.push(ChartMarker {
                // The radius grows from 2 to 8, and is rounded to one decimal.
                radius: (20.0 + 60.0 * fraction_in_bin.sqrt()).round() / 10.0,
                tooltip: format!(
                    "{} answers: said {:.3}, right {:.3}",
                    bin.count, bin.confidence, bin.accuracy
                ),
            });
        }
        chart.add_marked_line(line.style, &line.name, &points, markers);
    }
    chart
}

/// The mean NLL against the temperature, around the best temperature and the `marks`.
pub fn nll_chart(curve: &NllCurve, marks: &[TemperatureMark]) -> Chart {
    /// The axis reaches this factor beyond the outermost temperatures.
    const MARGIN: f64 = 1.6;

    let best = curve.best_temperature();
    let marked = || marks.iter().flat_map(|mark| mark.range);
    let low = (marked().fold(best, f64::min) / MARGIN).max(*TEMPERATURE_RANGE.start());
    let high = (marked().fold(best, f64::max) * MARGIN).min(*TEMPERATURE_RANGE.end());
    let points: Vec<ChartPoint> = (0..=CURVE_POINTS)
        .map(|index| {
            let temperature = low * (high / low).powf(index as f64 / CURVE_POINTS as f64);
            ChartPoint::new(temperature, curve.interpolate(temperature.ln()).max(0.0))
        })
        .collect();
    let min_nll = points
        .iter()
        .map(|point| point.y)
        .fold(f64::INFINITY, f64::min);
    let max_nll = points.iter().map(|point| point.y).fold(0.0, f64::max);

    let mut chart = Chart::new(
        "NLL over the temperature",
        "The curve is the NLL that these answers would have at each temperature, so its lowest \
         point is the best one for them. Where it is flat, the temperature matters little.",
        ChartAxis::logarithmic("temperature", low, high),
        ChartAxis::linear("NLL", min_nll, max_nll),
    );
    chart.add_line("curve", "NLL", &points);
    for mark in marks {
        let [left, right] = mark.range;
        chart.add_vertical_span(mark.style, &mark.name, left, right);
    }
    chart
}

/// The error rate (risk) against the fraction of the answers that are accepted (coverage), when
/// only the most confident answers are accepted.
pub fn risk_chart(lines: &[PlottedAnswers]) -> Chart {
    /// The risk axis reaches at least this far, so that the line at [`MAX_RISK`] is inside it.
    const MIN_AXIS_END: f64 = 0.08;

    let curves: Vec<Vec<ChartPoint>> = lines
        .iter()
        .map(|line| risk_points(&line.answers))
        .collect();
    let highest_risk = curves
        .iter()
        .flatten()
        .map(|point| point.y)
        .fold(MIN_AXIS_END, f64::max);
    let mut chart = Chart::new(
        "Risk against coverage",
        "How often you would be wrong if you acted only on the surest answers. The longer a line \
         stays under the dashed one, the more answers are safe to act on.",
        ChartAxis::linear("share answered, surest first", 0.0, 1.0),
        ChartAxis::linear("share wrong", 0.0, highest_risk),
    );
    let risk_limit = [
        ChartPoint::new(0.0, MAX_RISK),
        ChartPoint::new(1.0, MAX_RISK),
    ];
    let limit_name = format!("{:.0}% wrong", 100.0 * MAX_RISK);
    chart.add_line("ideal", &limit_name, &risk_limit);
    for (line, points) in lines.iter().zip(&curves) {
        chart.add_line(line.style, &line.name, points);
    }
    chart
}

/// The risk-coverage curve without a yes/no floor, thinned to at most [`CURVE_POINTS`] points.
fn risk_points(answers: &[ScaledRead]) -> Vec<ChartPoint> {
    /// Below this coverage, the error rate of the first few answers is only noise.
    const MIN_COVERAGE: f64 = 0.05;

    let predictions = answers
        .iter()
        .map(|answer| Prediction::new(answer.read, &answer.served_probabilities(0.0)))
        .collect();
    let mut curve = risk_coverage_curve(predictions);
    curve.retain(|point| point.coverage >= MIN_COVERAGE);
    // Thinning from the end keeps the point at full coverage.
    curve
        .iter()
        .rev()
        .step_by(curve.len() / CURVE_POINTS + 1)
        .map(|point| ChartPoint::new(point.coverage, point.risk))
        .collect()
}

/// The accuracy of the automated answers against their share, with the threshold if one holds.
pub fn coverage_chart(test: &ThresholdTest) -> Chart {
    let points: Vec<ChartPoint> = test
        .curve
        .iter()
        .map(|&[coverage, accuracy]| ChartPoint::new(coverage, accuracy))
        .collect();
    // The axis ends at the accuracy of all answers, as that of the first few is only noise.
    let lowest = points
        .last()
        .map_or(test.target, |all| all.y.min(test.target));
    let mut chart = Chart::new(
        "Accuracy against coverage",
        "How often the automated answers are right, as more of them are automated. A threshold \
         stops while the curve is still clearly over the promise, to leave room for chance.",
        ChartAxis::linear("share automated, surest first", 0.0, 1.0),
        ChartAxis::linear("share right", lowest, 1.0),
    );
    let target = [
        ChartPoint::new(0.0, test.target),
        ChartPoint::new(1.0, test.target),
    ];
    chart.add_line("ideal", "promised", &target);
    chart.add_line("curve", "on these rows", &points);
    if let Some(threshold) = test.threshold {
        chart.add_vertical_line("after", &format!("threshold {threshold:.4}"), test.coverage);
    }
    chart
}
