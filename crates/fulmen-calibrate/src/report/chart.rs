//! Line charts, laid out as SVG coordinates. The `figure` macro of `parts.html` draws them.

use serde::Serialize;

/// The edges of the plotting area, inside the SVG's view box of 320 by 280.
#[derive(Serialize)]
struct PlotArea {
    left: f64,
    top: f64,
    right: f64,
    bottom: f64,
}

const PLOT_AREA: PlotArea = PlotArea {
    left: 48.0,
    top: 10.0,
    right: 308.0,
    bottom: 236.0,
};

/// A point, in data or in SVG coordinates.
#[derive(Clone, Copy, Serialize)]
pub struct ChartPoint {
    pub x: f64,
    pub y: f64,
}

impl ChartPoint {
    pub fn new(x: f64, y: f64) -> Self {
        Self { x, y }
    }
}

/// A dot on a point of a line.
#[derive(Serialize)]
pub struct ChartMarker {
    pub radius: f64,
    pub tooltip: String,
}

/// A labelled grid line.
#[derive(Serialize)]
struct Tick {
    /// A data value in a [`ChartAxis`], and an SVG coordinate in a [`Chart`].
    position: f64,
    label: String,
}

/// The scale and the ticks of one axis.
pub struct ChartAxis {
    label: &'static str,
    min: f64,
    max: f64,
    is_logarithmic: bool,
    ticks: Vec<Tick>,
}

impl ChartAxis {
    /// A linear axis that covers `min` to `max`, widened to the nearest ticks.
    pub fn linear(label: &'static str, min: f64, max: f64) -> Self {
        const MAX_INTERVALS: f64 = 8.0;
        /// Keeps a rounding error in `max / step` from adding an interval.
        const EPSILON: f64 = 1e-9;

        let step = tick_step(max - min);
        let decimals = (-step.log10().floor()).max(0.0) as usize;
        let first_multiple = (min / step).floor();
        let last_multiple = (max / step - EPSILON).ceil();
        let intervals = (last_multiple - first_multiple).clamp(1.0, MAX_INTERVALS);
        let ticks = (0..=intervals as usize)
            .map(|index| {
                let value = (first_multiple + index as f64) * step;
                Tick {
                    position: value,
                    label: format!("{value:.decimals$}"),
                }
            })
            .collect();
        Self {
            label,
            min: first_multiple * step,
            max: (first_multiple + intervals) * step,
            is_logarithmic: false,
            ticks,
        }
    }

    /// A logarithmic axis from `min` to `max`, with ticks that suit temperatures.
    pub fn logarithmic(label: &'static str, min: f64, max: f64) -> Self {
        const TICK_VALUES: [f64; 13] = [
            0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1.0, 1.5, 2.0, 3.0, 5.0, 10.0, 20.0,
        ];

        let ticks = TICK_VALUES
            .into_iter()
            .filter(|value| (min..=max).contains(value))
            .map(|value| Tick {
                position: value,
                label: value.to_string(),
            })
            .collect();
        Self {
            label,
            min,
            max,
            is_logarithmic: true,
            ticks,
        }
    }

    /// The SVG coordinate of `value`, to one decimal, if the axis is drawn from `start` to `end`.
    /// A value outside the axis is clamped to it.
    fn coordinate(&self, value: f64, start: f64, end: f64) -> f64 {
        let fraction = if self.is_logarithmic {
            (value.ln() - self.min.ln()) / (self.max.ln() - self.min.ln())
        } else {
            (value - self.min) / (self.max - self.min)
        };
        let coordinate = start + (end - start) * fraction.clamp(0.0, 1.0);
        (10.0 * coordinate).round() / 10.0
    }

    /// The ticks in SVG coordinates, if the axis is drawn from `start` to `end`.
    fn placed_ticks(&self, start: f64, end: f64) -> Vec<Tick> {
        self.ticks
            .iter()
            .map(|tick| Tick {
                position: self.coordinate(tick.position, start, end),
                label: tick.label.clone(),
            })
            .collect()
    }
}

