//! Keeps the locations of this machine's files and servers out of what users share.

use serde_json::Value;

/// The endings of the keys under which transformers saves where a model or a file was loaded from.
const PATH_KEY_ENDINGS: [&str; 2] = ["_path", "_file"];

/// Whether `text` is a URL or an absolute path. A file may come from another system, so the paths
/// of both Unix and Windows count.
pub fn is_location(text: &str) -> bool {
    let has_drive_letter = matches!(text.get(1..3), Some(":\\" | ":/"));
    text.starts_with(['/', '\\']) || has_drive_letter || text.contains("://")
}

/// The last component of a location, or any other text unchanged.
pub fn without_location(text: &str) -> &str {
    if !is_location(text) {
        return text;
    }
    text.rsplit(['/', '\\'])
        .find(|component| !component.is_empty())
        .unwrap_or_default()
}

/// Removes keys such as `_name_or_path` from a config of transformers, if they hold a location.
pub fn remove_locations(config: &mut Value) {
    let Value::Object(keys) = config else {
        return;
    };
    keys.retain(|key, value| {
        let is_path_key = PATH_KEY_ENDINGS.iter().any(|ending| key.ends_with(ending));
        !(is_path_key && value.as_str().is_some_and(is_location))
    });
    for value in keys.values_mut() {
        remove_locations(value);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_location_is_shortened() {
        for (text, shortened) in [
            ("/home/ada/model/", "model"),
            (r"C:\Users\ada\rows.txt", "rows.txt"),
            ("acme/tiny", "acme/tiny"),
        ] {
            assert_eq!(without_location(text), shortened);
        }
    }

    #[test]
    fn a_config_keeps_hub_ids_and_tokens_that_look_like_paths() {
        let mut config = json!({
            "_name_or_path": "acme/tiny",
            "eos_token": "/end",
            "text_config": {"_name_or_path": "/home/ada/model", "vocab_file": "/home/ada/v"},
        });
        remove_locations(&mut config);
        let kept = json!({"_name_or_path": "acme/tiny", "eos_token": "/end", "text_config": {}});
        assert_eq!(config, kept);
    }
}
