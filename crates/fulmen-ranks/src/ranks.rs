//! The collective operations of a job, each of which also carries any rank's failure.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::error::RanksError;
use crate::launcher::launched_count;
use crate::transport::{Connection, connect};

/// One rank of a job.
#[derive(Clone, Debug)]
pub struct Member {
    /// It counts from 0.
    pub rank: usize,
    /// The name of its machine.
    pub host: String,
}

impl fmt::Display for Member {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "rank {} on {}", self.rank, self.host)
    }
}

/// What a rank contributes to an exchange.
#[derive(Deserialize, Serialize)]
enum Message<T> {
    Value(T),
    Finished,
    Failed(String),
}

struct Job {
    connection: Connection,
    /// Whether an exchange has ended the job. All ranks see the same messages, so they agree on it.
    has_ended: AtomicBool,
}

/// This process's view of its job.
pub struct Ranks {
    /// `None` for a process that works alone.
    job: Option<Job>,
}

impl Ranks {
    /// A process that works alone.
    pub const fn single() -> Self {
        Self { job: None }
    }

    /// Connects to the other ranks, if a launcher has started several. A process can join only
    /// once, and must then call [`finish`](Self::finish) and [`leave`](Self::leave).
    pub fn join() -> Result<Self, RanksError> {
        let launched = launched_count();
        if launched <= 1 {
            return Ok(Self::single());
        }
        let job = Job {
            connection: connect(launched)?,
            has_ended: AtomicBool::new(false),
        };
        Ok(Self { job: Some(job) })
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.job.as_ref().map_or(0, |job| job.connection.rank)
    }

    /// The number of ranks.
    pub fn count(&self) -> usize {
        self.members().len().max(1)
    }

    /// Whether this is the rank that writes.
    pub fn is_root(&self) -> bool {
        self.rank() == 0
    }

    /// Whether this process works alone.
    pub fn is_single(&self) -> bool {
        self.job.is_none()
    }

    /// All ranks in their order, or none for a process that works alone.
    pub fn members(&self) -> &[Member] {
        self.job.as_ref().map_or(&[], |job| &job.connection.members)
    }

    /// The number of earlier ranks on this machine, like PyTorch's `LOCAL_RANK`.
    pub fn local_rank(&self) -> usize {
        let members = self.members();
        let earlier = &members[..self.rank()];
        let is_local = |member: &&Member| member.host == members[self.rank()].host;
        earlier.iter().filter(is_local).count()
    }

    /// Returns every rank's `value`, in the order of the ranks.
    pub fn all_gather<T>(&self, value: T) -> Result<Vec<T>, RanksError>
    where
        T: Serialize + DeserializeOwned,
    {
        let Some(job) = &self.job else {
            return Ok(vec![value]);
        };
        let messages = job.exchange(Message::Value(value))?;
        let values = messages.into_iter().filter_map(|message| match message {
            Message::Value(value) => Some(value),
            Message::Finished | Message::Failed(_) => None,
        });
        Ok(values.collect())
    }

    /// Returns the root's `value` on every rank.
    pub fn broadcast<T>(&self, value: T) -> Result<T, RanksError>
    where
        T: Serialize + DeserializeOwned,
    {
        // An `Option` would not do: `Some(None)` and `None` are the same once they are serialized.
        let offered = Vec::from_iter(self.is_root().then_some(value));
        let mut of_root = self.all_gather(offered)?.swap_remove(0);
        Ok(of_root.remove(0))
    }

    /// Returns whether `is_true` holds on any rank.
    pub fn any(&self, is_true: bool) -> Result<bool, RanksError> {
        Ok(self.all_gather(is_true)?.contains(&true))
    }

    /// Waits for all ranks. Call this before a collective operation of another library, which would
    /// wait for ever for a rank that has failed.
    pub fn barrier(&self) -> Result<(), RanksError> {
        self.all_gather(()).map(drop)
    }

    /// Returns the sums of all ranks' `values`, of which each rank must have equally many.
    pub fn all_reduce(&self, values: Vec<f32>) -> Result<Vec<f32>, RanksError> {
        let Some(job) = &self.job else {
            return Ok(values);
        };
        self.barrier()?;
        Ok(job.connection.transport.all_reduce(values))
    }