/// The distance between ticks that divides `span` into at most about five intervals. It is 1, 2 or
/// 5 times a power of ten.
fn tick_step(span: f64) -> f64 {
    const MIN_SPAN: f64 = 1e-3;
    const WANTED_INTERVALS: f64 = 5.0;
    /// Accepts a step that is too small only by a rounding error.
    const SLACK: f64 = 0.999;

    let exact_step = span.max(MIN_SPAN) / WANTED_INTERVALS;
    let power_of_ten = 10f64.powf(exact_step.log10().floor());
    let multiplier = [1.0, 2.0, 5.0]
        .into_iter()
        .find(|multiplier| multiplier * power_of_ten >= exact_step * SLACK)
        .unwrap_or(10.0);
    power_of_ten * multiplier
}

/// One line of a chart.
#[derive(Serialize)]
struct Series {
    /// A class of the page's style sheet.
    style: &'static str,
    /// The entry in the legend.
    name: String,
    /// The line's points, in SVG coordinates.
    points: Vec<ChartPoint>,
    /// One marker for each point, or none at all.
    markers: Vec<ChartMarker>,
}

/// A chart, with everything that the template needs to draw it.
#[derive(Serialize)]
pub struct Chart {
    pub title: &'static str,
    /// What the chart shows, and what to look for.
    explanation: &'static str,
    area: PlotArea,
    x_label: &'static str,
    y_label: &'static str,
    x_ticks: Vec<Tick>,
    y_ticks: Vec<Tick>,
    series: Vec<Series>,
    #[serde(skip)]
    x_axis: ChartAxis,
    #[serde(skip)]
    y_axis: ChartAxis,
}

impl Chart {
    pub fn new(
        title: &'static str,
        explanation: &'static str,
        x_axis: ChartAxis,
        y_axis: ChartAxis,
    ) -> Self {
        Self {
            title,
            explanation,
            area: PLOT_AREA,
            x_label: x_axis.label,
            y_label: y_axis.label,
            x_ticks: x_axis.placed_ticks(PLOT_AREA.left, PLOT_AREA.right),
            y_ticks: y_axis.placed_ticks(PLOT_AREA.bottom, PLOT_AREA.top),
            series: Vec::new(),
            x_axis,
            y_axis,
        }
    }

    /// Adds a line through `points`, which are in data coordinates. `style` is a class of the
    /// page's style sheet, and `name` is the entry in the legend.
    pub fn add_line(&mut self, style: &'static str, name: &str, points: &[ChartPoint]) {
        self.add_marked_line(style, name, points, Vec::new());
    }

    /// Like [`add_line`](Self::add_line), with a marker on each point.
    pub fn add_marked_line(
        &mut self,
        style: &'static str,
        name: &str,
        points: &[ChartPoint],
        markers: Vec<ChartMarker>,
    ) {
        let points = points
            .iter()
            .map(|point| ChartPoint {
                x: self
                    .x_axis
                    .coordinate(point.x, PLOT_AREA.left, PLOT_AREA.right),
                y: self
                    .y_axis
                    .coordinate(point.y, PLOT_AREA.bottom, PLOT_AREA.top),
            })
            .collect();
        self.series.push(Series {
            style,
            name: name.into(),
            points,
            markers,
        });
    }

    /// Adds a line at `x` over the whole height of the chart.
    pub fn add_vertical_line(&mut self, style: &'static str, name: &str, x: f64) {
        self.add_vertical_span(style, name, x, x);
    }

    /// Adds a rectangle from `left` to `right` over the whole height of the chart.
    pub fn add_vertical_span(&mut self, style: &'static str, name: &str, left: f64, right: f64) {
        let mut corners = vec![
            ChartPoint::new(left, self.y_axis.min),
            ChartPoint::new(left, self.y_axis.max),
        ];
        if left != right {
            corners.push(ChartPoint::new(right, self.y_axis.max));
            corners.push(ChartPoint::new(right, self.y_axis.min));
        }
        self.add_line(style, name, &corners);
    }
}
