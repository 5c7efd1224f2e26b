//! What the CUDA code asks of the driver: compilations, waits, copies and memory. These tests only
//! count calls, and run no kernel.

use super::published::{Published, Storage};
use super::*;
use crate::devices::kernel_sources::{cuda_cpp_kernels, device_functions};

#[test]
fn a_warm_server_compiles_nothing_and_reads_back_once_a_pass() {
    for architecture in ["qwen3_5", "gemma4"] {
        let machine = Machine::new(Mode::Count);
        let server = machine.serve(&fixture(architecture), &["--context", "60000"]);
        assert_eq!(server.health()["kernels"], "cubecl-bf16");
        let loaded = machine.events("loaded").len();
        let reads = machine.events("read").len();
        // Each pair is a record's length in tokens, and a number of questions.
        let sizes = [
            (0, 1),
            (7, 6),
            (33, 2),
            (100, 1),
            (301, 6),
            (555, 17),
            (1100, 3),
        ];
        for (seed, (tokens, questions)) in sizes.into_iter().enumerate() {
            server.ask(&sized_request(seed, tokens, questions));
        }
        assert_eq!(machine.events("read").len() - reads, sizes.len());
        // A record that was sent above, a long record, and a two-way read.
        server.ask(&sized_request(4, 301, 7));
        server.ask(&sized_request(8, 5000, 2));
        server.ask(&with(
            &sized_request(9, 2500, 2),
            json!({"attention_mode": "two-way"}),
        ));
        let loaded_after_warm_up = &machine.events("loaded")[loaded..];
        assert!(
            loaded_after_warm_up.is_empty(),
            "{architecture}: {loaded_after_warm_up:?}"
        );
    }
}

/// Whether Burn's element-wise kernels write in place depends on timing, so no warm-up is sure to
/// compile the variant that a request needs.
#[test]
fn text_is_read_without_the_kernels_of_burn_that_may_write_in_place() {
    let machine = Machine::new(Mode::Count);
    for model in ["qwen3_5", "gemma4/adapter", "llama"].map(fixture) {
        machine.decide(&model, &["--device", "cuda"], &reference_request());
    }
    let mut safe: Vec<String> = device_functions()
        .into_iter()
        .map(|function| function.name)
        .collect();
    safe.extend(cuda_cpp_kernels());
    safe.extend(
        [
            "copy_kernel",
            "full_kernel",
            "select_kernel",
            "slice_kernel",
        ]
        .map(String::from),
    );
    let loaded = machine.events("loaded");
    assert!(loaded.len() > 5, "{loaded:?}");
    for kernel in loaded {
        let is_safe = safe.iter().any(|name| kernel.subject.starts_with(name));
        assert!(is_safe, "{kernel:?}");
    }
}

#[test]
fn kernels_are_cached_on_disk() {
    let machine = Machine::new(Mode::Count);
    let compilations_after_a_run = || {
        let mut command = machine.fulmen(&[
            "decide",
            "-",
            "--model",
            &fixture("llama"),
            "--device",
            "cuda",
        ]);
        result_of(
            command.env("CUDA_EMULATOR_KERNEL_CACHE", machine.scratch.path("cache")),
            &reference_request(),
        );
        machine.events("compiled").len()
    };
    let cold = compilations_after_a_run();
    assert!(cold > 3);
    assert_eq!(compilations_after_a_run(), cold);
}

/// `kernel` is the one that writes the KV cache on `device`. Its threads grow with the rows that it
/// writes, which include the cached rows that it copies.
fn check_each_key_is_copied_once(device: &str, kernel: &str) {
    let threads_for = |tokens: usize| {
        let machine = Machine::new(Mode::Count);
        machine.decide(
            &fixture("llama"),
            &["--device", device, "--context", "60000"],
            &sized_request(0, tokens, 2),
        );
        let log = machine.log();
        let launches = log.iter().filter(|event| event.is_launch_of(kernel));
        launches.map(|launch| launch.number).sum::<usize>()
    };
    let short = threads_for(8_000);
    let long = threads_for(32_000);
    println!("{kernel}: {short} threads for 8,000 tokens, and {long} for 32,000");
    assert!(short > 0);
    // If each pass copied all earlier keys, four times the tokens would take 13 times the copying.
    assert!(long < 5 * short, "{kernel}: {short} and {long} threads");
}

