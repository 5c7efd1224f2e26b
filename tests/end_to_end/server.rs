//! `fulmen serve` over HTTP.

use serde_json::{Value, json};

use crate::support::*;

const ROUTE: &str = "/v1/systemone";

#[test]
fn concurrent_callers_get_the_answer_of_decide_with_the_shims_usage() {
    let (model, calibration) = (fixture("qwen3_5"), repository("calibration/h2o-lightning-4b.json"));
    let server = Server::start(&["serve", "--model", &model, "--calibration", &calibration]);
    let (status, health) = server.send("/health", None);
    assert_eq!(
        (status, &health["ok"], &health["temperature_by_type"]["score"]),
        (200, &json!(true), &json!(0.65))
    );

    let questions = reference("qwen3_5")["questions"].take();
    let prompts =
        Vec::from_iter(questions.as_object().unwrap().values().map(|read| numbers(&read["token_ids"])));
    let shared = (0..).take_while(|&at| prompts.iter().all(|ids| ids[at] == prompts[0][at])).count();
    let input_tokens = prompts.iter().map(Vec::len).sum::<usize>() - 3 * shared;

    let want = decide(&model, &["--calibration", &calibration]);
    let body = request_with(r#""model": "any", "attention_mode": "one-way", "effort": {"tier": "thorough"}"#);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let (status, response) = server.send(ROUTE, Some(body.as_bytes()));
                assert_eq!(
                    (status, &response["answers"], &response["debug"]),
                    (200, &want["answers"], &Value::Null)
                );
                assert_eq!(
                    [&response["usage"]["input_tokens"], &response["usage"]["output_tokens"]],
                    [input_tokens, 4]
                );
                assert_eq!(
                    response["effort_used"],
                    json!({"tier": "fast", "passes_per_decision": 1, "requested": "thorough"})
                );
            });
        }
    });
    assert_eq!(want["answers"]["urgency"]["legend"]["1"], "null");
}

#[test]
fn a_malformed_request_gets_a_4xx_with_its_cause_and_the_server_goes_on() {
    let server = Server::start(&["serve", "--model", &fixture("llama"), "--context", "512"]);
    let asking = |question: Value| json!({"state": "x", "questions": {"q": question}}).to_string();
    let with = |key: &str, value: Value| {
        let mut request = json!({"state": "x", "questions": {"q": {"type": "noul"}}});
        request[key] = value;
        request.to_string()
    };
    let cases = [
        (String::new(), 422, "not valid JSON"),
        ("[]".into(), 422, "expected a JSON object"),
        ("[".repeat(100_000) + &"]".repeat(100_000), 422, "nested deeper"),
        (r#"{"state": "\ud800", "questions": {}}"#.into(), 422, "surrogate"),
        (r#"{"questions": {"q": {}}}"#.into(), 422, "\"state\" is missing"),
        (with("questions", json!([])), 422, "\"questions\" must be an object"),
        (with("questions", json!({})), 400, "ask at least one"),
        (with("attention_mode", json!("sideways")), 400, "is unknown"),
        (with("kwargs", json!({"attention_mode": "two-way"})), 400, "one-way only"),
        (with("effort", json!("heroic")), 400, "is unknown"),
        (with("images", json!(["data:image/png;base64,AAAA"])), 422, "text only"),
        (with("state", json!({"photo": "data:image/png;base64,AAAA"})), 422, "text only"),
        (with("state", json!([{"type": "image", "source": {}}])), 422, "text only"),
        (with("state", json!("word ".repeat(200))), 422, "maximum context length"),
        (with("state", json!("word ".repeat(2_000_000))), 422, "maximum context length"),
        (with("state", json!("x".repeat(16 << 20))), 413, "over the limit"),
        (asking(json!({"type": "essay"})), 422, "\"essay\" is unknown"),
        (asking(json!({"type": "box", "instructions": "the cat"})), 422, "text only"),
        (asking(json!({"criteria": ["a", "b"]})), 422, "\"criteria\" must be an object"),
        (asking(json!({"type": "score", "criteria": []})), 422, "list of levels"),
        (asking(json!({"type": "score", "criteria": vec![0; 256]})), 422, "options per score"),
    ];
    for (body, want, cause) in cases {
        let (status, response) = server.send(ROUTE, Some(body.as_bytes()));
        assert!(
            status == want && response["detail"].as_str().unwrap().contains(cause),
            "{cause}: {status} {response}"
        );
    }
    assert_eq!(server.send(ROUTE, Some(b"\xff\xfe")).0, 422);
    assert_eq!(server.send(ROUTE, None).0, 405);
    assert_eq!(server.send("/elsewhere", None), (404, json!({"error": "not found"})));
    assert_eq!(server.send(ROUTE, Some(with("state", Value::Null).as_bytes())).0, 200);
}

#[cfg(unix)]
#[test]
fn a_stop_signal_ends_the_server_cleanly() {
    let mut server = Server::start(&["serve", "--model", &fixture("llama")]);
    assert_eq!(server.send("/health", None).0, 200);
    let kill = format!("kill -TERM {}", server.process.id());
    assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    assert!(server.process.wait().unwrap().success());
}
