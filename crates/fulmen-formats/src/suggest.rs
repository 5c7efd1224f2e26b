//! Spelling suggestions for mistyped names.

/// Names are compared by their first characters only, which bounds the cost of the edit distance.
const MAX_COMPARED_CHARS: usize = 100;

/// Returns ` (did you mean NAME?)` for the closest of `known`, or an empty string if none is close.
pub fn did_you_mean<S: AsRef<str>>(typed: &str, known: impl IntoIterator<Item = S>) -> String {
    let typed = normalize(typed);
    let max_distance = (typed.len() / 3).max(1);
    let closest = known
        .into_iter()
        .map(|name| {
            (
                strsim::osa_distance(&typed, &normalize(name.as_ref())),
                name,
            )
        })
        .filter(|(distance, _)| *distance <= max_distance)
        .min_by_key(|(distance, _)| *distance);
    match closest {
        Some((_, name)) => format!(" (did you mean {}?)", name.as_ref()),
        None => String::new(),
    }
}

/// Removes the differences that do not count as typing errors: case, hyphens and underscores.
fn normalize(name: &str) -> String {
    let start: String = name.trim().chars().take(MAX_COMPARED_CHARS).collect();
    start.to_lowercase().replace(['-', '_'], "")
}

/// The message of a serde error, with a suggestion added if it is about an unknown key or value.
///
/// serde gives the names only inside its message, which has the form
/// ``unknown field `typed`, expected one of `first`, `second` ``.
pub fn with_suggestion(error: impl ToString) -> String {
    let message = error.to_string();
    let message = message.trim_end();
    let Some((complaint, expected)) = message.rsplit_once("`, expected ") else {
        return message.into();
    };
    let Some((_, typed)) = ["unknown field `", "unknown variant `"]
        .iter()
        .find_map(|start| complaint.rsplit_once(start))
    else {
        return message.into();
    };
    // Every second piece lies between a pair of backticks.
    let known_names = expected.split('`').skip(1).step_by(2);
    let suggestion = did_you_mean(typed, known_names);
    format!("{complaint}`{suggestion}, expected {expected}")
}
