//! A model's id on the hub.

use std::path::Path;

/// `owner/name[/path][@revision][:TAG]`
#[derive(Debug, PartialEq)]
pub(crate) struct HubId<'a> {
    pub owner: &'a str,
    pub name: &'a str,
    /// A folder or a GGUF file inside the repository.
    pub path: Option<&'a str>,
    pub revision: Option<&'a str>,
    /// Selects a GGUF file by a part of its name, or an artifact of a release by its format.
    pub tag: Option<&'a str>,
}

impl<'a> HubId<'a> {
    /// Returns `None` for text that is no hub id, such as an absolute path.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (rest, tag) = split_suffix(text, ':');
        let (rest, revision) = split_suffix(rest, '@');
        let (owner, rest) = rest.split_once('/')?;
        let (name, path) = split_suffix(rest, '/');
        // A shell completes a folder's name with a slash, and people copy that habit.
        let path = path.map(|path| path.trim_end_matches('/'));
        let is_valid = is_plain_name(owner)
            && is_plain_name(name)
            && !name.ends_with(".gguf")
            && path.is_none_or(is_inner_path)
            && revision.is_none_or(is_revision)
            && tag.is_none_or(is_plain_name);
        is_valid.then_some(Self {
            owner,
            name,
            path,
            revision,
            tag,
        })
    }

    /// `owner/name`
    pub fn repository(&self) -> String {
        format!("{}/{}", self.owner, self.name)
    }

    /// The id, without a revision, of what `relative` leads to from this id's folder. Returns
    /// `None` unless that is a path which starts with `..` and stays inside the repository.
    pub fn above(&self, relative: &str) -> Option<String> {
        if !Path::new(relative).starts_with("..") {
            return None;
        }
        let mut parts: Vec<&str> = self.path?.split('/').collect();
        for part in relative.split('/').filter(|part| !part.is_empty()) {
            match part {
                ".." => _ = parts.pop()?,
                part => parts.push(part),
            }
        }
        Some([&[self.owner, self.name], &parts[..]].concat().join("/"))
    }

    /// `owner/name[/path][:TAG]`
    pub fn without_revision(&self) -> String {
        let mut text = self.repository();
        if let Some(path) = self.path {
            text = format!("{text}/{path}");
        }
        if let Some(tag) = self.tag {
            text = format!("{text}:{tag}");
        }
        text
    }
}

/// Whether `text` can name a branch, a tag or a commit.
pub fn is_revision(text: &str) -> bool {
    text.split('/').all(is_plain_name)
}

/// Whether `path` stays inside the folder that it is joined to, on every system.
pub fn is_inner_path(path: &str) -> bool {
    let is_forbidden = |c: char| c.is_control() || "\\:".contains(c);
    !path.contains(is_forbidden) && path.split('/').all(|part| !["", ".", ".."].contains(&part))
}

/// Whether `part` is safe to use as one component of a path or URL.
fn is_plain_name(part: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !part.is_empty() && !part.starts_with('.') && part.chars().all(is_allowed)
}

/// Splits `text` into what comes before `separator`, and what comes after it if it is there.
fn split_suffix(text: &str, separator: char) -> (&str, Option<&str>) {
    match text.split_once(separator) {
        Some((head, suffix)) => (head, Some(suffix)),
        None => (text, None),
    }
}

#[cfg(test)]
mod tests {
    use std::path::Component;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn an_id_may_have_a_path_a_revision_and_a_tag() {
        let expected = HubId {
            owner: "a",
            name: "b-1.5",
            path: Some("c/d"),
            revision: Some("refs/pr/2"),
            tag: Some("Q8_0"),
        };
        assert_eq!(expected.without_revision(), "a/b-1.5/c/d:Q8_0");
        assert_eq!(HubId::parse("a/b-1.5/c/d/@refs/pr/2:Q8_0"), Some(expected));
    }

    #[test]
    fn a_path_is_not_an_id() {
        for path in [
            "a", "./a", "../a", "/a", "a/b/../c", "a/b.gguf", "a/b@../c", "a/b:", "a/", "a/b/",
        ] {
            assert_eq!(HubId::parse(path), None, "{path}");
        }
    }

    #[test]
    fn a_path_that_goes_up_stays_inside_the_repository() {
        let id = HubId::parse("a/b/c@v1").unwrap();
        assert_eq!(id.above("..").unwrap(), "a/b");
        assert_eq!(id.above("../base/").unwrap(), "a/b/base");
        assert_eq!(id.above("../.."), None);
        assert_eq!(id.above("other/model"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn no_part_of_an_id_leads_out_of_a_folder(text in r"a/b(/|@|:|\.|\.\.|c|/c){0,6}") {
            if let Some(id) = HubId::parse(&text) {
                for part in [Some(id.name), id.path, id.revision].into_iter().flatten() {
                    let mut components = Path::new(part).components();
                    prop_assert!(components.all(|part| matches!(part, Component::Normal(_))));
                }
                let reference = id.without_revision();
                prop_assert_eq!(HubId::parse(&reference), Some(HubId { revision: None, ..id }));
            }
        }
    }
}
