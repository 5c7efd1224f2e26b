//! The report of `fulmen train`.

use fulmen_data::ReadsHeader;
use minijinja::context;

use super::chart::{Chart, ChartAxis, ChartMarker, ChartPoint};
use super::render;

/// A line of a training chart: its name in the legend, and its `[step, value]` points.
pub type TrainingCurve = (String, Vec<[f64; 2]>);

/// One measure against the training step.
pub struct TrainingChart {
    /// The chart's title.
    pub title: &'static str,
    /// The label of the vertical axis.
    pub y_label: &'static str,
    /// What the chart shows, and what to look for.
    pub explanation: &'static str,
    /// Up to four curves. A chart without any is left out.
    pub curves: Vec<TrainingCurve>,
}

/// Renders the report of `fulmen train`. `summary` is its opening sentence.
pub fn training_page(header: &ReadsHeader, summary: &str, charts: &[TrainingChart]) -> String {
    let charts: Vec<Chart> = charts
        .iter()
        .filter(|chart| !chart.curves.is_empty())
        .map(draw)
        .collect();
    render("training.html", header, &[], context! { summary, charts })
}

fn draw(training: &TrainingChart) -> Chart {
    const LINE_STYLES: [&str; 4] = ["curve", "after", "before", "third"];
    /// A curve with more points than this is drawn without markers.
    const MAX_MARKED_POINTS: usize = 30;
    const MARKER_RADIUS: f64 = 2.5;
    /// The step axis reaches at least this far, so that its ticks are whole numbers.
    const MIN_AXIS_END: f64 = 5.0;

    let mut last_step = MIN_AXIS_END;
    let mut min_value = f64::INFINITY;
    let mut max_value: f64 = 0.0;
    for &[step, value] in training.curves.iter().flat_map(|(_, points)| points) {
        last_step = last_step.max(step);
        min_value = min_value.min(value);
        max_value = max_value.max(value);
    }
    let mut chart = Chart::new(
        training.title,
        training.explanation,
        ChartAxis::linear("step", 0.0, last_step),
        ChartAxis::linear(training.y_label, min_value, max_value),
    );
    for (style, (name, values)) in LINE_STYLES.into_iter().zip(&training.curves) {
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
