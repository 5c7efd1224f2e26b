//! Line charts, as coordinates for the page's SVG.

use serde::Serialize;

/// The plotting area inside the SVG's 320 by 280 view box.
const LEFT: f64 = 48.0;
const RIGHT: f64 = 308.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 236.0;

pub struct Axis {
    label: &'static str,
    range: [f64; 2],
    is_log: bool,
    ticks: Vec<(f64, String)>,
}

impl Axis {
    /// It is widened to round numbers.
    pub fn linear(label: &'static str, [low, high]: [f64; 2]) -> Self {
        let rough = (high - low).max(1e-3) / 5.0;
        let power = 10f64.powf(rough.log10().floor());
        let step = power
            * [1.0, 2.0, 5.0]
                .into_iter()
                .find(|step| step * power >= rough * 0.999)
                .unwrap_or(10.0);
        let (first, digits) = (
            (low / step).floor(),
            (-step.log10().floor()).max(0.0) as usize,
        );
        let count = ((high / step - 1e-9).ceil() - first).clamp(1.0, 8.0);
        let ticks = (0..=count as usize)
            .map(|at| (first + at as f64) * step)
            .map(|value| (value, format!("{value:.digits$}")));
        Self {
            label,
            range: [first * step, (first + count) * step],
            is_log: false,
            ticks: ticks.collect(),
        }
    }

    pub fn log(label: &'static str, range: [f64; 2]) -> Self {
        let marks = [
            0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1.0, 1.5, 2.0, 3.0, 5.0, 10.0, 20.0,
        ]
        .into_iter();
        let ticks = marks
            .filter(|mark| (range[0]..=range[1]).contains(mark))
            .map(|mark| (mark, mark.to_string()));
        Self {
            label,
            range,
            is_log: true,
            ticks: ticks.collect(),
        }
    }

    fn place(&self, value: f64, [start, end]: [f64; 2]) -> f64 {
        let [value, low, high] = [value, self.range[0], self.range[1]]
            .map(|value| if self.is_log { value.ln() } else { value });
        (10.0 * (start + (end - start) * ((value - low) / (high - low)).clamp(0.0, 1.0))).round()
            / 10.0
    }
}

/// One line. Its `style` is a class of the page's style sheet.
#[derive(Serialize)]
struct Series {
    style: &'static str,
    /// Empty if it needs no legend.
    name: String,
    points: Vec<[f64; 2]>,
    /// A radius and a tooltip for each point, if they are marked.
    marks: Vec<(f64, String)>,
}

#[derive(Serialize)]
pub struct Chart {
    title: &'static str,
    area: [f64; 4],
    labels: [&'static str; 2],
    ticks: [Vec<(f64, String)>; 2],
    series: Vec<Series>,
    #[serde(skip)]
    axes: [Axis; 2],
}

const SPANS: [[f64; 2]; 2] = [[LEFT, RIGHT], [BOTTOM, TOP]];

impl Chart {
    pub fn new(title: &'static str, axes: [Axis; 2]) -> Self {
        let ticks = [0, 1].map(|at| {
            axes[at]
                .ticks
                .iter()
                .map(|(value, text)| (axes[at].place(*value, SPANS[at]), text.clone()))
                .collect()
        });
        Self {
            title,
            area: [LEFT, TOP, RIGHT, BOTTOM],
            labels: axes.each_ref().map(|axis| axis.label),
            ticks,
            series: Vec::new(),
            axes,
        }
    }

    pub fn line(
        &mut self,
        style: &'static str,
        name: &str,
        points: impl IntoIterator<Item = [f64; 2]>,
        marks: Vec<(f64, String)>,
    ) {
        let points = points
            .into_iter()
            .map(|point| [0, 1].map(|at| self.axes[at].place(point[at], SPANS[at])))
            .collect();
        self.series.push(Series {
            style,
            name: name.into(),
            points,
            marks,
        });
    }

    /// A line, or a closed band, over the whole height.
    pub fn upright(&mut self, style: &'static str, name: &str, [left, right]: [f64; 2]) {
        let [bottom, top] = self.axes[1].range;
        let corners = [[left, bottom], [left, top], [right, top], [right, bottom]];
        self.line(
            style,
            name,
            corners.into_iter().take(if left == right { 2 } else { 4 }),
            Vec::new(),
        );
    }
}
