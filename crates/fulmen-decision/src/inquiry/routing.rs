//! Chooses whether a request is read one-way (causal) or two-way (bidirectional).

use super::ServingPolicy;
use crate::attention::{AttentionMode, AttentionReason};
use crate::error::RequestError;
use crate::long_record::{FittedPrompt, RecordFitter};
use crate::profile::QUESTION_RESERVE;
use crate::prompter::Prompter;
use crate::request::Request;

/// The attention mode of a request, and why it was chosen.
pub struct AttentionRoute {
    pub mode: AttentionMode,
    pub reason: AttentionReason,
}

/// Takes the request's mode, or else the profile's, and falls back to one-way where two-way reading
/// is not possible.
pub fn choose_route(
    request: &Request,
    prompter: &Prompter,
    policy: &ServingPolicy,
    fitter: &RecordFitter,
    fitted: &[FittedPrompt],
) -> Result<AttentionRoute, RequestError> {
    let preferred = match request.attention_mode {
        Some(mode) => AttentionRoute {
            mode,
            reason: AttentionReason::Requested,
        },
        None => AttentionRoute {
            mode: policy.profile.attention_mode,
            reason: AttentionReason::Default,
        },
    };
    if preferred.mode == AttentionMode::Causal {
        return Ok(preferred);
    }
    match reason_against_two_way(request, prompter, policy, fitter, fitted)? {
        Some(reason) => Ok(AttentionRoute {
            mode: AttentionMode::Causal,
            reason,
        }),
        None => Ok(preferred),
    }
}

/// Why the request cannot be read two-way, if there is a reason.
fn reason_against_two_way(
    request: &Request,
    prompter: &Prompter,
    policy: &ServingPolicy,
    fitter: &RecordFitter,
    fitted: &[FittedPrompt],
) -> Result<Option<AttentionReason>, RequestError> {
    let Some(longest) = fitted
        .iter()
        .max_by_key(|fitted| fitted.prompt.token_ids.len())
    else {
        // The request has only box questions, which are always read one-way.
        return Ok(Some(AttentionReason::Box));
    };
    let box_rules = prompter.contract().boxes.as_ref();
    if !request.boxes.is_empty() && box_rules.is_some_and(|rules| rules.reads_request_one_way) {
        return Ok(Some(AttentionReason::Box));
    }
    if !policy.reads_two_way {
        return Ok(Some(AttentionReason::Architecture));
    }

    // `two_way_window` limits the record's tokens. The whole prompt may be longer by
    // `QUESTION_RESERVE`, the tokens that are set aside for the question.
    let window = policy.profile.two_way_window;
    if window > 0 {
        let max_prompt_tokens = window.saturating_add(QUESTION_RESERVE);
        if longest.prompt.token_ids.len() > max_prompt_tokens
            || fitter.record_exceeds(longest, window)?
        {
            return Ok(Some(AttentionReason::OverWindow));
        }
    }

    // Unlike the window, the cap on the tokens of all prompts together does not apply to a request
    // that itself asks for two-way reading.
    let cap = policy.profile.max_total_tokens;
    let total_tokens: usize = fitted
        .iter()
        .map(|fitted| fitted.prompt.token_ids.len())
        .sum();
    if cap > 0 && total_tokens > cap && request.attention_mode.is_none() {
        return Ok(Some(AttentionReason::OverTotalTokens));
    }
    Ok(None)
}
