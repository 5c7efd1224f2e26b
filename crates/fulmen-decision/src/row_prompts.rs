//! The prompts of a labelled dataset row: one for each question, with no second reads.

use crate::attention::AttentionMode;
use crate::box_search::BoxSearch;
use crate::error::{RequestError, RequestSettingError};
use crate::images::ImageDecoding;
use crate::long_record::RecordFitter;
use crate::profile::Profile;
use crate::prompt::Prompt;
use crate::prompter::Prompter;
use crate::request::Request;

impl Prompter {
    /// One prompt for each question that has options, with the whole record.
    pub fn prompts(&self, request: &Request) -> Result<Vec<Prompt>, RequestError> {
        let served = self.served_prompts(request, &Profile::default())?;
        Ok(served.into_iter().map(|(prompt, _)| prompt).collect())
    }

    /// One prompt for each question that has options, as a server with this profile would render
    /// it. Each prompt comes with whether its record or its question was shortened to fit.
    pub fn served_prompts(
        &self,
        request: &Request,
        profile: &Profile,
    ) -> Result<Vec<(Prompt, bool)>, RequestError> {
        if request.attention_mode == Some(AttentionMode::Bidirectional) {
            return Err(RequestSettingError::AttentionModeInRow.into());
        }
        let media = self.media(&request.images, ImageDecoding::Deferred)?;
        // Only the errors matter here: a box question that could never be asked is refused early.
        BoxSearch::for_request(request, &media, self, Some(true))?;

        let mut fitter = RecordFitter::new(self, &request.state, profile, &media, &|| true)?;
        let mut prompts = Vec::with_capacity(request.questions.len());
        let mut total_tokens = 0;
        for question in &request.questions {
            let fitted = fitter.fit(question)?;
            total_tokens += fitted.prompt.token_ids.len();
            RequestError::check_total_tokens(total_tokens)?;
            prompts.push((fitted.prompt, fitted.shortened.is_some()));
        }
        Ok(prompts)
    }
}
