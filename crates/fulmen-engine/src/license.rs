//! The terms that a model comes with.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use fulmen_formats::text;
use fulmen_models::Origin;

use crate::Package;

/// Licences often require that these travel with the weights.
pub(crate) fn is_legal_text(file_name: &str) -> bool {
    ["LICENSE", "LICENCE", "NOTICE"]
        .iter()
        .any(|start| file_name.starts_with(start))
}

/// The licence in the front matter of a model card.
fn card_license(card: &str) -> Option<String> {
    let mut lines = card.lines().map(str::trim_end);
    lines.next().filter(|first| *first == "---")?;
    let front = Vec::from_iter(lines.take_while(|line| *line != "---"));
    let value = |key: &str| {
        let value = front.iter().find_map(|line| line.strip_prefix(key))?;
        Some(
            value
                .split(" #")
                .next()?
                .trim()
                .trim_matches(['"', '\''])
                .to_owned(),
        )
        .filter(|value| !value.is_empty())
    };
    value("license_name:").or_else(|| value("license:"))
}

impl Package {
    /// The adapter's folder, the base's, and that of the release that the base is in.
    fn folders(&self) -> impl Iterator<Item = PathBuf> {
        let adapter = self.adapter.as_ref().map(|(_, folder)| folder.clone());
        let release = self
            .base
            .release()
            .ok()
            .flatten()
            .map(|release| release.folder);
        adapter
            .into_iter()
            .chain(Some(self.base.path.clone()).filter(|path| path.is_dir()))
            .chain(release)
    }

    /// The licence that the model's card or GGUF keys name.
    pub fn license(&self) -> Option<String> {
        let from_card = self
            .folders()
            .find_map(|folder| card_license(&text::read(&folder.join("README.md")).ok()?));
        from_card.or_else(|| {
            let Origin::Gguf { metadata, .. } = self.checkpoint.origin() else {
                return None;
            };
            ["general.license.name", "general.license"]
                .iter()
                .find_map(|key| metadata.get(key).ok())
        })
    }

    /// The licence and notice files, by name. An adapter's win over its base's.
    pub fn legal_texts(&self) -> BTreeMap<String, PathBuf> {
        let mut texts = BTreeMap::new();
        for entry in self
            .folders()
            .filter_map(|folder| fs::read_dir(folder).ok())
            .flatten()
            .flatten()
        {
            let name = entry.file_name().to_string_lossy().into_owned();
            if is_legal_text(&name) && entry.path().is_file() {
                texts.entry(name).or_insert(entry.path());
            }
        }
        texts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_front_matter_names_the_license() {
        for (card, license) in [
            (
                "---\r\nlicense: 'apache-2.0' # why\r\n---\r\n",
                Some("apache-2.0"),
            ),
            (
                "---\nlicense: other\nlicense_name: own-terms\n---\n",
                Some("own-terms"),
            ),
            ("---\ntags: []\n---\nlicense: mit\n", None),
            ("license: mit\n", None),
        ] {
            assert_eq!(card_license(card).as_deref(), license);
        }
    }
}
