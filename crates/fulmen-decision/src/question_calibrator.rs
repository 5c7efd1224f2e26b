//! Everything that a calibration does to one question. Serving and scoring both go through here, so
//! that they agree on each answer, and on whether it is automated.

use crate::attention::AttentionMode;
use crate::calibration::Temperatures;
use crate::probabilities::{LogitCalibrator, first_maximum};
use crate::question::QuestionType;
use crate::recurring::{AutomationThreshold, QuestionValues, ThresholdScope};

/// A question, as far as a calibration tells questions apart.
#[derive(Clone, Copy, Debug)]
pub struct AskedQuestion<'a> {
    /// The question's id.
    pub id: &'a str,
    /// The question's type.
    pub kind: QuestionType,
    /// The keys of the options, in the order of the logits.
    pub options: &'a [String],
    /// Whether the question's request has an image.
    pub has_image: bool,
    /// The mode in which the question is read.
    pub attention_mode: AttentionMode,
}

impl AskedQuestion<'_> {
    /// The question's own values. They were fitted on text, and do not apply to images.
    pub fn own_values(self, temperatures: &Temperatures) -> Option<&QuestionValues> {
        if self.has_image {
            return None;
        }
        let mut questions = temperatures.questions.iter();
        questions.find(|own| own.question.matches(self.id, self.kind, self.options))
    }

    /// The promise that is about this question: its own, or else that of its type.
    pub fn promise(self, temperatures: &Temperatures) -> Option<&AutomationThreshold> {
        if self.has_image {
            return None;
        }
        let mut of_type = None;
        for promise in &temperatures.thresholds {
            if promise.attention_mode != self.attention_mode {
                continue;
            }
            match &promise.scope {
                ThresholdScope::Question(key) if key.matches(self.id, self.kind, self.options) => {
                    return Some(promise);
                }
                ThresholdScope::Type(kind) if *kind == self.kind => of_type = Some(promise),
                _ => {}
            }
        }
        // The type's threshold was tested on the type's temperature, and on real decisions.
        of_type.filter(|_| self.own_values(temperatures).is_none() && self.options.len() > 1)
    }
}

/// The temperature, the floor, the biases and the threshold of one question.
#[derive(Clone, Debug, PartialEq)]
pub struct QuestionCalibrator {
    /// The temperature and the yes/no floor.
    pub scaling: LogitCalibrator,
    /// Whether the calibration has values for this very question.
    pub has_own_values: bool,
    /// One bias for each option, or none at all.
    pub biases: Vec<f64>,
    /// The least top probability at which the answer is automated, if there is one.
    pub threshold: Option<f64>,
}

impl QuestionCalibrator {
    /// Chooses the values. The question's own come before those of its band and its type.
    pub fn new(temperatures: &Temperatures, question: AskedQuestion) -> Self {
        let mut scaling = LogitCalibrator::new(
            temperatures,
            question.kind,
            question.options.len(),
            question.has_image,
        );
        let mut biases = Vec::new();
        let own_values = question.own_values(temperatures);
        if let Some(own) = own_values {
            scaling.temperature = own.temperature;
            if !own.biases.is_empty() {
                biases.extend(question.options.iter().map(|option| own.bias(option)));
            }
        }
        let promise = question.promise(temperatures);
        Self {
            scaling,
            has_own_values: own_values.is_some(),
            biases,
            threshold: promise.and_then(|promise| promise.in_force(temperatures)),
        }
    }

    /// Adds the biases to raw logits, so that only the temperature is left to apply:
    /// `(z + T b) / T = z / T + b`.
    pub fn add_biases(&self, logits: &mut [f64]) {
        for (logit, bias) in logits.iter_mut().zip(&self.biases) {
            *logit += self.scaling.temperature * bias;
        }
    }

    /// Turns the log probabilities that this calibrator gave back into raw logits.
    pub fn undo(&self, log_probabilities: &mut [f64]) {
        for (option, value) in log_probabilities.iter_mut().enumerate() {
            let bias = self.biases.get(option).copied().unwrap_or(0.0);
            *value = (*value - bias) * self.scaling.temperature;
        }
    }

