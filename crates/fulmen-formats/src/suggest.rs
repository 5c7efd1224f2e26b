//! What a mistyped name may have meant.

/// ` (did you mean NAME?)` for the closest of `known`, or nothing if none is close.
pub fn did_you_mean<S: AsRef<str>>(typed: &str, known: impl IntoIterator<Item = S>) -> String {
    const LONGEST: usize = 100;

    let plain = |name: &str| {
        String::from_iter(name.trim().chars().take(LONGEST))
            .to_lowercase()
            .replace(['-', '_'], "")
    };
    let typed = plain(typed);
    let distances = known
        .into_iter()
        .map(|name| (strsim::osa_distance(&typed, &plain(name.as_ref())), name));
    let close = distances
        .filter(|(distance, _)| *distance <= (typed.len() / 3).max(1))
        .min_by_key(|(distance, _)| *distance);
    close.map_or(String::new(), |(_, name)| {
        format!(" (did you mean {}?)", name.as_ref())
    })
}

/// An error of serde's, with a suggestion if it is about an unknown key or value.
pub fn with_suggestion(error: impl ToString) -> String {
    const BETWEEN: &str = "`, expected ";

    let message = error.to_string();
    let message = message.trim_end();
    let Some((before, after)) = message.rsplit_once(BETWEEN) else {
        return message.into();
    };
    let Some((_, typed)) = ["unknown field `", "unknown variant `"]
        .iter()
        .find_map(|start| before.rsplit_once(start))
    else {
        return message.into();
    };
    format!(
        "{before}`{}, expected {after}",
        did_you_mean(typed, after.split('`').skip(1).step_by(2))
    )
}
