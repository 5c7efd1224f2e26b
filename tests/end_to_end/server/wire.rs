//! Routes, bodies and refusals, as clients and benchmark kits meet them.

use std::io::Write;

use super::*;

#[test]
fn concurrent_callers_get_the_answer_of_decide_with_the_shims_usage() {
    let (model, calibration) = (
        fixture("qwen3_5"),
        repository("calibration/h2o-lightning-4b.json"),
    );
    let server = Server::start(&["serve", "--model", &model, "--calibration", &calibration]);
    let (status, health) = server.send("/health", None);
    assert_eq!(
        (
            status,
            &health["ok"],
            &health["temperature_by_type"]["score"]
        ),
        (200, &json!(true), &json!(0.65))
    );

    let questions = reference("qwen3_5")["questions"].take();
    let prompts = Vec::from_iter(
        questions
            .as_object()
            .unwrap()
            .values()
            .map(|read| numbers(&read["token_ids"])),
    );
    let shared = (0..)
        .take_while(|&at| prompts.iter().all(|ids| ids[at] == prompts[0][at]))
        .count();
    let input_tokens = prompts.iter().map(Vec::len).sum::<usize>() - 3 * shared;

    let want = decide(&model, &["--calibration", &calibration]);
    let body = request_with(
        r#""model": "any", "attention_mode": "one-way", "effort": {"tier": "thorough"}"#,
    );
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
                let effort = json!({"tier": "fast", "passes_per_decision": 1, "requested": "thorough", "attention_mode": "causal", "attention_reason": "requested"});
assert_eq!(response["effort_used"], effort);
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
        (
            r#"{"state": "x", "questions": {"q": {"ty"#.into(),
            422,
            "not valid JSON",
        ),
        (
            r#"{"state": "x", "questions": {"q": {"criteria": {"a": "1", "\u0061": "2"}}}}"#.into(),
            422,
            "have \"a\" twice",
        ),
        ("[]".into(), 422, "expected a JSON object"),
        (
            "[".repeat(100_000) + &"]".repeat(100_000),
            422,
            "nested deeper",
        ),
        (
            r#"{"state": "\ud800", "questions": {}}"#.into(),
            422,
            "surrogate",
        ),
        (
            r#"{"questions": {"q": {}}}"#.into(),
            422,
            "\"state\" is missing",
        ),
        (
            with("questions", json!([])),
            422,
            "\"questions\" must be an object",
        ),
        (with("questions", json!({})), 400, "ask at least one"),
        (with("attention_mode", json!("sideways")), 400, "is unknown"),
        (
            with("kwargs", json!({"attention_mode": "two-way"})),
            400,
            "one-way only",
        ),
        (with("effort", json!("heroic")), 400, "is unknown"),
        (
            with("images", json!(["data:image/png;base64,AAAA"])),
            422,
            "image 1: it is not",
        ),
        (
            with("state", json!({"photo": "data:image/png;base64,AAAA"})),
            422,
            "image 1: it is not",
        ),
        (
            with("state", json!([{"type": "image", "source": {}}])),
            422,
            "no content",
        ),
        (
            with("state", json!("word ".repeat(200))),
            422,
            "maximum context length",
        ),
        (
            with("state", json!("word ".repeat(2_000_000))),
            422,
            "maximum context length",
        ),
        (
            with("state", json!("x".repeat(16 << 20))),
            413,
            "over the limit",
        ),
        (
            asking(json!({"type": "essay"})),
            422,
            "\"essay\" is unknown",
        ),
        (
            asking(json!({"type": "box", "instructions": "the cat"})),
            422,
            "text only",
        ),
        (
            asking(json!({"criteria": ["a", "b"]})),
            422,
            "\"criteria\" must be an object",
        ),
        (
            asking(json!({"type": "score", "criteria": []})),
            422,
            "list of levels",
        ),
        (
            asking(json!({"type": "score", "criteria": vec![0; 256]})),
            422,
            "options per score",
        ),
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
    assert_eq!(
        server.send("/elsewhere", None),
        (404, json!({"error": "not found"}))
    );
    assert_eq!(
        server
            .send(ROUTE, Some(with("state", Value::Null).as_bytes()))
            .0,
        200
    );
}

fn compress(encoding: &str, bytes: &[u8]) -> Vec<u8> {
    let level = flate2::Compression::fast();
    match encoding {
        "zstd" => zstd::encode_all(bytes, 3).unwrap(),
        "gzip" => {
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), level);
            encoder
                .write_all(bytes)
                .and_then(|()| encoder.finish())
                .unwrap()
        }
        "deflate" => {
            let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), level);
            encoder
                .write_all(bytes)
                .and_then(|()| encoder.finish())
                .unwrap()
        }
        // RFC 7932: one uncompressed block of under 65,536 bytes, then an empty last one.
        _ => [
            &((bytes.len() as u32 - 1) << 4 | 1 << 20).to_le_bytes()[..3],
            bytes,
            &[3],
        ]
        .concat(),
    }
}

