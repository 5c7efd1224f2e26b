//! Turns the panics of other crates' parsers into errors. Those of Parquet, Arrow and workbooks
//! panic on some damaged files.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local! {
    /// Whether this thread is inside [`catch`].
    static IS_CATCHING: Cell<bool> = const { Cell::new(false) };
}

/// Returns the result of `parse`, or `None` if it panics. Nothing is printed for that panic, and
/// whatever `parse` has changed must not be used again.
pub(super) fn catch<T>(parse: impl FnOnce() -> T) -> Option<T> {
    // The hook belongs to all threads, so swapping it for each call could hide their panics.
    static WRAP_HOOK: Once = Once::new();
    WRAP_HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_CATCHING.get() {
                report(info);
            }
        }));
    });
    let was_catching = IS_CATCHING.replace(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(parse));
    IS_CATCHING.set(was_catching);
    outcome.ok()
}
