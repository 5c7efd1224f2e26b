//! What a server does before it reports healthy: every path once, then the probes that the model ships.

use std::time::Instant;

use fulmen_decision::{AttentionMode, Inquiry, Orders, Policy, Profile, Request, RequestError, ServeConfig};
use fulmen_formats::manifest::SelfCheck;
use fulmen_formats::text;
use serde::Deserialize;
use serde_json::json;

use crate::engine::PASS_TOKENS;
use crate::{Decider, EngineError, self_check};

const TOKENIZER_PROBES: &str = "tokenizer_contract.json";
/// H2O's own requests, to which `serve_config.json` holds the answers; see NOTICE.
const TWO_WAY_PROBES: &str = include_str!("../../../configs/h2o-probes.json");

impl Decider {
    /// Sends a request down each path, so that no caller pays for a first use.
    pub fn warm_up(&self) -> Result<(), EngineError> {
        let questions = json!({"c": {"criteria": {"a": null, "b": null}}, "n": {"type": "noul"}});
        // The CPU's kernels have no first use for a new shape or mask, and a large model would only be ready later.
        let is_compiled = !self.engine.ops().is_tuned();
        let long = is_compiled.then(|| "so ".repeat(PASS_TOKENS));
        let modes = if is_compiled { self.modes() } else { vec![AttentionMode::Causal] };
        let profile = Profile { reread_below: 1.0, ..self.policy.profile.clone() };
        let (eager, prompter) = (Policy { profile, ..self.policy.clone() }, &self.package.prompter);
        for (state, mode) in ["ok".to_owned()]
            .into_iter()
            .chain(long)
            .flat_map(|state| modes.iter().map(move |&mode| (state.clone(), mode)))
        {
            let mut request = Request::parse(&json!({"state": state, "questions": questions}).to_string())?;
            (request.attention_mode, request.orders) =
                (Some(mode), Some(Orders::Two).filter(|_| eager.profile.orders != Orders::One));
            let mut inquiry = match Inquiry::new(
                request,
                prompter,
                &eager,
                &Default::default(),
                Instant::now(),
                &|| true,
            ) {
                // The server would refuse this too.
                Err(RequestError::TooLong { .. } | RequestError::RecordTooLong { .. }) => continue,
                inquiry => inquiry?,
            };
            while inquiry.pending().next().is_some() {
                let logits = self.engine.read(&Vec::from_iter(inquiry.pending()), inquiry.attention_mode)?;
                inquiry.receive(&mut logits.into_iter(), prompter, &eager)?;
            }
        }
        Ok(())
    }

    /// Runs the self-checks of the model's release and the probes in an H2O folder. Returns how many passed.
    pub fn check_self(&self) -> Result<usize, EngineError> {
        let (package, engine) = (&self.package, &self.engine);
        let tolerance = self_check::tolerance(package, engine);
        let mut passed =
            self_check::replay(package, engine, &package.self_checks, AttentionMode::Causal, tolerance)?;
        if package.is_as_shipped {
            passed += self.probe_tokenizer()?;
            if let Some(reference) =
                ServeConfig::probe_reference(&package.base.path)?.filter(|_| self.policy.reads_two_way)
            {
                let requests: Vec<serde_json::Value> =
                    serde_json::from_str(TWO_WAY_PROBES).expect("valid JSON");
                // Another release may have other probes, whose requests are not known here.
                let checks = requests.into_iter().zip(reference.answers).filter(|(request, answers)| {
                    !answers.is_empty() && answers.keys().all(|id| request["questions"].get(id).is_some())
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
        let (Probes { probes }, tokenizer) = (text::read_json(&path)?, self.package.prompter.tokenizer());
        match probes.iter().find(|probe| tokenizer.encode(&probe.text).as_ref() != Ok(&probe.token_ids)) {
            None => Ok(probes.len()),
            Some(Probe { id, .. }) => {
                let reason =
                    format!("probe {id} gives other tokens; use the tokenizer.json that came with the model");
                Err(fulmen_formats::FormatError::invalid(&path, reason).into())
            }
        }
    }
}
