//! Several devices: a replica of the model on each, or one model's layers spread across them.

use std::thread;

use super::*;

#[test]
fn several_devices_train_the_same_adapter_as_one() {
    let scratch = Scratch::new();
    for architecture in ARCHITECTURES {
        let train =
            |flags: &str| train_adapter(&scratch, architecture, &format!("--epochs 2 {flags}"));
        let want = train("--batch 8 --device cpu");
        for devices in ["--device cpu,cpu", "--device cpu,cpu,cpu --spread"] {
            let got = train(&format!("--batch 8 {devices}"));
            assert_close(&got, &want, 1e-4, &format!("{architecture} {devices}"));
        }
        // As a negative control, stepping on half of each batch is outside that tolerance.
        let half_batches = train("--batch 4 --device cpu");
        assert!(largest_gap(&half_batches, &want) > 5e-4, "{architecture}");
    }
}

#[test]
fn replicas_that_divide_a_records_questions_train_the_same_adapter() {
    let scratch = Scratch::new();
    let sample = std::fs::read_to_string(repository("calibration/sample/train.jsonl")).unwrap();
    let rows: String = sample.split_inclusive('\n').take(4).collect();
    let data = scratch.write("rows.jsonl", rows);
    // Each step has the three questions of one record.
    let [one, two] = ["cpu", "cpu,cpu"].map(|devices| {
        let out = scratch.path(devices);
        let mut command = fulmen(&["train", "--model", &fixture("llama"), "--data", &data]);
        command.args(["--batch", "3", "--lessons", "0"]);
        result_of(command.args(["--device", devices, "--out", &out]), "");
        out
    });
    assert_close(
        &trained_weights(&two),
        &trained_weights(&one),
        1e-4,
        "weights",
    );

    let first_step_tokens = |folder: &str| {
        let metrics = std::fs::read_to_string(format!("{folder}/metrics.jsonl")).unwrap();
        let mut events = metrics.lines().map(|line| line.parse::<Value>().unwrap());
        events.find_map(|event| event["tokens"].as_u64()).unwrap()
    };
    assert!(first_step_tokens(&two) > first_step_tokens(&one));
}

#[test]
fn a_spread_model_gives_pefts_logits() {
    for architecture in ARCHITECTURES {
        assert_gives_pefts_logits(
            architecture,
            &["--device", "cpu,cpu-plain", "--spread"],
            1e-4,
        );
    }
}

#[test]
fn replicas_write_the_same_reads_as_one_device() {
    let scratch = Scratch::new();
    let data = scratch.write("rows.jsonl", learnable_rows(0..43));
    let reads_on = |devices: &str| {
        let out = scratch.path(devices);
        let mut command = fulmen(&["read", "--model", &fixture("qwen3_5")]);
        command.args(["--data", &data, "--device", devices, "--out", &out]);
        result_of(&mut command, "");
        std::fs::read(out).unwrap()
    };
    assert!(reads_on("cpu") == reads_on("cpu,cpu,cpu"));
}

#[test]
fn replicas_answer_concurrent_requests_as_one_device_does() {
    let model = fixture("qwen3_5");
    let single = Server::start(&["serve", "--model", &model, "--device", "cpu"]);
    let replicated = Server::start(&["serve", "--model", &model, "--device", "cpu,cpu"]);
    assert_eq!(single.health()["replicas"], 1);
    assert_eq!(replicated.health()["replicas"], 2);

    let requests: Vec<Value> = (0..8).map(|seed| sized_request(seed, 600, 2)).collect();
    let assert_same_logits = |request: &Value| {
        assert_eq!(
            logits(&replicated.ask(request)),
            logits(&single.ask(request))
        );
    };
    thread::scope(|scope| {
        for request in &requests {
            scope.spawn(move || assert_same_logits(request));
        }
    });
}

#[test]
fn devices_that_cannot_work_together_are_refused() {
    let assert_refused = |flags: &[&str], cause: &str| {
        let mut command = fulmen(&["decide", &fixture("request.json")]);
        command.args(["--model", &fixture("llama")]).args(flags);
        assert_fails(&mut command, &[cause]);
    };
    assert_refused(
        &["--device", "cpu", "--spread"],
        "--spread needs several devices",
    );
    assert_refused(
        &["--device", "cuda:1,cuda-exact:1"],
        "names cuda-exact:1 twice",
    );
    assert_refused(&["--device", "cuda,cpu"], "pass --device-memory");
}
