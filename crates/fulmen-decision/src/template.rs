//! Jinja templates, with Jinja set up as transformers and llama-server set it up.

use minijinja::value::{Rest, Value};
use minijinja::{Environment, Error, ErrorKind, UndefinedBehavior, context};
use minijinja_contrib::pycompat;

use crate::error::ChatTemplateError;
use crate::tokenizer::ChatSettings;

/// The name of the one template in each environment.
const TEMPLATE_NAME: &str = "template";

/// Templates come with downloaded models, so their work is limited. A real template takes about
/// 10,000 steps for a question with 255 options.
const MAX_STEPS: u64 = 1_000_000;

/// Stands for the user's message while a chat template is probed. U+E000 is a private-use
/// character, which no template contains.
const USER_PLACEHOLDER: &str = "\u{e000}user\u{e000}";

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

/// What a chat template writes around a system message and a user's message.
pub struct ChatMarkup {
    pub before_system: String,
    /// The text between the two messages.
    pub before_user: String,
    /// The text after the user's message, up to where the model speaks.
    pub after_user: String,
}

impl ChatMarkup {
    pub fn chatml() -> Self {
        Self {
            before_system: "<|im_start|>system\n".to_owned(),
            before_user: "<|im_end|>\n<|im_start|>user\n".to_owned(),
            after_user: "<|im_end|>\n<|im_start|>assistant\n".to_owned(),
        }
    }

    /// Finds the markup of a model's chat template, by rendering `system_text` and a placeholder
    /// for the user's message.
    pub fn from_chat_template(
        source: &str,
        chat: &ChatSettings,
        system_text: &str,
    ) -> Result<Self, ChatTemplateError> {
        let mut template =
            JinjaTemplate::compile(source.to_owned()).map_err(ChatTemplateError::Jinja)?;
        template
            .environment
            .set_undefined_behavior(UndefinedBehavior::Lenient);

        let message = |role: &str, content: &str| context! { role, content };
        let two_turns = vec![
            message("system", system_text),
            message("user", USER_PLACEHOLDER),
        ];
        if let Ok(markup) = Self::from_messages(&template, chat, two_turns, system_text) {
            return Ok(markup);
        }
        // Some templates have no system turn. The system's text then starts the user's message.
        let joined = format!("{system_text}\n\n{USER_PLACEHOLDER}");
        Self::from_messages(&template, chat, vec![message("user", &joined)], system_text)
    }

    /// Renders `messages`, and cuts `system_text` and the user's placeholder out of the result.
    fn from_messages(
        template: &JinjaTemplate,
        chat: &ChatSettings,
        messages: Vec<Value>,
        system_text: &str,
    ) -> Result<Self, ChatTemplateError> {
        let inputs = context! {
            messages,
            add_generation_prompt => true,
            enable_thinking => false,
            bos_token => chat.bos_token.as_deref().unwrap_or_default(),
            eos_token => chat.eos_token.as_deref().unwrap_or_default(),
        };
        let rendered = template.render(inputs).map_err(ChatTemplateError::Jinja)?;
        let (head, after_user) = rendered
            .split_once(USER_PLACEHOLDER)
            .ok_or(ChatTemplateError::DropsUserMessage)?;
        let (before_system, before_user) = head
            .split_once(system_text)
            .ok_or(ChatTemplateError::DropsSystemMessage)?;
        Ok(Self {
            before_system: before_system.to_owned(),
            before_user: before_user.to_owned(),
            after_user: after_user.to_owned(),
        })
    }
}

#[cfg(test)]
mod tests {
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

    #[test]
    fn without_a_system_turn_the_system_text_starts_the_user_message() {
        let source = "{{ bos_token }}{% for m in messages %}\
            {% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}\
            [INST] {{ m.content }} [/INST]{% endfor %}";
        let chat = ChatSettings {
            bos_token: Some("<s>".into()),
            ..Default::default()
        };
        let markup = ChatMarkup::from_chat_template(source, &chat, "Decide.").unwrap();
        assert_eq!(markup.before_system, "<s>[INST] ");
        assert_eq!(markup.before_user, "\n\n");
        assert_eq!(markup.after_user, " [/INST]");
    }
}
