//! Finds reads that repeat an earlier question about the same record.

use std::hash::Hasher;

use fnv::FnvHasher;
use fulmen_data::Read;
use fulmen_decision::AttentionMode;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rayon::prelude::*;

/// A row without an id of its own gets this prefix and its line number.
const GENERATED_ID_PREFIX: &str = "line-";

/// Two reads of the same question, as indices into the reads.
pub struct Duplicate {
    /// The later read.
    pub copy: usize,
    /// The first read of that question.
    pub original: usize,
}

/// A hash that is the same in every run, and is mixed well enough that sorting by it shuffles.
///
/// It is the first output of a random number generator that is seeded with the FNV-1a hash.
pub fn mixed_hash(bytes: impl Iterator<Item = u8>) -> u64 {
    let mut hasher = FnvHasher::default();
    for byte in bytes {
        hasher.write_u8(byte);
    }
    Xoshiro256PlusPlus::seed_from_u64(hasher.finish()).random()
}

/// What is kept of a read to find its duplicates.
pub struct ReadIdentity {
    content: Option<ContentHash>,
    attention_mode: AttentionMode,
    /// The hash of the row's and the question's id.
    name_hash: u32,
    gold: u32,
    /// The hash of the right option's key.
    pub gold_key_hash: u32,
}

/// A hash that two reads of the same question have in common.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum ContentHash {
    Logits(u64),
    Fingerprint(u64),
}

impl ReadIdentity {
    pub fn of(read: &Read) -> Self {
        let content = match read
            .normal_fingerprint
            .as_ref()
            .or(read.fingerprint.as_ref())
        {
            Some(fingerprint) => Some(ContentHash::Fingerprint(mixed_hash(fingerprint.bytes()))),
            None => logits_hash(read).map(ContentHash::Logits),
        };
        // No UTF-8 text has the byte that separates the two ids.
        let name = read.id.bytes().chain([0xff]).chain(read.question.bytes());
        Self {
            content,
            attention_mode: read.attention_mode,
            name_hash: mixed_hash(name) as u32,
            gold: read.gold as u32,
            gold_key_hash: mixed_hash(read.gold_key().bytes()) as u32,
        }
    }
}

/// Finds each read that repeats an earlier read in the same attention mode.
///
/// Reads are compared by fingerprint, which is a hash of the question and its record. Reads without
/// one count as duplicates if their logits are equal, unless their rows were given different ids.
pub fn find_duplicates(reads: &[ReadIdentity]) -> Vec<Duplicate> {
    let is_by_logits =
        |pair: &Duplicate| matches!(reads[pair.copy].content, Some(ContentHash::Logits(_)));
    let mut duplicates = with_equal_content(reads);
    // Coarsely rounded logits can be equal by chance, which shows as duplicates with different
    // labels. Equal logits then prove nothing, so the row and question ids must match as well.
    let has_chance_matches = duplicates
        .iter()
        .any(|pair| is_by_logits(pair) && reads[pair.copy].gold != reads[pair.original].gold);
    if has_chance_matches {
        duplicates.retain(|pair| {
            !is_by_logits(pair) || reads[pair.copy].name_hash == reads[pair.original].name_hash
        });
    }
    duplicates
}

/// The hash of a read's logits and row id. It is `None` if the read has any flaw: a server's yes/no
/// floor, for one, makes unrelated reads equal.
fn logits_hash(read: &Read) -> Option<u64> {
    if read.flaw.is_some() {
        return None;
    }
    // A generated id is left out of the hash, as it differs even between copies of one row.
    let id = if read.id.starts_with(GENERATED_ID_PREFIX) {
        ""
    } else {
        read.id.as_str()
    };
    let logit_bytes = read.logits.iter().flat_map(|logit| logit.to_le_bytes());
    Some(mixed_hash(logit_bytes.chain(id.bytes())))
}

/// Pairs each read with the first read of the same content and attention mode.
fn with_equal_content(reads: &[ReadIdentity]) -> Vec<Duplicate> {
    let mut keyed = Vec::with_capacity(reads.len());
    for (index, read) in reads.iter().enumerate() {
        if let Some(content) = read.content {
            keyed.push(((content, read.attention_mode), index));
        }
    }
    keyed.par_sort_unstable();

    let mut duplicates = Vec::new();
    for same_key in keyed.chunk_by(|(left, _), (right, _)| left == right) {
        let (_, original) = same_key[0];
        for &(_, copy) in &same_key[1..] {
            duplicates.push(Duplicate { copy, original });
        }
    }
    duplicates
}
