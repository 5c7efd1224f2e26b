//! Compares the shipped and the chosen calibration value by value, and says why each is as it is.

use std::collections::BTreeSet;

use fulmen_data::{LevelNames, Reads};
use fulmen_decision::{
    AttentionMode, Calibration, QuestionKey, QuestionType, Temperatures, ThresholdScope,
};

use super::{ChosenValue, ValueKind, ValueSetting, ValueVerdict};
use crate::choice::CalibrationChoice;
use crate::fit::{FitOptions, FitSubject, FitVerdict, TemperatureFit};
use crate::report::type_name;

/// Lists the values of `choice`. `fitted` is its calibration before any policy.
pub(crate) fn list_values(
    reads: &Reads,
    fitted: &Calibration,
    choice: &CalibrationChoice,
    options: FitOptions,
) -> Vec<ChosenValue> {
    let shipped = reads.calibration();
    let mut modes = BTreeSet::from([AttentionMode::Causal]);
    modes.extend(choice.fits.iter().map(|fit| fit.attention_mode));
    if choice.calibration.bidirectional.is_some() {
        modes.insert(AttentionMode::Bidirectional);
    }

    let mut values = Vec::new();
    for mode in modes {
        let listing = ModeListing {
            mode,
            shipped: shipped.for_mode(mode),
            fitted: fitted.for_mode(mode),
            chosen: choice.calibration.for_mode(mode),
            choice,
            options,
            levels: &reads.header.levels,
        };
        values.extend(listing.values());
    }
    values
}

/// The values of one attention mode at each step of a refit.
struct ModeListing<'a> {
    mode: AttentionMode,
    shipped: &'a Temperatures,
    fitted: &'a Temperatures,
    chosen: &'a Temperatures,
    choice: &'a CalibrationChoice,
    options: FitOptions,
    levels: &'a LevelNames,
}

