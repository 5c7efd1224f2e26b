//! The server under load, while it starts, and while it stops.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use super::*;

/// A record of this many tokens takes a tiny model minutes to read.
const ENDLESS_TOKENS: usize = 400_000;

/// The metric that counts the batches that the model has started.
const BATCH_COUNT: &str = "fulmen_batch_requests_count";

/// The metric that counts the requests that were rendered and queued.
const PREPARED_COUNT: &str = "fulmen_stage_seconds_count{stage=\"preparing\"}";

/// Polls `condition` for up to a minute.
fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    for _ in 0..6000 {
        if condition() {
            return;
        }
        thread::sleep(Duration::from_millis(10));
    }
    panic!("timed out waiting until {description}");
}

impl Server {
    /// Sends `body`, which may be shorter than `content_length`, and keeps the connection open.
    fn start_request(&self, body: &str, content_length: usize) -> TcpStream {
        let mut stream = TcpStream::connect(self.url.trim_start_matches("http://")).unwrap();
        write!(
            stream,
            "POST {ROUTE} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\
             Content-Length: {content_length}\r\n\r\n{body}"
        )
        .unwrap();
        stream
    }

    /// Keeps the model busy with a record of `tokens` tokens. Dropping the connection cancels that
    /// request.
    fn occupy(&self, tokens: usize) -> TcpStream {
        let body = asking("7".repeat(tokens), json!({})).to_string();
        let before = self.metric(BATCH_COUNT);
        let stream = self.start_request(&body, body.len());
        wait_until("the model is busy", || self.metric(BATCH_COUNT) > before);
        stream
    }

    /// The value of a Prometheus metric, or 0 if it has not been recorded yet.
    fn metric(&self, name: &str) -> f64 {
        let text = self.call("/metrics", &[], None).into_body();
        text.lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
            .unwrap_or(0.0)
    }
}

#[test]
fn a_question_has_one_answer_alone_beside_others_and_in_a_batch() {
    for architecture in ["qwen3_5", "gemma4"] {
        let server = serve(
            architecture,
            &["--context", "500000", "--batch-tokens", "100000"],
        );
        let bodies = [
            ("late", "one-way"),
            ("lost", "one-way"),
            ("late", "two-way"),
            ("lost in Lyon", "two-way"),
        ]
        .map(|(state, mode)| {
            with(
                &second_read_reference(architecture)["request"],
                json!({"state": state, "attention_mode": mode}),
            )
        });
        // The four requests queue up behind the blocker, so that they are batched when the blocker
        // is cancelled.
        let blocker = server.occupy(ENDLESS_TOKENS);
        let batched = thread::scope(|scope| {
            let callers = bodies
                .each_ref()
                .map(|body| scope.spawn(|| server.ask(body)));
            // The count includes the blocker.
            wait_until("all are queued", || server.metric(PREPARED_COUNT) == 5.0);
            drop(blocker);
            callers.map(|caller| caller.join().unwrap())
        });
        // The blocker's batch, and at most two for the four requests.
        assert!(server.metric(BATCH_COUNT) <= 3.0);
        for (body, batched) in bodies.iter().zip(batched) {
            let unbatched = server.ask(body);
            for (id, question) in body["questions"].as_object().unwrap() {
                let alone = server.ask(&with(body, json!({"questions": {id: question}})));
                let want = shares(&alone["answers"][id]);
                for response in [&unbatched, &batched] {
                    assert_close(&shares(&response["answers"][id]), &want, 1e-5, id);
                }
            }
        }
    }
}

#[test]
fn only_a_complete_request_with_a_connected_caller_fills_the_queue() {
    let server = serve("llama", &["--queue", "1", "--context", "500000"]);
    let body = asking("x", json!({}));
    // Callers that never finish their bodies must not take the queue's only place.
    let _stalled = [(); 4].map(|()| server.start_request("{\"state\":", 100));
    let want = server.ask(&body);

    let blocker = server.occupy(ENDLESS_TOKENS);
    let refusal = server.call(ROUTE, &[], Some(body.to_string().as_bytes()));
    assert_eq!(refusal.status(), 429);
    assert_eq!(refusal.headers()["retry-after"], "1");
    let health = server.health();
    assert_eq!(health["queue"]["depth"], 1);
    assert_eq!(health["queue"]["capacity"], 1);

    drop(blocker);
    wait_until("the place is free", || {
        server.health()["queue"]["depth"] == 0
    });
    assert_eq!(server.ask(&body)["answers"], want["answers"]);
    wait_until("the departure is logged", || {
        server.log().contains("\"cause\":\"caller_left\"")
    });
}

