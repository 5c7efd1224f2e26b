//! From label logits to answers, against the published test vectors of H2O-Lightning-4B.
//!
//! V1, V3 and V4 are the names of those vectors. A noul is a yes/no question, and its floor is the
//! least probability that is reported for the likelier answer.

use fulmen_decision::{Answer, LogitCalibrator, QuestionType, Request, ScoreConfidence, softmax};
use serde_json::{Value, json};

const NO_FLOOR: f64 = 0.0;

/// The answer to `question` as JSON, given the probabilities of its options.
fn answer(question: Value, probabilities: &[f64], floor: f64, formula: ScoreConfidence) -> Value {
    let body = json!({"state": "", "questions": {"q": question}});
    let request = Request::parse(&body.to_string()).unwrap();
    let question = &request.questions[0];
    let mut probabilities = probabilities.to_vec();
    if question.kind == QuestionType::Noul {
        let calibrator = LogitCalibrator {
            temperature: 1.0,
            noul_floor: floor,
        };
        // Yes is the first of a noul's two options.
        calibrator.apply_noul_floor(&mut probabilities, 0);
    }
    json!(Answer::new(question, &probabilities, formula))
}

fn noul_answer(probabilities: &[f64], floor: f64) -> Value {
    let question = json!({"type": "noul", "threshold": 0.7});
    answer(question, probabilities, floor, ScoreConfidence::Top)
}

fn choice_answer(criteria: Value, probabilities: &[f64]) -> Value {
    let question = json!({"criteria": criteria});
    answer(question, probabilities, NO_FLOOR, ScoreConfidence::Top)
}

fn v3_probabilities() -> Vec<f64> {
    // These are the vector's logits of yes and of no, and the 4B's yes/no temperature.
    softmax(&[-2.6440468, -3.1324720], 0.8)
}

#[track_caller]
fn assert_close(got: f64, want: f64, tolerance: f64) {
    assert!(
        (got - want).abs() <= tolerance,
        "{got} is not within {tolerance} of {want}"
    );
}

#[test]
fn a_noul_has_the_probability_of_vector_v3() {
    assert_close(v3_probabilities()[0], 0.6480621, 1e-7);
}

#[test]
fn the_floor_is_applied_before_the_threshold() {
    let probabilities = v3_probabilities();
    // The probability of yes, 0.648, is under the threshold until the floor raises it.
    let floored = json!({"type": "noul", "noul": 0.801, "threshold": 0.7, "decision": true});
    assert_eq!(noul_answer(&probabilities, 0.801), floored);
    assert_eq!(noul_answer(&probabilities, NO_FLOOR)["decision"], false);
}

#[test]
fn the_floor_also_raises_a_no() {
    assert_eq!(noul_answer(&[0.4, 0.6], 0.801)["noul"], 1.0 - 0.801);
}

#[test]
fn a_choice_has_the_probabilities_and_confidence_of_vector_v4() {
    // These are the vector's logits, and the 4B's choice temperature.
    let probabilities = softmax(&[-1.2593203, -2.9539261, -4.2337217], 0.75);
    assert_eq!(probabilities.len(), 3);
    for (&got, want) in probabilities.iter().zip([0.8901890, 0.0929405, 0.0168705]) {
        assert_close(got, want, 1e-7);
    }
    let choice = choice_answer(json!({"a": null, "b": null, "c": null}), &probabilities);
    assert_close(choice["confidence"].as_f64().unwrap(), 0.8352835, 1e-7);
}

#[test]
fn a_tie_goes_to_the_first_option() {
    let choice = choice_answer(json!({"a": null, "b": null}), &[0.5, 0.5]);
    assert_eq!(choice["choice"], "a");
}

#[test]
fn a_single_option_has_full_confidence() {
    assert_eq!(choice_answer(json!({"a": null}), &[1.0])["confidence"], 1.0);
}

#[test]
fn a_score_has_the_mean_and_both_confidences_of_vector_v1() {
    let probabilities = [0.0084, 0.0553, 0.4652, 0.4710];
    for (formula, confidence) in [
        (ScoreConfidence::Top, 0.4710),
        (ScoreConfidence::Spread, 0.399),
    ] {
        let question = json!({"type": "score", "criteria": [0, 1, 2, 3]});
        let score = answer(question, &probabilities, NO_FLOOR, formula);
        assert_close(score["score"].as_f64().unwrap(), 2.3987, 1e-4);
        assert_close(score["confidence"].as_f64().unwrap(), confidence, 1e-4);
    }
}
