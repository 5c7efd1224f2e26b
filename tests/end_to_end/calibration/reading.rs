//! `read`: resumed, in shards, in both orders, and through a server.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use super::imports::{Asked, asked};
use super::*;

fn stored_logits(path: &str) -> Vec<f64> {
    lines_of(path)[1..]
        .iter()
        .flat_map(|read| numbers(&read["logits"]))
        .collect()
}

#[test]
fn a_killed_read_goes_on_and_equals_an_unbroken_one() {
    let (scratch, model) = (Scratch::new(), fixture("qwen3_5"));
    let (rows, journal) = (
        scratch.write("rows.jsonl", learnable_rows(0..400)),
        scratch.path("out.partial"),
    );
    let read = |out: &str| {
        fulmen(&[
            "read",
            "--model",
            &model,
            "--data",
            &rows,
            "--out",
            &scratch.path(out),
        ])
    };
    let finishes_as = |whole: &[u8]| {
        result_of(&mut read("out"), "");
        assert!(!Path::new(&journal).exists());
        fs::read(scratch.path("out")).unwrap() == whole
    };
    result_of(&mut read("whole"), "");
    let whole = fs::read(scratch.path("whole")).unwrap();

    for lines in [1, 5, 20] {
        let mut process = read("out").spawn().unwrap();
        while fs::read_to_string(&journal)
            .unwrap_or_default()
            .lines()
            .count()
            < lines
            && process.try_wait().unwrap().is_none()
        {
            thread::sleep(Duration::from_millis(1));
        }
        process.kill().and_then(|()| process.wait()).unwrap();
    }
    let kept = fs::read_to_string(&journal).unwrap();
    assert_fails(
        read("out").args(["--attention-mode", "two-way"]),
        &["out.partial", "another model, mode or file"],
    );
    let header = kept.find('\n').unwrap();
    for cut in [
        0,
        header / 2,
        header,
        header + 1,
        header + 99,
        kept.len() - 1,
        kept.len(),
    ] {
        fs::write(&journal, &kept[..cut]).unwrap();
        assert!(finishes_as(&whole), "cut at {cut}");
    }
    // What the journal holds is not read again.
    fs::write(&journal, kept.replacen("line-1\"", "line-X\"", 1)).unwrap();
    assert!(!finishes_as(&whole));
}

#[test]
fn shards_merge_and_nothing_else_is_mixed_in_silently() {
    let (scratch, model) = (Scratch::new(), fixture("qwen3_5"));
    let rows = scratch.write("rows.jsonl", learnable_rows(0..20));
    let read = |out: &str, model: &str, flags: &[&str]| {
        run(&[
            &[
                "read",
                "--model",
                model,
                "--data",
                &rows,
                "--out",
                &scratch.path(out),
            ],
            flags,
        ]
        .concat());
        scratch.path(out)
    };
    let (whole, merged) = (read("whole", &model, &[]), scratch.path("merged"));
    let [first, second, third] =
        ["1/3", "2/3", "0/3"].map(|shard| read(&shard[..1], &model, &["--shard", shard]));
    let joined = scratch.write(
        "joined",
        [&third, &first, &second]
            .map(|path| fs::read_to_string(path).unwrap())
            .concat(),
    );
    for files in [&[third.as_str(), &first, &second][..], &[&joined]] {
        assert_eq!(
            run(&[&["read", "--out", &merged, "--reads"], files].concat())["findings"],
            json!([])
        );
        assert_close(
            &stored_logits(&merged),
            &stored_logits(&whole),
            1e-4,
            "merged",
        );
        assert_eq!(lines_of(&merged)[0], lines_of(&whole)[0]);
    }
    assert!(
        run(&["eval", "--reads", &first, &third])["findings"]
            .to_string()
            .contains("missing: 2")
    );

    run(&["read", "--reads", &first, &second, "--out", &merged]);
    assert_eq!(
        run(&["eval", "--reads", &merged, &third])["findings"],
        json!([])
    );

    for (other, cause) in [
        (first.clone(), "the same rows"),
        (whole, "the same rows"),
        (
            read("a", &fixture("llama"), &["--shard", "2/3"]),
            "different weights",
        ),
        (
            read("b", &fixture("qwen3_5/adapter"), &["--shard", "2/3"]),
            "different adapters",
        ),
        (
            read(
                "c",
                &model,
                &[
                    "--shard",
                    "2/3",
                    "--contract",
                    &scratch.write(
                        "c.toml",
                        fs::read_to_string(repository("configs/contracts/h2o-lightning-4b.toml"))
                            .unwrap()
                            .replace("You are", "Be"),
                    ),
                ],
            ),
            "different contracts",
        ),
        (
            read(
                "d",
                &model,
                &["--shard", "2/3", "--attention-mode", "two-way"],
            ),
            "different attention modes",
        ),
    ] {
        assert_fails(
            &mut fulmen(&["calibrate", "--reads", &first, &other]),
            &[cause],
        );
    }
}

