//! Shared test helpers: fixtures, temporary folders, and running the binary or a server.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use fulmen_formats::{Matrix, safetensors};
use serde_json::{Value, json};
use tempfile::TempDir;

/// The folders in `tests/fixtures` that each hold a tiny model with random weights.
pub const ARCHITECTURES: [&str; 3] = ["qwen3_5", "gemma4", "llama"];

/// The absolute path of a file, given its path from the root of the repository.
pub fn repository(path: &str) -> String {
    format!("{}/../../{path}", env!("CARGO_MANIFEST_DIR"))
}

/// The absolute path of a file or folder in `tests/fixtures`.
pub fn fixture(name: &str) -> String {
    repository(&format!("tests/fixtures/{name}"))
}

pub fn read_json(path: &str) -> Value {
    serde_json::from_str(&fs::read_to_string(path).unwrap()).unwrap()
}

/// The arithmetic that the header of a file of reads, or of a server's log, records.
pub fn recorded_arithmetic(path: &str) -> Value {
    let text = fs::read_to_string(path).unwrap();
    let header: Value = serde_json::from_str(text.lines().next().unwrap()).unwrap();
    header["made_from"]["arithmetic"].clone()
}

/// The values of each tensor in a safetensors file.
pub fn stored(path: &str) -> BTreeMap<String, Vec<f32>> {
    let tensors = safetensors::open(Path::new(path)).unwrap();
    tensors
        .into_iter()
        .map(|(name, tensor)| (name, Matrix::from(tensor).to_f32()))
        .collect()
}

/// All weights that a training wrote to `folder`.
pub fn trained_weights(folder: &str) -> Vec<f64> {
    let mut files = names_in(folder);
    files.retain(|name| name.ends_with(".safetensors"));
    let tensors = files
        .iter()
        .flat_map(|name| stored(&format!("{folder}/{name}")).into_values());
    tensors.flatten().map(f64::from).collect()
}

/// What transformers and PEFT computed for the fixture request.
pub fn reference(architecture: &str) -> Value {
    read_json(&fixture(&format!("{architecture}/reference.json")))
}

/// The request in `tests/fixtures/request.json` on one line, with extra `fields` such as
/// `"debug": true`. It is edited as text, because parsing would round a long integer in it.
pub fn request_with(fields: &str) -> String {
    fs::read_to_string(fixture("request.json"))
        .unwrap()
        .replace('\n', "")
        .replacen('{', &format!("{{{fields},"), 1)
}

/// The elements of a JSON array of numbers.
pub fn numbers(array: &Value) -> Vec<f64> {
    array
        .as_array()
        .unwrap()
        .iter()
        .map(|number| number.as_f64().unwrap())
        .collect()
}

/// The largest absolute difference between corresponding elements.
pub fn largest_gap(got: &[f64], want: &[f64]) -> f64 {
    got.iter()
        .zip(want)
        .map(|(got, want)| (got - want).abs())
        .fold(0.0, f64::max)
}

/// Asserts that two non-empty slices have the same length, and that corresponding elements differ
/// by at most `limit`. `case` starts the failure message.
#[track_caller]
pub fn assert_close(got: &[f64], want: &[f64], limit: f64, case: &str) {
    assert!(!got.is_empty(), "{case}: there are no values to compare");
    assert_eq!(
        got.len(),
        want.len(),
        "{case}: {got:?} and {want:?} differ in length"
    );
    let is_close = got
        .iter()
        .zip(want)
        .all(|(got, want)| (got - want).abs() <= limit);
    assert!(
        is_close,
        "{case}: {got:?} is not within {limit} of {want:?}"
    );
}

/// A temporary folder whose paths are strings, ready to be arguments.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// The absolute path of `name` in this folder. The file need not exist.
    pub fn path(&self, name: &str) -> String {
        assert!(
            Path::new(name).is_relative(),
            "{name} is outside the scratch folder"
        );
        self.0.path().join(name).display().to_string()
    }

    /// Writes a file, creating its parent folders, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Copies a fixture folder, without its subfolders, to `name`, and returns the copy's path.
    pub fn copy(&self, folder: &str, name: &str) -> String {
        let files = fs::read_dir(fixture(folder))
            .unwrap()
            .map(|entry| entry.unwrap().path());
        for file in files.filter(|path| path.is_file()) {
            let destination = format!("{name}/{}", file.file_name().unwrap().display());
            self.write(&destination, fs::read(&file).unwrap());
        }
        self.path(name)
    }

    /// Copies a fixture folder into a Hugging Face cache as the model `id`. A command finds the
    /// model when `HF_HOME` names this folder.
    pub fn cache(&self, folder: &str, id: &str) {
        let repository = format!("hub/models--{}", id.replace('/', "--"));
        let commit = "1".repeat(40);
        self.copy(folder, &format!("{repository}/snapshots/{commit}"));
        self.write(&format!("{repository}/refs/main"), commit);
    }

    /// Rewrites a JSON file.
    pub fn edit(&self, name: &str, change: impl FnOnce(&mut Value)) {
        let mut value = read_json(&self.path(name));
        change(&mut value);
        self.write(name, value.to_string());
    }

    /// The sorted paths of the files and folders at the top level of this folder.
    pub fn entries(&self) -> Vec<PathBuf> {
        let mut entries: Vec<_> = fs::read_dir(self.0.path())
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .collect();
        entries.sort();
        entries
    }
}

