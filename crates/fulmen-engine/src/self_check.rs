//! Self-checks: requests whose answers are saved at export, and asked again wherever the model
//! runs.
//!
//! Hashes show that a file is intact. Only answers show that a build and a device compute with it
//! correctly.
//!
//! The answers are always saved in `f32`, whatever arithmetic the export's gate measured.

use fulmen_decision::{AttentionMode, LogitCalibrator, Prompt, Request, RequestError, softmax};
use fulmen_formats::Arithmetic;
use fulmen_formats::manifest::SelfCheck;
use fulmen_kernels::{ActivationFormat, Isa, Ops};
use fulmen_loader::ModelFiles;
use indexmap::IndexMap;
use serde_json::json;

use crate::decider::Decider;
use crate::engine::Engine;
use crate::error::{EngineError, SelfCheckFailure};
use crate::load::load_text_model;

/// How far a probability may differ on the CPU backend, which is where the saved probabilities were
/// computed.
const CPU_TOLERANCE: f64 = 1e-3;
/// The CPU backend's int16 GEMM moves probabilities a little further.
const INT16_GEMM_TOLERANCE: f64 = 0.01;
/// Other backends may round their matmuls to 16-bit floats.
const OTHER_BACKEND_TOLERANCE: f64 = 0.03;
/// H2O measured that FP8 changes a probability of its 4B by at most 0.246, over 687 answers.
const FP8_TOLERANCE: f64 = 0.3;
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

/// How far a self-check's probability may differ on this engine's device, without FP8 activations.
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

/// Answers each check again on every replica. Returns how many passed on one replica.
///
/// FP8 activations can move a probability far past `tolerance`. No saved answer could be held to
/// that limit, because the least change in a sum flips some FP8 codes. Past `tolerance`, the check
/// is therefore split in two. The CPU must be within `tolerance` without rounding, which catches
/// other weights or another prompt. The replica must be within [`FP8_TOLERANCE`], which catches a
/// broken device.
pub(crate) fn replay_on_replicas(
    decider: &Decider,
    checks: &[SelfCheck],
    mode: AttentionMode,
    tolerance: impl Fn(&Engine) -> f64,
) -> Result<usize, EngineError> {
    let files = &decider.files;
    let mut passed = 0;
    let mut engines_past_tolerance = Vec::new();
    for engine in &decider.engines {
        match replay(files, engine, checks, mode, tolerance(engine)) {
            Err(EngineError::SelfCheck {
                failure: SelfCheckFailure::WrongProbability { .. },
                ..
            }) if decider.arithmetic == Arithmetic::Fp8 => engines_past_tolerance.push(engine),
            outcome => passed = outcome?,
        }
    }
    if engines_past_tolerance.is_empty() {
        return Ok(passed);
    }

    tracing::info!("repeating the self-checks on the CPU, without FP8 activations");
    let unrounded = load_on_cpu(files, ActivationFormat::Bf16);
    let passed = replay(files, &unrounded, checks, mode, tolerance(&unrounded))?;
    for engine in engines_past_tolerance {
        let Err(error) = replay(files, engine, checks, mode, FP8_TOLERANCE) else {
            continue;
        };
        // The device is not at fault if FP8 moves this model's answers as far on the CPU.
        let rounded_checks = with_fp8_answers(files, checks, mode)?;
        if replay(files, engine, &rounded_checks, mode, FP8_TOLERANCE).is_err() {
            return Err(error);
        }
    }
    Ok(passed)
}

/// A text-only engine on the CPU. It multiplies by the mapped weights, so it takes little memory.
fn load_on_cpu(files: &ModelFiles, activations: ActivationFormat) -> Engine {
    let ops = Ops::cpu(Isa::best()).with_activations(activations);
    Engine::new(load_text_model(files, &ops), Default::default(), Vec::new())
}

/// Copies of `checks` that hold the CPU's answers with FP8 activations. A check that is too long
/// for a shortened context is left out.
fn with_fp8_answers(
    files: &ModelFiles,
    checks: &[SelfCheck],
    mode: AttentionMode,
) -> Result<Vec<SelfCheck>, EngineError> {
    let engine = load_on_cpu(files, ActivationFormat::Fp8);
    let mut rounded_checks = Vec::new();
    for check in checks {
        let probabilities = match answer(files, &engine, check, mode) {
            Err(EngineError::Request(RequestError::TooLong { .. })) => continue,
            outcome => outcome?,
        };
        rounded_checks.push(SelfCheck {
            probabilities,
            ..check.clone()
        });
    }
    Ok(rounded_checks)
}

/// Answers each check again, and fails on the first that differs. Returns how many passed. A check
/// that is too long for a shortened context is skipped.
fn replay(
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
        let option_keys = question.options.iter().map(|option| option.key.clone());
        answers.insert(
            question.id.clone(),
            option_keys.zip(probabilities).collect(),
        );
    }
    Ok(answers)
}
