//! Finding CUDA, and compiling with the real NVRTC.
//!
//! Run `tests/install_nvrtc.sh target/nvrtc` first.
//!
//! NVRTC is CUDA's run-time compiler. A GPU architecture such as `90` means `sm_90`. Driver
//! versions are written as CUDA reports them: 12080 is CUDA 12.8, and 13000 is 13.0.

use super::*;
use crate::devices::kernel_sources::{cuda_cpp_kernels, device_functions};

/// The folder that pip has put the wheels of this major version of CUDA into.
pub fn site_packages(major: u32) -> String {
    let folder = repository(&format!("target/nvrtc/{major}"));
    assert!(
        fs::exists(&folder).unwrap(),
        "run tests/install_nvrtc.sh target/nvrtc"
    );
    folder
}

/// What `doctor` has found for one requirement.
fn found<'a>(report: &'a Value, name: &str) -> &'a str {
    let all = report["machine"].as_array().unwrap();
    all.iter()
        .find(|requirement| requirement["name"] == name)
        .unwrap()["found"]
        .as_str()
        .unwrap()
}

/// Has `doctor` compile all kernels of `device` with the NVRTC of this major version of CUDA.
fn compile_through_doctor(machine: &Machine, device: &str, major: u32) {
    let mut command = machine.fulmen(&["doctor", "--device", device, "--json"]);
    command.env("CUDA_PATH", wheels(major));
    let output = finish(&mut command, "");

    // No kernel runs, so `doctor` reports wrong answers. A kernel that did not compile would
    // instead end `doctor` before any report.
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(errors.contains("is wrong for"), "{errors}");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    // `doctor` compares two tiny models of each architecture, and must have reached the last.
    let last_model = 2 * fulmen_models::Architecture::ALL.len() - 1;
    assert!(report["comparisons"][last_model].is_object(), "{report}");
    let nvrtc_version = found(&report, "NVRTC");
    assert!(
        nvrtc_version.starts_with(&major.to_string()),
        "{nvrtc_version}"
    );
}

fn check_compiles(major: u32, architecture: &str) {
    let machine = Machine::new(Mode::Compile)
        .with_variable("CUDA_EMULATOR_DRIVER", "13000")
        .with_variable("CUDA_EMULATOR_SM", architecture);
    // The fallback matmul kernels are compiled only when cuBLASLt declines.
    machine.trigger("decline-matmul", "");
    for device in limits::DEVICES {
        compile_through_doctor(&machine, device, major);
    }

    let mut loaded: Vec<String> = machine
        .events("loaded")
        .into_iter()
        .map(|event| event.subject)
        .collect();
    loaded.sort();
    loaded.dedup();
    for kernel in device_functions()
        .into_iter()
        .filter(|function| function.is_kernel())
    {
        let is_loaded = loaded.iter().any(|name| name.starts_with(&kernel.name));
        assert!(is_loaded, "{} was not compiled", kernel.name);
    }
    for kernel in cuda_cpp_kernels() {
        assert!(loaded.contains(&kernel), "{kernel} was not compiled");
    }
    println!(
        "NVRTC {major} compiled {} kernels for sm_{architecture}",
        loaded.len()
    );
}

#[test]
fn every_kernel_compiles_for_sm_90() {
    check_compiles(13, "90");
}

#[test]
fn thorough_every_kernel_compiles_for_each_card_with_cuda_12() {
    for architecture in ["80", "89", "90", "120"] {
        check_compiles(12, architecture);
    }
}

#[test]
fn thorough_every_kernel_compiles_for_each_card_with_cuda_13() {
    for architecture in ["80", "89", "120"] {
        check_compiles(13, architecture);
    }
}

/// Answers a request with the real NVRTC, and returns the version that compiled its kernels.
#[track_caller]
fn nvrtc_in_use(driver: &str, variable: &str, value: &str) -> String {
    let machine = Machine::new(Mode::Compile);
    let mut command = machine.fulmen(&[
        "decide",
        "-",
        "--model",
        &fixture("llama"),
        "--device",
        "cuda",
    ]);
    command
        .env_remove("CUDA_PATH")
        .env_remove(WHEELS_VARIABLE)
        .env(variable, value)
        .env("CUDA_EMULATOR_DRIVER", driver);
    result_of(&mut command, &sized_request(0, 1, 1).to_string());
    // The kernel cache is named after the version of NVRTC.
    let mut entries = fs::read_dir(machine.scratch.path("cache")).unwrap();
    let cache = entries.next().unwrap().unwrap().path();
    let name = cache.file_stem().unwrap().to_str().unwrap();
    name.trim_start_matches("fulmen-nvrtc-").into()
}