#[test]
fn a_read_that_takes_too_long_is_a_502_and_is_given_up() {
    let server = serve_with(
        &fixture("llama"),
        &[("SHIM_TIMEOUT", "3")],
        &["--context", "500000"],
    );
    server.assert_refuses(
        &asking("7".repeat(ENDLESS_TOKENS), json!({})),
        502,
        "no answer within 3 s",
    );
    let short_request = asking("x", json!({})).to_string();
    wait_until("the model is free", || {
        let (status, _) = server.send(ROUTE, Some(short_request.as_bytes()));
        status == 200
    });
}

#[test]
fn the_api_key_guards_all_but_health_and_the_log_leaks_nothing() {
    // The word "private" is in every part of a request, and must not reach the log.
    let server = serve_with(&fixture("llama"), &[("FULMEN_API_KEY", "s3cret")], &[]);
    let body =
        json!({"state": "private", "questions": {"private": {"criteria": {"private": "private"}}}})
            .to_string();
    let post = |key: &str, body: &str| {
        server.call(
            ROUTE,
            &[("authorization", key), ("x-request-id", "mine-1")],
            Some(body.as_bytes()),
        )
    };
    for wrong_key in ["s3cret", "Bearer s3cre", "Bearer s3crets"] {
        assert_eq!(post(wrong_key, &body).status(), 401, "{wrong_key}");
    }
    assert_eq!(post("bearer s3cret", &body).status(), 200);
    for route in ["/v1/models", "/metrics", "/private"] {
        assert_eq!(server.send(route, None).0, 401, "{route}");
    }
    let (status, public_health) = server.send("/health", None);
    assert_eq!(status, 200);
    let whole_health = server.call("/health", &[("authorization", "Bearer s3cret")], None);
    for field in ["made_from", "notices", "cache"] {
        assert!(public_health.get(field).is_none(), "{field}");
        assert!(whole_health.body().contains(field), "{field}");
    }
    let malformed = body.replace(r#"{"private":"private"}"#, r#""private""#);
    assert_eq!(post("Bearer s3cret", &malformed).status(), 422);

    wait_until("the refusal is logged", || {
        server.log().contains("\"status\":422")
    });
    let log = server.log();
    assert!(!log.contains("private"), "{log}");
    assert!(!log.contains("s3cret"), "{log}");
    assert!(!server.health().to_string().contains("s3cret"), "{log}");
    let success_line = log.lines().find(|line| line.contains("\"status\":200"));
    let entry: Value = serde_json::from_str(success_line.unwrap()).unwrap();
    assert_eq!(entry["request_id"], "mine-1");
    assert_eq!(entry["route"], ROUTE);
    assert_eq!(entry["model"], "llama");
}

/// The probabilities of each answer in a response, in the form of `probe_reference`, the key of
/// H2O's `serve_config.json` that holds the answers expected at start-up.
fn probe_reference(response: &Value) -> Value {
    let mut reference = json!({});
    for (id, answer) in response["answers"].as_object().unwrap() {
        reference[id] = match answer.get("probabilities") {
            Some(probabilities) => probabilities.clone(),
            None => json!({"true": answer["noul"]}),
        };
    }
    reference
}

/// A probe is a request, or a text, whose expected answers or tokens are stored with the model.
#[test]
fn probes_that_the_model_ships_must_pass() {
    let scratch = Scratch::new();
    let model = scratch.copy("qwen3_5", "model");
    let plain = serve("qwen3_5", &["--attention-mode", "two-way"]);
    let probes = read_json(&repository("configs/h2o-probes.json"));
    let expected_answers: Vec<Value> = probes
        .as_array()
        .unwrap()
        .iter()
        .map(|probe| probe_reference(&plain.ask(probe)))
        .collect();
    let system = fulmen_decision::Contract::open("h2o-lightning-4b")
        .unwrap()
        .strings["system"]
        .clone();
    let two_way = json!({"probe_reference": expected_answers, "probe_tolerance": 0.001});
    let config = json!({
        "model": "m",
        "prompt": {"system": system},
        "temperature": 0.5,
        "noul_floor": 0.9,
        "two_way": two_way,
    });
    scratch.write("model/serve_config.json", config.to_string());
    let read = &reference("qwen3_5")["questions"]["team"];
    let tokenizer_probes = json!({
        "probes": [{"id": "whole", "text": read["prompt"], "token_ids": read["token_ids"]}],
    });
    scratch.write(
        "model/tokenizer_contract.json",
        tokenizer_probes.to_string(),
    );
    // The three requests in `h2o-probes.json`, and the tokenizer's probe.
    assert_eq!(
        serve_with(&model, &[], &[]).health()["self_checks_passed"],
        4
    );

    let assert_broken = |cause: &str| {
        let server = serve_with(&model, &[], &[]);
        let (status, health) = server.send("/health", None);
        assert_eq!(status, 503);
        assert!(
            health["error"].as_str().unwrap().contains(cause),
            "{health}"
        );
        server.assert_refuses(&asking("x", json!({})), 503, cause);
    };
    scratch.edit("model/serve_config.json", |config| {
        config["two_way"]["probe_reference"][2]["issue"]["none"] = json!(2)
    });
    assert_broken("question \"issue\" gives \"none\"");
    scratch.edit("model/tokenizer_contract.json", |probes| {
        probes["probes"][0]["token_ids"][0] = json!(0)
    });
    assert_broken("probe \"whole\" gives other tokens");
    serve_with(&model, &[], &["--no-self-check"]).ask(&asking("x", json!({})));
}

#[cfg(unix)]
#[test]
fn the_server_answers_503_until_it_is_warm() {
    // The last step of warm-up reads this file. The file is a named pipe, so the server waits until
    // the test writes to it.
    let scratch = Scratch::new();
    let model = scratch.copy("llama", "model");
    let pipe = scratch.path("model/tokenizer_contract.json");
    assert!(
        std::process::Command::new("mkfifo")
            .arg(&pipe)
            .status()
            .unwrap()
            .success()
    );
    let server = Server::spawn_until(&mut fulmen(&["serve", "--model", &model]), "127.0.0.1:");
    assert_eq!(
        server.send("/health", None),
        (503, json!({"ok": false, "warming": true}))
    );
    assert_eq!(server.send("/health?live=1", None).0, 200);
    server.assert_refuses(&asking("x", json!({})), 503, "warming up");
    std::fs::write(pipe, "{\"probes\": []}").unwrap();
    wait_until("it is warm", || server.health()["ok"] == true);
}

#[cfg(unix)]
#[test]
fn a_stop_signal_ends_the_server_after_the_requests_that_it_has() {
    let mut server = serve("llama", &["--context", "500000"]);
    let mut caller = server.occupy(6000);
    let mut response = String::new();
    let kill = format!("kill -TERM {}", server.process.id());
    assert!(
        std::process::Command::new("sh")
            .args(["-c", &kill])
            .status()
            .unwrap()
            .success()
    );
    caller.read_to_string(&mut response).unwrap();
    assert!(response.starts_with("HTTP/1.1 200"), "{response}");
    assert!(server.process.wait().unwrap().success(), "{response}");
}

/// Rendering turns a request into its prompts. The `cancellation` tests of `fulmen-decision` check
/// that the rendering itself also stops early.
#[test]
fn requests_whose_callers_left_while_rendering_are_never_queued() {
    let server = serve(
        "llama",
        &["--profile", "one-way", "--max-state-tokens", "3000"],
    );
    let mut questions = json!({});
    for index in 0..1024 {
        questions[index.to_string()] = json!({"instructions": format!("w{index}"), "type": "noul"});
    }
    let record: String = (0..200_000)
        .map(|index| format!("w{index} is here.\n"))
        .collect();
    let body = json!({"state": record, "questions": questions}).to_string();
    let callers = [(); 4].map(|()| server.start_request(&body, body.len()));
    wait_until("all have arrived", || {
        server.health()["queue"]["depth"] == 4
    });
    drop(callers);
    server.ask(&asking("x", json!({})));
    // Only the short request was queued.
    assert_eq!(server.metric(PREPARED_COUNT), 1.0);
}
