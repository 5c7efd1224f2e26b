//! Finds the markup in which a model was trained to chat.

use minijinja::{Value, context};

use crate::error::ChatTemplateError;
use crate::template::JinjaTemplate;
use crate::tokenizer::{ChatSettings, Tokenizer};

/// Stands for the user's message while a chat template is probed. U+E000 is a private-use
/// character, which no template contains.
const USER_PLACEHOLDER: &str = "\u{e000}user\u{e000}";
const CHATML_TOKENS: [&str; 2] = ["<|im_start|>", "<|im_end|>"];

/// What a chat template writes around a system message and a user's message.
#[derive(Clone, Debug, PartialEq)]
pub struct ChatMarkup {
    /// The text that starts a prompt.
    pub before_system: String,
    /// The text between the two messages.
    pub before_user: String,
    /// The text after the user's message, up to where the model speaks.
    pub after_user: String,
}

impl ChatMarkup {
    /// The markup of the model's chat template. A model without a template gets ChatML if it has
    /// the tokens for that, and otherwise plain paragraphs. The markup starts with the BOS token if
    /// the model's tokenizer adds one.
    pub fn of_model(
        chat: &ChatSettings,
        tokenizer: &Tokenizer,
        system_text: &str,
    ) -> Result<Self, ChatTemplateError> {
        let has_chatml_tokens = CHATML_TOKENS
            .iter()
            .all(|token| tokenizer.leading_control_token(token).is_some());
        let mut markup = match &chat.template {
            Some(source) => {
                Self::from_chat_template(without_generation_tags(source), chat, system_text)?
            }
            None if has_chatml_tokens => Self::chatml(),
            None => Self::paragraphs(),
        };
        if let Some(bos) = &chat.added_bos
            && !markup.before_system.starts_with(bos)
        {
            markup.before_system.insert_str(0, bos);
        }
        Ok(markup)
    }

    /// Only what the model's chat template writes, or else ChatML.
    pub fn of_template_alone(chat: &ChatSettings, system_text: &str) -> Self {
        let source = chat.template.clone();
        source
            .and_then(|source| Self::from_chat_template(source, chat, system_text).ok())
            .unwrap_or_else(Self::chatml)
    }

    fn chatml() -> Self {
        Self {
            before_system: "<|im_start|>system\n".to_owned(),
            before_user: "<|im_end|>\n<|im_start|>user\n".to_owned(),
            after_user: "<|im_end|>\n<|im_start|>assistant\n".to_owned(),
        }
    }

    fn paragraphs() -> Self {
        Self {
            before_system: String::new(),
            before_user: "\n\n".to_owned(),
            after_user: "\n\n".to_owned(),
        }
    }

    /// Finds the markup of a chat template, by rendering `system_text` and a placeholder for the
    /// user's message.
    fn from_chat_template(
        source: String,
        chat: &ChatSettings,
        system_text: &str,
    ) -> Result<Self, ChatTemplateError> {
        let template = JinjaTemplate::compile_lenient(source).map_err(ChatTemplateError::Jinja)?;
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

/// transformers adds the tag `generation` to Jinja, to mark the assistant's text for training. It
/// writes its content and nothing else, as `if true` does.
fn without_generation_tags(source: &str) -> String {
    let mut source = source.to_owned();
    for opening in ["{% ", "{%- "] {
        for (tag, replacement) in [("generation", "if true"), ("endgeneration", "endif")] {
            for closing in [" %}", " -%}"] {
                source = source.replace(
                    &[opening, tag, closing].concat(),
                    &[opening, replacement, closing].concat(),
                );
            }
        }
    }
    source
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_system_turn_the_system_text_starts_the_user_message() {
        let source = "{{ bos_token }}{% for m in messages %}\
            {% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}\
            [INST] {{ m.content }} [/INST]{% endfor %}";
        let chat = ChatSettings {
            bos_token: Some("<s>".into()),
            ..Default::default()
        };
        let markup = ChatMarkup::from_chat_template(source.into(), &chat, "Decide.").unwrap();
        assert_eq!(markup.before_system, "<s>[INST] ");
        assert_eq!(markup.before_user, "\n\n");
        assert_eq!(markup.after_user, " [/INST]");
    }
}
