//! The server under load, while it starts, and while it stops.

use std::io::Read;

use super::load::*;
use super::*;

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
