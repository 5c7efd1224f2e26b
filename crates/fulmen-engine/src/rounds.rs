//! Divides a file's steps among the engines of all ranks. A *step* is a few rows that one engine
//! runs together, and a *round* is the steps after which the results are saved.

use fulmen_ranks::Ranks;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::decider::Decider;
use crate::engine::Engine;
use crate::error::EngineError;
use crate::parallel::map_on_threads;

/// With several ranks, each engine gets this many steps in a round. The ranks wait for the slowest
/// at the end of a round, and long and short rows even out within it.
const STEPS_PER_ENGINE_OF_RANKS: usize = 8;

impl Decider {
    /// The number of steps in a round. It is the same on all ranks.
    pub(crate) fn steps_per_round(&self, ranks: &Ranks) -> Result<usize, EngineError> {
        if ranks.is_single() {
            return Ok(self.engines.len());
        }
        let engine_count: usize = ranks.all_gather(self.engines.len())?.iter().sum();
        Ok(engine_count * STEPS_PER_ENGINE_OF_RANKS)
    }

    /// Runs `work` on each of a round's `steps`, and returns all results in the steps' order.
    pub(crate) fn run_round<S, R>(
        &self,
        ranks: &Ranks,
        steps: &[S],
        work: impl Fn(&Engine, &S) -> Result<R, EngineError> + Sync,
    ) -> Result<Vec<R>, EngineError>
    where
        S: Sync,
        R: Send + Serialize + DeserializeOwned,
    {
        ranks.map(steps, |own_steps| {
            let mut results = Vec::new();
            for steps in own_steps.chunks(self.engines.len()) {
                let jobs = steps.iter().zip(&self.engines);
                for result in map_on_threads(jobs, |(step, engine)| work(engine, step)) {
                    results.push(result?);
                }
            }
            Ok(results)
        })
    }
}
