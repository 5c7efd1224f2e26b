//! The collective calls of MPI, and the end of a job that has lost a rank.

use std::thread;
use std::time::{Duration, Instant};

use mpi::Count;
use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::request::{Request, Scope, scope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};

use super::heartbeat::{Heartbeat, SILENCE_LIMIT};
use crate::ranks::Member;

/// The sleep between two looks at a call that waits for slower ranks.
const POLL_INTERVAL: Duration = Duration::from_micros(200);
/// How long a rank that has failed waits for the others to take notice.
const FAILURE_PATIENCE: Duration = Duration::from_secs(20);
/// The most values in one reduction. MPI counts in 32 bits, and allocates as much again.
const MAX_REDUCED_VALUES: usize = 1 << 24;

pub(super) struct World {
    communicator: SimpleCommunicator,
    /// It is empty until the ranks have exchanged the names of their machines.
    members: Vec<Member>,
    heartbeat: Heartbeat,
}

impl World {
    pub fn new(communicator: SimpleCommunicator) -> Self {
        let mut world = Self {
            heartbeat: Heartbeat::new(&communicator),
            communicator,
            members: Vec::new(),
        };
        let host = mpi::environment::processor_name().unwrap_or_default();
        let hosts = world.all_gather(host.as_bytes(), None);
        for (rank, host) in hosts.iter().enumerate() {
            let host = String::from_utf8_lossy(host).into_owned();
            world.members.push(Member { rank, host });
        }
        world
    }

    pub fn rank(&self) -> usize {
        self.communicator.rank() as usize
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// Attends to the heartbeats, and aborts the job if the rank that this one watches is silent.
    pub fn watch(&mut self) {
        let Some(rank) = self.heartbeat.find_silent_rank(&self.communicator) else {
            return;
        };
        let member = self.members.get(rank);
        let name = member.map_or(format!("rank {rank}"), Member::to_string);
        self.abort(&format!(
            "{name} has been silent for {} s: its process, its machine or its network is gone; the \
             same command resumes the job",
            SILENCE_LIMIT.as_secs()
        ));
    }

    fn abort(&self, cause: &str) -> ! {
        tracing::error!("{cause}");
        self.communicator.abort(1)
    }

    /// Polls `request` until it is complete, and calls `pause` between two looks.
    fn wait<'a, D: ?Sized, S: Scope<'a>>(
        &mut self,
        mut request: Request<'a, D, S>,
        pause: impl Fn(&Self),
    ) {
        while let Err(pending) = request.test() {
            request = pending;
            self.watch();
            pause(self);
        }
    }

    pub fn all_gather(&mut self, bytes: &[u8], failure: Option<&str>) -> Vec<Vec<u8>> {
        let started = Instant::now();
        let wait_for_slower_ranks = |world: &Self| match failure {
            Some(failure) if started.elapsed() > FAILURE_PATIENCE => world.abort(failure),
            _ => thread::sleep(POLL_INTERVAL),
        };
        let length = Count::try_from(bytes.len()).expect("a message is under 2 GiB");
        let mut lengths: Vec<Count> = vec![0; self.communicator.size() as usize];
        scope(|scope| {
            let request =
                self.communicator
                    .immediate_all_gather_into(scope, &length, &mut lengths[..]);
            self.wait(request, wait_for_slower_ranks);
        });

        let mut starts = Vec::new();
        let mut total: Count = 0;
        for &length in &lengths {
            starts.push(total);
            total = total.checked_add(length).expect("they are under 2 GiB");
        }
        let mut all = vec![0_u8; total as usize];
        let mut partition = PartitionMut::new(&mut all[..], &lengths[..], &starts[..]);
        scope(|scope| {
            let request =
                self.communicator
                    .immediate_all_gather_varcount_into(scope, bytes, &mut partition);
            // All ranks have arrived, and MPI moves bytes only while it is polled.
            self.wait(request, |_| thread::yield_now());
        });
        let spans = starts.iter().zip(&lengths);
        spans
            .map(|(&start, &length)| all[start as usize..][..length as usize].to_vec())
            .collect()
    }

    /// All ranks must be about to call this, as it waits without sleeping.
    pub fn all_reduce(&mut self, values: &[f32]) -> Vec<f32> {
        let mut sums = vec![0.0_f32; values.len()];
        let parts = values.chunks(MAX_REDUCED_VALUES);
        for (part, part_sums) in parts.zip(sums.chunks_mut(MAX_REDUCED_VALUES)) {
            scope(|scope| {
                let sum = SystemOperation::sum();
                let request = self
                    .communicator
                    .immediate_all_reduce_into(scope, part, part_sums, sum);
                self.wait(request, |_| thread::yield_now());
            });
        }
        sums
    }

    /// Waits for all ranks, and leaves no message on its way, as `MPI_Finalize` requires.
    pub fn close(mut self) {
        let barrier = self.communicator.immediate_barrier();
        self.wait(barrier, |_| thread::sleep(POLL_INTERVAL));
        self.heartbeat.stop();
        while !self.heartbeat.has_stopped() {
            self.watch();
            thread::sleep(POLL_INTERVAL);
        }
    }
}
