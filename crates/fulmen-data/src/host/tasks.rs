//! Lets a host show the progress of tasks itself.

use std::sync::{Mutex, MutexGuard, PoisonError};

use indicatif::{ProgressBar, ProgressDrawTarget, WeakProgressBar};

/// This is `None` unless a host has taken over.
static TASKS: Mutex<Option<TaskList>> = Mutex::new(None);

#[derive(Default)]
struct TaskList {
    started_count: u64,
    tasks: Vec<Task>,
}

struct Task {
    id: u64,
    counts_bytes: bool,
    /// The bar is gone once the task has ended.
    bar: WeakProgressBar,
}

/// How far a running task has come.
pub struct TaskState {
    /// No other task of the process has this number.
    pub id: u64,
    /// What the task does, such as "training".
    pub name: String,
    /// How much is done.
    pub position: u64,
    /// How much there is to do in all, if that is known.
    pub total: Option<u64>,
    /// Whether those amounts are bytes.
    pub counts_bytes: bool,
    /// The text after the counts.
    pub note: String,
}

fn lock_tasks() -> MutexGuard<'static, Option<TaskList>> {
    TASKS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes later tasks write nothing to standard error, and appear in [`running_tasks`] instead.
pub fn take_over_progress() {
    lock_tasks().get_or_insert_default();
}

/// The tasks that are running, from the oldest to the newest.
pub fn running_tasks() -> Vec<TaskState> {
    match &*lock_tasks() {
        Some(list) => list.tasks.iter().filter_map(Task::state).collect(),
        None => Vec::new(),
    }
}

/// Hides `bar` and lists its task, if a host has taken over. Returns whether one has.
pub(crate) fn hand_over_bar(bar: &ProgressBar, counts_bytes: bool) -> bool {
    let mut guard = lock_tasks();
    let Some(list) = guard.as_mut() else {
        return false;
    };
    bar.set_draw_target(ProgressDrawTarget::hidden());
    list.started_count += 1;
    list.tasks.retain(|task| task.bar.upgrade().is_some());
    list.tasks.push(Task {
        id: list.started_count,
        counts_bytes,
        bar: bar.downgrade(),
    });
    true
}

impl Task {
    fn state(&self) -> Option<TaskState> {
        let bar = self.bar.upgrade()?;
        Some(TaskState {
            id: self.id,
            name: bar.prefix(),
            position: bar.position(),
            total: bar.length(),
            counts_bytes: self.counts_bytes,
            note: bar.message(),
        })
    }
}
