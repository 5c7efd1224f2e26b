//! Rendering a request's prompts stops once its caller has left.

use std::cell::Cell;
use std::time::Instant;

use fulmen_decision::{
    Calibration, Contract, Inquiry, Profile, Prompter, Request, RequestError, ScoreConfidence,
    Selector, ServingPolicy, Tokenizer,
};
use serde_json::{Map, Value, json};

use crate::read_fixture;

const QUESTION_COUNT: usize = 8;

/// Renders a request with `QUESTION_COUNT` yes/no questions.
fn render(is_wanted: &dyn Fn() -> bool) -> Result<Inquiry, RequestError> {
    render_record("The parcel is late.", Profile::default(), is_wanted)
}

fn render_record(
    record: &str,
    profile: Profile,
    is_wanted: &dyn Fn() -> bool,
) -> Result<Inquiry, RequestError> {
    let mut contract = Contract::open(Contract::LIGHTNING_4B).unwrap();
    let tokenizer = Tokenizer::from_json(&read_fixture("qwen3_5/tokenizer.json")).unwrap();
    // The fixture's tiny vocabulary lacks some of the contract's labels.
    contract.keep_single_token_labels(&tokenizer);
    let prompter = Prompter::new(contract, tokenizer, 4096).unwrap();
    let policy = ServingPolicy {
        model_name: "tiny".into(),
        profile,
        score_confidence: ScoreConfidence::Top,
        reads_two_way: false,
        rereader: None,
    };
    let questions: Map<String, Value> = (0..QUESTION_COUNT)
        .map(|index| (index.to_string(), json!({"type": "noul"})))
        .collect();
    let body = json!({"state": record, "questions": questions});
    let request = Request::parse(&body.to_string()).unwrap();
    Inquiry::new(
        request,
        &prompter,
        &policy,
        &Calibration::default(),
        Instant::now(),
        is_wanted,
    )
}

#[test]
fn rendering_checks_for_the_caller_once_for_each_question() {
    let checks = Cell::new(0);
    let always_wanted = || {
        checks.set(checks.get() + 1);
        true
    };
    let inquiry = render(&always_wanted).unwrap();
    assert_eq!(inquiry.reads.len(), QUESTION_COUNT);
    assert_eq!(checks.get(), QUESTION_COUNT);
}

#[test]
fn rendering_stops_at_the_first_check_after_the_caller_has_left() {
    for successful_checks in 0..QUESTION_COUNT {
        let checks = Cell::new(0);
        let is_wanted = || {
            checks.set(checks.get() + 1);
            checks.get() <= successful_checks
        };
        let result = render(&is_wanted);
        assert!(matches!(result, Err(RequestError::Abandoned)), "{result:?}");
        assert_eq!(checks.get(), successful_checks + 1);
    }
}

#[test]
fn shortening_a_record_stops_before_its_first_question_is_done() {
    let record = "The parcel is late.\n".repeat(20_000);
    for selector in [Selector::Bm25, Selector::HeadTail] {
        let profile = Profile {
            selector,
            ..Default::default()
        };
        // One check for each question would never come to this many.
        let checks = Cell::new(0);
        let is_wanted = || {
            checks.set(checks.get() + 1);
            checks.get() <= QUESTION_COUNT + 1
        };
        let result = render_record(&record, profile, &is_wanted);
        assert!(matches!(result, Err(RequestError::Abandoned)));
        assert_eq!(checks.get(), QUESTION_COUNT + 2);
    }
}
