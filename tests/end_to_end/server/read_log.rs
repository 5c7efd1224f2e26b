//! The log of reads through rotations and reloads. The oracle is the answers that were served.

use std::fs::{self, File};
use std::io::Write;
use std::time::{Duration, Instant};

use flate2::write::GzEncoder;
use fulmen_formats::time::Timestamp;

use super::*;

const RELOAD: &str = "/v1/calibration/reload";

/// A quiet server that logs its reads, and what it has answered.
struct LoggingServer {
    scratch: Scratch,
    server: Server,
    /// Each answer's probability of the label, by the request's number.
    served: Vec<f64>,
}

fn write_calibration(scratch: &Scratch, temperature: f64) -> String {
    let causal = json!({"choice": temperature, "noul": 1, "score": 1});
    let calibration = json!({"format": "fulmen-calibration", "version": 1, "causal": causal});
    scratch.write("c.json", calibration.to_string())
}

impl LoggingServer {
    fn start(flags: &[&str]) -> Self {
        let scratch = Scratch::new();
        let log = scratch.path("log.jsonl");
        let calibration = write_calibration(&scratch, 0.5);
        let own_flags = [
            "--quiet",
            "--log-reads",
            &log,
            "--calibration",
            &calibration,
        ];
        Self {
            server: serve("llama", &[&own_flags[..], flags].concat()),
            scratch,
            served: Vec::new(),
        }
    }

    /// Asks a choice whose label is its first option, with further `fields`.
    fn ask(&mut self, fields: Value) {
        let id = self.served.len().to_string();
        let question = json!({"type": "choice", "criteria": {"a": null, "b": null}});
        let body = with(&json!({"state": id, "questions": {"q": question}}), fields).to_string();
        let headers = [("x-request-id", id.as_str())];
        let response = self.server.call(ROUTE, &headers, Some(body.as_bytes()));
        let response: Value = serde_json::from_str(response.body()).unwrap();
        self.served.push(shares(&response["answers"]["q"])[0]);
    }

    /// Returns the status of a reload with this temperature.
    fn reload(&self, temperature: f64) -> u16 {
        write_calibration(&self.scratch, temperature);
        self.server.send(RELOAD, Some(b"")).0
    }

    /// The result of `eval` for these parts of the log, with a table of labels.
    fn eval(&self, parts: &[&str], flags: &[&str]) -> Value {
        let rows: String = (0..self.served.len())
            .map(|id| format!("{id},a\n"))
            .collect();
        let labels = self.scratch.write("labels.csv", format!("id,q\n{rows}"));
        let mut command = fulmen(&["eval", "--labels", &labels]);
        command.args(flags).arg("--reads");
        command.args(parts.iter().map(|name| self.scratch.path(name)));
        result_of(&mut command, "").0
    }
}

#[track_caller]
fn assert_scores(result: &Value, served: &[f64]) {
    assert_eq!(result["overall"]["count"], served.len());
    let nll = -served.iter().map(|share| share.ln()).sum::<f64>() / served.len() as f64;
    let found = result["overall"]["nll"].as_f64().unwrap();
    assert_close(&[found], &[nll], 1e-9, "NLL as served");
}

