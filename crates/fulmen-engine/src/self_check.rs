//! Self-checks: requests whose answers are saved at export, and asked again wherever the model
//! runs.
//!
//! Hashes show that a file is intact. Only answers show that a build and a device compute with it
//! correctly.

use fulmen_decision::{AttentionMode, LogitCalibrator, Prompt, Request, RequestError, softmax};
use fulmen_formats::manifest::SelfCheck;
use fulmen_loader::ModelFiles;
use indexmap::IndexMap;
use serde_json::json;

use crate::engine::Engine;
use crate::error::{EngineError, SelfCheckFailure};

/// How far a probability may differ on the CPU backend, which is where the saved probabilities were
/// computed.
const CPU_TOLERANCE: f64 = 1e-3;
/// The CPU backend's int16 GEMM moves probabilities a little further.
const INT16_GEMM_TOLERANCE: f64 = 0.01;
/// Other backends may round their matmuls to 16-bit floats.
const OTHER_BACKEND_TOLERANCE: f64 = 0.03;
/// Probabilities are saved to five decimals, because further digits differ between CPUs.
const ROUNDING_SCALE: f64 = 1e5;

/// Probabilities by question id, and then by option.
type AnswerProbabilities = IndexMap<String, IndexMap<String, f64>>;

/// Creates a self-check by answering a fixed request, or returns `None` if the model cannot take
/// its request.
///
/// The request is ambiguous on purpose, as a probability near 0 or 1 would hide a fault.
pub fn create(files: &ModelFiles, engine: &Engine) -> Result<Option<SelfCheck>, EngineError> {
    let body = json!({
        "state": "It came late, and the bill looks odd.",
        "questions": {
            "team": {
                "type": "choice",
                "instructions": "Which team?",
                "criteria": {"billing": null, "shipping": null},
            },
            "refund": {
                "type": "noul",
                "instructions": "Is a refund due?",
                "criteria": {"true": "yes", "false": "no"},
            },
            "urgency": {
                "type": "score",
                "instructions": "How urgent?",
                "criteria": ["low", "medium", "high"],
            },
        },
    });
    let request = Request::parse(&body.to_string())?;
    let calibrated = files.calibration().causal;
    let temperatures = request
        .questions
        .iter()
        .map(|question| {
            let option_count = question.options.len();
            // `false` says that the request has no image.
            let calibrator = LogitCalibrator::new(&calibrated, question.kind, option_count, false);
            (question.id.clone(), calibrator.temperature)
        })
        .collect();
    let mut check = SelfCheck {
        request: body,
        temperatures,
        probabilities: IndexMap::new(),
    };
    check.probabilities = match answer(files, engine, &check, AttentionMode::Causal) {
        Ok(probabilities) => probabilities,
        Err(EngineError::Request(_)) => return Ok(None),
        Err(error) => return Err(error),
    };
    for probability in check
        .probabilities
        .values_mut()
        .flat_map(IndexMap::values_mut)
    {
        *probability = (*probability * ROUNDING_SCALE).round() / ROUNDING_SCALE;
    }
    Ok(Some(check))
}

/// How far a self-check's probability may differ on this engine's device.
pub(crate) fn tolerance(files: &ModelFiles, engine: &Engine) -> f64 {
    let ops = engine.ops();
    if !ops.uses_cpu_kernels() {
        return OTHER_BACKEND_TOLERANCE;
    }
    match files.quantized_type() {
        Some(encoding) if ops.uses_int16_gemm(encoding) => INT16_GEMM_TOLERANCE,
        _ => CPU_TOLERANCE,
    }
}

/// Answers each check again, and fails on the first that differs. Returns how many passed. A check
/// that is too long for a shortened context is skipped.
pub(crate) fn replay(
    files: &ModelFiles,
    engine: &Engine,
    checks: &[SelfCheck],
    mode: AttentionMode,
    tolerance: f64,
) -> Result<usize, EngineError> {
    let mut passed = 0;
    for check in checks {
        let outcome = match answer(files, engine, check, mode) {
            Ok(found) => compare(&check.probabilities, &found, tolerance),
            Err(EngineError::Request(RequestError::TooLong { .. })) => continue,
            Err(error) => Err(SelfCheckFailure::Unanswered(Box::new(error))),
        };
        outcome.map_err(|failure| EngineError::SelfCheck {
            model: files.base.path.clone(),
            failure,
        })?;
        passed += 1;
    }
    Ok(passed)
}

fn compare(
    saved: &AnswerProbabilities,
    answered: &AnswerProbabilities,
    tolerance: f64,
) -> Result<(), SelfCheckFailure> {
    for (question, options) in saved {
        for (option, &expected) in options {
            // A missing option counts as NaN, which is within no tolerance.
            let found = answered
                .get(question)
                .and_then(|options| options.get(option));
            let found = found.copied().unwrap_or(f64::NAN);
            let is_close = (found - expected).abs() <= tolerance;
            if !is_close {
                return Err(SelfCheckFailure::WrongProbability {
                    question: question.clone(),
                    option: option.clone(),
                    expected,
                    found,
                });
            }
        }
    }
    Ok(())
}

/// Answers a check's request. The answer uses the temperatures in the check, so that calibrating
/// the model later does not make the check fail.
fn answer(
    files: &ModelFiles,
    engine: &Engine,
    check: &SelfCheck,
    mode: AttentionMode,
) -> Result<AnswerProbabilities, EngineError> {
    let request = Request::parse(&check.request.to_string())?;
    let prompts = files.prompter.prompts(&request)?;
    let prompts: Vec<&Prompt> = prompts.iter().collect();
    let logits = engine.read(&prompts, mode)?;

    let mut answers = AnswerProbabilities::new();
    for ((question, prompt), logits) in request.questions.into_iter().zip(prompts).zip(logits) {
        let temperature = check.temperatures.get(&question.id).copied().unwrap_or(1.0);
        let probabilities = softmax(&prompt.option_logits(&logits), temperature);
        let option_keys = question.options.into_iter().map(|option| option.key);
        answers.insert(question.id, option_keys.zip(probabilities).collect());
    }
    Ok(answers)
}
