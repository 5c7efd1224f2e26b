//! The model card, made from the manifest and nothing else.

use std::path::{Path, PathBuf};

use fulmen_formats::{FormatError, Manifest, text};
use minijinja::{Environment, UndefinedBehavior};

const BUILT_IN: &str = include_str!("../../../export/model-card.md.jinja");
const NAME: &str = "model-card.md";
const MAX_STEPS: u64 = 10_000_000;

pub struct Card {
    environment: Environment<'static>,
    path: PathBuf,
}

/// Text that Markdown shows as it is, on one line.
fn plain(text: &str) -> String {
    let escape = |c: char| match c {
        '\\' | '`' | '*' | '[' | ']' | '<' | '>' | '|' | '&' | '~' | '#' | '_' => format!("\\{c}"),
        _ if c.is_control() => " ".into(),
        _ => c.into(),
    };
    text.chars().map(escape).collect()
}

impl Card {
    /// Compiles the template at `path`, or the built-in one.
    pub fn open(path: Option<&Path>) -> Result<Self, FormatError> {
        let source = path.map_or(Ok(BUILT_IN.into()), text::read)?;
        let path = path.unwrap_or(Path::new(NAME)).to_owned();
        let mut environment = Environment::new();
        environment.set_fuel(Some(MAX_STEPS));
        environment.set_trim_blocks(true);
        environment.set_keep_trailing_newline(true);
        environment.set_undefined_behavior(UndefinedBehavior::Lenient);
        environment.add_filter("plain", plain);
        environment.add_filter("size", |bytes: u64| text::size(bytes));
        environment.add_filter("fixed", |number: f64, digits: usize| {
            format!("{number:.*}", digits.min(17))
        });
        environment.add_filter("signed", |number: f64, digits: usize| {
            format!("{number:+.*}", digits.min(17))
        });
        environment
            .add_template_owned(NAME, source)
            .map_err(|error| FormatError::invalid(&path, error))?;
        Ok(Self { environment, path })
    }

    pub fn render(&self, manifest: &Manifest) -> Result<String, FormatError> {
        let rendered = self
            .environment
            .get_template(NAME)
            .and_then(|template| template.render(manifest));
        rendered.map_err(|error| FormatError::invalid(&self.path, error))
    }
}
