//! Labelled rows: requests with their right answers.

mod dataset;
mod dialects;
mod fingerprint;
pub(crate) mod labels;
mod question_file;
mod reader;
mod split;
mod template;

use std::path::Path;

use fulmen_decision::json::{Json, Object};
use fulmen_decision::{Attachments, AttentionMode, Bounds, Request, RequestError};
use serde::{Deserialize, Serialize};

pub use dataset::{Dataset, Shard};
pub use fingerprint::TrainedOn;
pub use labels::Gold;
pub(crate) use reader::RowFile;
pub use reader::RowOptions;
pub use split::{Part, Share, split};

use crate::files::name;
use crate::{Read, Scale};
use dialects::Dialect;

/// How hard a JevBench item is. Its file's name says so.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Tier {
    Easy,
    #[serde(alias = "original")]
    Standard,
    Judge,
    Hard,
}

/// A request whose every question has an answer. Questions without one are left out.
#[derive(Clone, Debug)]
pub struct Row {
    /// Where the row stands in its file, from 1.
    pub line: usize,
    /// The row's own id, or `line-N`.
    pub id: String,
    /// Rows of one group are not independent of each other.
    pub group: Option<String>,
    /// The kind of task.
    pub family: Option<String>,
    /// Its weight in JevBench's scores.
    pub tier: Option<Tier>,
    /// The record and its labelled questions.
    pub request: Request,
    /// One for each question.
    pub golds: Vec<Gold>,
    /// One for each box question; `None` if its target is not in the image.
    pub gold_boxes: Vec<Option<Bounds>>,
    /// The same for the same record and images, whatever its case and spacing.
    pub(crate) record_hash: String,
    pub(crate) unlabelled: usize,
    pub(crate) dialect: Dialect,
}

impl Row {
    /// From a row in Fulmen's own form, which was written in `dialect`, and whose file is in `folder`.
    fn new(line: usize, fields: Object, dialect: Dialect, folder: &Path) -> Result<Self, String> {
        let id = name(&fields, "id").unwrap_or_else(|| format!("line-{line}"));
        let (group, family) = (name(&fields, "group"), name(&fields, "family"));
        let tier = name(&fields, "tier").and_then(|tier| Tier::named(&tier));
        let row = Json::Object(fields);
        let attachments = Attachments {
            folder: Some(folder),
            ..Default::default()
        };
        let mut request =
            Request::from_json(&row, attachments).map_err(|error| error.to_string())?;
        for (at, image) in request.images.iter().enumerate() {
            image
                .check()
                .map_err(|reason| RequestError::image(at, reason).to_string())?;
        }
        let (labels, targets) = (
            by_question(&row, "labels", &request)?,
            by_question(&row, "targets", &request)?,
        );
        if labels.is_none() && targets.is_none() {
            return Err("\"labels\" is missing; give each question's answer under its id".into());
        }
        let (mut golds, mut unlabelled) = (Vec::new(), 0);
        for question in std::mem::take(&mut request.questions) {
            let [label, target] = [labels, targets].map(|given| given?.get(&question.id));
            let gold = Gold::new(&question, label, target, dialect.has_fractions());
            match gold.map_err(|reason| format!("question {:?}: {reason}", question.id))? {
                Some(gold) => {
                    golds.push(gold);
                    request.questions.push(question);
                }
                None => unlabelled += 1,
            }
        }
        let mut gold_boxes = Vec::new();
        for question in std::mem::take(&mut request.boxes) {
            let Some(label) = labels.and_then(|labels| labels.get(&question.id)) else {
                unlabelled += 1;
                continue;
            };
            gold_boxes.push(
                labels::bounds(label)
                    .map_err(|reason| format!("question {:?}: {reason}", question.id))?,
            );
            request.boxes.push(question);
        }
        let record_hash = fingerprint::of_record(&request);
        Ok(Self {
            line,
            id,
            group,
            family,
            tier,
            request,
            golds,
            gold_boxes,
            record_hash,
            unlabelled,
            dialect,
        })
    }

    /// The read of the question at index `at`.
    pub fn read(&self, at: usize, attention_mode: AttentionMode, logits: Vec<f64>) -> Read {
        let (question, gold) = (&self.request.questions[at], &self.golds[at]);
        Read {
            id: self.id.clone(),
            group: self.group.clone(),
            family: self.family.clone(),
            tier: self.tier,
            question: question.id.clone(),
            kind: question.kind,
            attention_mode,
            image: !self.request.images.is_empty(),
            options: question
                .options
                .iter()
                .map(|option| option.key.clone())
                .collect(),
            logits,
            scale: Scale::Logits,
            reversed: None,
            gold: gold.option,
            target: gold.target.clone(),
            fingerprint: Some(fingerprint::of_question(&self.record_hash, question)),
            flaw: None,
        }
    }
}

impl Tier {
    fn named(name: &str) -> Option<Self> {
        serde_json::from_value(name.to_lowercase().into()).ok()
    }
}

/// The object under `key`, checked to name only the row's own questions.
fn by_question<'a>(
    row: &'a Json,
    key: &str,
    request: &Request,
) -> Result<Option<&'a Json>, String> {
    let Some(given) = row.get(key) else {
        return Ok(None);
    };
    let entries = given
        .as_object()
        .ok_or_else(|| format!("\"{key}\" must be an object keyed by question id"))?;
    let is_stray = |id: &&String| {
        let mut ids = request
            .questions
            .iter()
            .map(|question| &question.id)
            .chain(request.boxes.iter().map(|question| &question.id));
        given.get(id).is_some() && ids.all(|own| own != *id)
    };
    match entries.keys().find(is_stray) {
        Some(stray) => Err(format!(
            "an answer is given for {stray:?}, which is not one of the row's questions"
        )),
        None => Ok(Some(given)),
    }
}

#[cfg(test)]
mod tests;
