//! Tells a repository's GGUF models apart by their file names.
//!
//! A *tag*, such as `Q8_0`, is a part of a file's name. A *split* model is in several files, which
//! llama.cpp names as in `NAME-00001-of-00003.gguf`.

use fulmen_formats::gguf::PartName;

use super::error::HubError;
use super::selection::split_name;
use crate::file_names::is_gguf_model;

/// The GGUF file to take if the id has no tag.
pub const DEFAULT_TAG: &str = "Q8_0";

/// A GGUF file's path without its ending, and the number of parts if the model is split.
fn stem_and_part_count(file: &str) -> (&str, Option<usize>) {
    match PartName::parse(file) {
        Some(part) => (part.stem, Some(part.count)),
        None => (file.strip_suffix(".gguf").unwrap_or(file), None),
    }
}

/// All files of the model that `file` belongs to, in order.
pub fn parts(file: &str) -> Vec<String> {
    match PartName::parse(file) {
        Some(part) => (1..=part.count)
            .map(|number| part.with_number(number))
            .collect(),
        None => vec![file.into()],
    }
}

/// One file of each GGUF model among `files`, which are in order.
pub fn models<'a>(files: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let is_model = |file: &&str| is_gguf_model(split_name(file).1);
    let mut models: Vec<&str> = files.filter(is_model).collect();
    models.dedup_by_key(|file| stem_and_part_count(file));
    models
}

/// The one of `models` that `tag` selects, whatever its case.
pub fn with_tag<'a>(models: &[&'a str], tag: &str) -> Result<&'a str, HubError> {
    let wanted = tag.to_lowercase();
    let (wanted, _) = stem_and_part_count(&wanted);
    let stem_of = |file: &str| stem_and_part_count(split_name(file).1).0.to_lowercase();
    let names = |files: &[&str]| files.iter().map(|file| file.to_string()).collect();

    let ends_with_tag = |file: &&str| {
        let stem = stem_of(file);
        let head = stem.strip_suffix(wanted);
        head.is_some_and(|head| head.is_empty() || head.ends_with(['-', '.']))
    };
    // The shortest name in the highest folder wins, so that `Q8_0` does not select `stock-Q8_0`, a
    // copy of the model that lacks the metadata for answering questions.
    let rank = |file: &&str| (file.matches('/').count(), stem_of(file).len());
    if let Some(model) = models
        .iter()
        .copied()
        .filter(ends_with_tag)
        .min_by_key(rank)
    {
        return Ok(model);
    }

    // An underscore does not end a tag, or else `Q4_K` would select `Q4_K_M`.
    let contains_tag = |file: &&str| {
        let stem = format!("-{}-", stem_of(file));
        stem.match_indices(wanted).any(|(start, _)| {
            stem[..start].ends_with(['-', '.', '_'])
                && stem[start + wanted.len()..].starts_with(['-', '.'])
        })
    };
    let matches: Vec<&str> = models.iter().copied().filter(contains_tag).collect();
    let tag = tag.to_owned();
    match matches[..] {
        [model] => Ok(model),
        [] => Err(HubError::UnknownTag {
            tag,
            files: names(models),
        }),
        _ => Err(HubError::AmbiguousTag {
            tag,
            files: names(&matches),
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILES: [&str; 11] = [
        "BF16/m-BF16-00001-of-00002.gguf",
        "BF16/m-BF16-00002-of-00002.gguf",
        "MTP/Q8_0.gguf",
        "a-Q5_0-it.gguf",
        "b-Q5_0-it.gguf",
        "gemma-4-31B_q4_0-it.gguf",
        "imatrix.gguf",
        "m-Q4_K_M.gguf",
        "m-Q8_0.gguf",
        "m-stock-Q8_0.gguf",
        "mmproj-m-F16.gguf",
    ];

    fn choose(tag: &str) -> Result<&'static str, HubError> {
        with_tag(&models(FILES.into_iter()), tag)
    }

    #[test]
    fn a_tag_is_the_end_of_a_name_or_a_word_in_it_or_the_whole_name() {
        for (tag, file) in [
            ("Q8_0", "m-Q8_0.gguf"),
            ("stock-q8_0", "m-stock-Q8_0.gguf"),
            ("bf16", FILES[0]),
            ("m-BF16-00002-of-00002.gguf", FILES[0]),
            ("Q4_0", "gemma-4-31B_q4_0-it.gguf"),
            ("b-Q5_0-it.gguf", "b-Q5_0-it.gguf"),
        ] {
            assert_eq!(choose(tag).unwrap(), file);
        }
    }

    #[test]
    fn a_tag_that_fits_no_model_or_several_is_refused_with_the_files() {
        // `F16` is only part of the tag `BF16`, and an `mmproj` file is not a model.
        for tag in ["F16", "Q4_K", "imatrix"] {
            let error = choose(tag).unwrap_err().to_string();
            assert!(error.contains("m-Q4_K_M.gguf"), "{error}");
        }
        let error = choose("Q5_0").unwrap_err().to_string();
        assert!(error.contains("a-Q5_0-it.gguf, b-Q5_0-it.gguf;"), "{error}");
    }

    #[test]
    fn any_part_of_a_split_model_leads_to_all_of_them() {
        assert_eq!(parts(FILES[1]), FILES[..2]);
        for file in ["m-1-of-2.gguf", "m-00001-of-00000.gguf"] {
            assert_eq!(parts(file), [file]);
        }
    }
}
