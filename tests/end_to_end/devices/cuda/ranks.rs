//! Ranks with an emulated GPU each, which sum their gradients through NCCL.

use super::*;
use crate::ranks::launching::{MPIRUN_OPTIONS, assert_same_training};

/// The command that trains for two steps on `count` ranks, on a machine with `gpu_count` GPUs.
fn train(machine: &Machine, count: usize, gpu_count: usize, out: &str) -> Command {
    let data = machine.scratch.write("rows.jsonl", learnable_rows(0..5));
    let mut command = machine.program("mpirun", &MPIRUN_OPTIONS);
    command.args(["-n", &count.to_string(), env!("CARGO_BIN_EXE_fulmen")]);
    command.args(["train", "--model", &fixture("llama"), "--data", &data]);
    // The second step has one row, so the second rank adds only zeros to it.
    command.args(["--batch", "4", "--out", &machine.scratch.path(out)]);
    command.env("CUDA_EMULATOR_GPUS", gpu_count.to_string());
    command
}

#[test]
fn each_rank_takes_its_own_gpu_and_gradients_go_through_nccl() {
    let machine = Machine::new(Mode::Execute);
    result_of(train(&machine, 1, 2, "cpu").args(["--device", "cpu"]), "");
    result_of(
        train(&machine, 2, 2, "gpus").args(["--device", "cuda-exact"]),
        "",
    );

    let folder = machine.scratch.path("gpus");
    assert_same_training(&folder, &machine.scratch.path("cpu"));
    let summed: usize = machine.events("reduced").iter().map(|sum| sum.number).sum();
    assert_eq!(
        summed,
        2 * 2 * trained_weights(&folder).len(),
        "each of two ranks passes each gradient to NCCL in each of two steps"
    );
}

#[test]
fn more_ranks_than_gpus_are_refused() {
    let machine = Machine::new(Mode::Count);
    let causes = ["rank 0 on", "rank 2 on", "would share a GPU"];
    assert_fails(&mut train(&machine, 3, 2, "out"), &causes);
}
