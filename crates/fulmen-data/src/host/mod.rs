//! What a program needs that runs commands inside its own process, as the Python package does.
//!
//! All of this state belongs to the process, so such a *host* runs one command at a time.

mod stand_ins;
mod stopping;
mod tasks;

pub use crate::files::spelling::{duration as spell_duration, timestamp as spell_timestamp};
pub(crate) use stand_ins::file_behind;
pub use stand_ins::set_stand_ins;
pub(crate) use stopping::unwind_if_stopped;
pub use stopping::{Stopped, is_stop_requested, set_stop_requested, with_deferred_stop};
pub(crate) use tasks::hand_over_bar;
pub use tasks::{TaskState, running_tasks, take_over_progress};
