//! The step from a question's logits to its probabilities, for serving and for evaluation.
//! [`QuestionCalibrator`](crate::QuestionCalibrator) adds the values of a recurring question to it.
//!
//! 1. [`LogitCalibrator::new`] chooses the temperature and the floor for the question.
//! 2. [`LogitCalibrator::softmax`] turns the logits of one read into probabilities.
//! 3. [`LogitCalibrator::apply_noul_floor`] applies the floor to a yes/no answer.
//!
//! The last two steps are separate because a question can be read several times. The reads'
//! probabilities are then averaged, and the floor applies to the average.

use crate::calibration::Temperatures;
use crate::question::QuestionType;

/// The temperature and the yes/no floor that apply to one question.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LogitCalibrator {
    /// The divisor of the logits.
    pub temperature: f64,
    /// The least probability of the likelier side of a yes/no answer. 0 changes nothing.
    pub noul_floor: f64,
}

impl LogitCalibrator {
    /// Chooses the values for a question. The temperature is the first of these that exists:
    ///
    /// 1. the image temperature, if the question's request has an image;
    /// 2. the temperature of the band (a range of option counts) that covers the question's type
    ///    and option count;
    /// 3. the temperature of the question's type.
    pub fn new(
        temperatures: &Temperatures,
        kind: QuestionType,
        option_count: usize,
        has_image: bool,
    ) -> Self {
        let band = temperatures
            .bands
            .iter()
            .find(|band| band.covers(kind, option_count));
        let temperature = match (temperatures.image, band) {
            (Some(image_temperature), _) if has_image => image_temperature,
            (_, Some(band)) => band.temperature,
            (_, None) => temperatures.of_type(kind),
        };
        Self {
            temperature,
            noul_floor: temperatures.noul_floor,
        }
    }

    /// One probability for each option, from one logit for each option.
    pub fn softmax(self, logits: &[f64]) -> Vec<f64> {
        softmax(logits, self.temperature)
    }

    /// Raises the likelier side of a yes/no answer to the floor, and lowers the other side to
    /// match. A tie counts as yes. `yes_index` says which of the two probabilities is that of yes.
    pub fn apply_noul_floor(self, probabilities: &mut [f64], yes_index: usize) {
        let no_index = 1 - yes_index;
        let yes = probabilities[yes_index];
        let leans_to_yes = yes >= 0.5;
        let complement = 1.0 - self.noul_floor;
        if leans_to_yes && yes < self.noul_floor {
            probabilities[yes_index] = self.noul_floor;
            probabilities[no_index] = complement;
        } else if !leans_to_yes && yes > complement {
            probabilities[yes_index] = complement;
            probabilities[no_index] = self.noul_floor;
        }
    }
}

/// `log(softmax(logits / temperature))`.
pub fn log_softmax(logits: &[f64], temperature: f64) -> Vec<f64> {
    let largest = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let scaled = logits.iter().map(|logit| (logit - largest) / temperature);
    let log_total = scaled.clone().map(f64::exp).sum::<f64>().ln();
    scaled.map(|logit| logit - log_total).collect()
}

/// `softmax(logits / temperature)`.
pub fn softmax(logits: &[f64], temperature: f64) -> Vec<f64> {
    log_softmax(logits, temperature)
        .into_iter()
        .map(f64::exp)
        .collect()
}

/// The argmax of `values`. Of equal values, the earliest wins.
pub fn first_maximum(values: &[f64]) -> usize {
    let mut best = 0;
    for (index, &value) in values.iter().enumerate() {
        if value > values[best] {
            best = index;
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::calibration::TemperatureBand;

    const FLOOR: f64 = 0.75;

    /// The temperature of a choice question, where the type has 1, its band 2, and images `image`.
    fn temperature(image: Option<f64>, option_count: usize, has_image: bool) -> f64 {
        let kind = QuestionType::Choice;
        let band = TemperatureBand {
            kind,
            options: [3, 5],
            temperature: 2.0,
        };
        let temperatures = Temperatures {
            image,
            bands: vec![band],
            ..Temperatures::default()
        };
        LogitCalibrator::new(&temperatures, kind, option_count, has_image).temperature
    }

    fn floored(mut probabilities: [f64; 2], yes_index: usize) -> [f64; 2] {
        let calibrator = LogitCalibrator {
            temperature: 1.0,
            noul_floor: FLOOR,
        };
        calibrator.apply_noul_floor(&mut probabilities, yes_index);
        probabilities
    }

    #[test]
    fn the_image_temperature_wins_over_a_band() {
        assert_eq!(temperature(Some(3.0), 4, true), 3.0);
    }

    #[test]
    fn a_band_applies_where_the_image_temperature_does_not() {
        assert_eq!(temperature(Some(3.0), 4, false), 2.0);
        assert_eq!(temperature(None, 4, true), 2.0);
    }

    #[test]
    fn the_type_applies_outside_its_bands() {
        assert_eq!(temperature(None, 6, false), 1.0);
    }

    #[test]
    fn the_floor_raises_the_likelier_side() {
        assert_eq!(floored([0.6, 0.4], 0), [FLOOR, 1.0 - FLOOR]);
        assert_eq!(floored([0.4, 0.6], 0), [1.0 - FLOOR, FLOOR]);
    }

    #[test]
    fn the_floor_gives_a_tie_to_yes() {
        assert_eq!(floored([0.5, 0.5], 1), [1.0 - FLOOR, FLOOR]);
    }

    #[test]
    fn the_floor_leaves_a_confident_answer() {
        assert_eq!(floored([0.1, 0.9], 0), [0.1, 0.9]);
    }
}
