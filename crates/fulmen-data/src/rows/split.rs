//! Dividing rows so that no group, and no record, is in two parts.

use std::collections::HashMap;
use std::path::Path;
use std::str::FromStr;

use fulmen_decision::Image;
use fulmen_decision::json::{Json, JsonStyle, Object};
use fulmen_formats::{FormatError, sha256};
use indexmap::IndexMap;

use super::{Row, RowFile, RowOptions};
use crate::DataError;

/// A part's name, and its size beside the others.
#[derive(Clone, Debug)]
pub struct Share {
    name: String,
    weight: f64,
}

impl FromStr for Share {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, weight) = text.split_once('=').unwrap_or_default();
        let is_plain = !name.is_empty()
            && name
                .chars()
                .all(|c| c.is_alphanumeric() || "-_".contains(c));
        match weight.trim_end_matches('%').parse() {
            Ok(weight) if is_plain && weight > 0.0 && weight < 1e12 => Ok(Self { name: name.into(), weight }),
            _ => {
                Err("use NAME=SHARE, such as train=80, with a name of letters and digits and a share over 0"
                    .into())
            }
        }
    }
}

/// The rows of one part, in their file's order.
#[derive(Debug, Default, serde::Serialize)]
#[allow(missing_docs)]
pub struct Part {
    pub name: String,
    pub rows: usize,
    pub groups: usize,
    pub questions: usize,
    /// JSON Lines.
    #[serde(skip)]
    pub text: String,
    /// The images that its rows name by a path.
    #[serde(skip)]
    pub images: Vec<Image>,
}

/// The parts, and any notices about the file. Each family is divided in the same shares, as far as its groups allow.
pub fn split(
    path: &Path,
    options: &RowOptions,
    shares: &[Share],
    seed: u64,
) -> Result<(Vec<Part>, Vec<String>), DataError> {
    let with_text = |row: Row, fields: &Object| {
        let text = Json::Object(own_form(&row, fields.clone())).to_document();
        (row, text)
    };
    let RowFile { rows, notices, .. } = RowFile::open(path, options, with_text)?;
    let mut groups = linked(rows.iter().map(|(row, _)| row));
    groups.sort_by_cached_key(|members| {
        let first = &rows[members[0]].0;
        // Large groups go first, so that the small ones can even the shares out.
        (
            first.family.clone(),
            std::cmp::Reverse(members.len().ilog(8)),
            sha256(format!("{seed}:{}:{}", first.id, first.record_hash)),
        )
    });

    let mut parts = Vec::from_iter(shares.iter().map(|share| Part {
        name: share.name.clone(),
        ..Default::default()
    }));
    let mut part_of = vec![0; rows.len()];
    for members in &groups {
        let fullness =
            |at: usize| (parts[at].rows as f64 + members.len() as f64 / 2.0) / shares[at].weight;
        let emptiest = (0..parts.len())
            .min_by(|&a, &b| fullness(a).total_cmp(&fullness(b)))
            .expect("there is a share");
        parts[emptiest].rows += members.len();
        parts[emptiest].groups += 1;
        members.iter().for_each(|&at| part_of[at] = emptiest);
    }
    for ((row, text), at) in rows.iter().zip(part_of) {
        parts[at].questions += row.golds.len() + row.gold_boxes.len();
        parts[at].images.extend(
            row.request
                .images
                .iter()
                .filter(|image| image.path().is_some())
                .cloned(),
        );
        parts[at].text.extend([text, "\n"]);
    }
    let fault = parts
        .iter()
        .enumerate()
        .find_map(|(at, part)| match part.rows {
            _ if parts[..at]
                .iter()
                .any(|other| other.name.eq_ignore_ascii_case(&part.name)) =>
            {
                Some(format!("two parts are called {}", part.name))
            }
            0 if rows.is_empty() => Some("it holds no rows".into()),
            0 => Some(format!(
                "its {} groups leave none for {}; use other shares, or more rows",
                groups.len(),
                part.name
            )),
            _ => None,
        });
    fault.map_or(Ok((parts, notices)), |reason| {
        Err(FormatError::invalid(path, reason).into())
    })
}

/// Keeps what would be lost with the file: a JevBench item's tier, and a label that only a table may give as a fraction.
fn own_form(row: &Row, mut fields: Object) -> Object {
    if let Some(tier) = row.tier {
        fields.insert(
            "tier".into(),
            Json::String(format!("{tier:?}").to_lowercase()),
        );
    }
    if row.dialect == super::Dialect::Flat {
        let (mut labels, mut targets) = (Object::new(), Object::new());
        for (question, gold) in row.request.questions.iter().zip(&row.golds) {
            let keys = question.options.iter().map(|option| option.key.clone());
            labels.insert(
                question.id.clone(),
                Json::String(question.options[gold.option].key.clone()),
            );
            targets.extend(gold.target.iter().map(|shares| {
                (
                    question.id.clone(),
                    Json::Object(
                        keys.clone()
                            .zip(shares.iter().copied().map(Json::Float))
                            .collect(),
                    ),
                )
            }));
        }
        fields.extend([
            ("labels".into(), Json::Object(labels)),
            ("targets".into(), Json::Object(targets)),
        ]);
    }
    fields
}

/// The indices of rows that share a group or a record, directly or through other rows.
fn linked<'a>(rows: impl Iterator<Item = &'a Row>) -> Vec<Vec<usize>> {
    fn root(parents: &mut [usize], mut at: usize) -> usize {
        while parents[at] != at {
            parents[at] = parents[parents[at]];
            at = parents[at];
        }
        at
    }

    let (mut parents, mut firsts) = (Vec::new(), HashMap::new());
    for (at, row) in rows.enumerate() {
        parents.push(at);
        // Some benchmarks leave the record empty and put everything into the question.
        let has_record = !row.request.images.is_empty()
            || !["", "null", "{}", "[]"]
                .contains(&row.request.state.to_text(JsonStyle::Compact).trim());
        let keys = [
            row.group.as_ref().map(|group| ("group", group)),
            has_record.then_some(("record", &row.record_hash)),
        ];
        for key in keys.into_iter().flatten() {
            let [own, other] =
                [at, *firsts.entry(key).or_insert(at)].map(|at| root(&mut parents, at));
            parents[own] = other;
        }
    }
    let mut groups: IndexMap<usize, Vec<usize>> = IndexMap::new();
    (0..parents.len()).for_each(|at| groups.entry(root(&mut parents, at)).or_default().push(at));
    groups.into_values().collect()
}
