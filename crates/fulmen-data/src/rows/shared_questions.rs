//! Questions that many rows ask, and that are parsed and held only once.
//!
//! They come from a file of questions. Either the user names that for all rows, or a row names it
//! under `questions`, as the rows of a large split do.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use fulmen_decision::json::{Json, Object};
use fulmen_decision::{MAX_REQUEST_BYTES, Request, RequestError};
use fulmen_formats::{FormatError, sha256, text, write_atomically};

use super::error::{QuestionFileError, RowError};
use super::option_keys::OptionKeys;
use super::question_file::parse_questions;

/// A written file's name has this many digits of its hash, so that a part which is copied into
/// another split's folder never gets that split's questions.
const NAME_HASH_DIGITS: usize = 12;

pub(super) struct SharedQuestions {
    /// The questions by their id.
    pub json: Object,
    /// Each question with only its type, which is all that a row's translation looks at.
    pub outline: Object,
    /// A request that asks the questions about no record.
    pub request: Request,
    /// The options of each of `request.questions`, for reading labels.
    pub keys: Vec<OptionKeys>,
    /// The length of `json` as text.
    pub text_bytes: usize,
    sha256: String,
}

impl SharedQuestions {
    pub fn new(json: &Object) -> Result<Self, RequestError> {
        let request = parse_questions(json)?;
        let mut outline = Object::new();
        let mut keys = Vec::new();
        for question in &request.questions {
            let kind = ("type".into(), Json::String(question.kind.name().into()));
            outline.insert(question.id.clone(), Json::Object([kind].into()));
            keys.push(OptionKeys::of(question));
        }
        let text = Json::Object(json.clone()).to_document();
        Ok(Self {
            json: json.clone(),
            outline,
            request,
            keys,
            text_bytes: text.len(),
            sha256: sha256(text),
        })
    }

    /// The name of the file that [`save_in`](Self::save_in) writes.
    pub fn file_name(&self) -> String {
        format!("questions-{}.json", &self.sha256[..NAME_HASH_DIGITS])
    }

    pub fn save_in(&self, folder: &Path) -> Result<(), FormatError> {
        let questions = ("questions".into(), Json::Object(self.json.clone()));
        let text = Json::Object([questions].into()).to_document();
        write_atomically(&folder.join(self.file_name()), |out| {
            writeln!(out, "{text}")
        })
    }

    fn load(path: &Path) -> Result<Self, FormatError> {
        let text = text::decode(path, &text::read_bytes(path, MAX_REQUEST_BYTES as u64)?)?;
        let parse = || -> Result<Self, QuestionFileError> {
            let document = Json::parse(&text)?;
            let questions = document.get("questions").and_then(Json::as_object);
            Ok(Self::new(
                questions.ok_or(QuestionFileError::MissingQuestions)?,
            )?)
        };
        parse().map_err(|error| FormatError::invalid(path, error))
    }
}

/// The name of the file of questions that a row gives in place of its questions, if it does.
pub(super) fn named_file(row: &Object) -> Option<&str> {
    let name = row.get("questions")?.as_str()?;
    (name.ends_with(".json") && !name.contains(['/', '\\'])).then_some(name)
}

type LoadedFile = Result<Arc<SharedQuestions>, Arc<FormatError>>;

/// The files of questions that rows name. Each is loaded when the first row names it.
pub(super) struct NamedFiles {
    folder: PathBuf,
    loaded: Mutex<BTreeMap<String, LoadedFile>>,
}

impl NamedFiles {
    pub fn in_folder(folder: &Path) -> Self {
        Self {
            folder: folder.into(),
            loaded: Mutex::default(),
        }
    }

    pub fn get(&self, name: &str) -> Result<Arc<SharedQuestions>, RowError> {
        let mut loaded = self.loaded.lock().expect("nothing panics under this lock");
        if !loaded.contains_key(name) {
            let questions = SharedQuestions::load(&self.folder.join(name));
            loaded.insert(name.into(), questions.map(Arc::new).map_err(Arc::new));
        }
        loaded[name].clone().map_err(RowError::NamedQuestions)
    }

    /// The hashes of the questions that have been loaded, joined in the order of their names.
    pub fn hashes(&self) -> String {
        let loaded = self.loaded.lock().expect("nothing panics under this lock");
        let questions = loaded.values().flatten();
        questions.map(|shared| shared.sha256.as_str()).collect()
    }
}
