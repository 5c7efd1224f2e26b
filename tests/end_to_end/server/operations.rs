//! The server under load, while it starts, and while it stops.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use super::*;

/// Long enough that the tiny models take minutes over it.
const ENDLESS_TOKENS: usize = 400_000;

fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    assert!(
        (0..6000).any(|_| holds() || (thread::sleep(Duration::from_millis(10)), false).1),
        "waited in vain until {what}"
    );
}

impl Server {
    /// Sends the start of a request, and keeps the connection open.
    fn begin(&self, body: &str, promised: usize) -> TcpStream {
        let mut stream = TcpStream::connect(self.url.trim_start_matches("http://")).unwrap();
        write!(stream, "POST {ROUTE} HTTP/1.1\r\nHost: test\r\nConnection: close\r\nContent-Length: {promised}\r\n\r\n{body}").unwrap();
        stream
    }

    /// Has the model start on a long record, which it reads until the connection is dropped.
    fn occupy(&self, tokens: usize) -> TcpStream {
        let (body, before) = (
            asking("7".repeat(tokens), json!({})).to_string(),
            self.metric("fulmen_batch_requests_count"),
        );
        let stream = self.begin(&body, body.len());
        wait_until("the model is busy", || {
            self.metric("fulmen_batch_requests_count") > before
        });
        stream
    }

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
                &readings(architecture)["request"],
                json!({"state": state, "attention_mode": mode}),
            )
        });
        let blocker = server.occupy(ENDLESS_TOKENS);
        let batched = thread::scope(|scope| {
            let callers = bodies
                .each_ref()
                .map(|body| scope.spawn(|| server.ask(body)));
            wait_until("all are queued", || {
                server.metric("fulmen_stage_seconds_count{stage=\"preparing\"}") == 5.0
            });
            drop(blocker);
            callers.map(|caller| caller.join().unwrap())
        });
        assert!(server.metric("fulmen_batch_requests_count") <= 3.0);
        for (body, batched) in bodies.iter().zip(batched) {
            let beside = server.ask(body);
            for (id, question) in body["questions"].as_object().unwrap() {
                let alone = shares(
                    &server.ask(&with(body, json!({"questions": {id: question}})))["answers"][id],
                );
                [&beside, &batched].iter().for_each(|response| {
                    assert_close(&shares(&response["answers"][id]), &alone, 1e-5, id)
                });
            }
        }
    }
}

#[test]
fn a_full_queue_says_when_to_retry_and_neither_a_stalled_nor_a_departed_caller_holds_it() {
    let (server, body) = (
        serve("llama", &["--queue", "1", "--context", "500000"]),
        asking("x", json!({})),
    );
    let _stalled = [(); 4].map(|()| server.begin("{\"state\":", 100));
    let want = server.ask(&body);
    let blocker = server.occupy(ENDLESS_TOKENS);
    let refusal = server.call(ROUTE, &[], Some(body.to_string().as_bytes()));
    assert!(refusal.status() == 429 && refusal.headers()["retry-after"] == "1");
    assert_eq!(
        [
            &server.health()["queue"]["depth"],
            &server.health()["queue"]["capacity"]
        ],
        [1, 1]
    );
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
    wait_until("the model is free", || {
        server
            .send(ROUTE, Some(asking("x", json!({})).to_string().as_bytes()))
            .0
            == 200
    });
}

#[test]
fn the_key_guards_all_but_health_and_the_log_has_no_records() {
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
    assert_eq!(
        ["s3cret", "Bearer s3cre", "Bearer s3crets", "bearer s3cret"]
            .map(|key| post(key, &body).status()),
        [401, 401, 401, 200]
    );
    assert_eq!(
        ["/v1/models", "/metrics", "/private", "/health"].map(|route| server.send(route, None).0),
        [401, 401, 401, 200]
    );
    assert_eq!(
        post(
            "Bearer s3cret",
            &body.replace("{\"private\":\"private\"}", "\"private\"")
        )
        .status(),
        422
    );

    wait_until("the refusal is logged", || {
        server.log().contains("\"status\":422")
    });
    let log = server.log();
    assert!(
        !log.contains("private")
            && !log.contains("s3cret")
            && !server.health().to_string().contains("s3cret"),
        "{log}"
    );
    let answered: Value = serde_json::from_str(
        log.lines()
            .find(|line| line.contains("\"status\":200"))
            .unwrap(),
    )
    .unwrap();
    assert_eq!(
        [
            &answered["request_id"],
            &answered["route"],
            &answered["model"]
        ],
        ["mine-1", ROUTE, "llama"]
    );
}

