//! Joining shards, and other reads of one model.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use fulmen_formats::sha256;

use super::{DATA, Reads, ReadsHeader, SHARD};
use crate::{DataError, Shard};

/// The keys of `made_from` that must agree, and what each stands for.
const IDENTITY: [(&str, &str); 5] = [
    ("weights_sha256", "weights"),
    ("adapter_sha256", "adapters"),
    ("weights_format", "weight formats"),
    ("contract_sha256", "contracts"),
    ("served_as", "server settings"),
];

const MISSING: &str = "shards, these are missing:";

impl Reads {
    /// Joins reads from the named files. Shards are put in order.
    pub fn merge(mut parts: Vec<(PathBuf, Self)>) -> Result<Self, DataError> {
        let data = |reads: &Self| {
            reads
                .header
                .made_from
                .get(DATA)
                .cloned()
                .unwrap_or_default()
        };
        parts.sort_by_key(|(_, reads)| shards(reads));
        for (at, (path, reads)) in parts.iter().enumerate() {
            for (other_path, other) in &parts[..at] {
                let is_same_data = data(reads) == data(other) && !data(reads).is_empty();
                let conflict = difference(&reads.header, &other.header)
                    .or_else(|| overlap([reads, other]).filter(|_| is_same_data));
                if let Some(conflict) = conflict {
                    return Err(DataError::Mixed(format!(
                        "{} and {} {conflict}",
                        other_path.display(),
                        path.display()
                    )));
                }
            }
        }

        let mut divisions: BTreeMap<(String, usize), BTreeSet<Shard>> = BTreeMap::new();
        for (_, reads) in &parts {
            shards(reads).into_iter().for_each(|shard| {
                _ = divisions
                    .entry((data(reads), shard.count))
                    .or_default()
                    .insert(shard)
            });
        }
        divisions.retain(|(_, count), present| present.len() < *count);
        let hashes = BTreeSet::from_iter(parts.iter().map(|(_, reads)| data(reads)));
        let mut parts = parts.into_iter().map(|(_, reads)| reads);
        let mut merged = parts
            .next()
            .ok_or(DataError::Mixed("no file of reads was named".into()))?;
        for Self {
            header,
            reads,
            boxes,
        } in parts
        {
            merged.header.made_from.remove(SHARD);
            if header.calibration != merged.header.calibration {
                merged.header.notes.push(
                    "the files' models had different temperatures; the first file's count as shipped".into(),
                );
            }
            merged.header.notes.extend(header.notes);
            merged.reads.extend(reads);
            merged.boxes.extend(boxes);
        }
        if hashes.len() > 1 {
            merged
                .header
                .made_from
                .insert(DATA.into(), sha256(String::from_iter(hashes)));
        }
        merged.header.notes.retain(|note| !note.contains(MISSING));
        for ((data, count), present) in divisions {
            let missing = (1..=count)
                .filter(|&number| !present.contains(&Shard { count, number }))
                .map(|number| number.to_string());
            merged.header.notes.push(format!(
                "of {count} {MISSING} {}",
                Vec::from_iter(missing).join(", ")
            ));
            if merged.header.made_from.get(DATA) == Some(&data) {
                merged.header.made_from.insert(
                    SHARD.into(),
                    Vec::from_iter(present.iter().map(Shard::to_string)).join(","),
                );
            }
        }
        let mut seen = BTreeSet::new();
        merged.header.notes.retain(|note| seen.insert(note.clone()));
        merged.header.count = merged.reads.len() + merged.boxes.len();
        Ok(merged)
    }
}

/// Empty for a whole read.
fn shards(reads: &Reads) -> Vec<Shard> {
    reads
        .header
        .made_from
        .get(SHARD)
        .into_iter()
        .flat_map(|shards| shards.split(','))
        .filter_map(|shard| shard.parse().ok())
        .collect()
}

fn difference(own: &ReadsHeader, other: &ReadsHeader) -> Option<String> {
    let differing = IDENTITY
        .into_iter()
        .find(|(key, _)| own.made_from.get(*key) != other.made_from.get(*key));
    // The same weights may lie in folders of different names.
    let is_renamed = own.model != other.model && !own.made_from.contains_key(IDENTITY[0].0);
    let what = differing
        .map(|(_, what)| what)
        .or((is_renamed || own.tempered != other.tempered).then_some("models"))?;
    Some(format!(
        "were read with different {what}; fit each by itself, or compare them with `eval --against`"
    ))
}

/// Why two reads of the same rows cannot be joined. Whole reads in different modes can.
fn overlap(parts: [&Reads; 2]) -> Option<String> {
    let [own, other] =
        parts.map(|reads| BTreeSet::from_iter(reads.reads.iter().map(|read| read.attention_mode)));
    match parts.map(shards) {
        [a, b]
            if a.first()
                .zip(b.first())
                .is_some_and(|(a, b)| a.count == b.count)
                && a.iter().all(|shard| !b.contains(shard)) =>
        {
            // A server may route each row its own way.
            let is_routed = parts[0].header.made_from.contains_key("endpoint");
            (own != other && !is_routed).then(|| {
                "are shards that were read in different attention modes; read one again".into()
            })
        }
        _ if own.is_disjoint(&other) && !own.is_empty() => None,
        _ => Some(
            "hold reads of the same rows; name each shard once, and only shards of one division"
                .into(),
        ),
    }
}
