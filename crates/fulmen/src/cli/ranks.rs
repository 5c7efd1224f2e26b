//! Runs a command as one of the ranks that `mpirun` or `srun` has started.
//!
//! `train`, `read` and `predict` join the other ranks. Any other command works alone, so that
//! a launcher can still start several servers, or a command for each seed.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, fs, thread};

use anyhow::{Result, ensure};
use fulmen_data::host::take_over_progress;
use fulmen_ranks::{ALONE_VARIABLE, Ranks, launched_count};

static JOINED: OnceLock<Ranks> = OnceLock::new();
/// Whether this process will call [`finish`]. A program that uses the library does not.
static MAY_JOIN: AtomicBool = AtomicBool::new(false);

/// Lets a command join other ranks. The caller must call [`finish`] once that command has ended.
pub fn allow_joining() {
    MAY_JOIN.store(true, Ordering::Relaxed);
}

/// The ranks that this process has joined, or else the process alone.
pub fn current() -> &'static Ranks {
    static SINGLE: Ranks = Ranks::single();
    JOINED.get().unwrap_or(&SINGLE)
}

/// Joins the other ranks, if a launcher has started several. Fails unless all of them have been
/// told to write to `out`, which only the root will do.
pub fn join_to_write(out: &Path) -> Result<&'static Ranks> {
    let ranks = join()?;
    ranks.check_same([("output".into(), out.display().to_string())].into())?;
    Ok(ranks)
}

fn join() -> Result<&'static Ranks> {
    let count = launched_count();
    if count <= 1 {
        return Ok(current());
    }
    ensure!(
        MAY_JOIN.load(Ordering::Relaxed),
        "this process is one of {count} ranks, and only the fulmen command can share work among \
         ranks; launch that, or set {ALONE_VARIABLE}=1 if each process has work of its own"
    );
    let joined = Ranks::join()?;
    let ranks = JOINED.get_or_init(|| joined);
    if !ranks.is_root() {
        // Nothing asks for the tasks, so they are not shown.
        take_over_progress();
    }
    share_cores(ranks)?;

    let hosts: BTreeSet<&str> = ranks.members().iter().map(|it| it.host.as_str()).collect();
    tracing::info!(
        "ranks: {}; machines: {}; threads of rank 0: {}",
        ranks.count(),
        hosts.len(),
        rayon::current_num_threads()
    );
    Ok(ranks)
}

/// Divides the cores among the ranks that the launcher has let run on the same ones.
fn share_cores(ranks: &Ranks) -> Result<()> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let cores = status
        .lines()
        .find(|line| line.starts_with("Cpus_allowed_list"));
    let host = &ranks.members()[ranks.rank()].host;
    let place = format!("{host} {}", cores.unwrap_or_default());
    let places = ranks.all_gather(place.clone())?;
    let sharing_count = places.iter().filter(|&other| *other == place).count();

    if env::var_os("RAYON_NUM_THREADS").is_none() {
        let threads = thread::available_parallelism()?.get() / sharing_count;
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads.max(1));
        pool.build_global()?;
    }
    Ok(())
}

/// Ends this rank's part in the job, and passes on the message of its `failure`, if it has one.
/// On the root, `report` gets the cause of the job's failure. Returns whether the job has failed.
pub fn finish(failure: Option<String>, report: impl FnOnce(&str)) -> bool {
    let ranks = current();
    let other_failure = ranks.finish(failure.clone()).err();
    let failure = failure.or(other_failure.map(|error| error.to_string()));
    if let Some(message) = &failure
        && ranks.is_root()
    {
        report(message);
    }
    ranks.leave();
    failure.is_some()
}