#[test]
fn the_newest_wheels_that_suit_the_driver_are_found_through_python() {
    assert!(
        !fs::exists("/usr/local/cuda").unwrap(),
        "this machine's toolkit would be preferred to the wheels"
    );
    let both = format!("{}:{}", site_packages(13), site_packages(12));
    assert_eq!(nvrtc_in_use("13000", "PYTHONPATH", &both), "13-0");
    assert_eq!(nvrtc_in_use("12080", "PYTHONPATH", &both), "12-8");
}

/// Names the `nvidia` folders of wheels. Fulmen's Python package sets it.
const WHEELS_VARIABLE: &str = "FULMEN_NVIDIA_WHEELS";

fn wheels(major: u32) -> String {
    format!("{}/nvidia", site_packages(major))
}

#[test]
fn the_first_listed_wheels_that_suit_the_driver_are_used() {
    let both = format!("{}:{}", wheels(13), wheels(12));
    assert_eq!(nvrtc_in_use("13000", WHEELS_VARIABLE, &both), "13-0");
    assert_eq!(nvrtc_in_use("12080", WHEELS_VARIABLE, &both), "12-8");
}

/// The report of `doctor --device cuda` outside the emulator, where it can open no GPU.
#[track_caller]
fn report_without_a_gpu(variables: &[(&str, &str)]) -> Value {
    let mut command = fulmen(&["doctor", "--device", "cuda", "--json"]);
    command
        .env_remove("CUDA_PATH")
        .env_remove(WHEELS_VARIABLE)
        .env("CUDA_VISIBLE_DEVICES", "")
        .envs(variables.iter().copied());
    let output = finish(&mut command, "");
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    let mut printed = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    printed.next().unwrap().unwrap()
}

#[test]
fn doctor_reports_the_wheels_on_a_machine_without_a_driver() {
    for (major, package, version) in [(12, "cuda_runtime", "12.8"), (13, "cu13", "13.0")] {
        let root = format!("{}/{package}", wheels(major));
        for (variable, value) in [
            (WHEELS_VARIABLE, wheels(major)),
            ("PYTHONPATH", site_packages(major)),
            // This is what a process inherits from a Python process that has opened a GPU.
            ("CUDA_PATH", root.clone()),
        ] {
            let report = report_without_a_gpu(&[(variable, &value)]);
            assert_eq!(found(&report, "NVRTC"), version, "{variable}");
            let headers = fs::canonicalize(found(&report, "headers")).unwrap();
            assert_eq!(
                headers,
                fs::canonicalize(format!("{root}/include")).unwrap()
            );
        }
    }
}

#[test]
fn cuda_path_wins_over_the_listed_wheels() {
    let report =
        report_without_a_gpu(&[("CUDA_PATH", &wheels(12)), (WHEELS_VARIABLE, &wheels(13))]);
    assert_eq!(found(&report, "NVRTC"), "12.8");
}

#[test]
fn headers_are_never_used_with_an_nvrtc_of_another_version() {
    let scratch = Scratch::new();
    scratch.write("nvidia/cuda_runtime/include/cuda_bf16.h", "");
    scratch.write(
        "nvidia/cuda_runtime/include/cuda_runtime_api.h",
        "#define CUDART_VERSION  12040\n",
    );
    let nvrtc_12 = format!("{}/cuda_nvrtc", wheels(12));
    std::os::unix::fs::symlink(&nvrtc_12, scratch.path("nvidia/cuda_nvrtc")).unwrap();
    let mixed = scratch.path("nvidia");

    let report = report_without_a_gpu(&[("CUDA_PATH", &mixed)]).to_string();
    assert!(
        report.contains("are of CUDA 12.4, but NVRTC is 12.8"),
        "{report}"
    );
    let mixed_first = format!("{mixed}:{}", wheels(13));
    let report = report_without_a_gpu(&[(WHEELS_VARIABLE, &mixed_first)]);
    assert_eq!(found(&report, "NVRTC"), "13.0");
}

