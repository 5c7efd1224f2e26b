//! Copies of a model on two devices, and one copy across both.

use std::thread;

use super::*;

#[test]
fn two_devices_train_the_adapter_of_one() {
    let scratch = Scratch::new();
    for architecture in ARCHITECTURES {
        let one = trained(&scratch, architecture, "--batch 8 --epochs 2 --device cpu");
        for flags in ["--device cpu,cpu", "--device cpu,cpu,cpu --spread"] {
            let several = trained(
                &scratch,
                architecture,
                &format!("--batch 8 --epochs 2 {flags}"),
            );
            assert_close(&several, &one, 1e-4, &format!("{architecture} {flags}"));
        }
        // What one of the two would learn from its own half of each step is further away than that.
        assert!(
            largest_gap(
                &trained(&scratch, architecture, "--batch 4 --epochs 2 --device cpu"),
                &one
            ) > 5e-4
        );
    }
}

#[test]
fn a_spread_model_gives_transformers_logits() {
    for architecture in ARCHITECTURES {
        assert_gives_pefts_logits(
            architecture,
            &["--device", "cpu,cpu-plain", "--spread"],
            1e-4,
        );
    }
}

#[test]
fn replicas_read_and_serve_as_one_device_does() {
    let (scratch, model) = (Scratch::new(), fixture("qwen3_5"));
    let data = scratch.write("rows.jsonl", learnable_rows(0..43));
    let [one, three] = ["cpu", "cpu,cpu,cpu"].map(|devices| {
        run(&[
            "read",
            "--model",
            &model,
            "--data",
            &data,
            "--device",
            devices,
            "--out",
            &scratch.path(devices),
        ]);
        std::fs::read(scratch.path(devices)).unwrap()
    });
    assert!(one == three);

    let [one, two] = ["cpu", "cpu,cpu"]
        .map(|devices| Server::start(&["serve", "--model", &model, "--device", devices]));
    assert_eq!(
        [&one, &two].map(|server| server.health()["replicas"].clone()),
        [1, 2]
    );
    let compare = &|body: Value| assert_eq!(logits(&two.ask(&body)), logits(&one.ask(&body)));
    thread::scope(|scope| {
        (0..8).for_each(|seed| _ = scope.spawn(move || compare(asking(seed, 600, 2))))
    });
}

#[test]
fn devices_that_cannot_work_together_are_refused() {
    let refuses = |flags: &[&str], cause: &str| {
        assert_fails(
            fulmen(&[
                "decide",
                &fixture("request.json"),
                "--model",
                &fixture("llama"),
            ])
            .args(flags),
            &[cause],
        );
    };
    refuses(
        &["--device", "cpu", "--spread"],
        "--spread needs several devices",
    );
    refuses(
        &["--device", "cuda:1,cuda-exact:1"],
        "names cuda-exact:1 twice",
    );
    refuses(&["--device", "cuda,cpu"], "pass --device-memory");
}
