//! Who may call the server: host names, web pages, and the holders of keys.

use std::io::{Read, Write};

use super::*;

/// The head of the response to a request with exactly these header lines, in lower case.
fn response_head(server: &Server, method_and_path: &str, headers: &str) -> String {
    let body = asking("x", json!({})).to_string();
    let length = body.len();
    let mut stream = server.connect();
    write!(
        stream,
        "{method_and_path} HTTP/1.1\r\n{headers}\r\nConnection: close\r\n\
         Content-Length: {length}\r\n\r\n{body}"
    )
    .unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response.split_once("\r\n\r\n").unwrap().0.to_lowercase()
}

#[track_caller]
fn assert_statuses(server: &Server, cases: &[(&str, u16)]) {
    for (headers, status) in cases {
        let head = response_head(server, "POST /v1/systemone", headers);
        assert!(
            head.starts_with(&format!("http/1.1 {status}")),
            "{headers}: {head}"
        );
    }
}

#[test]
fn without_a_key_only_addresses_localhost_and_the_own_page_are_served() {
    let server = serve("llama", &[]);
    let cases = [
        ("Host: 127.0.0.1:8741", 200),
        ("Host: [::1]:8741", 200),
        ("Host: LocalHost.", 200),
        ("Host: localhost:9\r\nOrigin: http://localhost:9", 200),
        ("Host: other.example", 403),
        ("Host: localhost.other.example", 403),
        ("Host: 127.0.0.1.other.example", 403),
        ("Host: other.example\r\nOrigin: http://other.example", 403),
        ("Host: localhost:9\r\nOrigin: http://localhost:10", 403),
        ("Host: localhost\r\nOrigin: https://other.example", 403),
        ("Host: localhost\r\nOrigin: null", 403),
    ];
    assert_statuses(&server, &cases);
    for route in ["GET /health", "GET /", "POST /v1/calibration/reload"] {
        let head = response_head(&server, route, "Host: other.example");
        assert!(head.starts_with("http/1.1 403"), "{route}: {head}");
    }
}

#[test]
fn flags_allow_a_host_and_an_origin() {
    let flags = [
        ["--allow-host", "Models.example"],
        ["--allow-origin", "https://App.example:443/"],
    ];
    let server = serve("llama", flags.as_flattened());
    let cases = [
        ("Host: models.example:80", 200),
        ("Host: models.example\r\nOrigin: https://app.example", 200),
        ("Host: models.example\r\nOrigin: http://app.example", 403),
        ("Host: app.example", 403),
    ];
    assert_statuses(&server, &cases);

    let flags = ["--allow-host", "*", "--allow-origin", "*"];
    let anyone = "Host: other.example\r\nOrigin: https://third.example";
    assert_statuses(&serve("llama", &flags), &[(anyone, 200)]);
}

#[test]
fn only_an_allowed_page_may_read_the_responses_of_a_server_with_a_key() {
    const ALLOWED: &str = "access-control-allow-origin: https://app.example";

    let flags = ["--api-key", "k", "--allow-origin", "https://app.example"];
    let server = serve("llama", &flags);
    // A browser asks first, and without the key.
    let asks_first = "Origin: https://app.example\r\nAccess-Control-Request-Method: POST\r\n\
                      Access-Control-Request-Headers: authorization";
    let head = response_head(&server, "OPTIONS /v1/systemone", asks_first);
    assert!(
        head.starts_with("http/1.1 200") && head.contains(ALLOWED),
        "{head}"
    );
    assert!(
        head.contains("access-control-allow-headers: authorization"),
        "{head}"
    );

    for (origin, is_allowed) in [("app", true), ("other", false)] {
        let headers = format!(
            "Host: any.example\r\nOrigin: https://{origin}.example\r\nAuthorization: Bearer k"
        );
        let head = response_head(&server, "POST /v1/systemone", &headers);
        assert!(head.starts_with("http/1.1 200"), "{head}");
        assert_eq!(
            head.contains("access-control-allow-origin"),
            is_allowed,
            "{head}"
        );
    }
}

#[test]
fn a_flag_that_could_never_match_is_refused() {
    for (flag, value, cause) in [
        ("--allow-host", "http://models.example", "without a scheme"),
        (
            "--allow-host",
            "models.example:80",
            "without a scheme or a port",
        ),
        ("--allow-origin", "app.example", "give a scheme"),
        (
            "--allow-origin",
            "https://app.example/page",
            "give a scheme",
        ),
        ("--allow-origin", "https://*.example", "give a scheme"),
    ] {
        let mut command = fulmen(&["serve", "--model", &fixture("llama"), flag, value]);
        let output = command.output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && message.contains(cause),
            "{message}"
        );
    }
}

#[test]
fn each_key_has_its_own_cached_records_and_images() {
    let server = serve("qwen3_5", &["--api-key", "first", "--api-key", "second"]);
    let photo = std::fs::read(fixture("images/tall.png")).unwrap();
    let photo = base64::Engine::encode(&base64::engine::general_purpose::STANDARD, photo);
    let bodies = [
        asking("7".repeat(500), json!({})),
        asking(
            "x",
            json!({"images": [format!("data:image/png;base64,{photo}")]}),
        ),
    ];
    let call = |key: &str, route: &str, body: Option<&[u8]>| {
        server.call(route, &[("authorization", &format!("Bearer {key}"))], body)
    };
    let cached = |key: &str| {
        let health: Value = serde_json::from_str(call(key, "/health", None).body()).unwrap();
        json!([health["cache"]["records"], health["cache"]["images"]])
    };
    // Had the second key found the first one's entries, it would have made none of its own.
    for key in ["first", "second"] {
        assert_eq!(cached(key), json!([0, 0]), "{key}");
        for body in &bodies {
            assert_eq!(
                call(key, ROUTE, Some(body.to_string().as_bytes())).status(),
                200
            );
        }
        assert_eq!(cached(key), json!([1, 1]), "{key}");
    }
    assert_eq!(call("third", "/v1/models", None).status(), 401);
}
