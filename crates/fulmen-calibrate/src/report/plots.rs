//! The kinds of chart that the reports show.

use fulmen_decision::TEMPERATURE_RANGE;

use super::chart::{Chart, ChartAxis, ChartMarker, ChartPoint};
use crate::automation::ThresholdTest;
use crate::board::MAX_RISK;
use crate::fit::TemperatureFit;
use crate::fit::curve::NllCurve;
use crate::metrics::{LabelKind, MetricSums, Prediction, ScaledRead, risk_coverage_curve};

/// The approximate number of points with which a smooth curve is drawn.
const CURVE_POINTS: usize = 200;

/// A line of a training chart: its name in the legend, and its `[step, value]` points.
pub type TrainingCurve = (String, Vec<[f64; 2]>);

/// A set of answers that is drawn as one line.
pub struct PlottedAnswers<'a> {
    /// A class of the page's style sheet.
    pub style: &'static str,
    /// The entry in the legend.
    pub name: &'static str,
    pub answers: Vec<ScaledRead<'a>>,
}

/// A reliability diagram: the accuracy of each confidence bin against its mean confidence.
pub fn reliability_chart(lines: &[PlottedAnswers], labels: LabelKind) -> Chart {
    let mut chart = Chart::new(
        "Reliability",
        ChartAxis::linear("top probability", 0.0, 1.0),
        ChartAxis::linear("share right", 0.0, 1.0),
    );
    let diagonal = [ChartPoint::new(0.0, 0.0), ChartPoint::new(1.0, 1.0)];
    chart.add_line("ideal", "", &diagonal);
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
        chart.add_marked_line(line.style, line.name, &points, markers);
    }
    chart
}

/// The mean NLL against the temperature, around the best and the `shipped` temperature. With a
/// `fit`, the chart also shows the fitted temperature and its interval.
pub fn nll_chart(curve: &NllCurve, shipped: f64, fit: Option<&TemperatureFit>) -> Chart {
    let best = curve.best_temperature();
    let low = (best.min(shipped) / 2.0).max(*TEMPERATURE_RANGE.start());
    let high = (best.max(shipped) * 2.0).min(*TEMPERATURE_RANGE.end());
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
        ChartAxis::logarithmic("temperature", low, high),
        ChartAxis::linear("NLL", min_nll, max_nll),
    );
    if let Some(fit) = fit {
        let [left, right] = fit.interval;
        chart.add_vertical_span("interval", "95% interval", left, right);
        chart.add_vertical_line("after", "fitted", fit.temperature);
    }
    chart.add_vertical_line("before", "shipped", shipped);
    chart.add_line("curve", "", &points);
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
        ChartAxis::linear("share answered, surest first", 0.0, 1.0),
        ChartAxis::linear("share wrong", 0.0, highest_risk),
    );
    let risk_limit = [
        ChartPoint::new(0.0, MAX_RISK),
        ChartPoint::new(1.0, MAX_RISK),
    ];
    chart.add_line("ideal", "", &risk_limit);
    for (line, points) in lines.iter().zip(&curves) {
        chart.add_line(line.style, line.name, points);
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
        ChartAxis::linear("share automated, surest first", 0.0, 1.0),
        ChartAxis::linear("share right", lowest, 1.0),
    );
    let target = [
        ChartPoint::new(0.0, test.target),
        ChartPoint::new(1.0, test.target),
    ];
    chart.add_line("ideal", "promised", &target);
    chart.add_line("curve", "", &points);
    if let Some(threshold) = test.threshold {
        chart.add_vertical_line("after", &format!("threshold {threshold:.4}"), test.coverage);
    }
    chart
}

/// Up to four curves against the training step.
pub fn training_chart(title: &'static str, curves: &[TrainingCurve]) -> Chart {
    const LINE_STYLES: [&str; 4] = ["curve", "after", "before", "third"];
    /// A curve with more points than this is drawn without markers.
    const MAX_MARKED_POINTS: usize = 30;
    const MARKER_RADIUS: f64 = 2.5;
    /// The step axis reaches at least this far, so that its ticks are whole numbers.
    const MIN_AXIS_END: f64 = 5.0;

    let mut last_step = MIN_AXIS_END;
    let mut min_value = f64::INFINITY;
    let mut max_value: f64 = 0.0;
    for &[step, value] in curves.iter().flat_map(|(_, points)| points) {
        last_step = last_step.max(step);
        min_value = min_value.min(value);
        max_value = max_value.max(value);
    }
    let mut chart = Chart::new(
        title,
        ChartAxis::linear("step", 0.0, last_step),
        ChartAxis::linear("", min_value, max_value),
    );
    for (style, (name, values)) in LINE_STYLES.into_iter().zip(curves) {
        let mut points = Vec::new();
        let mut markers = Vec::new();
        for &[step, value] in values {
            points.push(ChartPoint::new(step, value));
            if values.len() <= MAX_MARKED_POINTS {
                markers.push(ChartMarker {
                    radius: MARKER_RADIUS,
                    tooltip: format!("step {step}: {value:.3}"),
                });
            }
        }
        chart.add_marked_line(style, name, &points, markers);
    }
    chart
}
