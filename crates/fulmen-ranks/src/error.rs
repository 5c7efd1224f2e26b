//! The reasons for which the ranks of a job cannot work together.

use crate::launcher::ALONE_VARIABLE;
use crate::ranks::Member;

/// Why a job of several ranks cannot go on.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum RanksError {
    #[error(
        "this process is one of {count} ranks, but Fulmen was built without MPI; build it with the \
         cargo feature `mpi`, or set {ALONE_VARIABLE}=1 if each process has work of its own"
    )]
    NotBuilt { count: usize },
    /// The launcher's variables and MPI disagree, so each process would do the whole job alone.
    #[error(
        "the launcher started {launched} ranks, but MPI connects {connected}; use the mpirun of \
         the MPI that Fulmen was built with, or set SLURM_MPI_TYPE=pmix for srun"
    )]
    NotConnected { launched: usize, connected: usize },
    #[error("{member} failed: {message}")]
    Failed {
        member: Box<Member>,
        message: String,
    },
    #[error(
        "the ranks differ in their {key}: rank 0 has {root_value}, and {member} has {value}; give \
         all ranks the same command and files, or set {ALONE_VARIABLE}=1 if each process has work \
         of its own"
    )]
    Different {
        key: String,
        root_value: String,
        member: Box<Member>,
        value: String,
    },
    #[error("{member} is at another point of the job; run the same command on all ranks")]
    OutOfStep { member: Box<Member> },
}
