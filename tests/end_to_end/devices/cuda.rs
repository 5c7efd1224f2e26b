//! The CUDA runtime with the real NVRTC, on a stand-in for the driver. Kernels are compiled, and never run.
//!
//! Run `tests/install_nvrtc.sh target/nvrtc` first.

use std::fs;
use std::process::Command;

use fulmen_models::FolderConfig;

use super::*;

/// A machine with GPUs, and an empty cache of kernels.
struct Machine(Scratch);

impl Machine {
    fn new() -> Self {
        let (scratch, source) = (Scratch::new(), repository("tests/end_to_end/devices/driver.c"));
        let flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-o", &scratch.path("libcuda.so"), &source];
        assert!(Command::new("cc").args(flags).status().unwrap().success());
        fs::copy(scratch.path("libcuda.so"), scratch.path("libnccl.so")).unwrap();
        Self(scratch)
    }

    fn fulmen(&self, arguments: &[&str]) -> Command {
        let (toolkit, mut command) = (repository("target/nvrtc"), fulmen(arguments));
        command
            .env("CUDA_PATH", &toolkit)
            .env("LD_LIBRARY_PATH", format!("{}:{toolkit}/lib", self.0.path("")));
        let files = [("STAND_IN_LOG", "log"), ("STAND_IN_FULL", "full"), ("FULMEN_KERNEL_CACHE", "cache")];
        command.envs(files.map(|(variable, name)| (variable, self.0.path(name))));
        command
    }

    /// The subjects of the events of one kind so far.
    fn events(&self, kind: &str) -> Vec<String> {
        let log = fs::read_to_string(self.0.path("log")).unwrap_or_default();
        log.lines().filter_map(|line| line.strip_prefix(kind)?.split(' ').nth(1)).map(String::from).collect()
    }
}

/// The name of each `#[cube(launch)]` function under `folder`.
fn kernels_in(folder: &std::path::Path) -> Vec<String> {
    let in_entry = |entry: std::io::Result<fs::DirEntry>| match entry.unwrap().path() {
        path if path.is_dir() => kernels_in(&path),
        path => {
            let name =
                |after: &str| after.split_once("fn ").unwrap().1.split(['(', '<']).next().unwrap().to_owned();
            fs::read_to_string(path).unwrap().split("#[cube(launch)]").skip(1).map(name).collect()
        }
    };
    fs::read_dir(folder).unwrap().flat_map(in_entry).collect()
}

fn check_compiles(architecture: &str) {
    let machine = Machine::new();
    // Zeros are wrong answers, but a kernel that did not compile would end it before any report.
    let output = finish(
        machine.fulmen(&["doctor", "--device", "cuda", "--json"]).env("STAND_IN_SM", architecture),
        "",
    );
    let (report, errors) =
        (serde_json::from_slice::<Value>(&output.stdout), String::from_utf8(output.stderr).unwrap());
    assert!(errors.contains("is wrong for") && report.unwrap()["comparisons"][5].is_object(), "{errors}");
    let (loaded, ours) =
        (machine.events("loaded"), kernels_in(repository("crates/fulmen-kernels/src/gpu").as_ref()));
    assert!(ours.len() > 10 && machine.events("refused").is_empty());
    for name in ours.iter().map(String::as_str).chain(["matmul_entry"]) {
        assert!(loaded.iter().any(|loaded| loaded.starts_with(name)), "{name} was not compiled");
    }
}

#[test]
fn every_kernel_compiles_for_sm_90() {
    check_compiles("90");
}

#[test]
fn thorough_every_kernel_compiles_for_sm_80_and_sm_120() {
    ["80", "120"].into_iter().for_each(check_compiles);
}

