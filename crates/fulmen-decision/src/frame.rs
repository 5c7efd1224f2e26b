//! The chat format around a prompt's turns, for the prompts that the template does not make.

use crate::Contract;

#[derive(Clone, Debug)]
pub(crate) struct Frame {
    before_user: String,
    /// What precedes the system's text, and what follows it, also for a model that is usually asked without one.
    around_system: [String; 2],
    /// What precedes the user's turn in a prompt with no system turn.
    pub before_lone_user: String,
    pub after_user: String,
}

impl Frame {
    /// The reason that [`split`](Self::split) fails.
    pub const NEEDS: &str = "its strings before_user and after_user around the user's turn";

    /// `usual` lends its chat format to a contract that does not name the parts of its own.
    pub fn new(contract: &Contract, usual: &Contract) -> Self {
        let part = |contract: &Contract, name: &str| {
            contract
                .strings
                .get(name)
                .or(usual.strings.get(name))
                .cloned()
                .unwrap_or_default()
        };
        let around = |contract| ["before_system", "before_user"].map(|name| part(contract, name));
        let [before_system, before_user] = around(contract);
        Self {
            around_system: around(if before_system.is_empty() {
                usual
            } else {
                contract
            }),
            before_lone_user: match before_system.rsplit_once("system") {
                Some((start, end)) => format!("{start}user{end}"),
                None => before_system + &before_user,
            },
            after_user: part(contract, "after_user"),
            before_user,
        }
    }

    /// The text before the user's turn, the turn, and the text after it.
    pub fn split<'a>(&self, prompt: &'a str) -> Option<[&'a str; 3]> {
        let (before, rest) =
            prompt.split_at(prompt.find(&self.before_user)? + self.before_user.len());
        let (turn, after) = rest.split_at(rest.rfind(&self.after_user)?);
        Some([before, turn, after])
    }

    /// A whole prompt, up to where the model speaks.
    pub fn around(&self, system: &str, turn: &str) -> String {
        [
            &self.around_system[0],
            system,
            &self.around_system[1],
            turn,
            &self.after_user,
        ]
        .concat()
    }
}
