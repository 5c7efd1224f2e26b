//! The HTML reports of `calibrate`, `eval` and `train`. Each is a single page that needs no other
//! file and runs no script. Each has a module here, and a template in the folder `templates`.

mod calibration;
mod chart;
mod evaluation;
mod plots;
mod several;
mod training;

use fulmen_data::ReadsHeader;
use fulmen_decision::{AttentionMode, QuestionType, ThresholdScope};
use minijinja::{Environment, Value, context};

pub use calibration::{FileChange, WrittenFiles, calibration_page};
pub use evaluation::{Comparison, evaluation_page};
pub use several::several_models_page;
pub use training::{TrainingChart, TrainingCurve, training_page};

/// A marker near the start of every page. It identifies a file as an earlier report, which may be
/// overwritten.
pub const FORMAT: &str = "fulmen-report";

/// Each template's name and text. A name that ends in `.html` turns on HTML escaping for every
/// value.
const TEMPLATES: [(&str, &str); 7] = [
    ("layout.html", include_str!("templates/layout.html")),
    ("style.css", include_str!("templates/style.css")),
    ("parts.html", include_str!("templates/parts.html")),
    (
        "calibration.html",
        include_str!("templates/calibration.html"),
    ),
    ("evaluation.html", include_str!("templates/evaluation.html")),
    ("several.html", include_str!("templates/several.html")),
    ("training.html", include_str!("templates/training.html")),
];

/// A question type's name for people, who need not know the word `noul`.
pub fn type_name(kind: QuestionType) -> &'static str {
    match kind {
        QuestionType::Noul => "yes/no",
        QuestionType::Choice | QuestionType::Score => kind.name(),
    }
}

/// The name of the questions that share a threshold.
fn scope_name(scope: &ThresholdScope, mode: AttentionMode) -> String {
    let name = match scope.question_id() {
        Some(id) => id.to_owned(),
        None => format!("any other {}", type_name(scope.kind())),
    };
    match mode {
        AttentionMode::Causal => name,
        AttentionMode::Bidirectional => format!("{name}, two-way"),
    }
}

/// Renders a page's template with the values that every report has, and those of `page`.
fn render(template: &str, header: &ReadsHeader, warnings: &[String], page: Value) -> String {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    add_filters(&mut environment);
    for (name, text) in TEMPLATES {
        environment
            .add_template(name, text)
            .expect("the built-in templates compile");
    }
    let values = context! {
        header,
        warnings,
        version => env!("CARGO_PKG_VERSION"),
        format => FORMAT,
        ..page
    };
    environment
        .get_template(template)
        .and_then(|template| template.render(values))
        .expect("the built-in page renders")
}

fn add_filters(environment: &mut Environment) {
    environment.add_filter("fixed", |number: f64, digits: usize| {
        // A mean over no answers, as when a server has refused them all, is not a number.
        if number.is_nan() {
            return "none".to_owned();
        }
        format!("{number:.digits$}")
    });
    environment.add_filter("signed", |number: f64| format!("{number:+.3}"));
    environment.add_filter("percent", |fraction: f64| {
        format!("{:.1}%", 100.0 * fraction)
    });
    environment.add_filter("becomes", |before: f64, after: f64| {
        format!("{before:.3} → {after:.3}")
    });
    environment.add_filter("up_to", |low: f64, high: f64| {
        format!("{low:.3} to {high:.3}")
    });
    environment.add_filter("type_name", |name: &str| {
        let mut kinds = QuestionType::ALL.into_iter();
        let kind = kinds.find(|kind| kind.name() == name);
        kind.map_or(name.to_owned(), |kind| type_name(kind).to_owned())
    });
    // Unlike `capitalize`, this leaves the other letters as they are, as in "NLL".
    environment.add_filter("upper_first", |text: &str| {
        let mut characters = text.chars();
        let first = characters.next().into_iter().flat_map(char::to_uppercase);
        String::from_iter(first.chain(characters))
    });
}
