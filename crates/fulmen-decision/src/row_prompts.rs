//! The prompts of a labelled row: one plain read of each question.

use crate::boxes::Search;
use crate::long_record::{Fitted, Record};
use crate::prompt::check_total;
use crate::{AttentionMode, Profile, Prompt, Prompter, Request, RequestError};

impl Prompter {
    /// One prompt for each question that has options, with the whole record.
    pub fn prompts(&self, request: &Request) -> Result<Vec<Prompt>, RequestError> {
        Ok(self
            .served_prompts(request, &Profile::default())?
            .into_iter()
            .map(|(prompt, _)| prompt)
            .collect())
    }

    /// The same as a server with this profile reads them, and whether that cut each.
    pub fn served_prompts(
        &self,
        request: &Request,
        profile: &Profile,
    ) -> Result<Vec<(Prompt, bool)>, RequestError> {
        if request.attention_mode == Some(AttentionMode::Bidirectional) {
            return Err(RequestError::Setting(
                "a row cannot choose its attention_mode; remove that key".into(),
            ));
        }
        let scene = self.scene(&request.images, Ok)?;
        // Its box questions are refused now if they ever would be.
        Search::all(request, &scene, self, Some(true))?;
        let (mut record, mut total) = (Record::new(self, &request.state, profile, &scene)?, 0);
        let prompt = |question| {
            let Fitted { prompt, shortened } = record.fit(question)?;
            total += prompt.token_ids.len();
            check_total(total).map(|()| (prompt, shortened.is_some()))
        };
        request.questions.iter().map(prompt).collect()
    }
}
