//! A GPU that fails gives an error, and never a wrong answer.

use super::limits::pytorch_bf16_error;
use super::*;

const ROUTE: &str = "/v1/systemone";

#[test]
fn a_permanent_fault_ends_the_server_with_its_cause() {
    let machine = Machine::new(Mode::Execute);
    let mut server = machine.serve(&fixture("llama"), &["--device", "cuda", "--context", "400"]);
    server.ask(&sized_request(0, 10, 1));
    machine.trigger("fault", "");
    server.assert_refuses(&sized_request(1, 10, 1), 502, "CUDA_ERROR_ILLEGAL_ADDRESS");
    assert_eq!(server.process.wait().unwrap().code(), Some(1));
    // Another thread collects the log, and may not have the last line yet.
    let has_cause = || {
        server
            .log()
            .contains("error: GPU 0 has had a fault (CUDA_ERROR_ILLEGAL_ADDRESS)")
    };
    // Wait for up to 30 seconds.
    for _ in 0..600 {
        if has_cause() {
            break;
        }
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    assert!(has_cause(), "{}", server.log());
}

#[test]
fn a_permanent_fault_ends_any_other_command_with_its_cause() {
    let machine = Machine::new(Mode::Execute);
    machine.trigger("fault", "");
    let model = fixture("llama");
    let data = machine.scratch.write("rows.jsonl", learnable_rows(0..4));
    let out = machine.scratch.path("out");
    let commands: [&[&str]; 3] = [
        &["decide", &fixture("request.json")],
        &["train", "--data", &data, "--out", &out],
        &["serve", "--port", "0"],
    ];
    for arguments in commands {
        let mut command = machine.fulmen(arguments);
        assert_fails(
            command.args(["--model", &model, "--device", "cuda"]),
            &["CUDA_ERROR_ILLEGAL_ADDRESS"],
        );
    }
}

/// A launch that fails leaves its output unwritten, as a failed allocation does. This function
/// makes each kernel launch of one request fail in turn.
fn check_each_launch_failing(architecture: &str) {
    let machine = Machine::new(Mode::Execute);
    let flags = [
        "--device",
        "cuda",
        "--context",
        "400",
        "--cache-mib",
        "0",
        "--text-only",
    ];
    let server = machine.serve(&fixture(architecture), &flags);
    let body = sized_request(0, 1, 2);
    let before = machine.events("launched").len();
    let want = logits(&server.ask(&body));
    let launches = machine.events("launched").len() - before;

    let mut errors = 0;
    for earlier_launches in 0..launches {
        machine.trigger("refuse-launch", &earlier_launches.to_string());
        let (status, response) = server.send(ROUTE, Some(body.to_string().as_bytes()));
        if status == 200 {
            assert_close(
                &logits(&response),
                &want,
                1e-6,
                &format!("launch {earlier_launches}"),
            );
        } else {
            assert_eq!(status, 502, "{response}");
            let detail = response["detail"].to_string();
            assert!(detail.contains("the GPU failed"), "{response}");
            errors += 1;
        }
    }
    // A failed launch does no harm if it only computes state for a further forward pass, which this
    // request never runs. Most launches do matter.
    assert!(errors > launches / 2, "{errors} of {launches}");
    assert_close(&logits(&server.ask(&body)), &want, 1e-6, "afterwards");
}

#[test]
fn whichever_launch_fails_the_answer_is_an_error_or_right() {
    check_each_launch_failing("llama");
}

#[test]
fn thorough_whichever_launch_fails_qwen_and_gemma_give_an_error_or_the_right_answer() {
    check_each_launch_failing("qwen3_5");
    check_each_launch_failing("gemma4");
}

#[test]
fn thorough_whichever_launch_fails_training_gives_an_error_or_the_right_adapter() {
    let machine = Machine::new(Mode::Execute);
    let model = fixture("llama");
    let data = machine.scratch.write("rows.jsonl", learnable_rows(0..2));
    let out = machine.scratch.path("out");
    let train = || {
        _ = fs::remove_dir_all(&out);
        let mut command = machine.fulmen(&[
            "train", "--model", &model, "--data", &data, "--out", &out, "--json",
        ]);
        command
            .args(["--device", "cuda:0,cuda:1"])
            .env("CUDA_EMULATOR_GPUS", "2");
        finish(&mut command, "")
    };
    let loss_and_weights = |output: std::process::Output| {
        let summary: Value = serde_json::from_slice(&output.stdout).unwrap();
        (
            summary["loss"].as_f64().unwrap(),
            stored(&format!("{out}/adapter_model.safetensors")),
        )
    };
    let want = loss_and_weights(train());
    let launches = machine.events("launched").len();

    // Training has too many launches to make each of them fail in turn.
    const STRIDE: usize = 23;
    let mut errors = 0;
    for earlier_launches in (0..launches).step_by(STRIDE) {
        machine.trigger("refuse-launch", &earlier_launches.to_string());
        let output = train();
        let message = String::from_utf8_lossy(&output.stderr).into_owned();
        if output.status.success() {
            assert!(
                loss_and_weights(output) == want,
                "launch {earlier_launches} of {launches}"
            );
        } else {
            assert_eq!(output.status.code(), Some(1), "{message}");
            assert!(message.contains("the GPU failed"), "{message}");
            errors += 1;
        }
    }
    assert!(errors > launches / STRIDE / 2, "{errors} of {launches}");
}

#[test]
fn a_server_outlives_a_full_gpu() {
    for flags in [
        &["--device", "cuda"][..],
        &["--device", "cuda:0,cuda:1", "--spread"],
    ] {
        let machine = Machine::new(Mode::Count);
        let mut command =
            machine.fulmen(&["serve", "--model", &fixture("llama"), "--context", "60000"]);
        // The memory that is reserved for a cache would be enough for the prompt.
        command.args(["--cache-mib", "0"]);
        let server = Server::spawn(command.args(flags).env("CUDA_EMULATOR_GPUS", "2"));
        let huge = sized_request(0, 30_000, 1);
        let full = machine.trigger("full", "");
        server.assert_refuses(&huge, 502, "the GPU ran out of memory");
        fs::remove_file(full).unwrap();
        server.ask(&huge);
    }
}

#[test]
fn a_matmul_that_cublaslt_declines_falls_back_with_a_notice() {
    let machine = Machine::new(Mode::Execute);
    let arguments = [
        "decide",
        "-",
        "--model",
        &fixture("llama"),
        "--device",
        "cuda",
    ];
    let (want, notices) = result_of(&mut machine.fulmen(&arguments), &reference_request());
    assert!(!notices.contains("declined"), "{notices}");

    machine.trigger("decline-matmul", "");
    let products = machine.events("multiplied").len();
    let (got, notices) = result_of(&mut machine.fulmen(&arguments), &reference_request());
    assert_eq!(notices.matches("was declined").count(), 1, "{notices}");
    assert_eq!(machine.events("multiplied").len(), products);
    // Sums in another order can round an activation to the next `bf16`.
    let limit = pytorch_bf16_error("llama", "causal");
    assert_close(&logits(&got), &logits(&want), limit, "declined");
}
