//! What a server or a training run on a GPU makes of its memory plan. These tests only count calls,
//! and run no kernel.

use super::*;

const MIB: u64 = 1 << 20;

#[test]
fn a_server_has_the_context_that_plan_shows() {
    let machine = Machine::new(Mode::Count);
    let model = planning::long_context_model(&machine.scratch);
    let mut command = fulmen(&["plan", "--model", &model]);
    let (plan, _) = result_of(command.args(planning::SMALL_MEMORY), "");
    let server = machine.serve(&model, &planning::SMALL_MEMORY);
    let log = server.log();
    let notice = format!("allows a context of {} tokens", plan["context"]);
    assert!(log.contains(&notice), "{plan}: {log}");
}

/// Serves the tiny Gemma 4 with `flags`. Returns whether the log speaks of unpacked weights, and
/// how many weights one request unpacks.
fn unpacking_in_a_server(flags: &[&str]) -> (bool, usize) {
    let machine = Machine::new(Mode::Count);
    let server = machine.serve(&fixture("gemma4"), flags);
    let earlier_launches = machine.events("launched").len();
    server.ask(&sized_request(0, 100, 1));
    let unpacked_count = machine.events("launched")[earlier_launches..]
        .iter()
        .filter(|launch| launch.subject.starts_with("unpack_kernel"))
        .count();
    (server.log().contains("unpacked weights"), unpacked_count)
}

#[test]
fn converted_weights_are_unpacked_at_load_unless_that_would_shrink_the_passes() {
    let flags = ["--weights", "q8_0", "--context", "4096"];
    assert_eq!(unpacking_in_a_server(&flags), (true, 0));

    // This memory is just enough for the largest pass beside the packed weights.
    let mut command = fulmen(&["plan", "--model", &fixture("gemma4")]);
    command.args(flags).args(["--device-memory", "80GB"]);
    let (plan, _) = result_of(&mut command, "");
    let device = &plan["devices"][0];
    let memory = device["weight_bytes"].as_u64().unwrap() + device["work_bytes"].as_u64().unwrap();
    let memory = memory.to_string();
    let (says_unpacked, unpacked_count) =
        unpacking_in_a_server(&[&flags[..], &["--device-memory", &memory]].concat());
    assert!(!says_unpacked);
    assert!(unpacked_count > 0);
}

#[test]
fn fp8_weights_are_unpacked_at_load_only_on_a_gpu_that_cannot_multiply_by_them() {
    for (capability, is_unpacked) in [("80", true), ("90", false)] {
        let machine = Machine::new(Mode::Count);
        let mut command = machine.fulmen(&["decide", "-", "--model", &fixture("gemma4")]);
        command.args(["--weights", "fp8", "--device", "cuda"]);
        command.env("CUDA_EMULATOR_SM", capability);
        let (_, log) = result_of(&mut command, &reference_request());
        assert_eq!(log.contains("unpacked weights"), is_unpacked, "{log}");
    }
}

#[test]
fn training_unpacks_fp8_weights_at_load() {
    let machine = Machine::new(Mode::Count);
    let scratch = Scratch::new();
    let model = export(&scratch, &fixture("llama"), "FP8", &[]);
    let data = scratch.write("rows.jsonl", learnable_rows(0..2));
    let mut command = machine.fulmen(&["train", "--model", &model, "--data", &data]);
    command.args(["--out", &scratch.path("out"), "--device", "cuda"]);
    // The plan is logged before training starts, which makes no sense of a GPU that gives zeros.
    let output = finish(&mut command, "");
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(log.contains("unpacked weights"), "{log}");
}

#[test]
fn a_server_allocates_nothing_while_its_cache_of_records_fills() {
    let machine = Machine::new(Mode::Count);
    let server = machine.serve(&fixture("gemma4"), &["--cache-mib", "300"]);
    let at_start = machine.events("allocated");
    let bytes_at_start: u64 = at_start.iter().map(|event| event.number as u64).sum();
    assert!(bytes_at_start > 300 * MIB, "{bytes_at_start}");

    for seed in 0..40 {
        server.ask(&sized_request(seed, 500 + 25 * seed, 2));
    }
    let later = &machine.events("allocated")[at_start.len()..];
    assert!(later.is_empty(), "{later:?}");
}

#[test]
fn the_warm_up_reads_an_image_again_even_if_its_answer_is_sure() {
    let passes_in_warm_up = |reread_tokens: &str| {
        let machine = Machine::new(Mode::Count);
        // Equal logits give each of two options 0.5, which this threshold counts as sure.
        let flags = [
            "--image-tokens",
            "70",
            "--image-reread-below",
            "0.1",
            "--image-reread-tokens",
            reread_tokens,
        ];
        let _server = machine.serve(&fixture("gemma4"), &flags);
        machine.events("read").len()
    };
    assert!(passes_in_warm_up("140") > passes_in_warm_up("0"));
}
