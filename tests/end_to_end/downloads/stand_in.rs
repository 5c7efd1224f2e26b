//! A stand-in for the hub on the loopback address, with one repository, `acme/tiny`.
//!
//! Like the hub, it redirects to a *storage* server for weights, and lists files in pages.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use fulmen_formats::sha256;
use serde_json::{Value, json};
use sha1::{Digest, Sha1};

const ENTRIES_PER_PAGE: usize = 4;

/// A commit's files, by their paths.
pub type Files = BTreeMap<String, Vec<u8>>;

/// What goes wrong with a response.
#[derive(Clone, Debug)]
pub enum Fault {
    /// An error with this status and these header lines.
    Status(u16, Vec<String>),
    /// The connection is closed before the byte at this offset of the content is sent.
    CutAt(usize),
    /// The first byte is another.
    Damaged,
    /// A proxy's own page, with the status 200.
    ProxyPage,
}

/// Spoils the next `count` responses for paths that contain `target`.
pub struct PlannedFault {
    pub target: &'static str,
    pub fault: Fault,
    pub count: usize,
}

/// A request that one of the two servers got.
pub struct Request {
    pub path: String,
    /// The offset in the `Range` header.
    pub start: usize,
    pub token: Option<String>,
    pub is_for_storage: bool,
}

/// What the hub serves, how it misbehaves, and what it has been asked for.
#[derive(Default)]
pub struct HubState {
    /// The last of these is the branch `main`.
    pub commits: Vec<Files>,
    /// Becomes a new commit as soon as any file is asked for.
    pub racing_commit: Option<Files>,
    pub fault: Option<PlannedFault>,
    /// The only token that may read the files, if the repository is gated.
    pub gate: Option<&'static str>,
    pub ignores_ranges: bool,
    pub requests: Vec<Request>,
    storage_url: String,
}

struct Response {
    status: u16,
    headers: Vec<String>,
    body: Vec<u8>,
}

impl Response {
    fn ok(body: impl Into<Vec<u8>>) -> Self {
        Self {
            status: 200,
            headers: Vec::new(),
            body: body.into(),
        }
    }

    fn with_status(status: u16, headers: Vec<String>) -> Self {
        Self {
            status,
            headers,
            body: br#"{"error":"this is not the file"}"#.to_vec(),
        }
    }

    fn error(status: u16, code: &str) -> Self {
        Self::with_status(status, vec![format!("x-error-code: {code}")])
    }
}

/// The hash of the commit with this index.
pub fn commit_hash(index: usize) -> String {
    format!("{:040x}", index + 1)
}

pub fn is_weights(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".gguf")
}

/// The name of a file's blob: the SHA-256 of weights, and the Git hash of any other file.
pub fn blob_name(name: &str, content: &[u8]) -> String {
    if is_weights(name) {
        return sha256(content);
    }
    let header = format!("blob {}\0", content.len());
    hex::encode(Sha1::digest([header.as_bytes(), content].concat()))
}

impl HubState {
    fn index_of(&self, revision: &str) -> Option<usize> {
        match revision {
            "main" | "refs%2Fpr%2F1" => Some(self.commits.len() - 1),
            _ => (0..self.commits.len()).find(|&index| commit_hash(index) == revision),
        }
    }

    fn respond(&mut self, request: &Request) -> Response {
        let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
        let Some((_, route)) = path.split_once("/acme/tiny/") else {
            return Response::with_status(404, Vec::new());
        };
        let parts: Vec<&str> = route.splitn(3, '/').collect();
        if parts[0] == "resolve" {
            self.commits.extend(self.racing_commit.take());
        }
        let Some(index) = self.index_of(parts[1]) else {
            return Response::error(404, "RevisionNotFound");
        };
        let has_access = self.gate.is_none() || self.gate == request.token.as_deref();
        match parts[0] {
            "revision" => Response::ok(json!({"sha": commit_hash(index)}).to_string()),
            "tree" => self.page_of_listing(index, query, has_access),
            _ if !has_access && !request.is_for_storage => {
                let status = if request.token.is_some() { 403 } else { 401 };
                Response::error(status, "GatedRepo")
            }
            _ if is_weights(path) && !request.is_for_storage => {
                Response::with_status(302, vec![format!("location: {}{path}", self.storage_url)])
            }
            _ => match self.commits[index].get(&parts[2].replace("%20", " ")) {
                Some(content) => self.file(content, request.start),
                None => Response::error(404, "EntryNotFound"),
            },
        }
    }