#[test]
fn a_warm_server_compiles_nothing_reads_back_once_and_outlives_a_full_gpu() {
    let machine = Machine::new();
    for architecture in ["qwen3_5", "gemma4"] {
        let server = Server::spawn(&mut machine.fulmen(&[
            "serve",
            "--model",
            &fixture(architecture),
            "--context",
            "60000",
        ]));
        assert_eq!(server.health()["kernels"], "cubecl-bf16");
        let (loaded, reads) = (machine.events("loaded").len(), machine.events("read").len());
        let sizes = [(0, 1), (7, 6), (33, 2), (100, 1), (301, 6), (555, 17), (1100, 3)];
        sizes
            .iter()
            .enumerate()
            .for_each(|(seed, &(tokens, questions))| _ = server.ask(&asking(seed, tokens, questions)));
        assert_eq!(machine.events("read").len() - reads, sizes.len());
        for body in [
            asking(4, 301, 7),
            asking(8, 5000, 2),
            with(&asking(9, 2500, 2), json!({"attention_mode": "two-way"})),
        ] {
            server.ask(&body);
        }
        assert_eq!(machine.events("loaded")[loaded..], [""; 0], "{architecture}");

        let (full, huge) = (machine.0.write("full", ""), asking(10, 30_000, 1));
        server.assert_refuses(&huge, 502, "the GPU ran out of memory");
        fs::remove_file(full).unwrap();
        server.ask(&huge);
    }
}

/// Whether those write in place depends on timing, so no warm-up is sure to compile the variant that a request needs.
#[test]
fn text_is_read_without_the_kernels_of_burn_that_may_write_in_place() {
    let (machine, request) = (Machine::new(), fixture("request.json"));
    for model in ["qwen3_5", "gemma4/adapter", "llama"].map(fixture) {
        result_of(
            &mut machine.fulmen(&["decide", &request, "--model", &model, "--device", "cuda-exact"]),
            "",
        );
    }
    let (loaded, ours) =
        (machine.events("loaded"), kernels_in(repository("crates/fulmen-kernels/src/gpu").as_ref()));
    let only_write_anew = ["copy_kernel", "full_kernel", "select_kernel", "slice_kernel"];
    let safe = Vec::from_iter(ours.iter().map(String::as_str).chain(only_write_anew));
    let others = Vec::from_iter(loaded.iter().filter(|name| !safe.iter().any(|safe| name.starts_with(safe))));
    assert!(loaded.len() > 10 && others.is_empty(), "{others:?}");
}

#[test]
fn a_spread_model_outlives_a_full_gpu_and_never_waits_for_nccl() {
    let (machine, model) = (Machine::new(), fixture("llama"));
    let mut command = machine.fulmen(&["serve", "--model", &model, "--spread", "--context", "60000"]);
    let server =
        Server::spawn(command.args(["--device", "cuda-exact:0,cuda-exact:1"]).env("STAND_IN_GPUS", "2"));
    let (full, huge) = (machine.0.write("full", ""), asking(0, 30_000, 1));
    server.assert_refuses(&huge, 502, "the GPU ran out of memory");
    fs::remove_file(full).unwrap();
    server.ask(&huge);
    assert!(machine.events("sent").is_empty());
}

/// The 31B's text model, with weights that are all zero and take no room on disk.
fn hollow_31b(scratch: &Scratch, is_fp8: bool) -> String {
    let folder = scratch.copy("gemma4", ".");
    let config = FolderConfig::open(planning::config_of_the_31b(scratch).as_ref()).unwrap();
    let (mut header, mut end) = (json!({}), 0);
    let mut add = |name: String, dtype: &str, bytes: usize, shape: &[usize]| {
        let start = end;
        end += bytes * shape.iter().product::<usize>();
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]});
    };
    for spec in config.model.plan() {
        let name = spec.full_name("model.language_model.");
        if is_fp8 && spec.is_matrix() && spec.layer().is_some() {
            add(format!("{name}_scale"), "BF16", 2, &[spec.shape[0], 1]);
            add(name, "F8_E4M3", 1, &spec.shape);
        } else {
            add(name, "BF16", 2, &spec.shape);
        }
    }
    let header = header.to_string() + &" ".repeat(header.to_string().len().wrapping_neg() % 8);
    let start = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    let file = fs::File::options().write(true).open(scratch.write("model.safetensors", &start));
    file.unwrap().set_len((start.len() + end) as u64).unwrap();
    folder
}

