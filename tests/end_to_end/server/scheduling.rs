//! Small requests are answered while a large one runs, and no answer depends on that.
//!
//! The large requests here would take minutes, so a small one that waited for them would fail.

use std::io::Read;
use std::thread;

use super::load::*;
use super::*;

const OVERTAKES: &str = "fulmen_overtakes_total";
const UNLIMITED: [&str; 6] = [
    "--context",
    "500000",
    "--two-way-window",
    "0",
    "--max-total-tokens",
    "0",
];

/// Asserts that a short request is answered as it is alone, while `endless` is still running.
#[track_caller]
fn assert_is_overtaken(server: &Server, endless: &Value) {
    let short = asking("x", json!({}));
    let alone = server.ask(&short);
    let _blocker = server.occupy_with(endless);
    assert_eq!(server.ask(&short)["answers"], alone["answers"]);
    assert_eq!(server.metric(OVERTAKES), 1.0);
    assert_eq!(server.health()["queue"]["depth"], 1);
}

#[test]
fn a_short_request_overtakes_a_long_record() {
    let endless = asking("7".repeat(ENDLESS_TOKENS), json!({}));
    assert_is_overtaken(&serve("llama", &UNLIMITED), &endless);
}

#[test]
fn a_short_request_overtakes_a_generation() {
    let mut questions = json!({});
    for index in 0..1000 {
        questions[index.to_string()] = json!({"type": "noul", "instructions": index.to_string()});
    }
    let endless = json!({"state": "x", "questions": questions, "kwargs": {"reasoning": true}});
    assert_is_overtaken(&serve("gemma4", &[]), &endless);
}

#[test]
fn a_paused_request_ends_under_constant_load_with_the_answer_that_it_gets_alone() {
    let server = serve("gemma4", &[&UNLIMITED[..], &["--cache-mib", "0"]].concat());
    let short = asking("x", json!({}));
    for mode in ["one-way", "two-way"] {
        let long = asking("7".repeat(12_000), json!({"attention_mode": mode}));
        let alone = server.ask(&long);
        let overtakes_before = server.metric(OVERTAKES);
        let paused = thread::scope(|scope| {
            let caller = scope.spawn(|| server.ask(&long));
            while !caller.is_finished() {
                server.ask(&short);
            }
            caller.join().unwrap()
        });
        assert!(server.metric(OVERTAKES) > overtakes_before, "{mode}");
        assert_eq!(paused["answers"], alone["answers"], "{mode}");
    }
}

#[test]
fn a_short_request_is_prepared_beside_any_number_of_long_selections() {
    let flags = ["--selector", "bm25", "--max-state-tokens", "3000"];
    let server = serve("llama", &flags);
    let mut questions = json!({});
    for index in 0..1024 {
        questions[index.to_string()] = json!({"instructions": format!("w{index}"), "type": "noul"});
    }
    let record: String = (0..100_000)
        .map(|index| format!("w{index} is here.\n"))
        .collect();
    let body = json!({"state": record, "questions": questions}).to_string();
    let _callers = [(); 6].map(|()| server.start_request(&body, body.len()));
    wait_until("all have arrived", || {
        server.health()["queue"]["depth"] == 6
    });
    server.ask(&asking("x", json!({})));
    assert_eq!(server.metric(PREPARED_COUNT), 1.0);
}

#[test]
fn a_request_of_the_same_size_waits_for_its_turn() {
    let server = serve("llama", &UNLIMITED);
    let body = asking("8".repeat(9000), json!({})).to_string();
    let mut first = server.occupy(9000);
    let mut second = server.start_request(&body, body.len());
    for caller in [&mut first, &mut second] {
        let mut response = String::new();
        caller.read_to_string(&mut response).unwrap();
        assert!(response.starts_with("HTTP/1.1 200"), "{response}");
    }
    assert_eq!(server.metric(OVERTAKES), 0.0);
}

/// Sends `bodies` at once beside a long read, where they pile up between its steps. Returns their
/// responses, or `None` if they happened to run one by one.
fn ask_in_batches(server: &Server, bodies: &[Value]) -> Option<Vec<Value>> {
    let _blocker = server.occupy(ENDLESS_TOKENS);
    let batches_before = server.metric(BATCH_COUNT);
    let responses = thread::scope(|scope| {
        let callers: Vec<_> = bodies
            .iter()
            .map(|body| scope.spawn(|| server.ask(body)))
            .collect();
        let responses = callers.into_iter().map(|caller| caller.join().unwrap());
        responses.collect()
    });
    let batches = server.metric(BATCH_COUNT) - batches_before;
    (batches <= bodies.len() as f64 / 2.0).then_some(responses)
}

#[test]
fn a_question_has_one_answer_alone_in_a_batch_and_from_the_records_that_a_batch_cached() {
    const MODES: [&str; 2] = ["one-way", "two-way"];
    const RECORDS_PER_MODE: usize = 4;

    for architecture in ["qwen3_5", "gemma4"] {
        let flags = ["--context", "500000", "--batch-tokens", "100000"];
        let server = serve(architecture, &flags);
        let plain = serve(architecture, &["--cache-mib", "0"]);
        let request = &second_read_reference(architecture)["request"];
        let mut attempts = 0;
        let (bodies, batched) = loop {
            attempts += 1;
            assert!(attempts < 20, "the requests were never batched");
            let mut bodies = Vec::new();
            for mode in MODES {
                for index in 0..RECORDS_PER_MODE {
                    let state = format!("{attempts} {index}").repeat(40);
                    bodies.push(with(
                        request,
                        json!({"state": state, "attention_mode": mode}),
                    ));
                }
            }
            if let Some(responses) = ask_in_batches(&server, &bodies) {
                break (bodies, responses);
            }
        };
        let cached_records = &server.health()["cache"]["records"];
        assert_eq!(*cached_records, attempts * RECORDS_PER_MODE);

        for (body, batched) in bodies.iter().zip(batched) {
            let cached = server.ask(body);
            for (id, question) in body["questions"].as_object().unwrap() {
                let alone = plain.ask(&with(body, json!({"questions": {id: question}})));
                let want = shares(&alone["answers"][id]);
                for response in [&cached, &batched] {
                    assert_close(&shares(&response["answers"][id]), &want, 1e-5, id);
                }
            }
        }
    }
}
