//! Models that are split into several files, as llama-gguf-split and llama.cpp's converter write
//! them.
//!
//! The *parts* are named `NAME-00001-of-00003.gguf` and so on. Each is a GGUF file with some of the
//! tensors, and the first has the model's keys.

use std::path::{Path, PathBuf};

use super::reader::Gguf;
use super::value::Metadata;
use crate::error::{FormatError, GgufError, MetadataKeyError};

/// The part's index, counted from 0.
const INDEX_KEY: &str = "split.no";
const COUNT_KEY: &str = "split.count";
/// The number of tensors in all parts together.
const TENSOR_COUNT_KEY: &str = "split.tensors.count";
/// How many digits each number in a part's name has.
const DIGITS: usize = 5;

/// The fields of a file name such as `NAME-00001-of-00003.gguf`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PartName<'a> {
    /// What precedes the numbers.
    pub stem: &'a str,
    /// The part's number, counted from 1.
    pub number: usize,
    /// The number of parts.
    pub count: usize,
}

impl<'a> PartName<'a> {
    /// Returns `None` if this is not the name of a part.
    pub fn parse(file_name: &'a str) -> Option<Self> {
        let (rest, count) = file_name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let name = Self {
            stem,
            number: parse_number(number)?,
            count: parse_number(count)?,
        };
        (1..=name.count).contains(&name.number).then_some(name)
    }

    /// The file name of the same model's part with this number.
    pub fn with_number(self, number: usize) -> String {
        let Self { stem, count, .. } = self;
        format!("{stem}-{number:0DIGITS$}-of-{count:0DIGITS$}.gguf")
    }

    fn of(path: &'a Path) -> Option<Self> {
        Self::parse(path.file_name()?.to_str()?)
    }
}

fn parse_number(text: &str) -> Option<usize> {
    let is_number = text.len() == DIGITS && text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse().ok().filter(|_| is_number)
}

/// What a part's own keys say about it.
#[derive(Clone, Copy, PartialEq)]
struct SplitKeys {
    index: usize,
    count: usize,
    tensor_count: usize,
}

impl SplitKeys {
    /// Returns `None` for a file that holds a whole model. A file that was joined from parts still
    /// has the keys, with a count of 0.
    fn read(path: &Path, metadata: &Metadata) -> Result<Option<Self>, FormatError> {
        let bad_key = |cause: MetadataKeyError| refusal(path, GgufError::Metadata { cause });
        let count: usize = metadata.optional(COUNT_KEY).map_err(bad_key)?.unwrap_or(0);
        if count <= 1 {
            return Ok(None);
        }
        Ok(Some(Self {
            index: metadata.get(INDEX_KEY).map_err(bad_key)?,
            count,
            tensor_count: metadata.get(TENSOR_COUNT_KEY).map_err(bad_key)?,
        }))
    }

    /// The name of the part at `path`, which must agree with these keys.
    fn name(self, path: &Path) -> Result<PartName<'_>, FormatError> {
        let number = self.index.saturating_add(1);
        let count = self.count;
        PartName::of(path)
            .filter(|name| name.number == number && name.count == count)
            .ok_or_else(|| refusal(path, GgufError::MisnamedPart { number, count }))
    }
}

/// Fails if the file at `path`, which has this metadata, is a part other than the first.
pub fn require_first_part(path: &Path, metadata: &Metadata) -> Result<(), FormatError> {
    match SplitKeys::read(path, metadata)? {
        Some(keys) if keys.index > 0 => {
            let first = keys.name(path)?.with_number(1);
            Err(refusal(path, GgufError::NotFirstPart { first }))
        }
        _ => Ok(()),
    }
}

/// A model's keys and tensors, whether they are in one file or in several parts.
#[derive(Clone, Debug)]
pub struct GgufModel {
    /// The content, as one file would hold it. The keys that describe a split are left out.
    pub gguf: Gguf,
    /// The file, or the parts in order.
    pub files: Vec<PathBuf>,
}

impl GgufModel {
    /// Maps and validates a whole file, or a first part and the other parts beside it.
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        let mut model = Self {
            gguf: Gguf::open(path)?,
            files: vec![path.into()],
        };
        require_first_part(path, &model.gguf.metadata)?;
        if let Some(keys) = SplitKeys::read(path, &model.gguf.metadata)? {
            let name = keys.name(path)?;
            for index in 1..keys.count {
                let part_path = path.with_file_name(name.with_number(index + 1));
                model.add_part(part_path, SplitKeys { index, ..keys })?;
            }
            let found = model.gguf.tensors.len();
            let expected = keys.tensor_count;
            if found != expected {
                return Err(refusal(
                    path,
                    GgufError::PartsDoNotAddUp { found, expected },
                ));
            }
        }
        for key in [INDEX_KEY, COUNT_KEY, TENSOR_COUNT_KEY] {
            model.gguf.metadata.0.shift_remove(key);
        }
        Ok(model)
    }

    fn add_part(&mut self, path: PathBuf, expected: SplitKeys) -> Result<(), FormatError> {
        let number = expected.index + 1;
        let count = expected.count;
        if !path.exists() {
            return Err(refusal(&path, GgufError::MissingPart { number, count }));
        }
        let part = Gguf::open(&path)?;
        if SplitKeys::read(&path, &part.metadata)? != Some(expected) {
            return Err(refusal(&path, GgufError::ForeignPart { number, count }));
        }
        for (name, tensor) in part.tensors {
            if self.gguf.tensors.insert(name.clone(), tensor).is_some() {
                return Err(refusal(&path, GgufError::TensorInTwoParts { name }));
            }
        }
        self.files.push(path);
        Ok(())
    }
}

fn refusal(path: &Path, cause: GgufError) -> FormatError {
    FormatError::Gguf {
        path: path.into(),
        cause: Box::new(cause),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn only_names_with_two_numbers_of_five_digits_are_parts() {
        let expected = PartName {
            stem: "best-of-3",
            number: 2,
            count: 12,
        };
        let name = "best-of-3-00002-of-00012.gguf";
        assert_eq!(PartName::parse(name), Some(expected));
        for name in [
            "m.gguf",
            "m-1-of-2.gguf",
            "m-+0001-of-00002.gguf",
            "m-00000-of-00002.gguf",
            "m-00003-of-00002.gguf",
            "m-00001-of-00002.safetensors",
        ] {
            assert_eq!(PartName::parse(name), None, "{name}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            cases: 256,
            ..Default::default()
        })]

        #[test]
        fn a_parsed_name_is_written_back_as_it_was(
            text in ".{0,4}-[0-9]{4,5}-of-[0-9]{5,6}\\.gguf",
        ) {
            if let Some(name) = PartName::parse(&text) {
                prop_assert_eq!(&name.with_number(name.number), &text);
            }
        }
    }
}