#[test]
fn an_nvrtc_on_the_library_path_is_used_only_with_its_own_headers() {
    let scratch = Scratch::new();
    let nvrtc_12 = format!("{}/cuda_nvrtc/lib/libnvrtc.so.12", wheels(12));
    std::os::unix::fs::symlink(nvrtc_12, scratch.path("libnvrtc.so")).unwrap();
    let library_path = scratch.path("");
    let report_with = |listed: &str| {
        report_without_a_gpu(&[
            ("LD_LIBRARY_PATH", &library_path),
            (WHEELS_VARIABLE, listed),
        ])
    };

    let report = report_with(&wheels(13)).to_string();
    assert!(report.contains("hides NVRTC 13.0"), "{report}");
    let report = report_with(&format!("{}:{}", wheels(13), wheels(12)));
    assert_eq!(found(&report, "NVRTC"), "12.8");
    assert!(found(&report, "headers").ends_with("cuda_runtime/include"));
}

#[test]
fn a_toolkit_of_either_version_is_found_through_cuda_path_alone() {
    for (major, headers, libraries, version) in [
        (12, "cuda_runtime", "cuda_nvrtc", "12-8"),
        (13, "cu13", "cu13", "13-0"),
    ] {
        let toolkit = Scratch::new();
        let wheels = wheels(major);
        std::os::unix::fs::symlink(
            format!("{wheels}/{headers}/include"),
            toolkit.path("include"),
        )
        .unwrap();
        std::os::unix::fs::symlink(format!("{wheels}/{libraries}/lib"), toolkit.path("lib64"))
            .unwrap();
        assert_eq!(
            nvrtc_in_use("13000", "CUDA_PATH", &toolkit.path("")),
            version
        );
    }
}

#[test]
fn what_is_missing_is_named_with_its_fix_and_the_default_is_then_the_cpu() {
    let machine = Machine::new(Mode::Compile);
    let headers_alone = machine.scratch.path("headers");
    machine.scratch.write("headers/include/cuda_bf16.h", "");
    let libraries_alone = format!("{}/nvidia/cuda_nvrtc", site_packages(12));
    let faults = [
        ("CUDA_EMULATOR_GPUS", "0", "nvidia-smi"),
        (
            "CUDA_EMULATOR_DRIVER",
            "11080",
            "install one for CUDA 12 or 13",
        ),
        (
            "CUDA_EMULATOR_DRIVER",
            "12020",
            "pip install 'cuda-toolkit[cublas,cudart,nvrtc]<=12.2.99'",
        ),
        (
            "CUDA_PATH",
            &headers_alone,
            "libnvrtc.so of CUDA 12 or 13 was not found",
        ),
        ("CUDA_PATH", &libraries_alone, "cuda_bf16.h is not in"),
    ];
    for (variable, value, fix) in faults {
        let command = |arguments: &[&str]| {
            let mut command = machine.fulmen(arguments);
            command.env("CUDA_PATH", wheels(12)).env(variable, value);
            command
        };
        let decide = [
            "decide",
            &fixture("request.json"),
            "--model",
            &fixture("llama"),
        ];
        assert_fails(command(&decide).args(["--device", "cuda"]), &[fix]);
        assert_fails(&mut command(&["doctor", "--device", "cuda"]), &[fix]);
        let (_, notices) = result_of(&mut command(&decide), "");
        assert!(notices.contains("running on the CPU"), "{notices}");
        assert!(notices.contains(fix), "{notices}");
    }
}

#[test]
fn an_nvrtc_that_is_too_old_for_the_card_is_refused_with_the_fix() {
    let model = fixture("llama");
    let request = fixture("request.json");
    for (architecture, nvrtc, needed) in [("89", "12000", "12.2"), ("120", "12060", "12.8")] {
        let machine = Machine::new(Mode::Count)
            .with_variable("CUDA_EMULATOR_SM", architecture)
            .with_variable("CUDA_EMULATOR_NVRTC", nvrtc);
        let mut command =
            machine.fulmen(&["decide", &request, "--model", &model, "--device", "cuda"]);
        assert_fails(
            &mut command,
            &[&format!("needs {needed} or later"), "pip install"],
        );
    }
}