    fn page_of_listing(&self, index: usize, query: &str, has_access: bool) -> Response {
        let mut entries: Vec<Value> = vec![json!({"type": "directory", "path": "d", "oid": "0"})];
        for (name, content) in &self.commits[index] {
            let size = content.len();
            let hash = blob_name(name, content);
            let mut entry = json!({"type": "file", "path": name, "size": size, "oid": hash});
            if is_weights(name) {
                let hash = if has_access { hash } else { "*".repeat(64) };
                entry["oid"] = json!("0".repeat(40));
                entry["lfs"] = json!({"oid": hash, "size": size, "pointerSize": 130});
                entry["xetHash"] = json!(hash);
            }
            entries.push(entry);
        }
        let cursor = query.split_once("cursor=");
        let start = cursor.map_or(0, |(_, cursor)| cursor.parse().unwrap());
        let end = entries.len().min(start + ENTRIES_PER_PAGE);
        let mut response = Response::ok(json!(entries[start..end]).to_string());
        if end < entries.len() {
            let next = format!("{}/tree?recursive=true&cursor={end}", self.storage_url);
            response
                .headers
                .push(format!("link: <{next}>; rel=\"next\""));
        }
        response
    }

    fn file(&self, content: &[u8], start: usize) -> Response {
        if start == 0 || self.ignores_ranges {
            return Response::ok(content);
        }
        let size = content.len();
        Response {
            status: 206,
            headers: vec![format!("content-range: bytes {start}-{}/{size}", size - 1)],
            body: content[start..].to_vec(),
        }
    }

    /// The fault of the response to `request`, if it is to have one.
    fn take_fault(&mut self, request: &Request) -> Option<Fault> {
        let planned = self.fault.as_mut()?;
        let is_redirect = is_weights(&request.path) && !request.is_for_storage;
        if is_redirect || planned.count == 0 || !request.path.contains(planned.target) {
            return None;
        }
        planned.count -= 1;
        Some(planned.fault.clone())
    }

    fn answer(&mut self, mut stream: TcpStream, is_for_storage: bool) -> io::Result<()> {
        let request = read_request(&stream, is_for_storage)?;
        let mut response = self.respond(&request);
        let mut sent_bytes = usize::MAX;
        match self.take_fault(&request) {
            Some(Fault::Status(status, lines)) => response = Response::with_status(status, lines),
            Some(Fault::CutAt(offset)) => sent_bytes = offset.saturating_sub(request.start),
            Some(Fault::Damaged) => response.body[0] ^= 1,
            Some(Fault::ProxyPage) => response = Response::ok("<html>Sign in</html>"),
            None => {}
        }
        self.requests.push(request);

        let mut head = format!("HTTP/1.1 {} X\r\nconnection: close\r\n", response.status);
        for line in response.headers {
            head += &format!("{line}\r\n");
        }
        head += &format!("content-length: {}\r\n\r\n", response.body.len());
        stream.write_all(head.as_bytes())?;
        response.body.truncate(sent_bytes);
        stream.write_all(&response.body)
    }
}

fn read_request(stream: &TcpStream, is_for_storage: bool) -> io::Result<Request> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let after = |prefix: &str| head.iter().find_map(|line| line.strip_prefix(prefix));
    let target = after("GET ").ok_or(io::ErrorKind::InvalidData)?;
    let range = after("range: bytes=").unwrap_or("0");
    Ok(Request {
        path: target.trim_end_matches(" HTTP/1.1").into(),
        start: range.trim_end_matches('-').parse().unwrap(),
        token: after("authorization: Bearer ").map(String::from),
        is_for_storage,
    })
}

/// The two running servers.
pub struct StandInHub {
    pub url: String,
    state: Arc<Mutex<HubState>>,
}

impl StandInHub {
    /// Starts a hub whose repository has one commit.
    pub fn start(files: Files) -> Self {
        let state = Arc::<Mutex<HubState>>::default();
        let hub = Self {
            url: serve(Arc::clone(&state), false),
            state: Arc::clone(&state),
        };
        hub.state().storage_url = serve(state, true);
        hub.state().commits.push(files);
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, HubState> {
        self.state.lock().unwrap()
    }

    /// Adds a commit in which the file `name` has `content`.
    pub fn commit(&self, name: &str, content: impl Into<Vec<u8>>) {
        let commits = &mut self.state().commits;
        let mut files = commits.last().unwrap().clone();
        files.insert(name.into(), content.into());
        commits.push(files);
    }

    /// Spoils the next `count` responses for paths that contain `target`.
    pub fn fail(&self, target: &'static str, fault: Fault, count: usize) {
        self.state().fault = Some(PlannedFault {
            target,
            fault,
            count,
        });
    }

    pub fn recover(&self) {
        self.state().fault = None;
    }

    /// The requests since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state().requests)
    }

    /// The sorted paths of the files that were asked for since the last call.
    pub fn take_downloads(&self) -> Vec<String> {
        let mut names = Vec::new();
        for request in self.take_requests() {
            if let Some((_, rest)) = request.path.split_once("/resolve/") {
                names.push(rest.split_once('/').unwrap().1.to_owned());
            }
        }
        names.sort();
        names.dedup();
        names
    }
}

/// Answers on a free port, and returns its URL.
fn serve(state: Arc<Mutex<HubState>>, is_storage: bool) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for stream in listener.incoming() {
            // A client may hang up before it has the whole response.
            let _ = state.lock().unwrap().answer(stream.unwrap(), is_storage);
        }
    });
    url
}
