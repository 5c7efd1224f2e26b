//! Jinja, set up as transformers and llama-server set it up.

use minijinja::value::{Rest, Value};
use minijinja::{Environment, Error, ErrorKind, UndefinedBehavior, context};
use minijinja_contrib::pycompat;

use crate::ChatSettings;

const NAME: &str = "template";
/// Templates come with downloaded models. A real one with 255 options takes about 10,000 steps.
const MAX_STEPS: u64 = 1_000_000;

/// What Python's `str.strip` removes. Rust's `trim` leaves the four separator controls.
pub fn is_python_space(character: char) -> bool {
    character.is_whitespace() || ('\u{1c}'..='\u{1f}').contains(&character)
}

/// A compiled template.
pub struct Template(Environment<'static>);

impl Template {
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
        environment.set_unknown_method_callback(|state, value, method, arguments| {
            match (value.as_str().filter(|_| arguments.is_empty()), method) {
                (Some(text), "strip") => Ok(text.trim_matches(is_python_space).into()),
                (Some(text), "lstrip") => Ok(text.trim_start_matches(is_python_space).into()),
                (Some(text), "rstrip") => Ok(text.trim_end_matches(is_python_space).into()),
                _ => pycompat::unknown_method_callback(state, value, method, arguments),
            }
        });
        environment.add_template_owned(NAME, source)?;
        Ok(Self(environment))
    }

    pub fn render(&self, inputs: Value) -> Result<String, Error> {
        self.0.get_template(NAME)?.render(inputs)
    }
}

/// A statement that sets `name` to `text` and writes nothing.
pub fn definition(name: &str, text: &str) -> String {
    let literal = text
        .replace('\\', r"\\")
        .replace('\'', r"\'")
        .replace('\n', r"\n")
        .replace('\r', r"\r");
    format!("{{% set {name} = '{literal}' %}}\n")
}

/// The text before the system message, between it and the user's, and after the user's.
pub type Frame = [String; 3];

pub fn chatml_frame() -> Frame {
    [
        "<|im_start|>system\n",
        "<|im_end|>\n<|im_start|>user\n",
        "<|im_end|>\n<|im_start|>assistant\n",
    ]
    .map(String::from)
}

/// Finds the frame of a model's chat template by rendering it around a marker.
pub fn chat_frame(source: &str, chat: &ChatSettings, system: &str) -> Result<Frame, String> {
    const USER: &str = "\u{e000}user\u{e000}";
    let mut template = Template::compile(source.to_owned()).map_err(|error| error.to_string())?;
    template
        .0
        .set_undefined_behavior(UndefinedBehavior::Lenient);
    let frame = |messages: Vec<Value>| {
        let inputs = context! {
            messages,
            add_generation_prompt => true,
            enable_thinking => false,
            bos_token => chat.bos_token.as_deref().unwrap_or_default(),
            eos_token => chat.eos_token.as_deref().unwrap_or_default(),
        };
        let rendered = template.render(inputs).map_err(|error| error.to_string())?;
        let (head, after_user) = rendered
            .split_once(USER)
            .ok_or("it drops the user's message")?;
        let (before_system, before_user) = head
            .split_once(system)
            .ok_or("it drops the system message")?;
        Ok::<_, String>([before_system, before_user, after_user].map(String::from))
    };
    let message = |role: &str, content: &str| context! { role, content };
    // Some templates have no system turn; the text then opens the user's.
    frame(vec![message("system", system), message("user", USER)])
        .or_else(|_| frame(vec![message("user", &format!("{system}\n\n{USER}"))]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_that_would_run_for_hours_is_stopped() {
        let source =
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
        assert_eq!(
            Template::compile(source.into())
                .unwrap()
                .render(context! {})
                .unwrap_err()
                .kind(),
            ErrorKind::OutOfFuel
        );
    }

    #[test]
    fn a_definition_keeps_any_text() {
        let text = "it's \\n {{ not }} {% code %}\r\n\t— \"ok\"";
        let template = Template::compile(definition("text", text) + "{{ text }}").unwrap();
        assert_eq!(template.render(context! {}).unwrap(), text);
    }

    #[test]
    fn a_chat_template_without_a_system_turn_takes_the_text_in_the_users() {
        let source = "{{ bos_token }}{% for m in messages %}\
            {% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}\
            [INST] {{ m.content }} [/INST]{% endfor %}";
        let chat = ChatSettings {
            bos_token: Some("<s>".into()),
            ..Default::default()
        };
        assert_eq!(
            chat_frame(source, &chat, "Decide.").unwrap(),
            ["<s>[INST] ", "\n\n", " [/INST]"]
        );
    }
}
