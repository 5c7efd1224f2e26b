//! The KV cache that the server keeps for recent records.

use super::*;

/// Two questions, each longer than a sliding window, about a record of this many tokens.
fn long_request(seed: usize, tokens: usize, topic: &str) -> Value {
    let record: String = (0..tokens)
        .map(|index| char::from(b'0' + ((index * index + seed) % 97 % 10) as u8))
        .collect();
    let question =
        |name: &str| json!({"type": "noul", "instructions": format!("{name} {topic}?").repeat(20)});
    json!({"state": record, "questions": {"a": question("Is it"), "b": question("Was it")}})
}

/// The probabilities of all answers to a request, concatenated.
fn answers(server: &Server, body: &Value) -> Vec<f64> {
    server.ask(body)["answers"]
        .as_object()
        .unwrap()
        .values()
        .flat_map(shares)
        .collect()
}

#[test]
fn a_record_gives_the_same_answers_with_the_cache_cold_warm_and_off() {
    for architecture in ARCHITECTURES {
        let cached = serve(architecture, &["--context", "8000", "--cache-mib", "64"]);
        let uncached = serve(architecture, &["--context", "8000", "--cache-mib", "0"]);
        // A long prompt is read in chunks. These records give a single chunk, a record that ends
        // inside the last chunk, and one that ends before it. Each seed is also the number of
        // records that have been sent so far.
        for (seed, tokens) in [(1, 100), (2, 4000), (3, 2900)] {
            for topic in ["late", "late", "lost"] {
                let body = long_request(seed, tokens, topic);
                assert_close(
                    &answers(&cached, &body),
                    &answers(&uncached, &body),
                    1e-4,
                    architecture,
                );
            }
            assert_eq!(cached.health()["cache"]["records"], seed);
            assert_eq!(uncached.health()["cache"]["records"], 0);
        }

        // A request with a single question must cache its record too.
        let mut lone = long_request(4, 300, "late");
        lone["questions"].as_object_mut().unwrap().remove("b");
        for body in [lone, long_request(4, 300, "lost")] {
            assert_close(
                &answers(&cached, &body),
                &answers(&uncached, &body),
                1e-4,
                "after a lone question",
            );
            assert_eq!(cached.health()["cache"]["records"], 4);
        }
    }
}

#[test]
fn each_adapter_has_its_own_cache_and_its_own_part_of_the_budget() {
    let adapter = fixture("qwen3_5/adapter");
    let serve_with_cache = |mebibytes: &str| {
        serve(
            "qwen3_5",
            &[
                "--context",
                "8000",
                "--adapter",
                &adapter,
                "--cache-mib",
                mebibytes,
            ],
        )
    };
    let cached = serve_with_cache("2");
    let uncached = serve_with_cache("0");
    for fields in [
        json!({}),
        json!({"model": "adapter"}),
        json!({"attention_mode": "two-way"}),
        json!({}),
    ] {
        let body = with(&long_request(0, 300, "late"), fields);
        assert_close(
            &answers(&cached, &body),
            &answers(&uncached, &body),
            1e-4,
            "with and without the cache",
        );
    }
    // Two-way reads are never cached, so each model holds the record once.
    let health = cached.health();
    assert_eq!(health["cache"]["records"], 1);
    assert_eq!(health["adapters"][0]["cache"]["records"], 1);

    // The base model has half of the 2 MiB, so some of these records must be evicted.
    for seed in 1..12 {
        cached.ask(&long_request(seed, 300, "late"));
    }
    let cache = cached.health()["cache"].take();
    assert!(cache["bytes"].as_u64().unwrap() <= 1 << 20, "{cache}");
    assert!(
        (1..12).contains(&cache["records"].as_u64().unwrap()),
        "{cache}"
    );
}
