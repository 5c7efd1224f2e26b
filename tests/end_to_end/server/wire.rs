//! Routes, bodies and refusals, as clients meet them. The benchmark kits are the programs with
//! which JevBench and the Decision Index call a server.

use std::io::Write;

use super::*;

/// The `usage.input_tokens` that H2O's server reports for the fixture request. The prefix that the
/// request's four prompts share counts only once.
fn billed_input_tokens(architecture: &str) -> usize {
    let questions = reference(architecture)["questions"].take();
    let prompts: Vec<_> = questions
        .as_object()
        .unwrap()
        .values()
        .map(|read| numbers(&read["token_ids"]))
        .collect();
    let prefix_length = (0..)
        .take_while(|&index| prompts.iter().all(|ids| ids[index] == prompts[0][index]))
        .count();
    prompts.iter().map(Vec::len).sum::<usize>() - 3 * prefix_length
}

#[test]
fn concurrent_callers_get_the_answers_of_decide_with_h2os_usage() {
    let model = fixture("qwen3_5");
    let calibration = repository("calibration/h2o-lightning-4b.json");
    let server = Server::start(&["serve", "--model", &model, "--calibration", &calibration]);
    let (status, health) = server.send("/health", None);
    assert_eq!(status, 200);
    assert_eq!(health["ok"], true);
    assert_eq!(health["temperature_by_type"]["score"], 0.65);

    let input_tokens = billed_input_tokens("qwen3_5");

    let want = decide(&model, &["--calibration", &calibration]);
    let body = request_with(
        r#""model": "any", "attention_mode": "one-way", "effort": {"tier": "thorough"}"#,
    );
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let (status, response) = server.send(ROUTE, Some(body.as_bytes()));
                assert_eq!(status, 200);
                assert_eq!(response["answers"], want["answers"]);
                assert_eq!(response["debug"], Value::Null);
                assert_eq!(response["usage"]["input_tokens"], input_tokens);
                // Each of the four questions counts one token for its answer.
                assert_eq!(response["usage"]["output_tokens"], 4);
                // `effort_used` says how the request was read. It repeats the tier of effort that
                // was requested, but the request is answered at `fast`, with one read for each
                // question.
                let effort = json!({
                    "tier": "fast",
                    "passes_per_decision": 1,
                    "requested": "thorough",
                    "attention_mode": "causal",
                    "attention_reason": "requested",
                });
                assert_eq!(response["effort_used"], effort);
            });
        }
    });
    // `legend` has each level's text. Level 1 of this question is a JSON null.
    assert_eq!(want["answers"]["urgency"]["legend"]["1"], "null");
}

#[test]
fn a_malformed_request_gets_a_4xx_with_its_cause_and_the_server_goes_on() {
    let server = Server::start(&["serve", "--model", &fixture("llama"), "--context", "512"]);
    let with_question =
        |question: Value| json!({"state": "x", "questions": {"q": question}}).to_string();
    let with_field = |key: &str, value: Value| {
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
            with_field("questions", json!([])),
            422,
            "\"questions\" must be an object",
        ),
        (with_field("questions", json!({})), 400, "ask at least one"),
        (
            with_field("attention_mode", json!("sideways")),
            400,
            "is unknown",
        ),
        (
            with_field("kwargs", json!({"attention_mode": "two-way"})),
            400,
            "one-way only",
        ),
        (with_field("effort", json!("heroic")), 400, "is unknown"),
        (
            with_field("images", json!(["data:image/png;base64,AAAA"])),
            422,
            "image 1: it is not",
        ),
        (
            with_field("state", json!({"photo": "data:image/png;base64,AAAA"})),
            422,
            "image 1: it is not",
        ),
        (
            with_field("state", json!([{"type": "image", "source": {}}])),
            422,
            "no content",
        ),
        (
            with_field("state", json!("word ".repeat(200))),
            422,
            "maximum context length",
        ),
        (
            with_field("state", json!("word ".repeat(2_000_000))),
            422,
            "maximum context length",
        ),
        (
            with_field("state", json!("x".repeat(16 << 20))),
            413,
            "over the limit",
        ),
        (
            with_question(json!({"type": "essay"})),
            422,
            "\"essay\" is unknown",
        ),
        (
            with_question(json!({"type": "box", "instructions": "the cat"})),
            422,
            "text only",
        ),
        (
            with_question(json!({"criteria": ["a", "b"]})),
            422,
            "\"criteria\" must be an object",
        ),
        (
            with_question(json!({"type": "score", "criteria": []})),
            422,
            "list of levels",
        ),
        (
            // The contract has label tokens for only 255 options.
            with_question(json!({"type": "score", "criteria": vec![0; 256]})),
            422,
            "options per score",
        ),
    ];
    for (body, want, cause) in cases {
        let (status, response) = server.send(ROUTE, Some(body.as_bytes()));
        assert_eq!(status, want, "{cause}: {status} {response}");
        assert!(
            response["detail"].as_str().unwrap().contains(cause),
            "{cause}: {status} {response}"
        );
    }
    assert_eq!(server.send(ROUTE, Some(b"\xff\xfe")).0, 422);
    let valid = with_field("state", Value::Null);
    assert_eq!(server.send(ROUTE, Some(valid.as_bytes())).0, 200);
}

#[test]
fn a_wrong_method_is_a_405() {
    assert_eq!(serve("llama", &[]).send(ROUTE, None).0, 405);
}

