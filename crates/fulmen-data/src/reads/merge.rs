//! Merges several files of reads of one model, such as the shards of a dataset.
//!
//! A *shard*, such as `2/8`, is one of several consecutive ranges of a dataset's rows, which can be
//! read on separate machines.

use std::collections::{BTreeMap, BTreeSet};

use fulmen_formats::identity::{ModelIdentity, ModelPart};
use fulmen_formats::{Arithmetic, sha256};

use super::collection::ReadsHeader;
use super::log::{FIRST_READ_KEY, LABELS_HASH_KEY, LAST_READ_KEY};
use super::mixing::has_fp8_activations;
use super::stream::ReadStream;
use crate::error::{DataError, MergeConflict};
use crate::limits::{LimitError, MAX_READS};
use crate::notice::DataNotice;
use crate::rows::{DATA_HASH_KEY, DataShard, SHARD_KEY};

/// The provenance (`made_from`) keys that say how a model was run, and must agree in all files.
/// Each has the word for it in an error message.
const RUNNING_KEYS: [(&str, &str); 2] = [
    ("weights_format", "weight formats"),
    ("served_as", "server settings"),
];

/// The fixed text of a note about missing shards. A file that was merged before may hold such a
/// note, which a later merge recognizes by this text and replaces.
const MISSING_SHARDS_NOTE: &str = "shards, these are missing:";

/// One way of dividing one dataset into shards.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct Sharding {
    data_hash: String,
    shard_count: usize,
}

impl ReadStream {
    /// Concatenates the reads of several files, with shards in their order.
    pub(super) fn merge(mut files: Vec<Self>) -> Result<Self, DataError> {
        files.sort_by_cached_key(shards);
        check_mergeable(&files)?;

        let mut data_hashes = BTreeSet::new();
        let mut present_shards: BTreeMap<Sharding, BTreeSet<DataShard>> = BTreeMap::new();
        for reads in &files {
            data_hashes.insert(data_hash(reads).to_owned());
            for shard in shards(reads) {
                let sharding = Sharding {
                    data_hash: data_hash(reads).to_owned(),
                    shard_count: shard.count,
                };
                present_shards.entry(sharding).or_default().insert(shard);
            }
        }

        let mut remaining = files.into_iter();
        let mut merged = remaining.next().ok_or(DataError::NoReadsFiles)?;
        for reads in remaining {
            merged.append(reads);
        }

        let header = &mut merged.header;
        if data_hashes.len() > 1 {
            let concatenated: String = data_hashes.into_iter().collect();
            header
                .made_from
                .insert(DATA_HASH_KEY.into(), sha256(concatenated));
        }
        header
            .notes
            .retain(|note| !note.to_string().contains(MISSING_SHARDS_NOTE));
        for (sharding, present) in &present_shards {
            if present.len() < sharding.shard_count {
                note_missing_shards(header, sharding, present);
            }
        }
        let mut seen_notes = BTreeSet::new();
        header
            .notes
            .retain(|note| seen_notes.insert(note.to_string()));
        header.count = merged.tally.count + merged.boxes.len();
        if header.count > MAX_READS {
            return Err(LimitError::Reads.in_file(&merged.path));
        }
        Ok(merged)
    }

    fn append(&mut self, other: Self) {
        // These describe only the first file.
        for key in [SHARD_KEY, FIRST_READ_KEY, LAST_READ_KEY, LABELS_HASH_KEY] {
            self.header.made_from.remove(key);
        }
        if let Some(arithmetic) = Arithmetic::recorded_in(&other.header.made_from) {
            arithmetic.record_in(&mut self.header.made_from);
        }
        if other.header.calibration != self.header.calibration {
            let note =
                "the files' models had different temperatures; the first file's count as shipped";
            self.header.notes.push(note.into());
        }
        self.header.notes.extend(other.header.notes);
        self.header.levels.merge(&other.header.levels);
        // Only the machine that trained the model knows these, and it may have read any shard.
        if self.header.training_warnings.is_empty() {
            self.header.training_warnings = other.header.training_warnings;
        }
        self.sources.extend(other.sources);
        self.tally.extend(other.tally);
        self.boxes.extend(other.boxes);
    }
}

