//! Recognizes a process that a launcher has started as one of several.

/// The variable that makes a process work alone, whatever launched it.
pub const ALONE_VARIABLE: &str = "FULMEN_ALONE";

/// The variables in which Open MPI, MPICH and Slurm give the number of ranks. Slurm's is last,
/// because `mpirun` uses `srun` to start one helper on each machine. `SLURM_NTASKS` would be wrong
/// here: it is also set in a batch script, which is a single process.
const COUNT_VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

/// The number of ranks that this process was started as one of.
pub fn launched_count() -> usize {
    count_in(|name| std::env::var(name).ok())
}

fn count_in(variable: impl Fn(&str) -> Option<String>) -> usize {
    if variable(ALONE_VARIABLE).is_some_and(|value| !["", "0"].contains(&value.as_str())) {
        return 1;
    }
    let mut counts = COUNT_VARIABLES.iter().filter_map(|name| variable(name));
    counts.find_map(|count| count.parse().ok()).unwrap_or(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(variables: &[(&str, &str)], expected: usize) {
        let variable = |wanted: &str| {
            let found = variables.iter().find(|(name, _)| *name == wanted);
            found.map(|(_, value)| value.to_string())
        };
        assert_eq!(count_in(variable), expected);
    }

    #[test]
    fn a_batch_script_is_one_process_and_its_steps_are_several() {
        check(&[("SLURM_NTASKS", "8")], 1);
        check(&[("SLURM_NTASKS", "8"), ("SLURM_STEP_NUM_TASKS", "8")], 8);
    }

    #[test]
    fn mpirun_counts_within_a_step_of_slurm() {
        check(
            &[
                ("SLURM_STEP_NUM_TASKS", "2"),
                ("OMPI_COMM_WORLD_SIZE", "16"),
            ],
            16,
        );
        check(
            &[("SLURM_STEP_NUM_TASKS", "2"), ("OMPI_COMM_WORLD_SIZE", "1")],
            1,
        );
    }

    #[test]
    fn a_process_can_be_told_to_work_alone() {
        check(&[("PMI_SIZE", "4"), (ALONE_VARIABLE, "1")], 1);
        check(&[("PMI_SIZE", "4"), (ALONE_VARIABLE, "0")], 4);
    }
}
