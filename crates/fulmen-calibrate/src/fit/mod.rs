//! Temperature scaling: fits one temperature for each question type and attention mode by
//! minimizing the NLL, and decides whether it should replace the model's own.
//!
//! A *subject* is a class of questions that share a temperature: one question type, or all
//! questions about images. A fit's *verdict* is to keep the shipped temperature or to refit it. A
//! *band* is a range of option counts, such as 3 to 5, that has a temperature of its own.

pub(crate) mod curve;
mod subject;
mod types;

use std::borrow::Cow;
use std::collections::BTreeMap;

use fulmen_data::{Flaw, Read, Reads};
use fulmen_decision::{AttentionMode, Calibration, TemperatureBand};

pub use types::{BandFit, FitOptions, FitSubject, FitVerdict, TemperatureFit};

use crate::error::CalibrateError;
use subject::fit_subject;

/// Refits the types' temperatures of the calibration in the reads' header, and returns the new
/// calibration with every fit. [`calibrate_questions`](crate::calibrate_questions) comes next.
///
/// A value stays as it was unless the reads give evidence against it.
pub fn calibrate(
    reads: &Reads,
    options: FitOptions,
) -> Result<(Calibration, Vec<TemperatureFit>), CalibrateError> {
    let indices_by_subject = indices_by_subject(&reads.reads);
    if indices_by_subject.is_empty() {
        return Err(CalibrateError::OnlySingleOptions);
    }

    let mut calibration = reads.calibration();
    // A type's temperature must be compared with the type's own, whatever some questions have.
    let shipped = calibration.clone().without_questions();
    let masked_reads = mask_rounded_options(&reads.reads);
    let mut fits = Vec::new();
    for ((mode, subject), indices) in indices_by_subject {
        let mut usable = indices.clone();
        usable.retain(|&index| is_usable(&masked_reads[index]));
        let mut fit = fit_subject(&masked_reads, &usable, subject, mode, &shipped, options);
        fit.left_out = indices.len() - usable.len();
        fits.push(fit);
    }
    let has_more_to_fit = options.per_question || options.automate.is_some();
    if !fits.iter().any(TemperatureFit::succeeded) && !has_more_to_fit {
        let reasons = fits
            .iter()
            .map(|fit| format!("{}: {}", fit.kind, fit.reason))
            .collect();
        return Err(CalibrateError::NothingFitted { reasons });
    }

    let adopted: Vec<&TemperatureFit> = fits
        .iter()
        .filter(|fit| fit.verdict == FitVerdict::Refit || (options.always_refit && fit.succeeded()))
        .collect();
    if !adopted.is_empty() {
        make_fallbacks_explicit(&mut calibration, &fits);
    }
    for fit in adopted {
        adopt(&mut calibration, fit);
    }
    // The result names the model of these reads, and older thresholds may be of another.
    if !calibration.is_of_same_weights(&reads.header.made_from) {
        calibration.withdraw_thresholds();
    }
    calibration.made_from = reads.header.made_from.clone();
    calibration.fits = fits.iter().map(|fit| serde_json::json!(fit)).collect();
    Ok((calibration.without_locations(), fits))
}

/// The indices of the reads that share each temperature. Questions with one option are skipped,
/// because their probability is 1 at any temperature.
fn indices_by_subject(reads: &[Read]) -> BTreeMap<(AttentionMode, FitSubject), Vec<usize>> {
    let mut indices: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for (index, read) in reads.iter().enumerate() {
        if read.options.len() > 1 {
            let key = (read.attention_mode, FitSubject::of(read));
            indices.entry(key).or_default().push(index);
        }
    }
    indices
}

/// Gives every fitted mode, and its images, temperatures of their own.
///
/// Without their own values, bidirectional reads fall back on the causal temperatures, and image
/// questions on the text temperatures. Adopting a causal or text fit would then change them too,
/// even if their own verdict is to keep what they have.
fn make_fallbacks_explicit(calibration: &mut Calibration, fits: &[TemperatureFit]) {
    // `for_mode_mut` gives a mode without values of its own a copy of the causal ones. The order is
    // reversed, so that the bidirectional mode gets its copy before the causal values are changed.
    for fit in fits.iter().rev() {
        let temperatures = calibration.for_mode_mut(fit.attention_mode);
        if fit.kind != FitSubject::Image || temperatures.image.is_some() {
            continue;
        }
        // If the text temperatures differ, no single value reproduces what images had before.
        let had_one_temperature = temperatures.bands.is_empty()
            && temperatures
                .by_type()
                .values()
                .all(|&temperature| temperature == fit.previous);
        temperatures.image = Some(if had_one_temperature {
            fit.previous
        } else {
            fit.temperature
        });
    }
}

/// Writes a fit's temperature and bands into the calibration.
fn adopt(calibration: &mut Calibration, fit: &TemperatureFit) {
    let temperatures = calibration.for_mode_mut(fit.attention_mode);
    match fit.kind {
        FitSubject::Image => temperatures.image = Some(fit.temperature),
        FitSubject::Text(kind) => {
            temperatures.set(kind, fit.temperature);
            temperatures
                .bands
                .extend(fit.bands.iter().map(|band| TemperatureBand {
                    kind,
                    options: band.options,
                    temperature: band.temperature,
                }));
        }
    }
}

/// Masks the options whose probability a server rounded to 0. The reads are copied only if any of
/// them has such an option.
fn mask_rounded_options(reads: &[Read]) -> Cow<'_, [Read]> {
    let mut masked = Cow::Borrowed(reads);
    for (index, read) in reads.iter().enumerate() {
        if read.flaw == Some(Flaw::Rounded) {
            condition_on_known_options(&mut masked.to_mut()[index]);
        }
    }
    masked
}

/// Turns a read into a choice among its options that were not rounded to 0.
///
/// A rounded option's logit is unknown, but the odds between the other options do not depend on
/// it. If the right answer is not among the other options, the read is marked as unusable.
fn condition_on_known_options(read: &mut Read) {
    /// Subtracting this from a logit makes its probability 0 at every allowed temperature.
    const MASK_OFFSET: f64 = 1e4;

    // All rounded options hold the same placeholder, which is the read's lowest logit.
    let placeholder = read.logits.iter().copied().fold(f64::INFINITY, f64::min);
    let mut known_targets = vec![0.0; read.logits.len()];
    for (option, &logit) in read.logits.iter().enumerate() {
        if logit > placeholder {
            known_targets[option] = read.target_probability(option);
        }
    }
    let known_mass: f64 = known_targets.iter().sum();
    if known_mass == 0.0 {
        // No fit uses a read with this flaw.
        read.flaw = Some(Flaw::Saturated);
    } else {
        let renormalized = known_targets.iter().map(|target| target / known_mass);
        read.target = Some(renormalized.collect());
    }
    for logit in &mut read.logits {
        if *logit == placeholder {
            *logit -= MASK_OFFSET;
        }
    }
}

/// Whether a fit may use the read: it has no flaw, or only a rounded option. A read that was
/// trained on would make the model overconfident, and no temperature can be taken out of an
/// averaged one.
///
/// Whether a read is averaged, floored or saturated depends on the model's confidence and not on
/// the label, so leaving it out does not bias the fit.
fn is_usable(read: &Read) -> bool {
    matches!(read.flaw, None | Some(Flaw::Rounded))
}
