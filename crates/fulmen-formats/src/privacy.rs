//! Keeps the locations of this machine's files and servers out of what users share.

use serde_json::Value;

/// The endings of the keys under which transformers saves where a model or a file was loaded from.
const PATH_KEY_ENDINGS: [&str; 2] = ["_path", "_file"];
/// The endings of the keys that hold text of a prompt or an answer, which may look like a path.
const TEXT_KEY_ENDINGS: [&str; 5] = [
    "_token",
    "_tokens",
    "_tokens_decoder",
    "_template",
    "stop_strings",
];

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

/// Whether `text` is an absolute path, judged by itself alone. One word after a slash, such as
/// `/think`, is not taken for a path, and neither is text with markup or line breaks.
fn is_absolute_path(text: &str) -> bool {
    let is_url = text.contains("://") && !text.starts_with("file://");
    let names = text.split(['/', '\\']).filter(|name| !name.is_empty());
    is_location(text) && !is_url && names.count() > 1 && !text.contains(['\n', '{', '<'])
}

/// Removes every absolute path from a config of transformers, whatever its key, and any location
/// under a key such as `_name_or_path`. Tokens and templates stay as they are.
pub fn remove_locations(config: &mut Value) {
    match config {
        Value::Object(keys) => keys.retain(|key, value| {
            let ends_with_any = |endings: &[&str]| endings.iter().any(|end| key.ends_with(end));
            if ends_with_any(&TEXT_KEY_ENDINGS) {
                return true;
            }
            if ends_with_any(&PATH_KEY_ENDINGS) && value.as_str().is_some_and(is_location) {
                return false;
            }
            remove_locations(value);
            !value.as_str().is_some_and(is_absolute_path)
        }),
        Value::Array(items) => items.retain_mut(|item| {
            remove_locations(item);
            !item.as_str().is_some_and(is_absolute_path)
        }),
        _ => {}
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
    fn an_absolute_path_is_removed_under_any_key() {
        let kept = json!({
            "eos_token": "/im/end",
            "additional_special_tokens": ["/a/b"],
            "added_tokens_decoder": {"7": {"content": "/a/b"}},
            "chat_template": "/user/ says",
            "prefix": "/think",
            "homepage": "https://example.com/tiny",
            "runs": [{"seed": 1}, "first"],
        });
        let mut config = kept.clone();
        config["cache_dir"] = json!("/home/ada/cache");
        config["tokenizer_source"] = json!(r"C:\Users\ada");
        config["runs"] = json!([{"seed": 1, "out": "file:///home/ada"}, "/home/ada", "first"]);
        remove_locations(&mut config);
        assert_eq!(config, kept);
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
