//! `read --endpoint`: collecting reads through Fulmen's own server, and through another one.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, SystemTime};

use super::answered_question::{AnsweredQuestion, answered_questions};
use super::*;

#[test]
fn fulmens_own_server_gives_raw_logits_whatever_it_applies() {
    let scratch = Scratch::new();
    let model = fixture("gemma4");
    // The temperature and the floor would show in the reads if those came from probabilities.
    let server = Server::spawn(
        fulmen(&["serve", "--model", &model])
            .args(["--temperature", "0.3", "--noul-floor", "0.9"])
            .args(["--queue", "2", "--api-key", "secret"]),
    );
    let rows = scratch.write("rows.jsonl", learnable_rows(0..12));
    let local = scratch.path("local");
    run(&["read", "--model", &model, "--data", &rows, "--out", &local]);

    let remote = scratch.path("remote");
    let mut command = fulmen(&["read", "--endpoint", &server.url]);
    command.args(["--data", &rows, "--out", &remote]);
    assert_fails(&mut command, &["401", "--endpoint-key"]);
    // The two entries are the rows and the local reads.
    assert_eq!(scratch.entries().len(), 2, "a refused read leaves no file");

    json_output(command.env("FULMEN_ENDPOINT_KEY", "secret"));
    assert_close(
        &stored_logits(&remote),
        &stored_logits(&local),
        1e-4,
        "through the server",
    );
    // The file's header records the temperature that the server applies.
    assert_eq!(read_jsonl(&remote)[0]["calibration"]["causal"]["noul"], 0.3);
}

/// Reads one HTTP request, and returns its JSON body, or null if it has none.
fn read_request_body(stream: &mut BufReader<TcpStream>) -> Value {
    let mut length = 0;
    for line in stream.by_ref().lines().map_while(Result::ok) {
        if line.is_empty() {
            break;
        }
        if let Some(value) = line.strip_prefix("content-length: ") {
            length = value.parse().unwrap();
        }
    }
    let mut body = vec![0; length];
    // A client that gives up may close the connection in the middle of a request.
    let _ = stream.read_exact(&mut body);
    serde_json::from_slice(&body).unwrap_or_default()
}

/// Starts a loopback server, and returns its URL. `respond` maps each request's body to a status
/// and a body, or to `None` to close the connection without a response.
fn start_mock_server(respond: impl Fn(Value) -> Option<(u16, Value)> + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/v1/systemone", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten().map(BufReader::new) {
            if let Some((status, body)) = respond(read_request_body(&mut stream)) {
                let response = format!("HTTP/1.1 {status} -\r\nConnection: close\r\n\r\n{body}");
                let _ = stream.get_mut().write_all(response.as_bytes());
            }
        }
    });
    url
}

#[test]
fn a_retry_waits_until_the_date_that_the_server_gives() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let scratch = Scratch::new();
    let rows = scratch.write("rows.jsonl", learnable_rows(0..1));
    let mut read = fulmen(&["read", "--endpoint", &url, "--data", &rows]);
    let mut child = read.args(["--out", &scratch.path("out")]).spawn().unwrap();

    let mut stream = BufReader::new(listener.accept().unwrap().0);
    read_request_body(&mut stream);
    let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(2));
    let response = format!("HTTP/1.1 503 -\r\nConnection: close\r\nRetry-After: {date}\r\n\r\n");
    stream.get_mut().write_all(response.as_bytes()).unwrap();
    drop(stream);
    listener.accept().unwrap();
    let retried_at = SystemTime::now();
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(retried_at >= httpdate::parse_http_date(&date).unwrap());
}

/// Starts a mock server that answers the fixture's questions, with a few failures, and returns its
/// URL. It counts its requests in `calls`, and is down once they reach `call_limit`.
fn start_unreliable_server(calls: Arc<AtomicUsize>, call_limit: Arc<AtomicUsize>) -> String {
    let questions = answered_questions();
    start_mock_server(move |body| {
        let is_health_check = body.is_null();
        if is_health_check {
            let health = json!({
                "ok": true,
                "temperature_by_type": {"choice": 0.75, "noul": 0.8, "score": 0.65},
                "noul_floor": {"value": 0},
            });
            return Some((200, health));
        }
        let call = calls.fetch_add(1, Ordering::Relaxed);
        if call >= call_limit.load(Ordering::Relaxed) {
            return Some((503, json!({"detail": "down"})));
        }
        // One rate limit and one dropped connection, at arbitrary calls. A retry gets past both.
        if call == 10 {
            return Some((429, json!({})));
        }
        if call == 20 {
            return None;
        }
        // The record "poison" stands for a row that crashes the server every time. Any other
        // unknown record is refused as invalid.
        match questions
            .iter()
            .find(|answered| body["state"] == answered.id)
        {
            Some(answered) => Some((200, answered.response())),
            None if body["state"] == "poison" => Some((500, json!({}))),
            None => Some((422, json!({"detail": "too long"}))),
        }
    })
}

