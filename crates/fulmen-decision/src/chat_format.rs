//! The chat markup around a prompt's turns, for the prompts that the contract's template does not
//! render: analyses (the reasoning before an answer), boxes, and re-reads (second prompts for
//! unsure questions).

use crate::contract::Contract;

/// The markup of a chat, taken from a contract's strings `before_system`, `before_user` and
/// `after_user`.
#[derive(Clone, Debug)]
pub(crate) struct ChatFormat {
    /// What precedes the user's text in the prompts of the contract's template.
    before_user: String,
    /// What precedes the system's text, even for a model whose template has no system turn.
    before_system: String,
    /// What stands between the system's text and the user's, even for such a model.
    after_system: String,
    /// What precedes the user's text in a prompt that has no system turn.
    pub before_lone_user: String,
    /// What follows the user's text, up to where the model speaks.
    pub after_user: String,
}

/// A prompt's text, cut at both ends of the user's text.
pub(crate) struct SplitPrompt<'a> {
    pub before: &'a str,
    pub user_text: &'a str,
    pub after: &'a str,
}

impl ChatFormat {
    /// Any string that `contract` does not define comes from `fallback`.
    pub fn new(contract: &Contract, fallback: &Contract) -> Self {
        let string = |preferred: &Contract, name: &str| {
            let text = preferred.strings.get(name).or(fallback.strings.get(name));
            text.cloned().unwrap_or_default()
        };
        let before_system = string(contract, "before_system");
        let before_user = string(contract, "before_user");
        let with_system_turn = if before_system.is_empty() {
            fallback
        } else {
            contract
        };
        // The header of a system turn becomes that of a user's turn by changing the role's name.
        let before_lone_user = match before_system.rsplit_once("system") {
            Some((start, end)) => format!("{start}user{end}"),
            None => format!("{before_system}{before_user}"),
        };
        Self {
            before_user,
            before_system: string(with_system_turn, "before_system"),
            after_system: string(with_system_turn, "before_user"),
            before_lone_user,
            after_user: string(contract, "after_user"),
        }
    }

    /// Finds the user's text in a prompt. Returns `None` unless the contract's strings
    /// `before_user` and `after_user` stand around it.
    pub fn split<'a>(&self, prompt: &'a str) -> Option<SplitPrompt<'a>> {
        let user_start = prompt.find(&self.before_user)? + self.before_user.len();
        let (before, rest) = prompt.split_at(user_start);
        let (user_text, after) = rest.split_at(rest.rfind(&self.after_user)?);
        Some(SplitPrompt {
            before,
            user_text,
            after,
        })
    }

    /// A prompt with a system turn and a user's turn, up to where the model speaks.
    pub fn render(&self, system_text: &str, user_text: &str) -> String {
        [
            self.before_system.as_str(),
            system_text,
            self.after_system.as_str(),
            user_text,
            self.after_user.as_str(),
        ]
        .concat()
    }
}
