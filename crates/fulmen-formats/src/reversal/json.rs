//! Finds the values in which two JSON texts differ.
//!
//! The values that did not change are not copied. A config may hold an address or a key, which its
//! owner would later remove from the config, and not from a copy.

use std::ops::Range;

use indexmap::IndexMap;
use serde_json::value::RawValue;

use super::Splice;

/// Objects that are nested deeper than this are replaced whole.
const MAX_DEPTH: usize = 8;

/// The splices that turn `new` back into `old`. A text that is no JSON object is replaced whole.
pub(super) fn splices(old: &str, new: &str) -> Vec<Splice> {
    let mut splices = Vec::new();
    compare_values(old, new, 0, MAX_DEPTH, &mut splices);
    splices
}

/// Adds the splices for one value. `offset` is where `new` starts in its file.
fn compare_values(old: &str, new: &str, offset: usize, depth: usize, splices: &mut Vec<Splice>) {
    let mut old_end = 0;
    let mut new_end = 0;
    if old != new && depth > 0 {
        let new_members = members(new);
        for (key, old_span) in members(old) {
            // A key that was moved or repeated counts as part of the text between two others.
            let Some(new_span) = new_members.get(&key).cloned() else {
                continue;
            };
            if old_span.start < old_end || new_span.start < new_end {
                continue;
            }
            let old_gap = &old[old_end..old_span.start];
            let new_gap = &new[new_end..new_span.start];
            compare_whole(old_gap, new_gap, offset + new_end, splices);

            old_end = old_span.end;
            new_end = new_span.end;
            let start = offset + new_span.start;
            compare_values(&old[old_span], &new[new_span], start, depth - 1, splices);
        }
    }
    compare_whole(&old[old_end..], &new[new_end..], offset + new_end, splices);
}

fn compare_whole(old: &str, new: &str, offset: usize, splices: &mut Vec<Splice>) {
    if old != new {
        splices.push(Splice::new(offset, new.len(), old.as_bytes()));
    }
}

/// Where the value of each key stands in `json`. It is empty unless `json` is an object.
fn members(json: &str) -> IndexMap<String, Range<usize>> {
    // A `RawValue` borrows from `json`, so its address tells its offset.
    let values: IndexMap<String, &RawValue> =
        serde_json::from_str(json.trim_start_matches('\u{feff}')).unwrap_or_default();
    let mut members = IndexMap::new();
    for (key, value) in values {
        let start = value.get().as_ptr().addr() - json.as_ptr().addr();
        members.insert(key, start..start + value.get().len());
    }
    members
}