#[test]
fn a_read_through_another_server_retries_resumes_and_stores_its_temperatures() {
    let scratch = Scratch::new();
    let calls = Arc::new(AtomicUsize::new(0));
    // The server goes down about halfway through the 300 questions.
    let call_limit = Arc::new(AtomicUsize::new(150));
    let url = start_unreliable_server(calls.clone(), call_limit.clone());

    // An item is a labelled row in JevBench's format. The server never answers the last two.
    let mut items: Vec<Value> = answered_questions()
        .iter()
        .map(AnsweredQuestion::jevbench_item)
        .collect();
    for state in ["unknown", "poison"] {
        let item = with(&items[0], json!({"state": state}));
        items.push(item);
    }
    let items = scratch.write("items.jsonl", to_jsonl(items));
    let out = scratch.path("reads.jsonl");
    let mut command = fulmen(&["read", "--endpoint", &url, "--retries", "1"]);
    command.args(["--data", &items, "--out", &out]);
    assert_fails(&mut command, &["503: down", "run the same command"]);

    call_limit.store(usize::MAX, Ordering::Relaxed);
    assert_fails(
        &mut command,
        &[
            "items.jsonl, line 301: the server answered 422: too long",
            "line 302: the server answered 500",
        ],
    );

    // Only the two bad items are sent again, and the one that gives a 500 is retried once.
    let calls_before = calls.load(Ordering::Relaxed);
    assert_eq!(json_output(command.arg("--skip-bad"))["count"], 300);
    assert_eq!(calls.load(Ordering::Relaxed), calls_before + 3);

    let result = run(&["calibrate", "--reads", &out]);
    assert_close(
        &fitted_temperatures(&result),
        &scipy_temperatures(),
        1e-5,
        "through the server",
    );
}

#[test]
fn answers_are_recorded_only_in_a_mode_that_the_server_confirms() {
    let scratch = Scratch::new();
    let rows = scratch.write("rows.jsonl", learnable_rows(0..1));
    let out = scratch.path("reads.jsonl");
    let silent = json!({});
    let one_way = json!({"attention_mode": "causal"});
    let two_way = json!({"attention_mode": "bidirectional"});
    let two_way_effort = json!({"effort_used": two_way});
    // What `/health` and the answer say, the mode that is asked for, and the one that is recorded.
    for (health, answer, asked, recorded) in [
        (&silent, &silent, "two-way", None),
        (&one_way, &silent, "two-way", None),
        (&two_way, &silent, "one-way", None),
        (&silent, &silent, "one-way", Some("causal")),
        (&silent, &one_way, "two-way", Some("causal")),
        (&silent, &two_way_effort, "two-way", Some("bidirectional")),
        (&two_way, &silent, "two-way", Some("bidirectional")),
    ] {
        let health = health.clone();
        let answer = with(answer, json!({"answers": {"q": {"noul": 0.7}}}));
        let url = start_mock_server(move |body| {
            let response = if body.is_null() { &health } else { &answer };
            Some((200, response.clone()))
        });
        let mut command = fulmen(&["read", "--endpoint", &url, "--attention-mode", asked]);
        command.args(["--data", &rows, "--out", &out, "--skip-bad"]);
        if let Some(mode) = recorded {
            json_output(&mut command);
            assert_eq!(read_jsonl(&out)[1]["attention_mode"], mode);
        } else {
            assert_fails(&mut command, &["does not confirm", "--attention-mode"]);
            assert_eq!(scratch.entries().len(), 1, "nothing is stored");
        }
    }
}

#[test]
fn a_read_never_mixes_two_models_that_a_server_gives_the_same_name() {
    let scratch = Scratch::new();
    let models = ["a/model", "b/model"].map(|name| scratch.copy("llama", name));
    crate::weights::edit_tensor(&models[1], "q_proj", |values| values[0] += 1.0);
    let [first, second] = models.map(|model| Server::start(&["serve", "--model", &model]));

    // This relay stands for a server that is restarted with another model after two rows.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let relay = thread::spawn(move || {
        // The first run asks for `/health` and three rows, and the second only for `/health`.
        for server in [&first, &first, &first, &second, &second] {
            let mut stream = BufReader::new(listener.accept().unwrap().0);
            let answer = match read_request_body(&mut stream) {
                Value::Null => server.call("/health", &[], None),
                body => server.call("/v1/systemone", &[], Some(body.to_string().as_bytes())),
            };
            let mut response = "HTTP/1.1 200 -\r\nConnection: close\r\n".to_owned();
            if let Some(identity) = answer.headers().get("x-model-identity") {
                response += &format!("x-model-identity: {}\r\n", identity.to_str().unwrap());
            }
            response += &format!("\r\n{}", answer.body());
            stream.get_mut().write_all(response.as_bytes()).unwrap();
        }
    });

    let rows = scratch.write("rows.jsonl", learnable_rows(0..3));
    let mut command = fulmen(&["read", "--endpoint", &url, "--concurrency", "1"]);
    command.args(["--data", &rows, "--out", &scratch.path("out")]);
    assert_fails(&mut command, &["now answers with another model"]);
    assert_fails(&mut command, &["unfinished read of another model"]);
    relay.join().unwrap();
}