#[test]
fn a_long_prompt_copies_each_key_once() {
    check_each_key_is_copied_once("cuda", "prepare_heads");
    check_each_key_is_copied_once("cuda-exact", "place_kernel");
}

#[test]
fn the_31bs_long_prompts_stall_the_gpu_only_to_let_other_requests_in() {
    let machine = Machine::new(Mode::Count);
    // The large buffers are the MLP's activations and the KV cache, so the model can have few
    // layers and a small hidden size.
    let model = Published::Gemma31B.write(&machine.scratch, Storage::Bf16, |config| {
        let text = &mut config["text_config"];
        text["hidden_size"] = json!(64);
        text["num_hidden_layers"] = json!(6);
        text["layer_types"].as_array_mut().unwrap().truncate(6);
    });
    let server = machine.serve(
        &model,
        &["--text-only", "--selector", "none", "--context", "20000"],
    );
    // A stall is a driver call that makes the whole GPU wait.
    let stalls = machine.events("stalled").len();
    let response = server.ask(&sized_request(0, 18_000, 1));
    let tokens = response["usage"]["processed_input_tokens"]
        .as_u64()
        .unwrap();
    assert!(tokens > 18_000, "the record was cut to {tokens} tokens");
    server.ask(&with(
        &sized_request(1, 4000, 1),
        json!({"attention_mode": "two-way"}),
    ));
    // The host waits once for each chunk's worth of tokens. Freeing memory must not make it wait.
    let new_stalls = machine.events("stalled").split_off(stalls);
    let are_waits = new_stalls.iter().all(|it| it.subject == "cuCtxSynchronize");
    let chunk_count = [tokens as usize, 4000].map(|it| it.div_ceil(fulmen_engine::PASS_TOKENS));
    assert!(
        are_waits && new_stalls.len() <= chunk_count.iter().sum(),
        "{new_stalls:?}"
    );
    // The driver's pool is told to keep all freed memory.
    assert_eq!(machine.events("keeps")[0].number, usize::MAX);
}

#[test]
fn thorough_the_31bs_longest_prompts_fit_in_the_memory_that_was_planned() {
    for (storage, least_context) in [(Storage::Fp8, 131_072), (Storage::Bf16, 16_384)] {
        let machine = Machine::new(Mode::Count);
        let model = Published::Gemma31B.write(&machine.scratch, storage, |_| {});
        let mut command = machine.fulmen(&[
            "serve",
            "--model",
            &model,
            "--text-only",
            "--selector",
            "none",
        ]);
        // The emulated GPU has 76,293 MiB, which is 80 GB.
        let server = Server::spawn(command.env("CUDA_EMULATOR_MIB", "76293"));
        let context = server.health()["context"].as_u64().unwrap() as usize;
        assert!(context >= least_context, "{context}");
        let two_way = json!({"attention_mode": "two-way"});
        let reasoned = json!({"kwargs": {"reasoning": {"max_tokens": 3}}});
        let longest = context - 1000;
        // The first request fills the cache. The order of the rest leaves the memory pool with
        // pages of the wrong size.
        for body in [
            sized_request(0, 300, 1),
            with(&sized_request(1, 15_000, 1), two_way.clone()),
            sized_request(2, longest, 6),
            with(&sized_request(3, longest, 1), two_way),
            with(&sized_request(4, longest, 2), reasoned),
        ] {
            server.ask(&body);
        }
        println!(
            "{storage:?}: a context of {context}, and a peak of {} MiB",
            machine.events("peak").pop().unwrap().number >> 20
        );
    }
}