    /// The probabilities of one read's raw logits, before any floor.
    pub fn probabilities(&self, mut logits: Vec<f64>) -> Vec<f64> {
        self.add_biases(&mut logits);
        self.scaling.softmax(&logits)
    }

    /// Whether an answer is automated, given the probabilities of its first read before any floor.
    pub fn automates(&self, probabilities: &[f64]) -> bool {
        let top = probabilities[first_maximum(probabilities)];
        self.threshold.is_some_and(|threshold| top >= threshold)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::calibration::CalibrationOverrides;

    fn temperatures() -> Temperatures {
        let team = json!({"id": "team", "type": "choice", "options": ["b", "a"]});
        let promise = |scope, threshold: f64, tested_with| {
            json!({
                "scope": scope, "attention_mode": "causal", "accuracy": 0.95,
                "threshold": threshold, "tested_with": tested_with,
            })
        };
        let values = json!({
            "choice": 3.0, "noul": 1.0, "score": 1.0,
            "questions": [{"question": team, "temperature": 2.0, "biases": {"a": 1.5}}],
            "thresholds": [
                promise(json!({"type": "choice"}), 0.9, json!([3.0])),
                promise(json!({"question": team}), 0.7, json!([2.0, 1.5, 0.0])),
            ],
        });
        serde_json::from_value(values).unwrap()
    }

    fn calibrator(
        temperatures: &Temperatures,
        options: [&str; 2],
        change: fn(&mut AskedQuestion),
    ) -> QuestionCalibrator {
        let options = options.map(String::from);
        let mut question = AskedQuestion {
            id: "team",
            kind: QuestionType::Choice,
            options: &options,
            has_image: false,
            attention_mode: AttentionMode::Causal,
        };
        change(&mut question);
        QuestionCalibrator::new(temperatures, question)
    }

    #[test]
    fn a_bias_follows_its_option_and_is_added_after_the_temperature() {
        let own = calibrator(&temperatures(), ["b", "a"], |_| {});
        // The scaled logits are 3 / 2 and 0 / 2 + 1.5.
        assert!((own.probabilities(vec![3.0, 0.0])[0] - 0.5).abs() < 1e-12);
        assert_eq!(own.threshold, Some(0.7));

        let mut scaled = [1.5, 1.5];
        own.undo(&mut scaled);
        assert_eq!(scaled, [3.0, 0.0]);
    }

    #[test]
    fn another_id_or_other_options_get_the_values_of_the_type() {
        let other_id = calibrator(&temperatures(), ["a", "b"], |asked| asked.id = "other");
        let other_options = calibrator(&temperatures(), ["a", "c"], |_| {});
        for found in [other_id, other_options] {
            assert_eq!(found.scaling.temperature, 3.0);
            assert!(found.biases.is_empty());
            assert_eq!(found.threshold, Some(0.9));
        }
    }

    #[test]
    fn a_threshold_applies_only_to_the_probabilities_that_were_tested() {
        let tested = temperatures();
        let threshold_under = |values: &Temperatures, change: fn(&mut AskedQuestion)| {
            calibrator(values, ["a", "b"], change).threshold
        };
        assert_eq!(
            threshold_under(&tested, |asked| asked.has_image = true),
            None
        );
        let two_way: fn(&mut AskedQuestion) =
            |asked| asked.attention_mode = AttentionMode::Bidirectional;
        assert_eq!(threshold_under(&tested, two_way), None);

        let mut overrides = CalibrationOverrides::default();
        overrides.temperatures.choice = Some(0.5);
        let sharpened = overrides.apply(tested.clone());
        assert_eq!(threshold_under(&sharpened, |_| {}), None);
        assert_eq!(threshold_under(&sharpened, |asked| asked.id = "x"), None);

        // A question with values of its own does not fall back on its type's threshold.
        let mut without_own = tested;
        without_own.thresholds.pop();
        assert_eq!(threshold_under(&without_own, |_| {}), None);
    }
}
