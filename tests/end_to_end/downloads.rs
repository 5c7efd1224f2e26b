//! Downloads from a hub on the loopback address, whose connections break.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fs, thread};

use fulmen_formats::sha256;
use serde_json::json;

use crate::support::*;

const FILE: &str = "tiny-Q8_0.gguf";

/// What the mock hub serves, how it misbehaves, and what it has been asked for.
#[derive(Default)]
struct HubState {
    weights: Vec<u8>,
    /// The connection is closed before the byte at this offset is sent.
    cut_at: Option<usize>,
    ignores_ranges: bool,
    is_damaged: bool,
    /// The offset at which each download of the weights started.
    starts: Vec<usize>,
}

impl HubState {
    /// Answers one HTTP request, which is for the weights or for the repository's file list.
    fn answer(&mut self, mut stream: TcpStream) -> std::io::Result<()> {
        let head: Vec<String> = BufReader::new(&stream)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let request_line = &head[0];
        let is_file = request_line.contains(FILE);
        let start = if self.ignores_ranges {
            0
        } else {
            range_start(&head).unwrap_or(0)
        };
        let body = if is_file {
            let mut bytes = self.weights[start..].to_vec();
            if self.is_damaged {
                bytes[0] ^= 1;
            }
            bytes
        } else {
            let listing = json!({"id": "acme/tiny", "siblings": [{"rfilename": FILE}]});
            listing.to_string().into_bytes()
        };

        // 206 is Partial Content, the answer to a request for a range.
        let status = if start > 0 { 206 } else { 200 };
        let headers = format!(
            "etag: \"{}\"\r\nx-repo-commit: {}\r\ncontent-length: {}",
            sha256(&self.weights),
            "1".repeat(40),
            body.len()
        );
        write!(
            stream,
            "HTTP/1.1 {status} OK\r\nconnection: close\r\n{headers}\r\n\r\n"
        )?;
        if request_line.starts_with("GET") {
            if is_file {
                self.starts.push(start);
            }
            let length = match self.cut_at {
                Some(cut_at) => body.len().min(cut_at.saturating_sub(start)),
                None => body.len(),
            };
            stream.write_all(&body[..length])?;
        }
        Ok(())
    }
}

/// The offset in a request's `Range` header, if it has one.
fn range_start(head: &[String]) -> Option<usize> {
    let range = head
        .iter()
        .find_map(|line| line.strip_prefix("range: bytes="))?;
    range.trim_end_matches('-').parse().ok()
}

/// A hub on a loopback port with one model, `acme/tiny`, and an empty cache to download it into.
struct MockHub {
    endpoint: String,
    state: Arc<Mutex<HubState>>,
    cache: Scratch,
}

impl MockHub {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let weights = fs::read(fixture("llama-llama-cpp-Q8_0.gguf")).unwrap();
        let state = Arc::new(Mutex::new(HubState {
            weights,
            ..Default::default()
        }));
        let shared_state = Arc::clone(&state);
        thread::spawn(move || {
            for stream in listener.incoming() {
                // A client may hang up before it has the whole response.
                let _ = shared_state.lock().unwrap().answer(stream.unwrap());
            }
        });
        Self {
            endpoint,
            state,
            cache: Scratch::new(),
        }
    }

    fn state(&self) -> MutexGuard<'_, HubState> {
        self.state.lock().unwrap()
    }

    /// The offsets of the downloads since the last call.
    fn take_starts(&self) -> Vec<usize> {
        std::mem::take(&mut self.state().starts)
    }

    /// A command that needs the model, and so downloads it from this hub.
    fn inspect(&self) -> Command {
        let mut command = fulmen(&["inspect", "acme/tiny"]);
        command
            .env_clear()
            .env("HF_HOME", self.cache.path(""))
            .env("HF_ENDPOINT", &self.endpoint);
        command
    }
}

#[test]
fn a_broken_download_resumes_if_the_hub_serves_ranges() {
    for (ignores_ranges, resumed_at) in [(false, 30_000), (true, 0)] {
        let hub = MockHub::start();
        hub.state().cut_at = Some(30_000);
        assert_fails(&mut hub.inspect(), &["goes on from byte 30000"]);
        // The first attempt breaks at byte 30,000, and three retries resume from there.
        assert_eq!(hub.take_starts(), [0, 30_000, 30_000, 30_000]);

        hub.state().cut_at = None;
        hub.state().ignores_ranges = ignores_ranges;
        // The second command finds the file in the cache.
        for _ in 0..2 {
            let (report, _) = result_of(&mut hub.inspect(), "");
            assert_eq!(report["architecture"], "llama");
        }
        assert_eq!(hub.take_starts(), [resumed_at]);
    }
}

#[test]
fn a_damaged_download_is_refused_and_not_cached() {
    let hub = MockHub::start();
    hub.state().is_damaged = true;
    assert_fails(&mut hub.inspect(), &["arrived damaged"]);

    hub.state().is_damaged = false;
    result_of(&mut hub.inspect(), "");
}
