//! Finds reads that repeat an earlier question about the same record.

use std::hash::Hasher;

use fnv::FnvHasher;
use fulmen_data::Read;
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

/// Finds each read that repeats an earlier read in the same attention mode.
///
/// Reads are compared by fingerprint, which is a hash of the question and its record. Reads without
/// one count as duplicates if their logits are equal, unless their rows were given different ids.
pub fn find_duplicates(reads: &[&Read]) -> Vec<Duplicate> {
    let mut duplicates = with_equal_hash(reads, logits_hash);
    // Coarsely rounded logits can be equal by chance, which shows as duplicates with different
    // labels. Equal logits then prove nothing, so the row and question ids must match as well.
    let has_chance_matches = duplicates
        .iter()
        .any(|pair| reads[pair.copy].gold != reads[pair.original].gold);
    if has_chance_matches {
        duplicates.retain(|pair| {
            let copy = reads[pair.copy];
            let original = reads[pair.original];
            copy.id == original.id && copy.question == original.question
        });
    }
    duplicates.extend(with_equal_hash(reads, fingerprint_hash));
    duplicates
}

fn fingerprint_hash(read: &Read) -> Option<u64> {
    let fingerprint = read.fingerprint.as_ref()?;
    Some(mixed_hash(fingerprint.bytes()))
}

/// The hash of a read's logits and row id. It is `None` if the read has a fingerprint to compare
/// instead, or any flaw: a server's yes/no floor, for one, makes unrelated reads equal.
fn logits_hash(read: &Read) -> Option<u64> {
    if read.fingerprint.is_some() || read.flaw.is_some() {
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

/// Pairs each read with the first read of the same hash and attention mode. Reads whose hash is
/// `None` are skipped.
fn with_equal_hash(reads: &[&Read], hash: fn(&Read) -> Option<u64>) -> Vec<Duplicate> {
    let mut keyed: Vec<_> = reads
        .par_iter()
        .enumerate()
        .filter_map(|(index, read)| {
            let key = (hash(read)?, read.attention_mode);
            Some((key, index))
        })
        .collect();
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