    /// Divides `items` among the ranks in turn, and returns the results for all items, in their
    /// order, on every rank. `work` gets this rank's items, and returns one result for each.
    pub fn map<I, R, E>(
        &self,
        items: &[I],
        work: impl FnOnce(Vec<&I>) -> Result<Vec<R>, E>,
    ) -> Result<Vec<R>, E>
    where
        R: Serialize + DeserializeOwned,
        E: From<RanksError>,
    {
        let own_items = items.iter().skip(self.rank()).step_by(self.count());
        let by_rank = self.all_gather(work(own_items.collect())?)?;
        let mut by_rank: Vec<_> = by_rank.into_iter().map(Vec::into_iter).collect();
        let results = (0..items.len()).map(|index| {
            by_rank[index % self.count()]
                .next()
                .expect("each item has a result")
        });
        Ok(results.collect())
    }

    /// Fails on all ranks unless they have the same `facts`, and names the first that differs.
    pub fn check_same(&self, mut facts: BTreeMap<String, String>) -> Result<(), RanksError> {
        facts.insert("version".into(), env!("CARGO_PKG_VERSION").into());
        let by_rank = self.all_gather(facts)?;
        let root_facts = &by_rank[0];
        let text = |value: Option<&String>| value.map_or("none".into(), String::clone);
        for (member, facts) in self.members().iter().zip(&by_rank) {
            let mut keys = root_facts.keys().chain(facts.keys());
            if let Some(key) = keys.find(|&key| facts.get(key) != root_facts.get(key)) {
                return Err(RanksError::Different {
                    key: key.clone(),
                    root_value: text(root_facts.get(key)),
                    member: Box::new(member.clone()),
                    value: text(facts.get(key)),
                });
            }
        }
        Ok(())
    }

    /// Tells the other ranks that this one is done, or gives them the message of its `failure`.
    /// Returns the first rank's failure that no earlier call has returned.
    pub fn finish(&self, failure: Option<String>) -> Result<(), RanksError> {
        match &self.job {
            Some(job) if !job.has_ended.load(Ordering::SeqCst) => {
                let message = failure.map_or(Message::<()>::Finished, Message::Failed);
                job.exchange(message).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Waits for all ranks, and disconnects. A launcher kills the remaining ranks as soon as one
    /// exits with an error, so the root prints its message before this call.
    pub fn leave(&self) {
        if let Some(job) = &self.job {
            job.connection.transport.close();
        }
    }
}

impl Job {
    /// Returns all ranks' messages. Fails on every rank if one has failed, or if only some have
    /// finished.
    fn exchange<T>(&self, message: Message<T>) -> Result<Vec<Message<T>>, RanksError>
    where
        T: Serialize + DeserializeOwned,
    {
        let Connection {
            transport,
            rank,
            members,
        } = &self.connection;
        let failure = match &message {
            Message::Failed(text) => Some(format!("{} failed: {text}", members[*rank])),
            _ => None,
        };
        // Unlike JSON, CBOR keeps NaN and infinity, which the callers must get to see.
        let mut bytes = Vec::new();
        ciborium::into_writer(&message, &mut bytes).expect("the message serializes");
        let by_rank = transport.all_gather(bytes, failure);

        if let Err(error) = check_kinds(&by_rank, members) {
            self.has_ended.store(true, Ordering::SeqCst);
            return Err(error);
        }
        let messages = by_rank.iter().zip(members);
        messages
            .map(|(bytes, member)| decode(bytes, member))
            .collect()
    }
}

fn decode<T: DeserializeOwned>(bytes: &[u8], member: &Member) -> Result<Message<T>, RanksError> {
    ciborium::from_reader(bytes).map_err(|_| RanksError::OutOfStep {
        member: Box::new(member.clone()),
    })
}

/// Fails unless all messages are values, or all say that their rank has finished. It does not
/// depend on the values' type, which a rank that has failed does not know.
fn check_kinds(by_rank: &[Vec<u8>], members: &[Member]) -> Result<(), RanksError> {
    let mut has_finished = Vec::new();
    for (bytes, member) in by_rank.iter().zip(members) {
        match decode::<IgnoredAny>(bytes, member)? {
            Message::Value(_) => has_finished.push(false),
            Message::Finished => has_finished.push(true),
            Message::Failed(message) => {
                let member = Box::new(member.clone());
                return Err(RanksError::Failed { member, message });
            }
        }
    }
    match has_finished.iter().position(|&it| it != has_finished[0]) {
        Some(rank) => Err(RanksError::OutOfStep {
            member: Box::new(members[rank].clone()),
        }),
        None => Ok(()),
    }
}
