//! Compares calibrations value by value, and carries the differences over to another calibration.
//!
//! A *band* is a range of numbers of options, such as 3 to 5, that has a temperature of its own.
//! `noul_floor` is the yes/no floor.

use fulmen_data::LevelNames;
use fulmen_decision::{
    AttentionMode, Calibration, QuestionType, TemperatureBand, Temperatures, ThresholdScope,
};
use indexmap::IndexMap;

/// Starts the name of each value for bidirectional attention.
const TWO_WAY_PREFIX: &str = "two-way ";
/// Comes before the option in the name of a bias.
const OPTION_SEPARATOR: &str = ", for option ";
/// A GGUF file stores temperatures as `f32`, so a value may come back changed by this much.
const STORAGE_TOLERANCE: f64 = 1e-6;

/// Returns `own`, which is one file's calibration, but with each value that differs between `old`
/// and `new` taken from `new`. It keeps its own thresholds, as far as they still hold.
pub(super) fn with_changes(own: &Calibration, old: &Calibration, new: &Calibration) -> Calibration {
    let mut result = Calibration {
        causal: own.causal.clone(),
        bidirectional: own.bidirectional.clone(),
        ..new.clone()
    };
    // Two-way values come first, because missing ones start as a copy of the one-way values.
    if new.bidirectional.is_some() && new.bidirectional != old.bidirectional {
        let mode = AttentionMode::Bidirectional;
        copy_changes(
            result.for_mode_mut(mode),
            old.for_mode(mode),
            new.for_mode(mode),
        );
    }
    copy_changes(&mut result.causal, &old.causal, &new.causal);
    for temperatures in result.modes_mut() {
        temperatures.withdraw_outdated_thresholds();
    }
    // The result has the provenance of `new`, which says with which conversion thresholds apply.
    let key = Calibration::WEIGHTS_FORMAT_KEY;
    if own.made_from.get(key) != new.made_from.get(key) {
        result.withdraw_thresholds();
    }
    result
}

fn copy_changes(result: &mut Temperatures, old: &Temperatures, new: &Temperatures) {
    for kind in QuestionType::ALL {
        let new_bands = bands_of(new, kind);
        if old.of_type(kind) != new.of_type(kind) || bands_of(old, kind) != new_bands {
            // Setting a type's temperature also removes its bands.
            result.set(kind, new.of_type(kind));
            result.bands.extend(new_bands);
        }
    }
    for values in old.questions.iter().chain(&new.questions) {
        let question = &values.question;
        if old.of_question(question).is_some() != new.of_question(question).is_some() {
            // The type's threshold would now be about other questions than it was tested on.
            let of_type = ThresholdScope::Type(question.kind);
            for promise in result
                .thresholds
                .iter_mut()
                .filter(|it| it.scope == of_type)
            {
                promise.threshold = None;
            }
        }
        if old.of_question(question) != new.of_question(question) {
            result.questions.retain(|own| own.question != *question);
            result.questions.extend(new.of_question(question).cloned());
        }
    }
    result
        .questions
        .sort_by(|left, right| left.question.cmp(&right.question));
    if old.image != new.image {
        result.image = new.image;
    }
    if old.noul_floor != new.noul_floor {
        result.noul_floor = new.noul_floor;
    }
}

/// A question type's bands, which are its temperatures for certain numbers of options.
fn bands_of(temperatures: &Temperatures, kind: QuestionType) -> Vec<TemperatureBand> {
    temperatures
        .bands
        .iter()
        .filter(|band| band.kind == kind)
        .cloned()
        .collect()
}

/// Every value of a calibration, under the name that the user sees.
pub(super) fn named_values(calibration: &Calibration) -> IndexMap<String, f64> {
    let mut values = IndexMap::new();
    add_named_values(&mut values, "", &calibration.causal);
    if let Some(two_way) = &calibration.bidirectional {
        add_named_values(&mut values, TWO_WAY_PREFIX, two_way);
    }
    values
}

fn add_named_values(values: &mut IndexMap<String, f64>, prefix: &str, temperatures: &Temperatures) {
    for kind in QuestionType::ALL {
        values.insert(format!("{prefix}{kind}"), temperatures.of_type(kind));
    }
    for band in &temperatures.bands {
        let [fewest, most] = band.options;
        values.insert(
            format!("{prefix}{} of {fewest} to {most} options", band.kind),
            band.temperature,
        );
    }
    if let Some(temperature) = temperatures.image {
        values.insert(format!("{prefix}image"), temperature);
    }
    if temperatures.noul_floor > 0.0 {
        values.insert(format!("{prefix}noul_floor"), temperatures.noul_floor);
    }

    // Questions can share an id and differ in their options, so a name may have to be repeated.
    let mut add = |mut name: String, value: f64| {
        while values.contains_key(&name) {
            name.push('\'');
        }
        values.insert(name, value);
    };
    for own in &temperatures.questions {
        let id = &own.question.id;
        add(
            format!("{prefix}temperature of question {id:?}"),
            own.temperature,
        );
        for (option, &bias) in &own.biases {
            add(
                format!("{prefix}{}{option:?}", start_of_bias_name(id)),
                bias,
            );
        }
    }
    for promise in &temperatures.thresholds {
        let scope = &promise.scope;
        add(
            format!("{prefix}promised accuracy of {scope}"),
            promise.accuracy,
        );
        if let Some(threshold) = promise.in_force(temperatures) {
            add(format!("{prefix}threshold of {scope}"), threshold);
        }
    }
}

/// The name of a bias of question `id`, up to its quoted option.
fn start_of_bias_name(id: &str) -> String {
    format!("bias of question {id:?}{OPTION_SEPARATOR}")
}

/// If `name` is that of a bias of one of the scores in `levels`, returns it with the level's name
/// in place of its index.
pub(super) fn with_level_name(name: &str, levels: &LevelNames) -> Option<String> {
    levels.iter().find_map(|(id, names)| {
        let (prefix, option) = name.split_once(&start_of_bias_name(id))?;
        let index: usize = option.trim_matches('"').parse().ok()?;
        let level = names.get(index)?;
        Some(format!(
            "{prefix}bias of question {id:?}, for level {level:?}"
        ))
    })
}

/// The names of the values that llama-server does not apply. It reads one-way, without a floor, and
/// treats all questions of a type alike.
pub(super) fn ignored_by_llama_server(calibration: &Calibration) -> Vec<String> {
    let causal = Temperatures {
        noul_floor: 0.0,
        ..calibration.causal.clone()
    };
    let applied = Calibration {
        causal,
        ..Default::default()
    };
    lost_values(calibration, &applied.without_questions())
}

/// The names of the values of `wanted` that a server would not get from `stored`.
pub(super) fn lost_values(wanted: &Calibration, stored: &Calibration) -> Vec<String> {
    let stored = named_values(stored);
    let mut lost = Vec::new();
    for (name, wanted_value) in named_values(wanted) {
        // A two-way value that is not stored falls back to the one-way value.
        let one_way_name = name.strip_prefix(TWO_WAY_PREFIX).unwrap_or(&name);
        let served = stored.get(&name).or_else(|| stored.get(one_way_name));
        if served.is_none_or(|served| (served - wanted_value).abs() > STORAGE_TOLERANCE) {
            // A question's biases are named once, and not for each option.
            let short_name = name.split(OPTION_SEPARATOR).next().unwrap_or(&name);
            lost.push(short_name.to_owned());
        }
    }
    lost.dedup();
    lost
}