#[test]
fn thorough_the_31bs_longest_prompts_fit_in_the_memory_that_was_planned() {
    let machine = Machine::new();
    for (is_fp8, least_context) in [(true, 81_920), (false, 16_384)] {
        let scratch = Scratch::new();
        let mut command = machine.fulmen(&["serve", "--model", &hollow_31b(&scratch, is_fp8), "--text-only"]);
        let server = Server::spawn(command.args(["--selector", "none"]).env("STAND_IN_MIB", "76293"));
        let context = server.health()["context"].as_u64().unwrap() as usize;
        assert!(context >= least_context, "{context}");
        let (two_way, reasoned) =
            (json!({"attention_mode": "two-way"}), json!({"kwargs": {"reasoning": {"max_tokens": 3}}}));
        let longest = context - 1000;
        // The first fills the cache, and the order leaves the pool with pages of the wrong size.
        let bodies = [
            asking(0, 300, 1),
            with(&asking(1, 15_000, 1), two_way.clone()),
            asking(2, longest, 6),
            with(&asking(3, longest, 1), two_way),
            with(&asking(4, longest, 2), reasoned),
        ];
        bodies.iter().for_each(|body| _ = server.ask(body));
    }
}

#[test]
fn kernels_are_cached_on_disk() {
    let (machine, arguments) = (
        Machine::new(),
        ["decide", &fixture("request.json"), "--model", &fixture("llama"), "--device", "cuda"],
    );
    result_of(&mut machine.fulmen(&arguments), "");
    // With empty headers, nothing could be compiled again.
    ["cuda_runtime.h", "cuda_bf16.h", "crt/mma.h", "cuda/barrier"]
        .iter()
        .for_each(|name| _ = machine.0.write(&format!("include/{name}"), "#error"));
    result_of(machine.fulmen(&arguments).env("CUDA_PATH", machine.0.path("")), "");
    fs::remove_dir_all(machine.0.path("cache")).unwrap();
    assert_fails(machine.fulmen(&arguments).env("CUDA_PATH", machine.0.path("")), &["the GPU failed"]);
}

#[test]
fn two_gpus_sum_their_gradients_through_nccl_once_a_step() {
    let machine = Machine::new();
    let (data, out) = (machine.0.write("rows.jsonl", learnable_rows(0..16)), machine.0.path("out"));
    let arguments = [
        "train",
        "--model",
        &fixture("llama"),
        "--data",
        &data,
        "--out",
        &out,
        "--batch",
        "8",
        "--device",
        "cuda-exact:0,cuda-exact:1",
    ];
    assert_eq!(result_of(machine.fulmen(&arguments).env("STAND_IN_GPUS", "2"), "").0["steps"], 2);
    assert_eq!(machine.events("reduced").len(), 2 * 2);
}

#[test]
fn what_is_missing_is_named_with_its_fix_and_the_default_is_then_the_cpu() {
    let (machine, model, request) = (Machine::new(), fixture("llama"), fixture("request.json"));
    let faults = [
        ("STAND_IN_GPUS", "0".into(), "nvidia-smi"),
        ("STAND_IN_VERSION", "11080".into(), "install one for 12.8"),
        ("STAND_IN_VERSION", "12020".into(), "cannot load what NVRTC"),
        ("CUDA_PATH", machine.0.path(""), "set CUDA_PATH"),
    ];
    for (variable, value, fix) in faults {
        let arguments = ["decide", &request, "--model", &model];
        assert_fails(machine.fulmen(&arguments).args(["--device", "cuda"]).env(variable, &value), &[fix]);
        assert_fails(machine.fulmen(&["doctor", "--device", "cuda"]).env(variable, &value), &[fix]);
        let notices = result_of(machine.fulmen(&arguments).env(variable, &value), "").1;
        assert!(notices.contains("running on the CPU") && notices.contains(fix), "{notices}");
    }
}