#[test]
fn a_log_survives_each_kind_of_rotation() {
    let mut logging = LoggingServer::start(&[]);
    let folder = logging.scratch.path("");
    let part = |suffix: &str| format!("{folder}/log.jsonl{suffix}");
    let tempered = json!({"kwargs": {"temperature": 3}});

    // The file is renamed, and then gzipped.
    logging.ask(json!({}));
    fs::rename(part(""), part(".4")).unwrap();
    logging.ask(json!({}));
    let mut gzipped = GzEncoder::new(File::create(part(".4.gz")).unwrap(), Default::default());
    gzipped.write_all(&fs::read(part(".4")).unwrap()).unwrap();
    gzipped.finish().unwrap();

    // It is renamed and created again, and a reload comes before the next request.
    fs::rename(part(""), part(".3")).unwrap();
    File::create(part("")).unwrap();
    assert_eq!(logging.reload(4.0), 200);
    logging.ask(tempered.clone());

    // It is copied and cut, between two requests with the same temperature of their own.
    let copy_and_cut = |suffix: &str| {
        fs::copy(part(""), part(suffix)).unwrap();
        File::create(part("")).unwrap();
    };
    copy_and_cut(".2");
    logging.ask(tempered);
    copy_and_cut(".1");

    let parts = [
        "log.jsonl.4.gz",
        "log.jsonl.3",
        "log.jsonl.2",
        "log.jsonl.1",
    ];
    for (name, served) in parts.iter().zip(&logging.served) {
        assert_scores(&logging.eval(&[name], &[]), &[*served]);
    }
    let mut all = parts.to_vec();
    all.extend(["log.jsonl", "log.jsonl.4"]);
    all.reverse();
    assert_scores(&logging.eval(&all, &[]), &logging.served);
}

#[test]
fn each_line_is_scored_as_it_was_served() {
    // The second server sets the temperature itself, and averages two reads.
    for flags in [&[][..], &["--temperature-choice", "2", "--orders", "2"]] {
        let mut logging = LoggingServer::start(flags);
        logging.ask(json!({}));
        logging.ask(json!({"kwargs": {"temperature": 3}}));
        logging.ask(json!({}));
        assert_eq!(logging.reload(5.0), 200);
        logging.ask(json!({}));
        assert_scores(&logging.eval(&["log.jsonl"], &[]), &logging.served);

        // A named calibration is applied to the raw logits of every first read.
        let log = fs::read_to_string(logging.scratch.path("log.jsonl")).unwrap();
        let lines = log.lines().map(|line| serde_json::from_str(line).unwrap());
        let expected: Vec<f64> = lines
            .filter(|line: &Value| line["logits"].is_array())
            .map(|line| softmax(&line["logits"], 2, 7.0)[0])
            .collect();
        let named = write_calibration(&logging.scratch, 7.0);
        let result = logging.eval(&["log.jsonl"], &["--calibration", &named]);
        assert_scores(&result, &expected);
    }
}

#[test]
fn a_span_takes_the_reads_of_its_time() {
    let mut logging = LoggingServer::start(&[]);
    logging.ask(json!({}));
    let between = Timestamp::now();
    while Timestamp::now() == between {
        std::thread::yield_now();
    }
    let later = Timestamp::now().to_string();
    logging.ask(json!({}));

    let earlier = logging.eval(&["log.jsonl"], &["--until", &between.to_string()]);
    assert_scores(&earlier, &logging.served[..1]);
    let since = logging.eval(&["log.jsonl"], &["--since", &later]);
    assert_scores(&since, &logging.served[1..]);
    assert!(since["served"]["first"].as_str().unwrap() >= later.as_str());

    let reads = fixture("reads.jsonl");
    let mut without_times = fulmen(&["eval", "--reads", &reads, "--since", &later]);
    assert_fails(&mut without_times, &["no times", "leave out --since"]);
}

#[test]
fn a_quiet_server_logs_every_reload() {
    let logging = LoggingServer::start(&[]);
    for (temperature, status) in [(0.5, 200), (2.0, 200), (99.0, 422)] {
        assert_eq!(logging.reload(temperature), status);
    }
    let log = fs::read_to_string(logging.scratch.path("log.jsonl")).unwrap();
    assert_eq!(log.matches(r#""event":"reload""#).count(), 2);

    // Standard error is written by a thread of its own.
    let deadline = Instant::now() + Duration::from_secs(30);
    while !logging.server.log().contains("stays as it was") {
        assert!(Instant::now() < deadline, "{}", logging.server.log());
        std::thread::sleep(Duration::from_millis(10));
    }
    let lines = logging.server.log();
    let reloads: Vec<Value> = lines
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect();
    assert_eq!(reloads.len(), 3, "{lines}");
    assert_eq!(reloads[1]["calibrations"]["llama"]["causal"]["choice"], 2.0);
}
