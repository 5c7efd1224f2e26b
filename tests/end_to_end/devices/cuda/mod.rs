//! The `cuda` build, on the emulator in `tests/cuda_emulator`. See `docs/cuda-emulator.md`.

mod answers;
mod failures;
mod installations;
mod memory;
mod resources;
mod towers;
mod training;

use std::fs;
use std::process::Command;

use super::*;

/// What the emulator does with kernels.
#[derive(Clone, Copy)]
enum Mode {
    /// The emulator compiles the kernels for the host, and runs them.
    Execute,
    /// The emulator only checks and logs the launches. Every copy from the GPU gives zeros.
    Count,
    /// Like `Count`, but a real NVRTC (CUDA's run-time compiler) compiles the kernels first.
    Compile,
}

/// A machine with emulated GPUs, and the log of what was done on them.
struct Machine {
    mode: Mode,
    scratch: Scratch,
}

/// A line of the emulator's log.
#[derive(Debug)]
struct Event {
    /// What the event is about, such as a kernel's name.
    subject: String,
    /// A quantity that depends on the kind of event, such as a launch's threads.
    number: usize,
}

impl Machine {
    fn new(mode: Mode) -> Self {
        Self {
            mode,
            scratch: Scratch::new(),
        }
    }

    fn fulmen(&self, arguments: &[&str]) -> Command {
        let mut command = offline(&repository("tests/cuda_emulator/run.sh"));
        command.arg(env!("CARGO_BIN_EXE_fulmen")).args(arguments);
        let mode = match self.mode {
            Mode::Execute => "execute",
            Mode::Count => "count",
            Mode::Compile => "compile",
        };
        command.env("CUDA_EMULATOR_MODE", mode);
        command.env("CUDA_EMULATOR_LOG", self.scratch.path("log"));
        command.env("CUDA_EMULATOR_TRIGGERS", self.scratch.path("triggers"));
        if matches!(self.mode, Mode::Compile) {
            // With the usual cache, only the first test run would compile anything.
            command.env("CUDA_EMULATOR_KERNEL_CACHE", self.scratch.path("cache"));
        }
        command
    }

    /// The response to `body`. `flags` name the device.
    #[track_caller]
    fn decide(&self, model: &str, flags: &[&str], body: &impl ToString) -> Value {
        let mut command = self.fulmen(&["decide", "-", "--model", model]);
        let (response, _) = result_of(command.args(flags), &body.to_string());
        response
    }

    fn serve(&self, model: &str, flags: &[&str]) -> Server {
        Server::spawn(self.fulmen(&["serve", "--model", model]).args(flags))
    }

    /// Turns on one of the emulator's failures. Removing the returned file turns it off.
    fn trigger(&self, name: &str, content: &str) -> String {
        self.scratch.write(&format!("triggers/{name}"), content)
    }

    /// The events of one kind so far, such as `launched` (a kernel), `multiplied` (a cuBLASLt
    /// matmul), `read` (a copy from the GPU) or `reduced` (an NCCL all-reduce).
    fn events(&self, kind: &str) -> Vec<Event> {
        let log = fs::read_to_string(self.scratch.path("log")).unwrap_or_default();
        let mut events = Vec::new();
        for line in log.lines() {
            if let [found, subject, number] = line.split(' ').collect::<Vec<_>>()[..]
                && found == kind
            {
                events.push(Event {
                    subject: subject.into(),
                    number: number.parse().unwrap(),
                });
            }
        }
        events
    }
}

/// Fails the test if the emulator refused any call. A refusal need not change an answer, as a
/// slower kernel may take over, so a refusal could otherwise go unnoticed.
impl Drop for Machine {
    fn drop(&mut self) {
        let refused = self.events("refused");
        assert!(
            refused.is_empty() || std::thread::panicking(),
            "the emulator refused {refused:?}"
        );
    }
}

/// The request that `reference.json` has transformers' logits for.
fn reference_request() -> String {
    request_with(r#""debug": true"#)
}

#[test]
fn the_emulator_catches_each_fault_that_it_promises_to() {
    let build_and_run = r#"
        make --silent --directory="$0" BUILD="$CUDA_EMULATOR_BUILD" \
            "$CUDA_EMULATOR_BUILD/self_test" &&
        "$CUDA_EMULATOR_BUILD/self_test""#;
    let mut command = offline(&repository("tests/cuda_emulator/run.sh"));
    command.args([
        "bash",
        "-c",
        build_and_run,
        &repository("tests/cuda_emulator"),
    ]);
    let output = finish(command.env("CUDA_EMULATOR_GPUS", "8"), "");
    let printed = String::from_utf8_lossy(&output.stdout);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{printed}{errors}");
    assert!(printed.contains("ok: NCCL"), "{printed}{errors}");
}
