//! The probes that a model ships, which a server runs before it reports healthy.

use fulmen_decision::{AttentionMode, ServeConfig};
use fulmen_formats::manifest::SelfCheck;
use fulmen_formats::text;
use serde::Deserialize;

use crate::{Decider, Engine, EngineError, self_check};

const TOKENIZER_PROBES: &str = "tokenizer_contract.json";
/// H2O's own requests, to which `serve_config.json` holds the answers; see NOTICE.
const TWO_WAY_PROBES: &str = include_str!("../../../configs/h2o-probes.json");

impl Decider {
    /// Runs the self-checks of the model's release and the probes in an H2O folder. Returns how many passed on each copy.
    pub fn check_self(&self) -> Result<usize, EngineError> {
        self.engines
            .iter()
            .try_fold(0, |_, engine| self.check_on(engine))
    }

    fn check_on(&self, engine: &Engine) -> Result<usize, EngineError> {
        let (package, tolerance) = (&self.package, self_check::tolerance(&self.package, engine));
        let mut passed = self_check::replay(
            package,
            engine,
            &package.self_checks,
            AttentionMode::Causal,
            tolerance,
        )?;
        if package.is_as_shipped {
            passed += self.probe_tokenizer()?;
            if let Some(reference) = ServeConfig::probe_reference(&package.base.path)?
                .filter(|_| self.policy.reads_two_way)
            {
                let requests: Vec<serde_json::Value> =
                    serde_json::from_str(TWO_WAY_PROBES).expect("valid JSON");
                // Another release may have other probes, whose requests are not known here.
                let checks =
                    requests
                        .into_iter()
                        .zip(reference.answers)
                        .filter(|(request, answers)| {
                            !answers.is_empty()
                                && answers
                                    .keys()
                                    .all(|id| request["questions"].get(id).is_some())
                        });
                let checks = checks.map(|(request, probabilities)| SelfCheck {
                    request,
                    temperatures: Default::default(),
                    probabilities,
                });
                passed += self_check::replay(
                    package,
                    engine,
                    &Vec::from_iter(checks),
                    AttentionMode::Bidirectional,
                    reference.tolerance,
                )?;
            }
        }
        Ok(passed)
    }

    fn probe_tokenizer(&self) -> Result<usize, EngineError> {
        #[derive(Deserialize)]
        struct Probes {
            probes: Vec<Probe>,
        }
        #[derive(Deserialize)]
        struct Probe {
            #[serde(default)]
            id: serde_json::Value,
            text: String,
            token_ids: Vec<u32>,
        }

        let path = self.package.base.path.join(TOKENIZER_PROBES);
        if !path.exists() {
            return Ok(0);
        }
        let (Probes { probes }, tokenizer) =
            (text::read_json(&path)?, self.package.prompter.tokenizer());
        match probes
            .iter()
            .find(|probe| tokenizer.encode(&probe.text).as_ref() != Ok(&probe.token_ids))
        {
            None => Ok(probes.len()),
            Some(Probe { id, .. }) => {
                let reason = format!(
                    "probe {id} gives other tokens; use the tokenizer.json that came with the model"
                );
                Err(fulmen_formats::FormatError::invalid(&path, reason).into())
            }
        }
    }
}