/// The `FULMEN_HOME` of the running test's commands. Each test has a thread, and so a home, of its
/// own, which is removed when the test ends.
pub fn home() -> String {
    thread_local! {
        static HOME: Scratch = Scratch::new();
    }
    HOME.with(|scratch| scratch.path("home"))
}

/// A command that runs the `fulmen` binary [`offline`].
pub fn fulmen(arguments: &[&str]) -> Command {
    let mut command = offline(env!("CARGO_BIN_EXE_fulmen"));
    command.args(arguments);
    command
}

/// A program whose streams are captured, and whose environment keeps Fulmen from reaching a hub.
pub fn offline(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("HF_HUB_OFFLINE", "1");
    command.env("FULMEN_HOME", home());
    // Without this variable, Mesa prints `error:` lines of its own when devices are listed.
    command.env("XDG_RUNTIME_DIR", std::env::temp_dir());
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

/// Runs a command to its end, with `input` on its standard input.
pub fn finish(command: &mut Command, input: &str) -> Output {
    let mut child = command.spawn().unwrap();
    // A command that fails early does not read its input.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    child.wait_with_output().unwrap()
}

/// Runs a command with `--json` and `input` on its standard input, and asserts that it succeeds.
/// Returns the JSON that it printed, and its standard error, which holds the notices.
#[track_caller]
pub fn result_of(command: &mut Command, input: &str) -> (Value, String) {
    let output = finish(command.arg("--json"), input);
    let notices = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{command:?}: {notices}");
    (serde_json::from_slice(&output.stdout).unwrap(), notices)
}

/// Runs `fulmen` with `--json`, asserts that it succeeds, and returns the JSON that it printed.
#[track_caller]
pub fn run(arguments: &[&str]) -> Value {
    result_of(&mut fulmen(arguments), "").0
}

/// Asserts that a command exits with status 1 (a panic gives 101), that it prints exactly one
/// `error:` line, and that its standard error contains each of `causes`.
#[track_caller]
pub fn assert_fails(command: &mut Command, causes: &[&str]) {
    let output = finish(command, "");
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{message}");
    let error_lines = message.lines().filter(|line| line.starts_with("error: "));
    assert_eq!(error_lines.count(), 1, "{message}");
    for cause in causes {
        assert!(message.contains(cause), "expected {cause:?} in: {message}");
    }
}

/// The response of `fulmen decide` to the fixture request. Its `debug` field has each question's
/// prompt, token ids and label logits.
#[track_caller]
pub fn decide(model: &str, flags: &[&str]) -> Value {
    result_of(
        fulmen(&["decide", "-", "--model", model]).args(flags),
        &request_with(r#""debug": true"#),
    )
    .0
}

/// Exports one artifact into a new release folder, and returns the artifact's path.
///
/// The folder's name is the number of entries in `scratch`, so it is `0` if `scratch` was empty.
#[track_caller]
pub fn export(scratch: &Scratch, model: &str, target: &str, flags: &[&str]) -> String {
    let out = scratch.path(&scratch.entries().len().to_string());
    let mut command = fulmen(&["export", "--model", model, "--to", target, "--out", &out]);
    let (manifest, _) = result_of(command.args(flags), "");
    let artifact = manifest["artifacts"][0]["path"].as_str().unwrap();
    format!("{out}/{artifact}")
}

/// The label logits of each question's first read in a `debug` response, concatenated.
pub fn logits(response: &Value) -> Vec<f64> {
    response["debug"]
        .as_object()
        .unwrap()
        .values()
        .flat_map(|reads| numbers(&reads[0]["logits"]))
        .collect()
}

/// The oracle's label logits for the fixture request, in the order of [`logits`]. `key` is `logits`
/// for the base model, or `adapter_logits` for the model with the fixture adapter.
pub fn reference_logits(architecture: &str, key: &str) -> Vec<f64> {
    reference(architecture)["questions"]
        .as_object()
        .unwrap()
        .values()
        .flat_map(|read| numbers(&read[key]))
        .collect()
}

/// Asserts that the fixture adapter, run with `flags`, gives PEFT's logits to within `limit`.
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

/// The sorted names of a folder's entries.
pub fn names_in(folder: &str) -> Vec<String> {
    let mut names: Vec<String> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

/// Labelled yes/no rows in JSON Lines, one for each of `ids`, that even a tiny model can learn: a
/// marker at the end of each question gives the answer away. One row in eight is mislabelled.
pub fn learnable_rows(ids: std::ops::Range<usize>) -> String {
    let row = |id: usize| {
        let (mark, is_yes) = if id.is_multiple_of(2) {
            ("!!!!", true)
        } else {
            ("zzzz", false)
        };
        let question = json!({"type": "noul", "criteria": {"false": mark}});
        // Ids 0 and 1 of every 16, which are one "yes" and one "no".
        let is_mislabelled = id % 16 < 2;
        let label = is_yes != is_mislabelled;
        let row = json!({
            "state": format!("it's {id}"),
            "questions": {"q": question},
            "labels": {"q": label},
        });
        format!("{row}\n")
    };
    ids.map(row).collect()
}

/// A command that serves on a free loopback port, killed when dropped.
pub struct Server {
    pub process: Child,
    /// The base URL, such as `http://127.0.0.1:4321`.
    pub url: String,
    log: Arc<Mutex<String>>,
}

impl Server {
    /// Runs `fulmen` with `arguments`, and waits until the server has warmed up.
    pub fn start(arguments: &[&str]) -> Self {
        Self::spawn(&mut fulmen(arguments))
    }

    /// Runs `command`, and waits until the server has warmed up, which is when it prints its URL.
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_until(command, "http://")
    }

    /// Runs `command`, and waits until it prints a word that begins with `start`. That word must be
    /// the server's address.
    pub fn spawn_until(command: &mut Command, start: &str) -> Self {
        let mut process = command.args(["--port", "0"]).spawn().unwrap();
        let log = Arc::<Mutex<String>>::default();
        let stderr = BufReader::new(process.stderr.take().unwrap());
        let shared_log = Arc::clone(&log);
        let mut lines = stderr
            .lines()
            .map_while(Result::ok)
            .inspect(move |line| shared_log.lock().unwrap().extend([line, "\n"]));
        let address = lines.find_map(|line| {
            line.split(' ')
                .find(|word| word.starts_with(start))
                .map(String::from)
        });
        // Keep reading, so that the log stays current and the server never blocks on a full pipe.
        thread::spawn(move || lines.for_each(drop));
        let address =
            address.unwrap_or_else(|| panic!("the server did not start: {}", log.lock().unwrap()));
        Self {
            process,
            url: format!("http://{}", address.trim_start_matches("http://")),
            log,
        }
    }

    /// The server's standard error so far.
    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// Sends a POST, or a GET if there is no body, and returns the response whatever its status.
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
        let mut request = ureq::http::Request::builder().uri(format!("{}{route}", self.url));
        for &(name, value) in headers {
            request = request.header(name, value);
        }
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

/// A copy of the JSON object `body`, with the top-level `fields` added or replaced.
pub fn with(body: &Value, fields: Value) -> Value {
    let mut body = body.clone();
    body.as_object_mut()
        .unwrap()
        .extend(fields.as_object().unwrap().clone());
    body
}

/// An answer's probabilities, in the order of its options. A yes/no answer gives `[yes, no]`.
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

/// A reference softmax at `temperature`, over a JSON array of label logits.
///
/// Each of the `options` has the same number of consecutive logits, one for each token that spells
/// its label. An option's weight is `sum(exp(logit)) ^ (1 / temperature)`.
pub fn softmax(logits: &Value, options: usize, temperature: f64) -> Vec<f64> {
    let logits = numbers(logits);
    let mut weights = Vec::new();
    for option_logits in logits.chunks(logits.len() / options) {
        let mass: f64 = option_logits.iter().map(|logit| logit.exp()).sum();
        weights.push(mass.powf(1.0 / temperature));
    }
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}

/// The largest probability of an answer.
pub fn top_probability(answer: &Value) -> f64 {
    shares(answer).into_iter().fold(0.0, f64::max)
}

impl Server {
    /// Posts a request to `/v1/systemone`, asserts that it succeeds, and returns the response.
    #[track_caller]
    pub fn ask(&self, body: &impl ToString) -> Value {
        let (status, response) = self.send("/v1/systemone", Some(body.to_string().as_bytes()));
        assert_eq!(status, 200, "{response}");
        response
    }

    /// Asserts that `/v1/systemone` refuses a request with `status`, and names `cause` in `detail`.
    #[track_caller]
    pub fn assert_refuses(&self, body: &Value, status: u16, cause: &str) {
        let (found, response) = self.send("/v1/systemone", Some(body.to_string().as_bytes()));
        assert_eq!(found, status, "{found} {response}");
        assert!(
            response["detail"].as_str().unwrap().contains(cause),
            "{found} {response}"
        );
    }

    /// The body of `/health`, whatever its status.
    pub fn health(&self) -> Value {
        self.send("/health", None).1
    }
}
