//! Checks on a set of reads, for problems that a user should know of before trusting its scores.

use std::collections::{BTreeMap, BTreeSet};

use fulmen_data::{Flaw, Read, Reads, ReadsHeader};
use fulmen_decision::AttentionMode;
use serde::Serialize;

use crate::duplicates::{ReadIdentity, find_duplicates};

/// One problem that a check found.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// A stable name of the check, for programs.
    pub kind: &'static str,
    /// The number of affected reads, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<usize>,
    /// The cause and its consequences, for people.
    pub message: String,
}

/// Runs every check on reads that are in memory.
pub fn findings(all: &Reads) -> Vec<Finding> {
    let mut checks = ReadChecks::default();
    for read in &all.reads {
        checks.add(read);
    }
    checks.findings(&all.header)
}

/// What the checks keep of a stream of reads.
#[derive(Default)]
pub struct ReadChecks {
    identities: Vec<ReadIdentity>,
    flaw_counts: BTreeMap<Flaw, usize>,
    modes: BTreeSet<AttentionMode>,
}

impl ReadChecks {
    /// Adds the next read.
    pub fn add(&mut self, read: &Read) {
        self.identities.push(ReadIdentity::of(read));
        self.modes.insert(read.attention_mode);
        if let Some(flaw) = read.flaw {
            *self.flaw_counts.entry(flaw).or_default() += 1;
        }
    }

    /// Runs every check. The notes in the reads' `header` come first.
    pub fn findings(self, header: &ReadsHeader) -> Vec<Finding> {
        run_checks(&self, header)
    }
}

fn run_checks(checks: &ReadChecks, header: &ReadsHeader) -> Vec<Finding> {
    let reads = &checks.identities;
    let count_flawed = |flaw: Flaw| checks.flaw_counts.get(&flaw).copied().unwrap_or(0);
    let duplicates = find_duplicates(reads);
    let contradictions = duplicates
        .iter()
        .filter(|pair| reads[pair.copy].gold_key_hash != reads[pair.original].gold_key_hash)
        .count();

    let mut findings = Vec::new();
    for note in &header.notes {
        findings.push(Finding {
            kind: "note",
            count: None,
            message: note.to_string(),
        });
    }
    // Each description continues a sentence that starts with the count.
    let mut report = |kind: &'static str, count: usize, description: &str| {
        if count > 0 {
            findings.push(Finding {
                kind,
                count: Some(count),
                message: format!("{count} {description}"),
            });
        }
    };

    if header.tempered {
        report(
            "tempered",
            reads.len(),
            "reads still hold the server's temperatures, so each temperature here is a factor on \
             those",
        );
    }
    report(
        "floored",
        count_flawed(Flaw::Floored),
        "yes/no answers sit at a floor, which hides their real probability; fits leave them out, \
         and scores do not",
    );
    report(
        "saturated",
        count_flawed(Flaw::Saturated),
        "answers were rounded to 1; fits leave them out, so read unrounded probabilities if you \
         can",
    );
    report(
        "rounded",
        count_flawed(Flaw::Rounded),
        "answers have an option that was rounded to 0; fits use the other options alone, and \
         scores take it as half the smallest probability seen",
    );
    report(
        "averaged",
        count_flawed(Flaw::Averaged),
        "answers are means of several reads, from which no temperature can be taken out exactly; \
         fits leave them out, so read without second reads if you can",
    );
    report(
        "trained_on",
        count_flawed(Flaw::TrainedOn),
        "questions were in the training data, where the model is right too often; fits leave them \
         out and scores do not, so use held-out rows",
    );
    report(
        "duplicates",
        duplicates.len(),
        "reads repeat an earlier question about the same record; each is resampled with its first \
         copy",
    );
    report(
        "contradictions",
        contradictions,
        "of those repeats have another right answer than their first copy",
    );
    if checks.modes.len() > 1 {
        report(
            "mixed_modes",
            reads.len(),
            "reads are of both attention modes; each mode is fitted by itself, and scores pool \
             them",
        );
    }
    findings
}
