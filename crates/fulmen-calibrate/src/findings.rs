//! What a user should know about some reads before trusting figures from them.

use std::collections::BTreeSet;

use fulmen_data::{Flaw, Reads};
use serde::Serialize;

use crate::groups::repeats;

/// One thing that was noticed.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// A fixed name, for programs.
    pub kind: &'static str,
    /// How many reads it concerns, where that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<usize>,
    /// The cause, and what follows from it.
    pub message: String,
}

/// Runs every check.
pub fn findings(Reads { header, reads, .. }: &Reads) -> Vec<Finding> {
    let flawed = |flaw| reads.iter().filter(move |read| read.flaw == Some(flaw));
    let all_if = |holds: bool| if holds { reads.len() } else { 0 };
    let (repeats, answer) = (repeats(reads.iter()), |at: usize| {
        &reads[at].options[reads[at].gold]
    });
    let contradictions = repeats
        .iter()
        .filter(|&&[copy, first]| answer(copy) != answer(first))
        .count();
    let modes = BTreeSet::from_iter(reads.iter().map(|read| read.attention_mode));
    let counted = [
        (
            "tempered",
            all_if(header.tempered),
            "reads still hold the server's temperatures, so each temperature here is a factor on those; name them with --applied",
        ),
        (
            "floored",
            flawed(Flaw::Floored).count(),
            "yes/no answers sit at a floor, which hides their real probability; fits leave them out, and scores do not",
        ),
        (
            "saturated",
            flawed(Flaw::Saturated).count(),
            "answers were rounded to 1; fits leave them out, so read unrounded probabilities if you can",
        ),
        (
            "rounded",
            flawed(Flaw::Rounded).count(),
            "answers have an option that was rounded to 0; fits use the other options alone, and scores take it as half the smallest probability seen",
        ),
        (
            "averaged",
            flawed(Flaw::Averaged).count(),
            "answers are means of several reads, from which no temperature can be taken out exactly; fits leave them out if there are others",
        ),
        (
            "trained_on",
            flawed(Flaw::TrainedOn).count(),
            "questions were in the training data, where the model is right too often; fits leave them out if there are others, so use held-out rows",
        ),
        (
            "duplicates",
            repeats.len(),
            "reads repeat an earlier question about the same record; each is resampled with its first copy",
        ),
        (
            "contradictions",
            contradictions,
            "of those repeats have another right answer than their first copy",
        ),
        (
            "mixed_modes",
            all_if(modes.len() > 1),
            "reads are of both attention modes; each mode is fitted by itself, and scores pool them",
        ),
    ];
    let counted = counted.into_iter().filter(|(_, count, _)| *count > 0);
    let notes = header.notes.iter().map(|note| Finding {
        kind: "note",
        count: None,
        message: note.clone(),
    });
    notes
        .chain(counted.map(|(kind, count, what)| Finding {
            kind,
            count: Some(count),
            message: format!("{count} {what}"),
        }))
        .collect()
}
