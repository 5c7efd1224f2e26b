//! Renders the model card from a Jinja template, whose only input is the release's manifest.

use std::path::{Path, PathBuf};

use fulmen_formats::{FormatError, Manifest, text};
use minijinja::{Environment, UndefinedBehavior};

/// The card's file name, and the one to use if the user has a `README.md` of their own.
pub const CARD_FILES: [&str; 2] = ["README.md", "MODEL_CARD.md"];

const BUILT_IN_TEMPLATE: &str = include_str!("../../../export/model-card.md.jinja");
const TEMPLATE_NAME: &str = "model-card.md";
/// Rendering fails after this many instructions, so that a template cannot run for ever.
const MAX_INSTRUCTIONS: u64 = 10_000_000;
/// An `f64` has no more significant digits than this.
const MAX_DECIMALS: usize = 17;

/// A compiled template for a model card.
pub struct CardTemplate {
    environment: Environment<'static>,
    /// The template's file, for error messages.
    path: PathBuf,
}

/// Escapes `text` so that Markdown shows it literally, on one line.
fn escape_markdown(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        if "\\`*[]<>|&~#_".contains(character) {
            escaped.push('\\');
        }
        escaped.push(if character.is_control() {
            ' '
        } else {
            character
        });
    }
    escaped
}

impl CardTemplate {
    /// Compiles the template at `path`, or the built-in one.
    pub fn open(path: Option<&Path>) -> Result<Self, FormatError> {
        let source = match path {
            Some(path) => text::read(path)?,
            None => BUILT_IN_TEMPLATE.to_owned(),
        };
        let path = path.unwrap_or(Path::new(TEMPLATE_NAME)).to_owned();
        let mut environment = Environment::new();
        environment.set_fuel(Some(MAX_INSTRUCTIONS));
        environment.set_trim_blocks(true);
        environment.set_keep_trailing_newline(true);
        environment.set_undefined_behavior(UndefinedBehavior::Lenient);
        environment.add_filter("plain", escape_markdown);
        // This gives a string of JSON or Python. Unlike `tojson`, it leaves `<` and `>` readable.
        environment.add_filter("quoted", |text: &str| serde_json::json!(text).to_string());
        environment.add_filter("size", |bytes: u64| text::size(bytes));
        environment.add_filter("fixed", |number: f64, decimals: usize| {
            format!("{number:.*}", decimals.min(MAX_DECIMALS))
        });
        environment.add_filter("signed", |number: f64, decimals: usize| {
            format!("{number:+.*}", decimals.min(MAX_DECIMALS))
        });
        environment
            .add_template_owned(TEMPLATE_NAME, source)
            .map_err(|error| FormatError::invalid(&path, error))?;
        Ok(Self { environment, path })
    }

    pub fn render(&self, manifest: &Manifest) -> Result<String, FormatError> {
        self.environment
            .get_template(TEMPLATE_NAME)
            .and_then(|template| template.render(manifest))
            .map_err(|error| FormatError::invalid(&self.path, error))
    }
}

#[cfg(test)]
mod tests {
    use fulmen_formats::sha256;
    use serde_json::json;

    use super::*;

    fn stored_manifest() -> Manifest {
        let release = "../../tests/fixtures/compatibility/0.1.0/run/release";
        Manifest::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join(release)).unwrap()
    }

    fn render(manifest: &Manifest) -> String {
        CardTemplate::open(None).unwrap().render(manifest).unwrap()
    }

    #[test]
    fn an_older_manifest_gives_the_card_that_it_lists() {
        let manifest = stored_manifest();
        assert_eq!(
            sha256(render(&manifest)),
            manifest.files["README.md"].sha256
        );
    }

    #[test]
    fn a_questions_own_values_and_its_threshold_are_shown_and_used() {
        let mut manifest = stored_manifest();
        manifest.artifacts[0].path = "safetensors".into();
        manifest.usage = Some(json!({
            "title": "triage", "questions": [], "request": "{}", "auto_class": "Auto",
            "prompt": {
                "question": "team", "type": "choice", "text": "Which?",
                "options": ["b", "a"], "label_ids": [[1], [2]],
            },
        }));
        let team = json!({"id": "team", "type": "choice", "options": ["a", "b"]});
        let causal = &mut manifest.calibration["causal"];
        causal["questions"] = json!([{"question": team, "temperature": 1.5, "biases": {"a": 0.5}}]);
        causal["thresholds"] = json!([
            {
                "scope": {"question": team},
                "attention_mode": "causal", "accuracy": 0.95, "threshold": 0.875,
            },
            {
                "scope": {"type": "noul"},
                "attention_mode": "causal", "accuracy": 0.95, "threshold": null,
            },
        ]);
        let card = render(&manifest);
        for text in [
            "| The release | team | 1.500 | a +0.50 |",
            "| The release | team | one-way | 0.950 | 0.8750 |",
            "| The release | Any other noul | one-way | 0.950 | None holds |",
            "temperature = 1.5\nbiases = torch.tensor([0.0, 0.5])",
        ] {
            assert!(card.contains(text), "expected {text:?} in: {card}");
        }
    }
}
