//! Fixtures, and running the binary.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use fulmen_formats::{Matrix, safetensors};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const ARCHITECTURES: [&str; 3] = ["qwen3_5", "gemma4", "llama"];

pub fn repository(path: &str) -> String {
    format!("{}/../../{path}", env!("CARGO_MANIFEST_DIR"))
}

pub fn fixture(name: &str) -> String {
    repository(&format!("tests/fixtures/{name}"))
}

pub fn read_json(path: &str) -> Value {
    serde_json::from_str(&fs::read_to_string(path).unwrap()).unwrap()
}

/// The values of each tensor in a safetensors file.
pub fn stored(path: &str) -> BTreeMap<String, Vec<f32>> {
    let tensors = safetensors::open(Path::new(path)).unwrap();
    tensors
        .into_iter()
        .map(|(name, tensor)| (name, Matrix::from(tensor).to_f32()))
        .collect()
}

/// What transformers and PEFT computed for the fixture request.
pub fn reference(architecture: &str) -> Value {
    read_json(&fixture(&format!("{architecture}/reference.json")))
}

/// The fixture request with further fields, on one line. It stays text because of its long integer.
pub fn request_with(fields: &str) -> String {
    fs::read_to_string(fixture("request.json"))
        .unwrap()
        .replace('\n', "")
        .replacen('{', &format!("{{{fields},"), 1)
}

pub fn numbers(array: &Value) -> Vec<f64> {
    array
        .as_array()
        .unwrap()
        .iter()
        .map(|number| number.as_f64().unwrap())
        .collect()
}

pub fn largest_gap(got: &[f64], want: &[f64]) -> f64 {
    got.iter()
        .zip(want)
        .map(|(got, want)| (got - want).abs())
        .fold(0.0, f64::max)
}

#[track_caller]
pub fn assert_close(got: &[f64], want: &[f64], limit: f64, case: &str) {
    let close = got.len() == want.len()
        && got
            .iter()
            .zip(want)
            .all(|(got, want)| (got - want).abs() <= limit);
    assert!(
        close && !got.is_empty(),
        "{case}: {got:?} is not within {limit} of {want:?}"
    );
}

/// A temporary folder whose paths are strings, ready to be arguments.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> String {
        assert!(
            Path::new(name).is_relative(),
            "{name} is outside the scratch folder"
        );
        self.0.path().join(name).display().to_string()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Copies the files of a fixture folder into `name`.
    pub fn copy(&self, folder: &str, name: &str) -> String {
        let files = fs::read_dir(fixture(folder))
            .unwrap()
            .map(|entry| entry.unwrap().path());
        for file in files.filter(|path| path.is_file()) {
            self.write(
                &format!("{name}/{}", file.file_name().unwrap().display()),
                fs::read(&file).unwrap(),
            );
        }
        self.path(name)
    }

    /// Puts a fixture into the hub's cache of this folder as `HF_HOME`, under `id`.
    pub fn cache(&self, folder: &str, id: &str) {
        let (repository, commit) = (
            format!("hub/models--{}", id.replace('/', "--")),
            "1".repeat(40),
        );
        self.copy(folder, &format!("{repository}/snapshots/{commit}"));
        self.write(&format!("{repository}/refs/main"), commit);
    }

    /// Rewrites a JSON file.
    pub fn edit(&self, name: &str, change: impl FnOnce(&mut Value)) {
        let mut value = read_json(&self.path(name));
        change(&mut value);
        self.write(name, value.to_string());
    }

    pub fn entries(&self) -> Vec<PathBuf> {
        let mut entries: Vec<_> = fs::read_dir(self.0.path())
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .collect();
        entries.sort();
        entries
    }
}

/// The binary, with no way to reach a hub.
pub fn fulmen(arguments: &[&str]) -> Command {
    let mut command = offline(env!("CARGO_BIN_EXE_fulmen"));
    command.args(arguments);
    command
}

