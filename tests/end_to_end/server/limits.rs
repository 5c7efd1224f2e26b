//! The bounds on the memory of requests, and on connections.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::load::*;
use super::*;

const MIB: usize = 1 << 20;

fn request_bytes(server: &Server) -> usize {
    server.health()["request_memory"]["bytes"].as_u64().unwrap() as usize
}

/// Reads just the status of a response, which may come before the request has been sent in full.
fn read_status(stream: &mut TcpStream) -> String {
    let mut start = [0; "HTTP/1.1 200".len()];
    stream.read_exact(&mut start).unwrap();
    String::from_utf8_lossy(&start["HTTP/1.1 ".len()..]).into_owned()
}

#[test]
fn unfinished_uploads_fill_the_budget_for_large_requests_alone() {
    let server = serve("llama", &["--request-mib", "8"]);
    let short = asking("x", json!({}));
    let large = format!("{short}{}", " ".repeat(3 * MIB));
    let stalled = [(); 2].map(|()| server.start_request(&large, large.len() + 1));
    wait_until("both are counted", || request_bytes(&server) >= 6 * MIB);

    // The refusal needs only the header, and still reaches a client that sends everything first.
    assert_eq!(
        read_status(&mut server.start_request("", large.len())),
        "429"
    );
    let refusal = server.call(ROUTE, &[], Some(large.as_bytes()));
    assert_eq!(refusal.status(), 429);
    assert_eq!(refusal.headers()["retry-after"], "1");
    // A body that does not declare its size is counted as it arrives, or as it is unpacked.
    let mut chunked = server.connect();
    let head = format!("POST {ROUTE} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n");
    write!(chunked, "{head}{:x}\r\n{large}", large.len()).unwrap();
    assert_eq!(read_status(&mut chunked), "429");
    let packed = zstd::encode_all(large.as_bytes(), 1).unwrap();
    let unpacked = server.call(ROUTE, &[("content-encoding", "zstd")], Some(&packed));
    assert_eq!(unpacked.status(), 429);
    server.ask(&short);

    drop(stalled);
    wait_until("the memory is free", || request_bytes(&server) == 0);
    server.ask(&large);
}

#[test]
fn the_prompts_of_a_small_body_count_against_the_budget() {
    let server = serve("llama", &["--request-mib", "8", "--context", "500000"]);
    // The body has about 40 KB, and its prompts have 2 million tokens of 4 bytes.
    let mut questions = json!({});
    for index in 0..100 {
        questions[index.to_string()] = json!({"type": "noul", "instructions": index.to_string()});
    }
    let expanding = json!({"state": "7".repeat(20_000), "questions": questions});
    let _blocker = server.occupy(ENDLESS_TOKENS);
    server.assert_refuses(&expanding, 429, "memory");
}

#[test]
fn a_response_counts_until_its_caller_has_read_it_or_left() {
    let server = serve("llama", &[]);
    let mut questions = json!({});
    for index in 0..1000 {
        questions[index.to_string()] = json!({"type": "noul"});
    }
    // The prompts in this response are more than the sockets' buffers hold.
    let body =
        json!({"state": "7".repeat(3000), "questions": questions, "debug": true}).to_string();
    let mut caller = server.start_request(&body, body.len());
    assert_eq!(read_status(&mut caller), "200");
    assert!(request_bytes(&server) > 8 * MIB);
    drop(caller);
    wait_until("the memory is free", || request_bytes(&server) == 0);
}

/// Serves under `ulimit` with these flags, which set the limit on open files.
#[cfg(unix)]
fn serve_under_ulimit(flags: &str) -> Server {
    let inner = fulmen(&["serve", "--model", &fixture("llama"), "--context", "500000"]);
    let mut command = std::process::Command::new("sh");
    command
        .args(["-c", &format!("ulimit {flags} && exec \"$0\" \"$@\"")])
        .arg(inner.get_program())
        .args(inner.get_args())
        .envs(
            inner
                .get_envs()
                .filter_map(|(name, value)| Some((name, value?))),
        )
        .stderr(std::process::Stdio::piped());
    Server::spawn(&mut command)
}

#[cfg(unix)]
#[test]
fn idle_connections_make_way_and_a_working_one_stays() {
    let server = serve_under_ulimit("-n 200");
    assert_eq!(server.health()["connections"]["limit"], 100);
    let _working = server.occupy(ENDLESS_TOKENS);
    let mut idle: Vec<TcpStream> = (0..300).map(|_| server.connect()).collect();

    server.ask(&asking("x", json!({})));
    let health = server.health();
    assert!(health["connections"]["open"].as_u64().unwrap() <= 100);
    assert_eq!(health["queue"]["depth"], 1);
    // Reading nothing means that the server has closed the connection.
    assert_eq!(idle[0].read(&mut [0]).unwrap(), 0);
}

#[cfg(unix)]
#[test]
fn the_soft_limit_on_descriptors_is_raised() {
    let health = serve_under_ulimit("-S -n 200").health();
    assert!(health["connections"]["limit"].as_u64().unwrap() > 200);
}

#[test]
fn brotli_with_a_window_past_its_standard_is_refused() {
    let headers = [("content-encoding", "br")];
    let response = serve("llama", &[]).call(ROUTE, &headers, Some(&[0x11, 0x1e, 0x03]));
    assert_eq!(response.status(), 422);
    assert!(response.body().contains("Content-Encoding"));
}
