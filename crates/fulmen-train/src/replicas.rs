//! Copies of the model on several devices. Each takes a share of a step's questions, and their gradients are summed.

use std::sync::Arc;

use fulmen_engine::{EngineError, ImageEncoder, side_by_side};

use fulmen_models::{Parameters, TextModel};

use crate::Example;
use crate::passes::{Pass, passes, tokens};

pub struct Replica {
    pub model: TextModel,
    pub encoder: Arc<ImageEncoder>,
}

/// What some questions gave.
#[derive(Default)]
pub struct Lesson {
    pub gradients: Parameters,
    pub loss: f32,
    /// For each question, of each option.
    pub logits: Vec<Vec<f64>>,
    pub tokens: usize,
}

/// At most `count` runs of about equal tokens. Questions about one record stay together.
fn shares(examples: &[Example], count: usize) -> Vec<&[Example]> {
    let records = Vec::from_iter(
        examples
            .chunk_by(|a, b| a.row == b.row)
            .map(|record| (record.len(), tokens(None, record))),
    );
    let (total, mut before, mut lengths) = (
        records.iter().map(|(_, tokens)| tokens).sum::<usize>(),
        0,
        vec![0; count],
    );
    for (questions, tokens) in records {
        lengths[(2 * before + tokens) * count / (2 * total)] += questions;
        before += tokens;
    }
    let mut rest = examples;
    lengths
        .into_iter()
        .filter(|&length| length > 0)
        .filter_map(|length| rest.split_off(..length))
        .collect()
}

/// One step's questions, in passes of `pass_tokens`. The gradients are on the first replica's devices.
pub fn learn(
    replicas: &[Replica],
    examples: &[Example],
    pass_tokens: usize,
    recomputes: impl Fn(usize) -> bool + Sync,
) -> Result<Lesson, EngineError> {
    let lessons = side_by_side(
        replicas.iter().zip(shares(examples, replicas.len())),
        |(replica, share)| {
            let mut lesson = Lesson::default();
            for pass in passes(share, pass_tokens) {
                let tokens = tokens(None, pass);
                let (loss, logits) = Pass::new(pass, &replica.encoder)?.learn(
                    &replica.model,
                    recomputes(tokens),
                    &mut lesson.gradients,
                )?;
                (lesson.loss, lesson.tokens) = (lesson.loss + loss, lesson.tokens + tokens);
                lesson.logits.extend(logits);
            }
            Ok(lesson)
        },
    );
    let mut lessons = lessons
        .into_iter()
        .collect::<Result<Vec<_>, EngineError>>()?;
    if lessons.len() == 1 {
        return Ok(lessons.remove(0));
    }
    let names = Vec::from_iter(lessons[0].gradients.keys().cloned());
    let mut sum = Lesson::default();
    let mut by_device = Vec::new();
    for lesson in lessons {
        sum.loss += lesson.loss;
        sum.tokens += lesson.tokens;
        sum.logits.extend(lesson.logits);
        by_device.push(lesson.gradients.into_values().collect());
    }
    sum.gradients = names
        .into_iter()
        .zip(replicas[0].model.ops().sum_across(by_device)?)
        .collect();
    Ok(sum)
}
