//! All the steps from reads to the calibration that is written: the fits of the types, any policy,
//! the fits of recurring questions, and the thresholds.

use fulmen_data::Reads;
use fulmen_decision::Calibration;

use crate::error::CalibrateError;
use crate::fit::{FitOptions, TemperatureFit, calibrate};
use crate::policy::{CalibrationPolicy, PolicyRow, policy_table};
use crate::questions::{QuestionEvidence, calibrate_questions};
use crate::values::{ChosenValue, list_values};

/// A calibration, with the evidence for it.
#[derive(Clone, Debug)]
pub struct CalibrationChoice {
    /// The calibration to write.
    pub calibration: Calibration,
    /// The fit of each type's temperature. A verdict here is only that of the rows, which the
    /// options and the policy can overrule.
    pub fits: Vec<TemperatureFit>,
    /// The policy whose values were taken, if one was asked for.
    pub policy: Option<CalibrationPolicy>,
    /// What each policy would choose.
    pub policies: Vec<PolicyRow>,
    /// The fits of recurring questions, and the tests of thresholds.
    pub evidence: QuestionEvidence,
    /// Each value of `calibration`, beside the one that it replaces.
    pub values: Vec<ChosenValue>,
}

impl CalibrationChoice {
    /// Refits the calibration in the reads' header.
    pub fn new(
        reads: &Reads,
        options: FitOptions,
        policy: Option<CalibrationPolicy>,
    ) -> Result<Self, CalibrateError> {
        let (fitted, fits) = calibrate(reads, options)?;
        let policies = policy_table(reads, &fitted, &fits);
        let mut calibration = fitted.clone();
        let policy_row = policies.iter().find(|row| Some(row.policy) == policy);
        if let Some(row) = policy_row {
            adopt_policy(&mut calibration, row);
        }
        let policy = policy_row.map(|row| row.policy);
        let evidence = calibrate_questions(reads, &mut calibration, options);

        let mut choice = Self {
            calibration,
            fits,
            policy,
            policies,
            evidence,
            values: Vec::new(),
        };
        choice.values = list_values(reads, &fitted, &choice, options);
        Ok(choice)
    }
}

/// Replaces the calibration's values by those of a policy, and records the policy's name.
fn adopt_policy(calibration: &mut Calibration, row: &PolicyRow) {
    calibration.causal = row.temperatures.causal.clone();
    calibration.bidirectional = row.temperatures.bidirectional.clone();
    calibration
        .made_from
        .insert("policy".into(), row.policy.to_string());
}
