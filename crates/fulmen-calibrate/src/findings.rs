//! Checks on a set of reads, for problems that a user should know of before trusting its scores.

use std::collections::BTreeSet;

use fulmen_data::{Flaw, Read, Reads};
use serde::Serialize;

use crate::duplicates::find_duplicates;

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

/// Runs every check. The notes in the reads' header come first.
pub fn findings(all: &Reads) -> Vec<Finding> {
    let reads: Vec<&Read> = all.reads.iter().collect();
    let count_flawed = |flaw: Flaw| reads.iter().filter(|read| read.flaw == Some(flaw)).count();
    let duplicates = find_duplicates(&reads);
    let contradictions = duplicates
        .iter()
        .filter(|pair| reads[pair.copy].gold_key() != reads[pair.original].gold_key())
        .count();
    let modes: BTreeSet<_> = reads.iter().map(|read| read.attention_mode).collect();

    let mut findings = Vec::new();
    for note in &all.header.notes {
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

    if all.header.tempered {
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
    if modes.len() > 1 {
        report(
            "mixed_modes",
            reads.len(),
            "reads are of both attention modes; each mode is fitted by itself, and scores pool \
             them",
        );
    }
    findings
}
