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
