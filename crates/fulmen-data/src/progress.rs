//! Shows progress on standard error: as a bar on a terminal, and otherwise as periodic lines.
//!
//! A [host](crate::host) can show the progress in its own way, and stop a task at its next step.

use std::io::Write;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::host;

/// When standard error is not a terminal, a task logs its first line after this long.
const FIRST_LOG_DELAY: Duration = Duration::from_secs(2);
/// The time between two further lines.
const LOG_INTERVAL: Duration = Duration::from_secs(20);

const BYTE_COUNTS: &str = "{bytes}/{total_bytes}";

/// The progress of one task. The bar disappears when this is dropped.
pub struct Progress {
    bar: ProgressBar,
    is_shown_by_host: bool,
    next_log: Mutex<Instant>,
}

impl Progress {
    /// A task of `total` steps.
    pub fn steps(task: &str, total: usize) -> Self {
        Self::new(task, total as u64, "{pos}/{len}")
    }

    /// A task of `total` bytes.
    pub fn bytes(task: &str, total: u64) -> Self {
        Self::new(task, total, BYTE_COUNTS)
    }

    /// A task that goes through an unknown number of rows.
    pub(crate) fn rows(task: &str) -> Self {
        Self::with_bar(task, ProgressBar::no_length(), "{prefix}: {pos} rows")
    }

    fn new(task: &str, total: u64, counts_template: &str) -> Self {
        let template = format!("{{prefix}} [{{bar:30}}] {counts_template}, {{eta}} left {{msg}}");
        Self::with_bar(task, ProgressBar::new(total), &template)
    }

    fn with_bar(task: &str, bar: ProgressBar, template: &str) -> Self {
        let style = ProgressStyle::with_template(template)
            .expect("a valid template")
            .progress_chars("=> ");
        let bar = bar.with_style(style).with_prefix(task.to_owned());
        let is_shown_by_host = host::hand_over_bar(&bar, template.contains(BYTE_COUNTS));
        bar.tick();
        Self {
            bar: bar.with_finish(ProgressFinish::AndClear),
            is_shown_by_host,
            next_log: Mutex::new(Instant::now() + FIRST_LOG_DELAY),
        }
    }

    /// Shows `text` after the counts.
    pub fn note(&self, text: String) {
        self.bar.set_message(text);
    }

    /// Counts `amount` as done by an earlier run, so that it does not skew the estimated time left.
    pub fn start_at(&self, amount: usize) {
        self.bar.set_position(amount as u64);
        self.bar.reset_eta();
    }

    /// Hides the bar while `print` runs, so that what it prints appears above the bar.
    pub fn suspend(&self, print: impl FnOnce()) {
        self.bar.suspend(print);
    }

    /// Counts `amount` more as done.
    pub fn advance(&self, amount: usize) {
        self.bar.inc(amount as u64);
        self.after_step();
    }

    /// Counts `position` as done in all.
    pub fn set_position(&self, position: u64) {
        self.bar.set_position(position);
        self.after_step();
    }

    fn after_step(&self) {
        host::unwind_if_stopped();
        if !self.is_shown_by_host {
            self.log_if_due();
        }
    }

    fn log_if_due(&self) {
        let mut next_log = self
            .next_log
            .lock()
            .expect("nothing panics under this lock");
        let now = Instant::now();
        if now >= *next_log && self.bar.is_hidden() {
            *next_log = now + LOG_INTERVAL;
            let done = match self.bar.length() {
                Some(total) => format!("{}%", 100 * self.bar.position() / total.max(1)),
                None => format!("{} rows", self.bar.position()),
            };
            let line = format!("{}: {done} {}", self.bar.prefix(), self.bar.message());
            // Unlike `eprintln!`, this does not panic when nobody is reading.
            _ = writeln!(std::io::stderr(), "{}", line.trim_end());
        }
    }
}
