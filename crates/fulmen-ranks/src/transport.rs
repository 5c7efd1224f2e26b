//! What [`Ranks`](crate::Ranks) needs of MPI. The trait keeps the cargo feature out of other files.

use crate::error::RanksError;
use crate::ranks::Member;

/// The collective operations. A call returns once every rank has made it.
pub(crate) trait Transport: Send + Sync {
    /// Returns each rank's bytes, in the order of the ranks.
    ///
    /// If the bytes announce this rank's `failure`, the other ranks may be waiting for it somewhere
    /// else, such as in NCCL. After a while, the failure is then printed and the job is aborted.
    fn all_gather(&self, bytes: Vec<u8>, failure: Option<String>) -> Vec<Vec<u8>>;

    /// Returns the sums of all ranks' values.
    fn all_reduce(&self, values: Vec<f32>) -> Vec<f32>;

    /// Ends the communication. No call may follow.
    fn close(&self);
}

/// What a process has once it has joined its job.
pub(crate) struct Connection {
    pub transport: Box<dyn Transport>,
    pub rank: usize,
    pub members: Vec<Member>,
}

#[cfg(feature = "mpi")]
pub(crate) fn connect(launched: usize) -> Result<Connection, RanksError> {
    let connection = crate::mpi::connect();
    let connected = connection.members.len();
    if connected == 1 {
        connection.transport.close();
        return Err(RanksError::NotConnected {
            launched,
            connected,
        });
    }
    Ok(connection)
}

#[cfg(not(feature = "mpi"))]
pub(crate) fn connect(launched: usize) -> Result<Connection, RanksError> {
    Err(RanksError::NotBuilt { count: launched })
}