impl ModeListing<'_> {
    fn values(&self) -> Vec<ChosenValue> {
        let mut values = Vec::new();
        for kind in QuestionType::ALL {
            values.push(self.temperature(FitSubject::Text(kind)));
        }
        if self.chosen.image.is_some() || self.fit_of(FitSubject::Image).is_some() {
            values.push(self.temperature(FitSubject::Image));
        }
        if self.shipped.noul_floor > 0.0 || self.chosen.noul_floor > 0.0 {
            values.push(self.floor());
        }

        let mut questions = BTreeSet::new();
        let mut scopes = BTreeSet::new();
        for temperatures in [self.shipped, self.chosen] {
            questions.extend(temperatures.questions.iter().map(|own| &own.question));
            for promise in &temperatures.thresholds {
                if promise.attention_mode == self.mode {
                    scopes.insert(&promise.scope);
                }
            }
        }
        values.extend(questions.into_iter().map(|key| self.question(key)));
        values.extend(scopes.into_iter().map(|scope| self.threshold(scope)));
        values
    }

    /// The value that `setting_in` finds in the two calibrations, as yet without a reason.
    fn compare(
        &self,
        name: String,
        kind: ValueKind,
        subject: FitSubject,
        setting_in: impl Fn(&Temperatures) -> ValueSetting,
    ) -> ChosenValue {
        let shipped = setting_in(self.shipped);
        let chosen = setting_in(self.chosen);
        let verdict = match kind {
            _ if chosen == shipped => ValueVerdict::Keep,
            _ if chosen.value.is_none() => ValueVerdict::Remove,
            ValueKind::Floor | ValueKind::Threshold => ValueVerdict::Set,
            _ if chosen != setting_in(self.fitted) && kind == ValueKind::Temperature => {
                ValueVerdict::Tune
            }
            ValueKind::Temperature | ValueKind::Question => ValueVerdict::Refit,
        };
        ChosenValue {
            name: match self.mode {
                AttentionMode::Causal => name,
                AttentionMode::Bidirectional => format!("two-way {name}"),
            },
            kind,
            subject,
            question: None,
            attention_mode: self.mode,
            shipped,
            chosen,
            verdict,
            reason: String::new(),
        }
    }

    fn fit_of(&self, subject: FitSubject) -> Option<&TemperatureFit> {
        let mut fits = self.choice.fits.iter();
        fits.find(|fit| fit.kind == subject && fit.attention_mode == self.mode)
    }

    fn temperature(&self, subject: FitSubject) -> ChosenValue {
        let name = format!("{} temperature", subject.name_for_people());
        let mut value = self.compare(name, ValueKind::Temperature, subject, |temperatures| {
            temperature_setting(temperatures, subject)
        });
        let is_kept = value.verdict == ValueVerdict::Keep;
        value.reason = match self.fit_of(subject) {
            _ if value.verdict == ValueVerdict::Tune => {
                "the policy \"board\" tunes it for JevBench's leaderboard".into()
            }
            None if is_kept => "these rows have no such question".into(),
            None => "it follows the one-way temperature".into(),
            Some(fit) if is_kept || fit.verdict == FitVerdict::Refit => fit.reason.clone(),
            Some(fit) if self.options.always_refit && fit.succeeded() => {
                format!("every fit was to be taken, although {}", fit.reason)
            }
            Some(_) => "images get one of their own, so that they do not follow the types".into(),
        };
        value
    }

    fn floor(&self) -> ChosenValue {
        let name = "yes/no floor".to_owned();
        let subject = FitSubject::Text(QuestionType::Noul);
        let mut value = self.compare(name, ValueKind::Floor, subject, |temperatures| {
            let floor = temperatures.noul_floor;
            ValueSetting::of((floor > 0.0).then_some(floor))
        });
        value.reason = match self.choice.policy {
            Some(policy) if value.verdict != ValueVerdict::Keep => {
                format!("the policy \"{policy}\" chooses this")
            }
            Some(policy) => format!("the policy \"{policy}\" leaves it"),
            None => "only a policy changes it".into(),
        };
        value
    }

    fn question(&self, key: &QuestionKey) -> ChosenValue {
        let name = format!("question {:?}", key.id);
        let subject = FitSubject::Text(key.kind);
        let option_names = self.levels.of_question(&key.id, key.kind, &key.options);
        let mut value =
            self.compare(
                name,
                ValueKind::Question,
                subject,
                |temperatures| match temperatures.of_question(key) {
                    Some(own) => ValueSetting {
                        biases: option_names.rename(&own.biases),
                        ..ValueSetting::of(Some(own.temperature))
                    },
                    None => ValueSetting::default(),
                },
            );
        let was_fitted = self.choice.evidence.questions.iter().any(|fit| {
            fit.attention_mode == self.mode
                && key.matches(&fit.question, fit.kind, &fit.options)
                && !fit.is_advice
        });
        let reason = match value.verdict {
            ValueVerdict::Keep if was_fitted => "a new fit is no clear gain out of fold",
            ValueVerdict::Keep => "it was not fitted again",
            _ if !was_fitted => "it follows the one-way values",
            ValueVerdict::Remove => "no values of its own beat its type's temperature out of fold",
            _ => "these values beat its type's temperature out of fold",
        };
        value.reason = reason.into();
        value.question = Some(key.id.clone());
        value
    }

    fn threshold(&self, scope: &ThresholdScope) -> ChosenValue {
        let name = match scope.question_id() {
            Some(id) => format!("threshold of {id:?}"),
            None => format!("threshold of any other {}", type_name(scope.kind())),
        };
        let subject = FitSubject::Text(scope.kind());
        let mut value = self.compare(name, ValueKind::Threshold, subject, |temperatures| {
            threshold_setting(temperatures, scope, self.mode)
        });
        let mut tests = self.choice.evidence.thresholds.iter();
        let test = tests.find(|test| test.scope == *scope && test.attention_mode == self.mode);
        value.reason = match test.map(|test| &test.reason) {
            Some(Some(failure)) => format!("none holds, as {failure}"),
            Some(None) => "it passes the test on these rows".into(),
            None if value.verdict == ValueVerdict::Keep => "it was not tested again".into(),
            None => "it was tested on other probabilities or weights".into(),
        };
        value.question = scope.question_id().map(str::to_owned);
        value
    }
}

fn temperature_setting(temperatures: &Temperatures, subject: FitSubject) -> ValueSetting {
    let FitSubject::Text(kind) = subject else {
        return ValueSetting::of(temperatures.image);
    };
    let mut bands = temperatures.bands.clone();
    bands.retain(|band| band.kind == kind);
    bands.sort_by_key(|band| band.options);
    ValueSetting {
        bands,
        ..ValueSetting::of(Some(temperatures.of_type(kind)))
    }
}

/// A promise that is not in force automates nothing, and so counts as none.
fn threshold_setting(
    temperatures: &Temperatures,
    scope: &ThresholdScope,
    mode: AttentionMode,
) -> ValueSetting {
    for promise in &temperatures.thresholds {
        if promise.scope == *scope
            && promise.attention_mode == mode
            && let Some(threshold) = promise.in_force(temperatures)
        {
            return ValueSetting {
                accuracy: Some(promise.accuracy),
                ..ValueSetting::of(Some(threshold))
            };
        }
    }
    ValueSetting::default()
}
