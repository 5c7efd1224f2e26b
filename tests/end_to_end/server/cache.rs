//! The cache of recent records' states.

use super::*;

/// Two questions, each longer than a sliding window, about a record of this many tokens.
fn long_request(seed: usize, tokens: usize, topic: &str) -> Value {
    let record = String::from_iter(
        (0..tokens).map(|at| char::from(b'0' + ((at * at + seed) % 97 % 10) as u8)),
    );
    let question =
        |name: &str| json!({"type": "noul", "instructions": format!("{name} {topic}?").repeat(20)});
    json!({"state": record, "questions": {"a": question("Is it"), "b": question("Was it")}})
}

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
        let [cached, off] = ["64", "0"]
            .map(|size| serve(architecture, &["--context", "8000", "--cache-mib", size]));
        // One pass, a record that ends inside the last pass, and one that ends before it.
        for (seed, tokens) in [(1, 100), (2, 4000), (3, 2900)] {
            for topic in ["late", "late", "lost"] {
                let body = long_request(seed, tokens, topic);
                assert_close(
                    &answers(&cached, &body),
                    &answers(&off, &body),
                    1e-4,
                    architecture,
                );
            }
            assert_eq!(
                [
                    &cached.health()["cache"]["records"],
                    &off.health()["cache"]["records"]
                ],
                [seed, 0]
            );
        }
        let mut lone = long_request(4, 300, "late");
        lone["questions"].as_object_mut().unwrap().remove("b");
        for body in [lone, long_request(4, 300, "lost")] {
            assert_close(
                &answers(&cached, &body),
                &answers(&off, &body),
                1e-4,
                "after a lone question",
            );
            assert_eq!(cached.health()["cache"]["records"], 4);
        }
    }
}

#[test]
fn adapters_and_modes_share_no_state_and_the_budget_holds() {
    let flags = |size| {
        [
            "--context",
            "8000",
            "--adapter",
            "ADAPTER",
            "--cache-mib",
            size,
        ]
        .map(|flag| flag.replace("ADAPTER", &fixture("qwen3_5/adapter")))
    };
    let [cached, off] =
        ["2", "0"].map(|size| serve("qwen3_5", &flags(size).each_ref().map(String::as_str)));
    for fields in [
        json!({}),
        json!({"model": "adapter"}),
        json!({"attention_mode": "two-way"}),
        json!({}),
    ] {
        let body = with(&long_request(0, 300, "late"), fields);
        assert_close(
            &answers(&cached, &body),
            &answers(&off, &body),
            1e-4,
            "each its own",
        );
    }
    let health = cached.health();
    assert_eq!(
        [
            &health["cache"]["records"],
            &health["adapters"][0]["cache"]["records"]
        ],
        [1, 1]
    );

    (1..12).for_each(|seed| _ = cached.ask(&long_request(seed, 300, "late")));
    let cache = cached.health()["cache"].take();
    assert!(
        cache["bytes"].as_u64().unwrap() <= 1 << 20
            && (1..12).contains(&cache["records"].as_u64().unwrap()),
        "{cache}"
    );
}
