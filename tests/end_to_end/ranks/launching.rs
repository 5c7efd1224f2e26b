//! Starts ranks with `mpirun`, on this machine and over its loopback only.

use std::process::Command;

use crate::support::*;

/// The options of `mpirun` that let any number of ranks run on a small machine, also as root.
pub const MPIRUN_OPTIONS: [&str; 10] = [
    "--allow-run-as-root",
    "--oversubscribe",
    "--bind-to",
    "none",
    "--mca",
    "btl",
    "self,vader",
    "--mca",
    "oob_tcp_if_include",
    "lo",
];

/// A command that runs `fulmen` as `count` ranks. One rank is a plain process.
pub fn on_ranks(count: usize, arguments: &[&str]) -> Command {
    if count == 1 {
        return fulmen(arguments);
    }
    let mut command = offline("mpirun");
    command
        .args(MPIRUN_OPTIONS)
        .args(["-n", &count.to_string()]);
    command.arg(env!("CARGO_BIN_EXE_fulmen")).args(arguments);
    command
}

/// A command that runs two ranks with `arguments`, and gives each its further flags.
pub fn on_two_ranks(arguments: &[&str], first: &[&str], second: &[&str]) -> Command {
    let mut command = offline("mpirun");
    command.args(MPIRUN_OPTIONS);
    let program = ["-n", "1", env!("CARGO_BIN_EXE_fulmen")];
    command.args(program).args(arguments).args(first).arg(":");
    command.args(program).args(arguments).args(second);
    command
}

/// Asserts that two trainings wrote the same weights, but for rounding.
#[track_caller]
pub fn assert_same_training(folder: &str, expected_folder: &str) {
    let weights = trained_weights(folder);
    let expected = trained_weights(expected_folder);
    assert!(!expected.is_empty() && weights.len() == expected.len());
    let gap = largest_gap(&weights, &expected);
    assert!(gap <= 1e-4, "{folder} is off by {gap}");
}
