//! Jinja templates, with Jinja set up as transformers and llama-server set it up.

use minijinja::value::{Rest, Value};
use minijinja::{Environment, Error, ErrorKind, UndefinedBehavior};
use minijinja_contrib::pycompat;

/// The name of the one template in each environment.
const TEMPLATE_NAME: &str = "template";

/// Templates come with downloaded models, so their work is limited. A real template takes about
/// 10,000 steps for a question with 255 options.
const MAX_STEPS: u64 = 1_000_000;

/// Whether Python's `str.strip` removes this character. Unlike Rust's `trim`, it also removes the
/// four separator control characters.
pub fn is_python_space(character: char) -> bool {
    character.is_whitespace() || ('\u{1c}'..='\u{1f}').contains(&character)
}

/// A compiled template.
pub struct JinjaTemplate {
    environment: Environment<'static>,
}

impl JinjaTemplate {
    pub fn compile(source: String) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_fuel(Some(MAX_STEPS));
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        // A mistyped name must not vanish from the prompt unnoticed.
        environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        environment.add_filter("trim", |text: &str| {
            text.trim_matches(is_python_space).to_owned()
        });
        environment.add_function(
            "raise_exception",
            |message: Rest<String>| -> Result<Value, Error> {
                Err(Error::new(ErrorKind::InvalidOperation, message.concat()))
            },
        );
        // `pycompat` has Python's string methods, but strips only what Rust calls white space.
        environment.set_unknown_method_callback(|state, value, method, arguments| {
            match (value.as_str().filter(|_| arguments.is_empty()), method) {
                (Some(text), "strip") => Ok(text.trim_matches(is_python_space).into()),
                (Some(text), "lstrip") => Ok(text.trim_start_matches(is_python_space).into()),
                (Some(text), "rstrip") => Ok(text.trim_end_matches(is_python_space).into()),
                _ => pycompat::unknown_method_callback(state, value, method, arguments),
            }
        });
        environment.add_template_owned(TEMPLATE_NAME, source)?;
        Ok(Self { environment })
    }

    /// Compiles a model's chat template, which may use names that are not defined.
    pub fn compile_lenient(source: String) -> Result<Self, Error> {
        let mut template = Self::compile(source)?;
        let environment = &mut template.environment;
        environment.set_undefined_behavior(UndefinedBehavior::Lenient);
        Ok(template)
    }

    pub fn render(&self, inputs: Value) -> Result<String, Error> {
        self.environment.get_template(TEMPLATE_NAME)?.render(inputs)
    }
}

/// A Jinja statement that sets the variable `name` to `text` and writes nothing.
pub fn set_statement(name: &str, text: &str) -> String {
    let literal = text
        .replace('\\', r"\\")
        .replace('\'', r"\'")
        .replace('\n', r"\n")
        .replace('\r', r"\r");
    format!("{{% set {name} = '{literal}' %}}\n")
}

#[cfg(test)]
mod tests {
    use minijinja::context;

    use super::*;

    #[test]
    fn a_template_that_would_run_for_hours_is_stopped() {
        let source =
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
        let template = JinjaTemplate::compile(source.into()).unwrap();
        let error = template.render(context! {}).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfFuel);
    }

    #[test]
    fn a_set_statement_keeps_any_text() {
        let text = "it's \\n {{ not }} {% code %}\r\n\t— \"ok\"";
        let template = JinjaTemplate::compile(set_statement("text", text) + "{{ text }}").unwrap();
        assert_eq!(template.render(context! {}).unwrap(), text);
    }
}
