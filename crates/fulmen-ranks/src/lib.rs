//! The processes of one job, as `mpirun` or `srun` starts them. Each process is a *rank*, and rank
//! 0, the *root*, is the one that writes.
//!
//! Every rank runs the same code, and calls the methods of [`Ranks`] in the same order, as with
//! `torch.distributed`. A process that runs alone has [`Ranks::single`], whose methods cost
//! nothing, so callers need no second path for it.
//!
//! A rank that fails calls [`Ranks::finish`] with its message. The others get that message as the
//! error of whichever call they make next, so all ranks unwind, and the cause is printed once.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod error;
mod launcher;
#[cfg(feature = "mpi")]
mod mpi;
mod ranks;
mod transport;

pub use error::RanksError;
pub use launcher::{ALONE_VARIABLE, launched_count};
pub use ranks::{Member, Ranks};