/// Notes which shards are missing. The shards that are present go into the provenance, so that the
/// merged file can later be merged with the missing ones.
fn note_missing_shards(
    header: &mut ReadsHeader,
    sharding: &Sharding,
    present: &BTreeSet<DataShard>,
) {
    let count = sharding.shard_count;
    let missing: Vec<String> = (1..=count)
        .filter(|&number| !present.contains(&DataShard { count, number }))
        .map(|number| number.to_string())
        .collect();
    header.notes.push(DataNotice::Text(format!(
        "of {count} {MISSING_SHARDS_NOTE} {}",
        missing.join(", ")
    )));
    if header.made_from.get(DATA_HASH_KEY) == Some(&sharding.data_hash) {
        let names: Vec<String> = present.iter().map(DataShard::to_string).collect();
        header.made_from.insert(SHARD_KEY.into(), names.join(","));
    }
}

/// The hash of the dataset that was read, or an empty string if the hash is unknown.
fn data_hash(reads: &ReadStream) -> &str {
    reads
        .header
        .made_from
        .get(DATA_HASH_KEY)
        .map_or("", String::as_str)
}

/// The shards that were read. The list is empty if the whole dataset was read.
fn shards(reads: &ReadStream) -> Vec<DataShard> {
    match reads.header.made_from.get(SHARD_KEY) {
        Some(list) => list
            .split(',')
            .filter_map(|shard| shard.parse().ok())
            .collect(),
        None => Vec::new(),
    }
}

/// Fails on the first pair of files that cannot be merged.
fn check_mergeable(files: &[ReadStream]) -> Result<(), DataError> {
    for (index, reads) in files.iter().enumerate() {
        for earlier in &files[..index] {
            check_same_model(&reads.header, &earlier.header)
                .and_then(|()| check_no_overlap(reads, earlier))
                .map_err(|conflict| DataError::Unmergeable {
                    first: earlier.path.clone(),
                    second: reads.path.clone(),
                    conflict,
                })?;
        }
    }
    Ok(())
}

pub(super) fn check_same_model(
    left: &ReadsHeader,
    right: &ReadsHeader,
) -> Result<(), MergeConflict> {
    let identity = ModelIdentity::recorded_in(&left.made_from);
    if let Some(part) = identity.difference(&ModelIdentity::recorded_in(&right.made_from)) {
        let what = match part {
            ModelPart::Base => "weights, configs or tokenizers",
            ModelPart::Adapter => "adapters",
            ModelPart::Contract => "contracts",
        };
        return Err(MergeConflict::DifferentModels { what });
    }
    for (key, what) in RUNNING_KEYS {
        if left.made_from.get(key) != right.made_from.get(key) {
            return Err(MergeConflict::DifferentModels { what });
        }
    }
    if has_fp8_activations(&left.made_from) != has_fp8_activations(&right.made_from) {
        return Err(MergeConflict::DifferentModels {
            what: "activation formats",
        });
    }
    // The same weights may be in folders of different names, so names count only without a hash.
    let names_differ = left.model != right.model && !identity.names_a_model();
    if names_differ || left.tempered != right.tempered {
        return Err(MergeConflict::DifferentModels { what: "models" });
    }
    Ok(())
}

/// Checks that two files of the same dataset are either different shards in the same attention
/// modes, or reads in different attention modes.
fn check_no_overlap(left: &ReadStream, right: &ReadStream) -> Result<(), MergeConflict> {
    if data_hash(left).is_empty() || data_hash(left) != data_hash(right) {
        return Ok(());
    }
    let left_modes = &left.tally.modes;
    let right_modes = &right.tally.modes;
    if are_disjoint_shards(&shards(left), &shards(right)) {
        // A server may choose the mode for each row, so its shards may differ in their modes.
        let is_from_server = left.header.made_from.contains_key("endpoint");
        if left_modes != right_modes && !is_from_server {
            return Err(MergeConflict::DifferentAttentionModes);
        }
    } else if left_modes.is_empty() || !left_modes.is_disjoint(right_modes) {
        // The rows overlap, and the modes do not tell the reads apart. A file that has only box
        // answers has no modes.
        return Err(MergeConflict::SameRows);
    }
    Ok(())
}

/// Whether two lists hold different shards out of the same number of shards.
fn are_disjoint_shards(left: &[DataShard], right: &[DataShard]) -> bool {
    match (left.first(), right.first()) {
        (Some(left_first), Some(right_first)) => {
            left_first.count == right_first.count && !left.iter().any(|shard| right.contains(shard))
        }
        _ => false,
    }
}