/// A program whose streams are captured, and whose environment keeps Fulmen from reaching a hub.
pub fn offline(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("HF_HUB_OFFLINE", "1");
    // Without it, Mesa prints `error:` lines of its own when devices are listed.
    command.env("XDG_RUNTIME_DIR", std::env::temp_dir());
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

pub fn finish(command: &mut Command, input: &str) -> Output {
    let mut child = command.spawn().unwrap();
    // A command that fails early does not read its input.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    child.wait_with_output().unwrap()
}

/// The JSON result and the notices of a command that must succeed.
#[track_caller]
pub fn result_of(command: &mut Command, input: &str) -> (Value, String) {
    let output = finish(command.arg("--json"), input);
    let notices = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{command:?}: {notices}");
    (serde_json::from_slice(&output.stdout).unwrap(), notices)
}

#[track_caller]
pub fn run(arguments: &[&str]) -> Value {
    result_of(&mut fulmen(arguments), "").0
}

/// Checks for one error, with each of `causes` in it, and no panic.
#[track_caller]
pub fn assert_fails(command: &mut Command, causes: &[&str]) {
    let output = finish(command, "");
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(
        (
            output.status.code(),
            message
                .lines()
                .filter(|line| line.starts_with("error: "))
                .count()
        ),
        (Some(1), 1),
        "{message}"
    );
    assert!(
        causes.iter().all(|cause| message.contains(cause)),
        "expected {causes:?} in: {message}"
    );
}

/// The response to the fixture request, with `debug`.
#[track_caller]
pub fn decide(model: &str, flags: &[&str]) -> Value {
    result_of(
        fulmen(&["decide", "-", "--model", model]).args(flags),
        &request_with(r#""debug": true"#),
    )
    .0
}

/// Exports one artifact into a folder of its own, and returns its path.
#[track_caller]
pub fn export(scratch: &Scratch, model: &str, target: &str, flags: &[&str]) -> String {
    let out = scratch.path(&scratch.entries().len().to_string());
    let manifest = result_of(
        fulmen(&["export", "--model", model, "--to", target, "--out", &out]).args(flags),
        "",
    )
    .0;
    format!(
        "{out}/{}",
        manifest["artifacts"][0]["path"].as_str().unwrap()
    )
}

/// All label logits of a response, joined.
pub fn logits(response: &Value) -> Vec<f64> {
    response["debug"]
        .as_object()
        .unwrap()
        .values()
        .flat_map(|reads| numbers(&reads[0]["logits"]))
        .collect()
}

/// The oracle's logits under `key`, joined.
pub fn reference_logits(architecture: &str, key: &str) -> Vec<f64> {
    reference(architecture)["questions"]
        .as_object()
        .unwrap()
        .values()
        .flat_map(|read| numbers(&read[key]))
        .collect()
}

/// For the fixture's adapter.
#[track_caller]
pub fn assert_gives_pefts_logits(architecture: &str, flags: &[&str], limit: f64) {
    let response = decide(&fixture(&format!("{architecture}/adapter")), flags);
    assert_close(
        &logits(&response),
        &reference_logits(architecture, "adapter_logits"),
        limit,
        architecture,
    );
}

/// Rows that a tiny model can learn, since the record ends each question. One in eight is mislabelled.
pub fn learnable_rows(ids: std::ops::Range<usize>) -> String {
    let row = |id: usize| {
        let (mark, is_yes) = if id.is_multiple_of(2) {
            ("!!!!", true)
        } else {
            ("zzzz", false)
        };
        let question = json!({"type": "noul", "criteria": {"false": mark}});
        let label = is_yes != (id % 16 < 2);
        format!(
            "{}\n",
            json!({"state": format!("it's {id}"), "questions": {"q": question}, "labels": {"q": label}})
        )
    };
    ids.map(row).collect()
}

/// A command that serves on a free loopback port, killed when dropped.
pub struct Server {
    pub process: Child,
    pub url: String,
    log: Arc<Mutex<String>>,
}

impl Server {
    pub fn start(arguments: &[&str]) -> Self {
        Self::spawn(&mut fulmen(arguments))
    }

    /// Waits until it has warmed up.
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_until(command, "http://")
    }

    /// Waits until it prints its address in a word with this start.
    pub fn spawn_until(command: &mut Command, start: &str) -> Self {
        let mut process = command.args(["--port", "0"]).spawn().unwrap();
        let (log, stderr) = (
            Arc::<Mutex<String>>::default(),
            BufReader::new(process.stderr.take().unwrap()),
        );
        let kept = log.clone();
        let mut lines = stderr
            .lines()
            .map_while(Result::ok)
            .inspect(move |line| kept.lock().unwrap().extend([line, "\n"]));
        let address = lines.find_map(|line| {
            line.split(' ')
                .find(|word| word.starts_with(start))
                .map(String::from)
        });
        thread::spawn(move || lines.for_each(drop));
        let address =
            address.unwrap_or_else(|| panic!("the server did not start: {}", log.lock().unwrap()));
        Self {
            process,
            url: format!("http://{}", address.trim_start_matches("http://")),
            log,
        }
    }

    /// Its standard error so far.
    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// A POST, or a GET if there is no body.
    pub fn call(
        &self,
        route: &str,
        headers: &[(&str, &str)],
        body: Option<&[u8]>,
    ) -> ureq::http::Response<String> {
        let agent: ureq::Agent = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .build()
            .into();
        let request = ureq::http::Request::builder().uri(format!("{}{route}", self.url));
        let request = headers.iter().fold(request, |request, &(name, value)| {
            request.header(name, value)
        });
        let response = match body {
            Some(body) => agent.run(request.method("POST").body(body).unwrap()),
            None => agent.run(request.body(()).unwrap()),
        };
        response
            .unwrap()
            .map(|mut body| body.read_to_string().unwrap())
    }

    /// The status and JSON body of a [`call`](Self::call).
    pub fn send(&self, route: &str, body: Option<&[u8]>) -> (u16, Value) {
        let response = self.call(route, &[], body);
        (
            response.status().as_u16(),
            serde_json::from_str(response.body()).unwrap(),
        )
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

pub fn with(body: &Value, fields: Value) -> Value {
    let mut body = body.clone();
    body.as_object_mut()
        .unwrap()
        .extend(fields.as_object().unwrap().clone());
    body
}

/// An answer's probabilities, in the order of its options.
pub fn shares(answer: &Value) -> Vec<f64> {
    match answer["noul"].as_f64() {
        Some(yes) => vec![yes, 1.0 - yes],
        None => answer["probabilities"]
            .as_object()
            .unwrap()
            .values()
            .map(|p| p.as_f64().unwrap())
            .collect(),
    }
}

/// The probabilities of `options` options, whose tokens' logits are summed where each has several.
pub fn softmax(logits: &Value, options: usize, temperature: f64) -> Vec<f64> {
    let logits = numbers(logits);
    let weights = logits.chunks(logits.len() / options).map(|own| {
        own.iter()
            .map(|logit| logit.exp())
            .sum::<f64>()
            .powf(1.0 / temperature)
    });
    let weights = Vec::from_iter(weights);
    weights
        .iter()
        .map(|weight| weight / weights.iter().sum::<f64>())
        .collect()
}

impl Server {
    /// The response to a request that must succeed.
    #[track_caller]
    pub fn ask(&self, body: &impl ToString) -> Value {
        let (status, response) = self.send("/v1/systemone", Some(body.to_string().as_bytes()));
        assert_eq!(status, 200, "{response}");
        response
    }

    #[track_caller]
    pub fn assert_refuses(&self, body: &Value, status: u16, cause: &str) {
        let (found, response) = self.send("/v1/systemone", Some(body.to_string().as_bytes()));
        assert!(
            found == status && response["detail"].as_str().unwrap().contains(cause),
            "{found} {response}"
        );
    }

    pub fn health(&self) -> Value {
        self.send("/health", None).1
    }
}
