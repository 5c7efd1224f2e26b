//! Tells the two sides of a comparison apart, which are called A and B.
//!
//! The models' names seldom do that. A tuned or a quantized model has the name of its base, and a
//! refit is checked by comparing the same reads under two calibrations.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::Path;

use fulmen_data::Reads;
use fulmen_decision::{AttentionMode, Calibration, QuestionType, Temperatures};
use fulmen_formats::identity::ModelIdentity;
use serde::Serialize;

use crate::report::type_name;

/// How many hex digits of a hash are shown.
const HASH_DIGITS: usize = 12;
/// In how many ways a side can be named.
const NAME_FORMS: usize = 5;
/// The first of the forms that name the calibration's file too.
const FIRST_FORM_WITH_CALIBRATION: usize = 3;

/// One side of a comparison, with what the user typed to name it.
#[derive(Clone, Copy)]
pub struct NamedReads<'a> {
    /// The reads, with the calibration that they are scored at in their header.
    pub reads: &'a Reads,
    /// The model, the server or the files that the reads come from.
    pub source: &'a str,
    /// The file whose calibration replaces the model's own, if there is one.
    pub calibration_file: Option<&'a Path>,
}

impl NamedReads<'_> {
    /// Names for this side, from the shortest to the fullest.
    fn candidate_names(self) -> [String; NAME_FORMS] {
        let short_source = last_component(Path::new(self.source));
        let with_calibration = |source: &str| match self.calibration_file {
            Some(file) => format!("{source} with {}", last_component(file)),
            None => source.to_owned(),
        };
        [
            self.reads.header.model.clone(),
            short_source.clone(),
            self.source.to_owned(),
            with_calibration(&short_source),
            with_calibration(self.source),
        ]
    }
}

/// Names all sides in the shortest form that tells them apart. If a side was given twice, no form
/// does, and they get the one that tells the most apart.
pub fn distinct_names(sides: &[NamedReads]) -> Vec<String> {
    let candidates = Vec::from_iter(sides.iter().map(|side| side.candidate_names()));
    let distinct_count = |form: usize| {
        let names = candidates.iter().map(|names| names[form].as_str());
        BTreeSet::from_iter(names.filter(|name| !name.is_empty())).len()
    };
    let form = (0..NAME_FORMS)
        .filter(|&form| form >= FIRST_FORM_WITH_CALIBRATION || distinct_count(form) == sides.len())
        .min_by_key(|&form| Reverse(distinct_count(form)))
        .unwrap_or_default();
    candidates.iter().map(|names| names[form].clone()).collect()
}

fn last_component(path: &Path) -> String {
    let name = path.file_name().unwrap_or(path.as_os_str());
    name.to_string_lossy().into_owned()
}

/// What is known of the two sides of a comparison.
#[derive(Clone, Debug, Serialize)]
pub struct ComparedModels {
    /// The name of A, whose reads are being evaluated.
    pub own: String,
    /// The name of B, whose reads those are compared against.
    pub other: String,
    /// What is recorded about either side.
    pub facts: Vec<ComparedFact>,
}

/// One thing that is recorded about the two sides, such as their adapters.
#[derive(Clone, Debug, Serialize)]
pub struct ComparedFact {
    /// What the fact is about.
    pub name: &'static str,
    /// The fact about A, or `None` if it is not recorded.
    pub own: Option<String>,
    /// The fact about B, or `None` if it is not recorded.
    pub other: Option<String>,
    /// Whether the fact is known of both sides, and differs.
    pub differs: bool,
}

impl ComparedModels {
    /// Names each side by the shortest name that tells it from the other.
    pub fn new(own: NamedReads, other: NamedReads) -> Self {
        let names = distinct_names(&[own, other]);
        Self {
            own: names[0].clone(),
            other: names[1].clone(),
            facts: list_facts(own, other),
        }
    }

    /// A sentence that names the facts in which the two sides differ.
    pub fn differences(&self) -> String {
        let differing = self.facts.iter().filter(|fact| fact.differs);
        let names = Vec::from_iter(differing.map(|fact| fact.name));
        if names.is_empty() {
            return "Nothing that is recorded about them differs.".into();
        }
        format!("They differ in: {}.", names.join(", "))
    }
}

