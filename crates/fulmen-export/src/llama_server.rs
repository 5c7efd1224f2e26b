//! Says where llama-server's answers from a GGUF file differ from Fulmen's.
//!
//! Fulmen answers from such a file as from its source. llama-server reads only the file's *decision
//! keys* (a prompt template, label tokens and one-way temperatures), and fixes everything else.

use fulmen_decision::{AttentionMode, Calibration, ScoreConfidence};
use fulmen_loader::{LLAMA_SERVER_RECORD_TOKENS, ModelFiles};

const NO_FLOOR: &str = "there is no yes/no floor";
const NO_QUESTION_VALUES: &str = "recurring questions have no temperatures or biases of their own";
const NO_THRESHOLDS: &str = "answers do not say whether they can be automated";

/// Whether llama-server gets other logits than Fulmen from the same weights.
pub fn reads_differently(model_files: &ModelFiles) -> bool {
    !logit_differences(model_files).is_empty()
}

/// Whether llama-server reports other probabilities than Fulmen for one read of a whole record,
/// which is what the gate measures.
pub fn changes_probabilities(model_files: &ModelFiles) -> bool {
    let calibration = model_files.calibration();
    reads_differently(model_files) || has_floor(&calibration) || has_question_values(&calibration)
}

/// Describes each way in which llama-server answers differently from this model.
pub fn differences(model_files: &ModelFiles) -> Vec<String> {
    let serving = &model_files.serving;
    let mut differences = logit_differences(model_files);
    if serving.score_confidence != ScoreConfidence::Spread {
        differences.push("a score's confidence is its spread, and not its top probability".into());
    }
    if !serving.llama_server_defaults && serving.context > LLAMA_SERVER_RECORD_TOKENS {
        differences.push(format!(
            "a record of over {LLAMA_SERVER_RECORD_TOKENS} tokens is cut to its head and tail"
        ));
    }
    let profile = &model_files.decision.profile;
    if !profile.is_empty() {
        let keys: Vec<&str> = profile.keys().map(String::as_str).collect();
        differences.push(format!(
            "the model's own serving settings ({}) do not apply",
            keys.join(", ")
        ));
    }
    update_for_calibration(&mut differences, &model_files.calibration());
    differences
}

/// Brings a list of [`differences`] up to date with the file's new `calibration`.
pub fn update_for_calibration(differences: &mut Vec<String>, calibration: &Calibration) {
    let candidates = [
        (NO_FLOOR, has_floor(calibration)),
        (NO_QUESTION_VALUES, has_question_values(calibration)),
        (NO_THRESHOLDS, calibration.automates()),
    ];
    for (description, applies) in candidates {
        differences.retain(|difference| difference != description);
        if applies {
            differences.push(description.into());
        }
    }
}

/// A warning for the export of a model whose probabilities will be different in llama-server.
pub fn notice(model_files: &ModelFiles) -> Option<String> {
    changes_probabilities(model_files).then(|| {
        format!(
            "Fulmen answers from a GGUF file as from its source, but llama-server will differ: \
             {}",
            differences(model_files).join("; ")
        )
    })
}

fn logit_differences(model_files: &ModelFiles) -> Vec<String> {
    let mut differences = model_files.decision.contract.lost_in_systemone();
    if model_files.serving.attention_mode == AttentionMode::Bidirectional {
        differences.push("reading is one-way");
    }
    differences.into_iter().map(String::from).collect()
}

fn has_question_values(calibration: &Calibration) -> bool {
    calibration
        .modes()
        .any(|values| !values.questions.is_empty())
}

fn has_floor(calibration: &Calibration) -> bool {
    let two_way = calibration.for_mode(AttentionMode::Bidirectional);
    calibration.causal.noul_floor > 0.0 || two_way.noul_floor > 0.0
}
