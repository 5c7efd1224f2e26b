//! Finds the name of a model's licence, and the licence files that come with it.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use fulmen_formats::text;
use fulmen_models::CheckpointOrigin;

use super::ModelFiles;
use crate::file_names::is_legal_text;

/// The line above and below the YAML front matter of a model card.
const FRONT_MATTER_FENCE: &str = "---";

/// The licence that the front matter of a model card names.
fn card_license(card: &str) -> Option<String> {
    let mut lines = card.lines().map(str::trim_end);
    if lines.next() != Some(FRONT_MATTER_FENCE) {
        return None;
    }
    let front_matter: Vec<&str> = lines
        .take_while(|line| *line != FRONT_MATTER_FENCE)
        .collect();
    // A custom licence is written as `license: other`, with its name in `license_name`.
    yaml_value(&front_matter, "license_name:").or_else(|| yaml_value(&front_matter, "license:"))
}

/// The value on the first line that starts with `key`, without its quotes and comment.
fn yaml_value(lines: &[&str], key: &str) -> Option<String> {
    let rest = lines.iter().find_map(|line| line.strip_prefix(key))?;
    let without_comment = rest.split(" #").next()?;
    let value = without_comment.trim().trim_matches(['"', '\'']);
    (!value.is_empty()).then(|| value.to_owned())
}

impl ModelFiles {
    /// The folders that may state the licence, in order of precedence: the adapter's, the base
    /// model's, and that of the release that the base model is in.
    fn license_folders(&self) -> Vec<PathBuf> {
        let mut folders = Vec::new();
        if let Some((_, folder)) = &self.adapter {
            folders.push(folder.clone());
        }
        if self.base.path.is_dir() {
            folders.push(self.base.path.clone());
        }
        if let Ok(Some(release)) = self.base.release() {
            folders.push(release.folder);
        }
        folders
    }

    /// The licence that the model's card or GGUF keys name.
    pub fn license(&self) -> Option<String> {
        for folder in self.license_folders() {
            if let Ok(card) = text::read(&folder.join("README.md"))
                && let Some(license) = card_license(&card)
            {
                return Some(license);
            }
        }
        let CheckpointOrigin::Gguf { metadata, .. } = self.checkpoint.origin() else {
            return None;
        };
        ["general.license.name", "general.license"]
            .iter()
            .find_map(|key| metadata.get(key).ok())
    }

    /// The licence and notice files, by file name. An adapter's win over its base model's.
    pub fn legal_texts(&self) -> BTreeMap<String, PathBuf> {
        let mut texts = BTreeMap::new();
        for folder in self.license_folders() {
            let Ok(entries) = fs::read_dir(folder) else {
                continue;
            };
            for entry in entries.filter_map(Result::ok) {
                let name = entry.file_name().to_string_lossy().into_owned();
                if is_legal_text(&name) && entry.path().is_file() {
                    texts.entry(name).or_insert(entry.path());
                }
            }
        }
        texts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_and_comments_are_not_part_of_the_license() {
        let card = "---\r\nlicense: 'apache-2.0' # why\r\n---\r\n";
        assert_eq!(card_license(card).as_deref(), Some("apache-2.0"));
    }

    #[test]
    fn a_custom_license_goes_by_its_name() {
        let card = "---\nlicense: other\nlicense_name: own-terms\n---\n";
        assert_eq!(card_license(card).as_deref(), Some("own-terms"));
    }

    #[test]
    fn only_the_front_matter_names_the_license() {
        assert_eq!(card_license("---\ntags: []\n---\nlicense: mit\n"), None);
        assert_eq!(card_license("license: mit\n"), None);
    }
}
