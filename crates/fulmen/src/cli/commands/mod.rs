//! The subcommands. Each module has a struct with the command's flags, whose `run` method does the
//! work and prints the result.

pub mod bench;
pub mod calibrate;
pub mod decide;
pub mod doctor;
pub mod eval;
pub mod export;
pub mod init;
pub mod inspect;
pub mod plan;
pub mod predict;
pub mod read;
pub mod run;
pub mod serve;
pub mod split;
pub mod train;
pub mod verify;