#[test]
fn both_orders_give_the_logits_of_a_row_with_reversed_options() {
    let (scratch, model) = (Scratch::new(), fixture("llama"));
    let row = |criteria: Value| json!({"state": "x", "questions": {"c": {"criteria": criteria}, "n": {"type": "noul"}}, "labels": {"c": "b", "n": true}});
    let rows = scratch.write(
        "rows.jsonl",
        jsonl([
            row(json!({"a": null, "b": null, "c": null})),
            row(json!({"c": null, "b": null, "a": null})),
        ]),
    );
    let out = scratch.path("reads.jsonl");
    assert_eq!(
        run(&[
            "read",
            "--model",
            &model,
            "--data",
            &rows,
            "--both-orders",
            "--out",
            &out
        ])["count"],
        4
    );
    let reads = lines_of(&out);
    let [forward, mut backward] = [1, 3].map(|at| numbers(&reads[at]["logits"]));
    backward.reverse();
    assert_close(&numbers(&reads[1]["reversed"]), &backward, 1e-4, "reversed");
    let [forward, backward] =
        [forward, backward].map(|logits| fulmen_decision::softmax(&logits, 1.0));
    let change = forward
        .iter()
        .zip(backward)
        .map(|(a, b)| (a - b).abs())
        .fold(0.0, f64::max);
    assert_close(
        &[run(&["eval", "--reads", &out])["order"]["mean_change"]
            .as_f64()
            .unwrap()],
        &[change],
        1e-4,
        "order",
    );
}

#[test]
fn fulmens_own_server_gives_raw_logits_whatever_it_applies() {
    let (scratch, model) = (Scratch::new(), fixture("gemma4"));
    let flags = [
        "--temperature",
        "0.3",
        "--noul-floor",
        "0.9",
        "--queue",
        "2",
        "--api-key",
        "secret",
    ];
    let server = Server::start(&[&["serve", "--model", &model], &flags[..]].concat());
    let (rows, [local, remote]) = (
        scratch.write("rows.jsonl", learnable_rows(0..12)),
        ["local", "remote"].map(|name| scratch.path(name)),
    );
    run(&["read", "--model", &model, "--data", &rows, "--out", &local]);
    let mut command = fulmen(&[
        "read",
        "--endpoint",
        &server.url,
        "--data",
        &rows,
        "--out",
        &remote,
    ]);
    assert_fails(&mut command, &["401", "--endpoint-key"]);
    assert_eq!(scratch.entries().len(), 2);
    result_of(command.env("FULMEN_ENDPOINT_KEY", "secret"), "");
    assert_close(
        &stored_logits(&remote),
        &stored_logits(&local),
        1e-4,
        "through the server",
    );
    assert_eq!(lines_of(&remote)[0]["calibration"]["causal"]["noul"], 0.3);
}

/// A loopback server that gives `answer` each request's body, or null for a GET. Status 0 hangs up.
fn mock(answer: impl Fn(Value) -> (u16, Value) + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/v1/systemone", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten().map(BufReader::new) {
            let head = Vec::from_iter(
                stream
                    .by_ref()
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|line| !line.is_empty()),
            );
            let mut body = vec![
                0;
                head.iter()
                    .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok())
                    .unwrap_or(0)
            ];
            let _ = stream.read_exact(&mut body);
            if let (status @ 1.., reply) = answer(serde_json::from_slice(&body).unwrap_or_default())
            {
                let _ = write!(
                    stream.get_mut(),
                    "HTTP/1.1 {status} -\r\nConnection: close\r\n\r\n{reply}"
                );
            }
        }
    });
    url
}

#[test]
fn another_server_is_retried_and_resumed_and_its_temperatures_are_learnt() {
    let (scratch, calls, budget) = (
        Scratch::new(),
        Arc::new(AtomicUsize::new(0)),
        Arc::new(AtomicUsize::new(150)),
    );
    let (counted, allowed, known) = (calls.clone(), budget.clone(), asked());
    let url = mock(move |body| {
        if body.is_null() {
            return (
                200,
                json!({"ok": true, "temperature_by_type": {"choice": 0.75, "noul": 0.8, "score": 0.65}, "noul_floor": {"value": 0}}),
            );
        }
        match (
            counted.fetch_add(1, Ordering::Relaxed),
            known.iter().find(|one| body["state"] == one.id),
        ) {
            (call, _) if call >= allowed.load(Ordering::Relaxed) => {
                (503, json!({"detail": "down"}))
            }
            (10, _) => (429, json!({})),
            (20, _) => (0, json!({})),
            (_, Some(one)) => (200, one.response()),
            (_, None) if body["state"] == "poison" => (500, json!({})),
            (_, None) => (422, json!({"detail": "too long"})),
        }
    });
    let mut items = Vec::from_iter(asked().iter().map(Asked::item));
    items.extend([items[0].clone(), items[0].clone()]);
    (items[300]["state"], items[301]["state"]) = (json!("unknown"), json!("poison"));
    let (items, out) = (
        scratch.write("items.jsonl", jsonl(items)),
        scratch.path("reads.jsonl"),
    );
    let mut command = fulmen(&[
        "read",
        "--endpoint",
        &url,
        "--data",
        &items,
        "--out",
        &out,
        "--retries",
        "1",
    ]);
    assert_fails(&mut command, &["503: down", "run the same command"]);

    budget.store(usize::MAX, Ordering::Relaxed);
    assert_fails(
        &mut command,
        &[
            "items.jsonl, line 301: the server answered 422: too long",
            "line 302: the server answered 500",
        ],
    );
    let before = calls.load(Ordering::Relaxed);
    assert_eq!(result_of(command.arg("--skip-bad"), "").0["count"], 300);
    assert_eq!(calls.load(Ordering::Relaxed), before + 3);
    let fits = run(&["calibrate", "--reads", &out])["fits"].take();
    assert_close(
        &numbers(&column(&fits, "temperature")),
        &scipys_temperatures(),
        1e-5,
        "through the server",
    );
}
