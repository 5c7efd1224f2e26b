//! The `cuda` build, on the emulator in `tests/cuda_emulator`. See `docs/cuda-emulator.md`.

mod answers;
mod counts;
mod failures;
mod gradients;
mod installations;
mod limits;
mod machine_code;
mod memory;
mod published;
#[cfg(feature = "mpi")]
mod ranks;
mod resources;
mod towers;
mod training;
mod weight_formats;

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
    /// Further environment variables for each command.
    variables: Vec<(&'static str, String)>,
}

/// A line of the emulator's log.
#[derive(Debug)]
struct Event {
    /// What happened, such as `launched`.
    kind: String,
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
            variables: Vec::new(),
        }
    }

    /// A machine that runs kernels, on which each buffer of the fused kernels is an allocation of
    /// its own. The emulator then catches any access past a buffer's end.
    fn checking_bounds() -> Self {
        Self::new(Mode::Execute).with_variable("FULMEN_NO_MEMORY_CACHING", "1")
    }

    fn with_variable(mut self, name: &'static str, value: &str) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    fn fulmen(&self, arguments: &[&str]) -> Command {
        self.program(env!("CARGO_BIN_EXE_fulmen"), arguments)
    }

    fn program(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = offline(&repository("tests/cuda_emulator/run.sh"));
        command.arg(program).args(arguments);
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
        command.envs(self.variables.clone());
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

    /// All events so far, in their order.
    fn log(&self) -> Vec<Event> {
        let log = fs::read_to_string(self.scratch.path("log")).unwrap_or_default();
        let mut events = Vec::new();
        for line in log.lines() {
            if let [kind, subject, number] = line.split(' ').collect::<Vec<_>>()[..] {
                events.push(Event {
                    kind: kind.into(),
                    subject: subject.into(),
                    number: number.parse().unwrap(),
                });
            }
        }
        events
    }

    /// The events of one kind so far, such as `launched` (a kernel), `multiplied` (a cuBLASLt
    /// matmul), `read` (a copy from the GPU) or `reduced` (an NCCL all-reduce).
    fn events(&self, kind: &str) -> Vec<Event> {
        let mut events = self.log();
        events.retain(|event| event.kind == kind);
        events
    }

    /// The events that `work` causes.
    fn events_during(&self, work: impl FnOnce()) -> Vec<Event> {
        let earlier = self.log().len();
        work();
        self.log().split_off(earlier)
    }

    #[track_caller]
    fn assert_launched(&self, kernel: &str) {
        let is_launched = self.log().iter().any(|event| event.is_launch_of(kernel));
        assert!(is_launched, "{kernel} was not launched");
    }
}

impl Event {
    /// Whether this is a launch of `kernel`. CubeCL appends types and a hash to a kernel's name.
    fn is_launch_of(&self, kernel: &str) -> bool {
        self.kind == "launched" && self.subject.starts_with(kernel)
    }

    fn is_fp8_product(&self) -> bool {
        self.kind == "multiplied" && self.subject == "TN-fp8"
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

/// The response to `body` on `cpu-exact`, which other tests compare with transformers.
#[track_caller]
fn decide_on_the_cpu(model: &str, flags: &[&str], body: &impl ToString) -> Value {
    let mut command = fulmen(&["decide", "-", "--model", model, "--device", "cpu-exact"]);
    let (response, _) = result_of(command.args(flags), &body.to_string());
    response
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
