//! Parses `--applied`, which names the temperatures that another server has already applied.
//!
//! A server returns probabilities. To recover the raw logits from those probabilities, the server's
//! temperatures must be known.

use std::path::Path;

use anyhow::{Context, Result, bail};
use fulmen_decision::{Calibration, QuestionType};
use fulmen_export::CalibrationDestination;
use fulmen_formats::has_format;
use fulmen_formats::stored::Stored;

const USAGE: &str = "--applied must be a number such as 0.8, a list such as \
                     choice=0.75,noul=0.8,score=0.65, or a file that exists";

/// Parses the flag's value: a number, a `TYPE=NUMBER` list, a calibration file, or a model's path.
pub fn parse(text: &str) -> Result<Calibration> {
    let path = Path::new(text);
    let is_number = text.parse::<f64>().is_ok();
    if is_number || !path.exists() {
        return parse_list(text);
    }
    if has_format(path, Calibration::FORMAT) {
        return Ok(Calibration::open(path)?);
    }
    Ok(CalibrationDestination::calibration_of(path)?.unwrap_or_default())
}

/// Parses `TYPE=NUMBER` entries that are separated by commas, or one number for all question types.
fn parse_list(text: &str) -> Result<Calibration> {
    let mut calibration = Calibration::default();
    let temperatures = &mut calibration.causal;
    for entry in text.split(',') {
        let (name, number) = entry.split_once('=').unwrap_or(("", entry));
        let temperature: f64 = number.trim().parse().ok().context(USAGE)?;
        // A number without a name cannot be one entry among several.
        if name.is_empty() && entry != text {
            bail!(USAGE);
        }
        match name.trim() {
            "" => {
                for question_type in QuestionType::ALL {
                    temperatures.set(question_type, temperature);
                }
            }
            "image" => temperatures.image = temperatures.image.or(Some(temperature)),
            type_name => {
                let question_type = QuestionType::ALL
                    .into_iter()
                    .find(|question_type| question_type.name() == type_name)
                    .context(USAGE)?;
                temperatures.set(question_type, temperature);
            }
        }
    }
    calibration.validate(Path::new("--applied"))?;
    Ok(calibration)
}
