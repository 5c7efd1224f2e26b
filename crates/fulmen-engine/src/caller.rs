//! Whom an engine works for, and how that caller gets a word in between the steps of the work.
//!
//! A *step* is one layer of a forward pass, or one block of a vision tower. So even a prompt that
//! must be read in a single pass can be paused or given up, and pausing changes no result.

use crate::error::EngineError;

/// The owner of cached records and images. One owner's entries never speed up another's requests,
/// because the time of an answer would tell what others have sent.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub struct CacheOwner(pub usize);

/// The caller of one piece of work.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    /// Whose cached records and images the work uses and adds to.
    pub owner: CacheOwner,
    /// Called before each step, and returns whether the result is still wanted. It may first run
    /// other work on the same engine.
    pub before_step: &'a (dyn Fn() -> bool + Sync),
}

impl Caller<'_> {
    /// A caller that waits for the end, and has nothing else to run.
    pub const PATIENT: Caller<'static> = Caller {
        owner: CacheOwner(0),
        before_step: &|| true,
    };

    /// Gives the caller its turn. Fails with [`EngineError::Cancelled`] if it has stopped waiting.
    pub(crate) fn start_step(&self) -> Result<(), EngineError> {
        if (self.before_step)() {
            Ok(())
        } else {
            Err(EngineError::Cancelled)
        }
    }
}