fn list_facts(own: NamedReads, other: NamedReads) -> Vec<ComparedFact> {
    let identity_of = |reads: &Reads| ModelIdentity::recorded_in(&reads.header.made_from);
    // The hash of a GGUF file changes with its temperatures, so it is only the second choice.
    let [weights_key, adapter_key, contract_key] =
        if identity_of(own.reads).has_digests() && identity_of(other.reads).has_digests() {
            ["base_identity", "adapter_identity", "contract_identity"]
        } else {
            ["weights_sha256", "adapter_sha256", "contract_sha256"]
        };
    let entry = |reads: &Reads, key: &str| reads.header.made_from.get(key).cloned();
    let hash = |reads: &Reads, key: &str| -> Option<String> {
        entry(reads, key).map(|digits| digits.chars().take(HASH_DIGITS).collect())
    };
    // A missing key means that the model has no such part, but only if the model is recorded.
    let if_identified =
        |reads: &Reads, text: &str| identity_of(reads).names_a_model().then(|| text.to_owned());

    let fact = |name: &'static str, fact_of: &dyn Fn(&Reads) -> Option<String>| {
        let own = fact_of(own.reads);
        let other = fact_of(other.reads);
        ComparedFact {
            name,
            differs: own.is_some() && other.is_some() && own != other,
            own,
            other,
        }
    };
    let mut temperatures = fact("calibration", &|reads| Some(describe_calibration(reads)));
    // The description leaves out the biases, and rounds the temperatures.
    temperatures.differs |= values_in_use(own.reads) != values_in_use(other.reads);
    let mut facts = vec![
        fact("name", &|reads| {
            Some(reads.header.model.clone()).filter(|name| !name.is_empty())
        }),
        fact("weights", &|reads| hash(reads, weights_key)),
        fact("adapter", &|reads| {
            hash(reads, adapter_key).or_else(|| if_identified(reads, "none"))
        }),
        fact("contract", &|reads| hash(reads, contract_key)),
        fact("weight format", &|reads| {
            entry(reads, Calibration::WEIGHTS_FORMAT_KEY)
                .or_else(|| if_identified(reads, "as stored"))
        }),
        fact("arithmetic", &|reads| entry(reads, "arithmetic")),
        fact("attention mode", &|reads| {
            let names = Vec::from_iter(modes_of(reads).into_iter().map(mode_name));
            Some(names.join(" and ")).filter(|text| !text.is_empty())
        }),
        temperatures,
    ];
    facts.retain(|fact| fact.own.is_some() || fact.other.is_some());
    facts
}

fn modes_of(reads: &Reads) -> BTreeSet<AttentionMode> {
    reads.reads.iter().map(|read| read.attention_mode).collect()
}

fn mode_name(mode: AttentionMode) -> &'static str {
    match mode {
        AttentionMode::Causal => "one-way",
        AttentionMode::Bidirectional => "two-way",
    }
}

/// The values of the attention modes that the reads have, as far as they decide the scores.
fn values_in_use(reads: &Reads) -> Vec<Temperatures> {
    let calibration = reads.calibration();
    let mut values = Vec::new();
    for mode in modes_of(reads) {
        values.push(Temperatures {
            thresholds: Vec::new(),
            noul_floor: 0.0,
            ..calibration.for_mode(mode).clone()
        });
    }
    values.dedup();
    values
}

/// A phrase that says at which temperatures the reads are scored.
pub(crate) fn describe_calibration(reads: &Reads) -> String {
    if reads.header.tempered || reads.reads.iter().any(|read| read.served_with.is_some()) {
        return "the temperatures that the server used".into();
    }
    let Some(calibration) = &reads.header.calibration else {
        return "temperature 1, as the model is not calibrated".into();
    };
    let modes = modes_of(reads);
    let mut phrases = Vec::new();
    for &mode in &modes {
        let temperatures = calibration.for_mode(mode);
        let mut parts = Vec::new();
        for kind in QuestionType::ALL {
            let temperature = temperatures.of_type(kind);
            parts.push(format!("{} {temperature:.3}", type_name(kind)));
        }
        if let Some(temperature) = temperatures.image {
            parts.push(format!("image {temperature:.3}"));
        }
        if !temperatures.bands.is_empty() {
            parts.push("with bands by option count".into());
        }
        if !temperatures.questions.is_empty() {
            parts.push("with fits by question".into());
        }
        let parts = parts.join(", ");
        phrases.push(match modes.len() {
            1 => format!("the temperatures {parts}"),
            _ => format!("the {} temperatures {parts}", mode_name(mode)),
        });
    }
    phrases.join("; ")
}
