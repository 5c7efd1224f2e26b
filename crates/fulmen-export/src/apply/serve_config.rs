//! Temperatures into H2O's `serve_config.json` and `serve_config_two_way.json`.

use std::path::Path;

use fulmen_decision::{AttentionMode, Calibration, QuestionType, ServeConfig, Temperatures};
use fulmen_formats::{FormatError, JsonText, text};
use serde_json::json;

use super::Edit;

/// The keys of one mode's temperatures, floor and image temperature.
type Places = [&'static [&'static str]; 3];
const OWN_FILE: Places = [&["temperature"], &["noul_floor"], &["image", "temperature"]];
const TWO_WAY_BLOCK: Places = [
    &["two_way", "temperature"],
    &["two_way", "noul_floor"],
    &["two_way", "image_temperature"],
];

pub fn open(path: &Path) -> Result<(JsonText, Option<JsonText>), FormatError> {
    let second = path.with_file_name(ServeConfig::TWO_WAY_FILE);
    Ok((
        JsonText::open(path)?,
        second
            .exists()
            .then(|| JsonText::open(&second))
            .transpose()?,
    ))
}

pub fn calibration(
    one_way: &JsonText,
    two_way: Option<&JsonText>,
) -> Result<Calibration, FormatError> {
    let parse = |file: &JsonText| {
        text::from_value::<ServeConfig>(&file.get(&[]))
            .map_err(|reason| FormatError::invalid(&file.path, reason))
    };
    let calibration = parse(one_way)?.calibration(two_way.map(parse).transpose()?.as_ref());
    calibration.validate(&one_way.path).map(|()| calibration)
}

pub fn edits(
    path: &Path,
    wanted: &Calibration,
) -> Result<(Vec<Edit<'static>>, Calibration), FormatError> {
    let (mut one_way, mut two_way) = open(path)?;
    let texts = |one_way: &JsonText, two_way: &Option<JsonText>| {
        [Some(one_way), two_way.as_ref()]
            .map(|file| file.map(|file| (file.path.clone(), file.text.clone())))
    };
    let (before, old_texts) = (
        calibration(&one_way, two_way.as_ref())?,
        texts(&one_way, &two_way),
    );
    write(&mut one_way, OWN_FILE, &before.causal, &wanted.causal);

    // The block takes what it lacks from the one-way values, so it may just have changed. Adding a block would turn two-way reading on.
    let now = calibration(&one_way, two_way.as_ref())?;
    let two_way_wish = wanted
        .bidirectional
        .as_ref()
        .unwrap_or(before.for_mode(AttentionMode::Bidirectional));
    match (&mut two_way, &now.bidirectional) {
        (Some(file), Some(now)) => write(file, OWN_FILE, now, two_way_wish),
        (None, Some(now)) => write(&mut one_way, TWO_WAY_BLOCK, now, two_way_wish),
        _ => {}
    }
    let changed = texts(&one_way, &two_way)
        .into_iter()
        .zip(old_texts)
        .filter(|(new, old)| new != old)
        .filter_map(|(new, _)| new);
    Ok((
        changed.map(|(path, text)| Edit::Text(path, text)).collect(),
        calibration(&one_way, two_way.as_ref())?,
    ))
}

/// Sets the values that differ.
fn write(
    file: &mut JsonText,
    [by_type, floor, image]: Places,
    now: &Temperatures,
    wanted: &Temperatures,
) {
    for kind in QuestionType::ALL
        .into_iter()
        .filter(|&kind| now.of_type(kind) != wanted.of_type(kind))
    {
        match file.get(by_type).is_object() {
            true => file.set(
                &[by_type, &[kind.name()]].concat(),
                json!(wanted.of_type(kind)),
            ),
            false => file.set(by_type, json!(wanted.by_type())),
        }
    }
    if now.noul_floor != wanted.noul_floor {
        file.set(floor, json!(wanted.noul_floor));
    }
    // A config without an image block serves no images, and must stay so.
    if let Some(temperature) = wanted
        .image
        .filter(|_| now.image != wanted.image && file.get(&["image"]).is_object())
    {
        file.set(image, json!(temperature));
    }
}