#[test]
fn an_unknown_route_is_a_404() {
    let response = serve("llama", &[]).send("/elsewhere", None);
    assert_eq!(response, (404, json!({"error": "not found"})));
}

/// Encodes a body in the HTTP content encoding `zstd`, `gzip`, `deflate` or `br`.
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
        // Brotli (RFC 7932): one uncompressed block of under 65,536 bytes, then an empty last one.
        _ => {
            const IS_UNCOMPRESSED: u32 = 1 << 20;
            const EMPTY_LAST_BLOCK: u8 = 3;
            let block_header = ((bytes.len() as u32 - 1) << 4) | IS_UNCOMPRESSED;
            [&block_header.to_le_bytes()[..3], bytes, &[EMPTY_LAST_BLOCK]].concat()
        }
    }
}

/// Posts raw bytes to an alias of the main route, and returns the status and the JSON body.
/// Every response must have the same request id in both of its headers.
fn post_bytes(server: &Server, headers: &[(&str, &str)], bytes: &[u8]) -> (u16, Value) {
    let response = server.call("/api/alpha/decisions", headers, Some(bytes));
    assert_eq!(
        response.headers()["x-request-id"],
        response.headers()["x-typesafe-request-id"]
    );
    let body = serde_json::from_str(response.body()).unwrap();
    (response.status().as_u16(), body)
}

#[test]
fn compressed_bodies_are_read_up_to_the_limit() {
    let server = serve("llama", &[]);
    let body = asking("x", json!({})).to_string();
    for encoding in ["zstd", "gzip", "deflate", "br"] {
        let headers = [("content-encoding", encoding)];
        let compressed = compress(encoding, body.as_bytes());
        let (_, response) = post_bytes(&server, &headers, &compressed);
        assert_eq!(
            response["answers"],
            server.ask(&body)["answers"],
            "{encoding}"
        );

        let truncated = &compressed[..compressed.len() / 2];
        assert_eq!(
            post_bytes(&server, &headers, truncated).0,
            422,
            "{encoding}"
        );

        // The Brotli encoder above cannot write a body of this size.
        if encoding != "br" {
            let oversized = compress(encoding, &vec![b' '; 64 << 20]);
            assert_eq!(
                post_bytes(&server, &headers, &oversized).0,
                413,
                "{encoding}"
            );
        }
    }
}

#[test]
fn an_unknown_content_encoding_is_refused() {
    let body = asking("x", json!({})).to_string();
    let headers = [
        ("content-encoding", "lzma"),
        // An invalid id, which the server must replace.
        ("x-request-id", "not \"plain\""),
    ];
    let (status, _) = post_bytes(&serve("llama", &[]), &headers, body.as_bytes());
    assert_eq!(status, 422);
}

#[test]
fn a_multipart_body_needs_a_request_part() {
    let headers = [("content-type", "multipart/form-data; boundary=b")];
    let (_, response) = post_bytes(&serve("llama", &[]), &headers, b"--b--");
    assert!(response.to_string().contains("no part called request"));
}

/// A server with the profile that the Decision Index benchmark uses.
fn serve_for_benchmark_kits() -> Server {
    serve(
        "gemma4",
        &["--profile", "decision-index", "--context", "9000"],
    )
}

/// The checks that JevBench and the Decision Index kit make, from their sources.
#[test]
fn answers_follow_the_benchmark_kits_rules() {
    let server = serve_for_benchmark_kits();
    let questions = second_read_reference("gemma4")["request"]["questions"].take();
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
        let question = &questions[id];
        let shares = shares(answer);
        assert_eq!(
            answer["type"],
            question["type"].as_str().unwrap_or("choice")
        );
        assert!(shares.iter().all(|share| (0.0..=1.0).contains(share)));
        assert!((shares.iter().sum::<f64>() - 1.0).abs() < 1e-9);
        let keys = || answer["probabilities"].as_object().unwrap().keys();
        match answer["type"].as_str().unwrap() {
            "choice" => {
                assert!(keys().eq(question["criteria"].as_object().unwrap().keys()));
                assert!(keys().any(|key| answer["choice"] == *key));
            }
            "score" => assert!(keys().eq(["0", "1"])),
            _ => {}
        }
    }
}

#[test]
fn refusals_have_the_phrases_that_the_benchmark_kits_look_for() {
    let server = serve_for_benchmark_kits();
    let options: Value = (0..256)
        .map(|index| (index.to_string(), Value::Null))
        .collect();
    for (body, marker) in [
        (
            asking("x", json!({"questions": {"q": {"criteria": options}}})),
            "options per choice",
        ),
        (
            asking(
                "x",
                json!({"questions": {"q": {"type": "noul", "instructions": "7".repeat(9000)}}}),
            ),
            "maximum context length",
        ),
        // One token more than a record may have: the context of 9,000, less 4,096 for the question.
        (asking("7".repeat(4905), json!({})), "context window"),
    ] {
        server.assert_refuses(&body, 422, marker);
    }
    server.assert_refuses(
        &asking("7".repeat(16 << 20), json!({})),
        413,
        "too many tokens",
    );
}

#[test]
fn a_noul_with_a_threshold_under_either_name_gets_a_decision() {
    let server = serve_for_benchmark_kits();

    let thresholds = json!({
        "low": {"type": "noul", "threshold": 0},
        "high": {"type": "noul", "noul_threshold": 1},
    });
    let answers = &server.ask(&asking("x", json!({"questions": thresholds})))["answers"];
    assert_eq!(answers["low"]["decision"], true);
    assert_eq!(answers["high"]["decision"], false);
}