#[test]
fn probes_that_the_model_ships_must_pass() {
    let scratch = Scratch::new();
    let model = scratch.copy("qwen3_5", "model");
    let plain = serve("qwen3_5", &["--attention-mode", "two-way"]);
    let probes = read_json(&repository("configs/h2o-probes.json"));
    let reference = probes.as_array().unwrap().iter().map(|probe| {
        let answers = plain.ask(probe)["answers"].take();
        let own = |answer: &Value| {
            answer
                .get("probabilities")
                .cloned()
                .unwrap_or(json!({"true": answer["noul"]}))
        };
        Value::from_iter(
            answers
                .as_object()
                .unwrap()
                .iter()
                .map(|(id, answer)| (id, own(answer))),
        )
    });
    let system = fulmen_decision::Contract::open("h2o-lightning-4b")
        .unwrap()
        .strings["system"]
        .clone();
    let two_way = json!({"probe_reference": Vec::from_iter(reference), "probe_tolerance": 0.001});
    let config = json!({"model": "m", "prompt": {"system": system}, "temperature": 0.5, "noul_floor": 0.9, "two_way": two_way});
    scratch.write("model/serve_config.json", config.to_string());
    let read = &crate::support::reference("qwen3_5")["questions"]["team"];
    let tokenizer_probes = json!({"probes": [{"id": "whole", "text": read["prompt"], "token_ids": read["token_ids"]}]});
    scratch.write(
        "model/tokenizer_contract.json",
        tokenizer_probes.to_string(),
    );
    assert_eq!(
        serve_with(&model, &[], &[]).health()["self_checks_passed"],
        4
    );

    let assert_broken = |cause: &str| {
        let server = serve_with(&model, &[], &[]);
        assert!(
            server.send("/health", None).0 == 503
                && server.health()["error"].as_str().unwrap().contains(cause)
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
fn it_answers_503_until_it_is_warm() {
    // The last step of warming reads this file, and a pipe makes it wait.
    let scratch = Scratch::new();
    let (model, pipe) = (
        scratch.copy("llama", "model"),
        scratch.path("model/tokenizer_contract.json"),
    );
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
    let (mut caller, mut response) = (server.occupy(6000), String::new());
    let kill = format!("kill -TERM {}", server.process.id());
    assert!(
        std::process::Command::new("sh")
            .args(["-c", &kill])
            .status()
            .unwrap()
            .success()
    );
    caller.read_to_string(&mut response).unwrap();
    assert!(
        response.starts_with("HTTP/1.1 200") && server.process.wait().unwrap().success(),
        "{response}"
    );
}

#[test]
fn requests_whose_callers_left_are_not_rendered_to_the_end() {
    let server = serve(
        "llama",
        &["--profile", "one-way", "--max-state-tokens", "3000"],
    );
    let questions = (0..1024).map(|at| {
        (
            at.to_string(),
            json!({"instructions": format!("w{at}"), "type": "noul"}),
        )
    });
    let record = String::from_iter((0..200_000).map(|at| format!("w{at} is here.\n")));
    let body =
        json!({"state": record, "questions": Value::Object(questions.collect())}).to_string();
    let callers = [(); 4].map(|()| server.begin(&body, body.len()));
    wait_until("all have arrived", || {
        server.health()["queue"]["depth"] == 4
    });
    drop(callers);
    // Rendering them whole would take far longer than a test may run.
    server.ask(&asking("x", json!({})));
    assert_eq!(
        server.metric("fulmen_stage_seconds_count{stage=\"preparing\"}"),
        1.0
    );
}
