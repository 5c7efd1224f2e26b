//! Runs the checks that come with a model, before a server reports that it is healthy.
//!
//! A Fulmen release has *self-checks* in its manifest: requests, with the answers that the model
//! gave at export. H2O's model folders have *probes* instead: texts with their expected tokens, and
//! the expected answers to some known requests.

use fulmen_decision::{AttentionMode, ServeConfig};
use fulmen_formats::manifest::SelfCheck;
use fulmen_formats::text;
use serde::Deserialize;
use serde_json::Value;

use crate::decider::Decider;
use crate::error::EngineError;
use crate::self_check;

const TOKENIZER_PROBES_FILE: &str = "tokenizer_contract.json";
/// H2O's own requests, whose expected answers are in `serve_config.json`; the repository's NOTICE
/// file credits them.
const TWO_WAY_PROBE_REQUESTS: &str = include_str!("../../../configs/h2o-probes.json");

/// The content of [`TOKENIZER_PROBES_FILE`].
#[derive(Deserialize)]
struct TokenizerProbes {
    probes: Vec<TokenizerProbe>,
}

/// A text, and the tokens that the model's own tokenizer gives it.
#[derive(Deserialize)]
struct TokenizerProbe {
    #[serde(default)]
    id: Value,
    text: String,
    token_ids: Vec<u32>,
}

impl Decider {
    /// Runs the model's self-checks and probes on every replica (whole copy) of the model. Returns
    /// how many passed on one replica, and not the sum over all of them.
    pub fn run_self_checks(&self) -> Result<usize, EngineError> {
        // Every expected answer was given by the weights as they are stored, so no check applies to
        // weights that were converted on loading.
        if self.precision.is_some() {
            return Ok(0);
        }
        let files = &self.files;
        let mut passed = self_check::replay_on_replicas(
            self,
            &files.self_checks,
            AttentionMode::Causal,
            |engine| self_check::tolerance(files, engine),
        )?;
        if files.is_as_shipped {
            passed += self.run_tokenizer_probes()?;
            passed += self.run_two_way_probes()?;
        }
        Ok(passed)
    }

    /// Checks the answers under bidirectional attention. Returns how many probes passed.
    fn run_two_way_probes(&self) -> Result<usize, EngineError> {
        let Some(reference) = ServeConfig::probe_reference(&self.files.base.path)? else {
            return Ok(0);
        };
        if !self.policy.reads_two_way {
            return Ok(0);
        }
        let requests: Vec<Value> =
            serde_json::from_str(TWO_WAY_PROBE_REQUESTS).expect("valid JSON");
        let mut checks = Vec::new();
        for (request, probabilities) in requests.into_iter().zip(reference.answers) {
            // Another release may have other probes, whose requests are not known here.
            let answers_this_request = !probabilities.is_empty()
                && probabilities
                    .keys()
                    .all(|id| request["questions"].get(id).is_some());
            if answers_this_request {
                checks.push(SelfCheck {
                    request,
                    // A question without a temperature is answered at a temperature of 1.
                    temperatures: Default::default(),
                    probabilities,
                });
            }
        }
        let mode = AttentionMode::Bidirectional;
        self_check::replay_on_replicas(self, &checks, mode, |_| reference.tolerance)
    }

    /// Checks that the tokenizer gives the expected tokens. Returns how many probes passed.
    fn run_tokenizer_probes(&self) -> Result<usize, EngineError> {
        let path = self.files.base.path.join(TOKENIZER_PROBES_FILE);
        if !path.exists() {
            return Ok(0);
        }
        let TokenizerProbes { probes } = text::read_json(&path)?;
        let tokenizer = self.files.prompter.tokenizer();
        for probe in &probes {
            let is_as_expected = tokenizer
                .encode(&probe.text)
                .is_ok_and(|ids| ids == probe.token_ids);
            if !is_as_expected {
                return Err(EngineError::TokenizerProbe {
                    file: path,
                    id: Box::new(probe.id.clone()),
                });
            }
        }
        Ok(probes.len())
    }
}