#[test]
fn compressed_bodies_are_read_up_to_the_limit() {
    let (server, body) = (serve("llama", &[]), asking("x", json!({})).to_string());
    let send = |headers: &[(&str, &str)], bytes: &[u8]| {
        let response = server.call("/api/alpha/decisions", headers, Some(bytes));
        assert_eq!(
            response.headers()["x-request-id"],
            response.headers()["x-typesafe-request-id"]
        );
        (
            response.status().as_u16(),
            serde_json::from_str::<Value>(response.body()).unwrap(),
        )
    };
    for encoding in ["zstd", "gzip", "deflate", "br"] {
        let (header, packed) = (
            [("content-encoding", encoding)],
            compress(encoding, body.as_bytes()),
        );
        assert_eq!(
            send(&header, &packed).1["answers"],
            server.ask(&body)["answers"],
            "{encoding}"
        );
        assert_eq!(
            send(&header, &packed[..packed.len() / 2]).0,
            422,
            "{encoding}"
        );
        if encoding != "br" {
            assert_eq!(
                send(&header, &compress(encoding, &vec![b' '; 64 << 20])).0,
                413
            );
        }
    }
    assert_eq!(
        send(
            &[
                ("content-encoding", "lzma"),
                ("x-request-id", "not \"plain\"")
            ],
            body.as_bytes()
        )
        .0,
        422
    );
    assert!(
        send(
            &[("content-type", "multipart/form-data; boundary=b")],
            b"--b--"
        )
        .1
        .to_string()
        .contains("no part called request")
    );
}

/// The checks that JevBench and the Decision Index kit make, from their sources.
#[test]
fn answers_and_refusals_follow_the_benchmark_kits_rules() {
    const MARKERS: [&str; 4] = [
        "options per choice",
        "maximum context length",
        "context window",
        "too many tokens",
    ];
    let (server, questions) = (
        serve(
            "gemma4",
            &["--profile", "decision-index", "--context", "9000"],
        ),
        readings("gemma4")["request"]["questions"].take(),
    );
    let response =
        server.ask(&json!({"model": "default", "state": "x", "questions": questions, "extra": 1}));
    assert!(
        response["answers"]
            .as_object()
            .unwrap()
            .keys()
            .eq(questions.as_object().unwrap().keys())
    );
    for (id, answer) in response["answers"].as_object().unwrap() {
        let (question, shares) = (&questions[id], shares(answer));
        assert_eq!(
            answer["type"],
            question["type"].as_str().unwrap_or("choice")
        );
        assert!(
            shares.iter().all(|share| (0.0..=1.0).contains(share))
                && (shares.iter().sum::<f64>() - 1.0).abs() < 1e-9
        );
        let keys = || answer["probabilities"].as_object().unwrap().keys();
        match answer["type"].as_str().unwrap() {
            "choice" => assert!(
                keys().eq(question["criteria"].as_object().unwrap().keys())
                    && keys().any(|key| answer["choice"] == *key)
            ),
            "score" => assert!(keys().eq(["0", "1"])),
            _ => {}
        }
    }
    let options = Value::from_iter((0..256).map(|at| (at.to_string(), Value::Null)));
    for (body, marker) in [
        (
            asking("x", json!({"questions": {"q": {"criteria": options}}})),
            MARKERS[0],
        ),
        (
            asking(
                "x",
                json!({"questions": {"q": {"type": "noul", "instructions": "7".repeat(9000)}}}),
            ),
            MARKERS[1],
        ),
        (asking("7".repeat(4905), json!({})), MARKERS[2]),
    ] {
        server.assert_refuses(&body, 422, marker);
    }
    server.assert_refuses(&asking("7".repeat(16 << 20), json!({})), 413, MARKERS[3]);

    let thresholds = json!({"low": {"type": "noul", "threshold": 0}, "high": {"type": "noul", "noul_threshold": 1}});
    let answers = &server.ask(&asking("x", json!({"questions": thresholds})))["answers"];
    assert_eq!(
        [&answers["low"]["decision"], &answers["high"]["decision"]],
        [true, false]
    );
}

#[test]
fn openais_route_refuses_what_h2os_does_and_names_the_field() {
    let server = serve("llama", &[]);
    let predicate = json!({"type": "predicate", "instructions": "?"});
    let body =
        json!({"model": "llama", "input": "x", "questions": [predicate], "safety_identifier": "u"});
    assert_eq!(
        server
            .send("/v1/decisions", Some(body.to_string().as_bytes()))
            .0,
        200
    );
    let choices = |choices: Value| json!({"questions": [{"type": "choice", "instructions": "?", "choices": choices}]});
    let parts = |part: Value| json!({"input": [{"role": "user", "content": [part]}]});
    for (fields, status, cause) in [
        (json!({"prompt_cache_key": "k"}), 400, "prompt_cache_key"),
        (json!({"model": "other"}), 400, "is not served"),
        (json!({"questions": []}), 400, "from 1 to 400"),
        (
            json!({"questions": [with(&predicate, json!({"instructions": ["?"]}))]}),
            400,
            "questions[0]",
        ),
        (
            json!({"input": [{"role": "system", "content": "x"}]}),
            400,
            "input[0].role",
        ),
        (
            parts(json!({"type": "input_json", "data": {}})),
            400,
            "input_json",
        ),
        (
            parts(json!({"type": "input_image", "image_url": "data:image/png;base64,AAAA"})),
            422,
            "image 1: it is not",
        ),
        (
            choices(json!([{"value": "a"}])),
            400,
            "a choice needs at least two options",
        ),
        (
            choices(json!([{"value": "a"}, {"value": "a"}])),
            400,
            "same value",
        ),
        (
            choices(json!([{"value": "a"}, {"value": 1}])),
            400,
            "a string or a boolean",
        ),
    ] {
        let (found, response) = server.send(
            "/v1/decisions",
            Some(with(&body, fields).to_string().as_bytes()),
        );
        assert!(
            found == status
                && response["error"]["message"]
                    .as_str()
                    .unwrap()
                    .contains(cause),
            "{found} {response}"
        );
    }
}
