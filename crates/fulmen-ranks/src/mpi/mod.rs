//! The transport on MPI.
//!
//! One thread makes all MPI calls, which every MPI library allows. It uses only non-blocking calls,
//! so that it can watch the other ranks' heartbeats at all times, and wait without using a core.

mod heartbeat;
mod world;

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use mpi::Threading;

use crate::transport::{Connection, Transport};
use world::World;

/// How often the thread attends to the heartbeats while it has no task.
const IDLE_INTERVAL: Duration = Duration::from_millis(250);

enum Task {
    Run(Box<dyn FnOnce(&mut World) + Send>),
    /// The thread drops the sender when MPI has been finalized.
    Close(Sender<()>),
}

struct MpiThread {
    tasks: Sender<Task>,
}

/// Starts MPI on a new thread. If that fails, the MPI library prints why, and ends the process.
pub(crate) fn connect() -> Connection {
    let (tasks, pending_tasks) = mpsc::channel();
    thread::spawn(move || {
        let (universe, _threading) =
            mpi::initialize_with_threading(Threading::Funneled).expect("a process joins only once");
        let mut world = World::new(universe.world());
        let closed = loop {
            match pending_tasks.recv_timeout(IDLE_INTERVAL) {
                Ok(Task::Run(task)) => task(&mut world),
                Ok(Task::Close(closed)) => break Some(closed),
                Err(RecvTimeoutError::Timeout) => world.watch(),
                Err(RecvTimeoutError::Disconnected) => break None,
            }
        };
        world.close();
        drop(universe);
        drop(closed);
    });

    let transport = MpiThread { tasks };
    let (rank, members) = transport.run(|world| (world.rank(), world.members().to_vec()));
    Connection {
        transport: Box::new(transport),
        rank,
        members,
    }
}

impl MpiThread {
    fn run<R: Send + 'static>(&self, task: impl FnOnce(&mut World) -> R + Send + 'static) -> R {
        let (reply, result) = mpsc::channel();
        let task = Task::Run(Box::new(move |world| _ = reply.send(task(world))));
        self.tasks.send(task).expect("MPI's thread is running");
        result.recv().expect("MPI's thread answers each task")
    }
}

impl Transport for MpiThread {
    fn all_gather(&self, bytes: Vec<u8>, failure: Option<String>) -> Vec<Vec<u8>> {
        self.run(move |world| world.all_gather(&bytes, failure.as_deref()))
    }

    fn all_reduce(&self, values: Vec<f32>) -> Vec<f32> {
        self.run(move |world| world.all_reduce(&values))
    }

    fn close(&self) {
        let (closed, when_closed) = mpsc::channel();
        _ = self.tasks.send(Task::Close(closed));
        _ = when_closed.recv();
    }
}
