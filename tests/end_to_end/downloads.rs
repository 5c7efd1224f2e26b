//! Downloads from a hub on the loopback address, whose connections break.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use fulmen_formats::sha256;
use serde_json::json;

use crate::support::*;

const FILE: &str = "tiny-Q8_0.gguf";

#[derive(Default)]
struct Hub {
    weights: Vec<u8>,
    /// No byte from here on is sent.
    cut_at: usize,
    ignores_ranges: bool,
    is_damaged: bool,
    /// Where each download of the weights started.
    starts: Vec<usize>,
}

impl Hub {
    fn answer(&mut self, mut stream: TcpStream) -> std::io::Result<()> {
        let head = Vec::from_iter(
            BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty()),
        );
        let asked = head.iter().find_map(|line| {
            line.strip_prefix("range: bytes=")?
                .trim_end_matches('-')
                .parse()
                .ok()
        });
        let (start, listing) = (
            asked.filter(|_| !self.ignores_ranges).unwrap_or(0),
            json!({"id": "acme/tiny", "siblings": [{"rfilename": FILE}]}).to_string(),
        );
        let (is_file, mut body) = (head[0].contains(FILE), self.weights[start..].to_vec());
        body[0] ^= u8::from(self.is_damaged);
        let (body, status) = (
            if is_file { &body } else { listing.as_bytes() },
            if start > 0 { 206 } else { 200 },
        );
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
        if head[0].starts_with("GET") {
            self.starts.extend(is_file.then_some(start));
            stream.write_all(&body[..body.len().min(self.cut_at.saturating_sub(start))])?;
        }
        Ok(())
    }
}

#[test]
fn a_download_goes_on_where_it_broke_and_is_checked() {
    let (weights, listener) = (
        fs::read(fixture("llama-llama-cpp-Q8_0.gguf")).unwrap(),
        TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    let (endpoint, hub) = (
        format!("http://{}", listener.local_addr().unwrap()),
        Arc::new(Mutex::new(Hub {
            weights,
            ..Default::default()
        })),
    );
    let served = hub.clone();
    thread::spawn(move || {
        listener
            .incoming()
            .for_each(|stream| _ = served.lock().unwrap().answer(stream.unwrap()))
    });
    let inspect = |scratch: &Scratch, change: &dyn Fn(&mut Hub)| {
        change(&mut hub.lock().unwrap());
        let mut command = fulmen(&["inspect", "acme/tiny"]);
        command.env_clear().envs([
            ("HF_HOME", scratch.path("")),
            ("HF_ENDPOINT", endpoint.clone()),
        ]);
        command
    };
    let starts = || std::mem::take(&mut hub.lock().unwrap().starts);

    for (ignores_ranges, resumed_at) in [(false, 30_000), (true, 0)] {
        let scratch = Scratch::new();
        assert_fails(
            &mut inspect(&scratch, &|hub| {
                (hub.cut_at, hub.ignores_ranges) = (30_000, false)
            }),
            &["goes on from byte 30000"],
        );
        assert_eq!(starts(), [0, 30_000, 30_000, 30_000]);
        for _ in 0..2 {
            let mut command = inspect(&scratch, &|hub| {
                (hub.cut_at, hub.ignores_ranges) = (usize::MAX, ignores_ranges)
            });
            assert_eq!(result_of(&mut command, "").0["architecture"], "llama");
        }
        assert_eq!(starts(), [resumed_at]);
    }

    let scratch = Scratch::new();
    assert_fails(
        &mut inspect(&scratch, &|hub| hub.is_damaged = true),
        &["arrived damaged"],
    );
    result_of(&mut inspect(&scratch, &|hub| hub.is_damaged = false), "");
}
