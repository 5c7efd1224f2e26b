//! Finds a rank that is gone without a trace. Each rank sends a byte a second to the next one.
//!
//! `mpirun` notices a process that dies, but `srun` by default lets the others wait for it, and
//! neither notices soon that a machine hangs or has lost its network. A limit on the time of a step
//! would not do, because a step can rightly take minutes.

use std::time::{Duration, Instant};

use mpi::Rank;
use mpi::request::{Request, StaticScope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, Source};

/// A rank that has sent nothing for this long counts as lost.
pub(super) const SILENCE_LIMIT: Duration = Duration::from_secs(30);
const BEAT_INTERVAL: Duration = Duration::from_secs(1);

static ALIVE: u8 = 0;
/// A rank's last beat.
static GOODBYE: u8 = 1;

#[derive(Eq, PartialEq)]
enum Sending {
    Beats,
    GoodbyeIsDue,
    Nothing,
}

pub(super) struct Heartbeat {
    next_rank: Rank,
    previous_rank: Rank,
    sending: Sending,
    /// The beat that MPI has not yet passed on.
    pending_beat: Option<Request<'static, u8>>,
    last_beat: Instant,
    last_look: Instant,
    silence: Duration,
    has_heard_goodbye: bool,
}

impl Heartbeat {
    pub fn new(communicator: &SimpleCommunicator) -> Self {
        let count = communicator.size();
        Self {
            next_rank: (communicator.rank() + 1) % count,
            previous_rank: (communicator.rank() + count - 1) % count,
            sending: Sending::Beats,
            pending_beat: None,
            last_beat: Instant::now(),
            last_look: Instant::now(),
            silence: Duration::ZERO,
            has_heard_goodbye: false,
        }
    }

    /// Sends a beat if one is due, and returns the previous rank if it has been silent too long.
    pub fn find_silent_rank(&mut self, communicator: &SimpleCommunicator) -> Option<usize> {
        self.send(communicator);
        // The time for which this process was suspended itself does not count.
        self.silence += self.last_look.elapsed().min(BEAT_INTERVAL);
        self.last_look = Instant::now();

        let previous = communicator.process_at_rank(self.previous_rank);
        while let Some((message, _status)) = previous.immediate_matched_probe() {
            let (beat, _status) = message.matched_receive::<u8>();
            self.has_heard_goodbye |= beat == GOODBYE;
            self.silence = Duration::ZERO;
        }
        (self.silence > SILENCE_LIMIT).then_some(self.previous_rank as usize)
    }

    fn send(&mut self, communicator: &SimpleCommunicator) {
        self.pending_beat = self.pending_beat.take().and_then(|beat| beat.test().err());
        if self.pending_beat.is_some() {
            return;
        }
        let beat = match self.sending {
            Sending::Beats if self.last_beat.elapsed() >= BEAT_INTERVAL => &ALIVE,
            Sending::GoodbyeIsDue => {
                self.sending = Sending::Nothing;
                &GOODBYE
            }
            _ => return,
        };
        let next = communicator.process_at_rank(self.next_rank);
        self.pending_beat = Some(next.immediate_send(StaticScope, beat));
        self.last_beat = Instant::now();
    }

    /// Makes the next beat the last.
    pub fn stop(&mut self) {
        self.sending = Sending::GoodbyeIsDue;
    }

    /// Whether the last beats have been sent and received.
    pub fn has_stopped(&self) -> bool {
        self.sending == Sending::Nothing && self.pending_beat.is_none() && self.has_heard_goodbye
    }
}
