//! Self-checks: requests whose answers are recorded at export, and asked again wherever the model runs.
//!
//! Hashes show that a file is intact. Only answers show that a build and a device compute it rightly.

use fulmen_decision::{AttentionMode, Request, RequestError, softmax};
use fulmen_formats::manifest::SelfCheck;
use indexmap::IndexMap;
use serde_json::json;

use crate::{Engine, EngineError, Package};

/// How far a probability may stray on the CPU kernels that recorded it.
const CPU_TOLERANCE: f64 = 1e-3;
/// Products in 16-bit integers move probabilities a little further.
const ROUNDED_TOLERANCE: f64 = 0.01;
/// Other devices may round their matrix products to 16 bits.
const OTHER_TOLERANCE: f64 = 0.03;

/// Asks about a record that leaves room for doubt, as a probability near 0 or 1 would hide a fault.
/// `None` if the model cannot take the request.
pub fn record(package: &Package, engine: &Engine) -> Result<Option<SelfCheck>, EngineError> {
    let body = json!({
        "state": "It came late, and the bill looks odd.",
        "questions": {
            "team": {"type": "choice", "instructions": "Which team?", "criteria": {"billing": null, "shipping": null}},
            "refund": {"type": "noul", "instructions": "Is a refund due?", "criteria": {"true": "yes", "false": "no"}},
            "urgency": {"type": "score", "instructions": "How urgent?", "criteria": ["low", "medium", "high"]},
        },
    });
    let (request, calibration) = (
        Request::parse(&body.to_string())?,
        package.calibration().causal,
    );
    let temperatures = request
        .questions
        .iter()
        .map(|q| (q.id.clone(), calibration.of(q.kind, q.options.len())));
    let mut check = SelfCheck {
        request: body,
        temperatures: temperatures.collect(),
        probabilities: IndexMap::new(),
    };
    check.probabilities = match ask(package, engine, &check, AttentionMode::Causal) {
        Err(EngineError::Request(_)) => return Ok(None),
        answered => answered?,
    };
    // Further digits differ between CPUs.
    check
        .probabilities
        .values_mut()
        .flat_map(IndexMap::values_mut)
        .for_each(|p| *p = (*p * 1e5).round() / 1e5);
    Ok(Some(check))
}

/// How far a self-check's probability may stray on this engine's device.
pub(crate) fn tolerance(package: &Package, engine: &Engine) -> f64 {
    match package.quantized_type() {
        _ if !engine.ops().is_tuned() => OTHER_TOLERANCE,
        Some(encoding) if engine.ops().rounds(encoding) => ROUNDED_TOLERANCE,
        _ => CPU_TOLERANCE,
    }
}

/// Asks each check again, and returns how many passed. Those that exceed a shortened context are skipped.
pub(crate) fn replay(
    package: &Package,
    engine: &Engine,
    checks: &[SelfCheck],
    mode: AttentionMode,
    tolerance: f64,
) -> Result<usize, EngineError> {
    let mut passed = 0;
    for check in checks {
        let failure = |detail: String| {
            EngineError::SelfCheck(format!(
                "{} fails its self-check: {detail}",
                package.base.path.display()
            ))
        };
        let found = match ask(package, engine, check, mode) {
            Err(EngineError::Request(RequestError::TooLong { .. })) => continue,
            answered => answered.map_err(|error| failure(error.to_string()))?,
        };
        for (id, options) in &check.probabilities {
            for (option, expected) in options {
                let found = found
                    .get(id)
                    .and_then(|options| options.get(option))
                    .copied()
                    .unwrap_or(f64::NAN);
                if !(-tolerance..=tolerance).contains(&(found - expected)) {
                    return Err(failure(format!(
                        "question {id:?} gives {option:?} {found:.5}, where {expected} was recorded"
                    )));
                }
            }
        }
        passed += 1;
    }
    Ok(passed)
}

/// The probabilities at the check's own temperatures, so that a later calibration does not fail it.
fn ask(
    package: &Package,
    engine: &Engine,
    check: &SelfCheck,
    mode: AttentionMode,
) -> Result<IndexMap<String, IndexMap<String, f64>>, EngineError> {
    let request = Request::parse(&check.request.to_string())?;
    let prompts = package.prompter.prompts(&request)?;
    let logits = engine.read(&Vec::from_iter(&prompts), mode)?;
    let answers = request.questions.into_iter().zip(prompts).zip(logits).map(
        |((question, prompt), logits)| {
            let temperature = check.temperatures.get(&question.id).copied().unwrap_or(1.0);
            let keys = question.options.into_iter().map(|option| option.key);
            (
                question.id,
                keys.zip(softmax(&prompt.option_logits(&logits), temperature))
                    .collect(),
            )
        },
    );
    Ok(answers.collect())
}
