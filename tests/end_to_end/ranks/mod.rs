//! Commands as one of several ranks. The tests of the `mpi` feature need Open MPI's `mpirun`.

#[cfg(feature = "mpi")]
mod failures;
#[cfg(feature = "mpi")]
pub mod launching;
#[cfg(feature = "mpi")]
mod same_results;

use crate::support::*;

/// The command `name` on the tiny Llama, as Slurm would start it as one of two tasks.
fn as_task_of_slurm(name: &str, scratch: &Scratch) -> std::process::Command {
    let data = scratch.write("rows.jsonl", learnable_rows(0..4));
    let mut command = fulmen(&[name, "--model", &fixture("llama"), "--data", &data]);
    command.args(["--out", &scratch.path(&format!("{name}.jsonl"))]);
    command.env("SLURM_STEP_NUM_TASKS", "2");
    command
}

#[test]
fn a_rank_that_cannot_reach_the_others_refuses_to_do_the_whole_job() {
    let cause = if cfg!(feature = "mpi") {
        "the launcher started 2 ranks, but MPI connects 1"
    } else {
        "one of 2 ranks, but Fulmen was built without MPI"
    };
    for name in ["train", "read", "predict"] {
        let scratch = Scratch::new();
        assert_fails(&mut as_task_of_slurm(name, &scratch), &[cause]);
        assert_eq!(scratch.entries().len(), 1, "{name} wrote something");
    }
}

#[test]
fn a_task_with_work_of_its_own_runs_alone() {
    let scratch = Scratch::new();
    let mut train = as_task_of_slurm("train", &scratch);
    assert_eq!(
        result_of(train.env("FULMEN_ALONE", "1"), "").0["questions"],
        4
    );
    for name in ["read", "predict"] {
        let mut command = as_task_of_slurm(name, &scratch);
        assert_eq!(
            result_of(command.args(["--shard", "1/2"]), "").0["count"],
            2
        );
    }
}
