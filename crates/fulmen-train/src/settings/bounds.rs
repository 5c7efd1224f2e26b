//! The bounds that an entry in the table of training settings can have.

use std::collections::BTreeMap;

use super::error::TrainingSettingsError;

/// A count from 1 up to and including this maximum.
pub(super) struct OneTo(pub usize);

/// A number from 0 up to and including this maximum.
pub(super) struct ZeroTo(pub f64);

/// A finite number above 0.
pub(super) struct Positive;

/// A value that can be checked against bounds of the type `B`.
pub(super) trait Bounded<B> {
    /// Fails if the value is outside `bounds`. The error calls the value `name`.
    fn check(&self, name: &'static str, bounds: B) -> Result<(), TrainingSettingsError>;
}

impl Bounded<OneTo> for usize {
    fn check(&self, name: &'static str, OneTo(max): OneTo) -> Result<(), TrainingSettingsError> {
        let value = *self;
        if !(1..=max).contains(&value) {
            return Err(TrainingSettingsError::CountOutOfRange { name, value, max });
        }
        Ok(())
    }
}

impl Bounded<ZeroTo> for f64 {
    fn check(&self, name: &'static str, ZeroTo(max): ZeroTo) -> Result<(), TrainingSettingsError> {
        let value = *self;
        if !(0.0..=max).contains(&value) {
            return Err(TrainingSettingsError::OutOfRange { name, value, max });
        }
        Ok(())
    }
}

impl Bounded<ZeroTo> for usize {
    fn check(&self, name: &'static str, bounds: ZeroTo) -> Result<(), TrainingSettingsError> {
        (*self as f64).check(name, bounds)
    }
}

impl Bounded<Positive> for f64 {
    fn check(&self, name: &'static str, _: Positive) -> Result<(), TrainingSettingsError> {
        let value = *self;
        if !value.is_finite() || value <= 0.0 {
            return Err(TrainingSettingsError::NotPositive { name, value });
        }
        Ok(())
    }
}

impl Bounded<Positive> for f32 {
    fn check(&self, name: &'static str, _: Positive) -> Result<(), TrainingSettingsError> {
        f64::from(*self).check(name, Positive)
    }
}

/// The bounds of a map of weights apply to each weight.
impl<Name> Bounded<Positive> for BTreeMap<Name, f64> {
    fn check(&self, _name: &'static str, _: Positive) -> Result<(), TrainingSettingsError> {
        for weight in self.values() {
            weight.check("a weight", Positive)?;
        }
        Ok(())
    }
}

/// An unset value is within any bounds.
impl<B, T: Bounded<B>> Bounded<B> for Option<T> {
    fn check(&self, name: &'static str, bounds: B) -> Result<(), TrainingSettingsError> {
        match self {
            Some(value) => value.check(name, bounds),
            None => Ok(()),
        }
    }
}
