//! Drives several devices at once, with one thread for each.

use std::panic::resume_unwind;
use std::thread;

/// Calls `work` on all the jobs at once, and returns the results in the jobs' order.
///
/// The first job runs on the calling thread, and each of the others on a new thread.
pub fn map_on_threads<J: Send, R: Send>(
    jobs: impl IntoIterator<Item = J>,
    work: impl Fn(J) -> R + Sync,
) -> Vec<R> {
    let mut jobs = jobs.into_iter();
    let Some(first_job) = jobs.next() else {
        return Vec::new();
    };
    let work = &work;
    thread::scope(|scope| {
        let handles: Vec<_> = jobs.map(|job| scope.spawn(move || work(job))).collect();
        let mut results = vec![work(first_job)];
        for handle in handles {
            results.push(handle.join().unwrap_or_else(|panic| resume_unwind(panic)));
        }
        results
    })
}
