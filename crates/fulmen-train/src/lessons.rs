//! Lessons, which teach a base model how labels work before it sees the first row.
//!
//! A small base model does not connect an option's label, such as `B`, with that option's text. On
//! real rows it then stays at chance for thousands of questions. A *lesson* is one of the rows' own
//! choices or scores, whose record is simply the text of its right option. A few hundred of those
//! make the connection.

use std::sync::Arc;

use fulmen_data::Row;
use fulmen_decision::json::Json;
use fulmen_decision::{AnswerOption, AttentionMode, Question, QuestionType, Request};
use fulmen_loader::ModelFiles;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, RngExt};

use crate::dataset::{TrainingDataset, smooth_labels};
use crate::sample::TrainingSample;
use crate::settings::TrainingSettings;

/// A question with very many options does not take all lessons for itself.
const MOST_OPTIONS_IN_TURN: usize = 8;
/// A model that was sure of every lesson would be just as sure of its first wrong answers to the
/// rows, and correcting those would undo the lessons.
const LABEL_SMOOTHING: f64 = 0.3;

/// A question that lessons can be made from, with the request that asks it.
type Source<'a> = (&'a Request, &'a Arc<Question>);

/// Makes the lessons of a run.
pub fn make_lessons(
    model_files: &ModelFiles,
    settings: &TrainingSettings,
    dataset: &TrainingDataset,
) -> Vec<TrainingSample> {
    let sources = teachable_questions(dataset.train_rows());
    let count = dataset.head_start.lessons;
    let mut rng = dataset.lesson_rng();
    let mut lessons = Vec::new();
    for (index, ((request, question), right)) in draw_lessons(&sources, count, &mut rng)
        .into_iter()
        .enumerate()
    {
        let option_count = question.options.len();
        let lesson = Request {
            state: option_text(question.kind, &question.options[right], rng.random()),
            questions: vec![Arc::clone(question)],
            boxes: Vec::new(),
            ..request.clone()
        };
        let mode = if rng.random_bool(settings.two_way) {
            AttentionMode::Bidirectional
        } else {
            AttentionMode::Causal
        };
        // An option's text can be longer than the row's record, and then may not fit the context.
        let profile = &model_files.serving.profile.values;
        let Ok(mut prompts) = model_files.prompter.served_prompts(&lesson, profile) else {
            continue;
        };
        let (prompt, _is_truncated) = prompts.remove(0);
        let mut target = vec![0.0; option_count];
        target[right] = 1.0;
        lessons.push(TrainingSample {
            prompt,
            target: smooth_labels(&target, option_count, LABEL_SMOOTHING),
            weight: 1.0,
            mode,
            row: index,
            hidden: None,
        });
    }
    lessons
}

/// Draws each lesson's question and right option. A question is asked with one option after another
/// as its record, so that those lessons' gradients agree only in what the record changes.
fn draw_lessons<'a>(
    sources: &[Source<'a>],
    count: usize,
    rng: &mut impl Rng,
) -> Vec<(Source<'a>, usize)> {
    let mut draws = Vec::new();
    while draws.len() < count
        && let Some(&source) = sources.choose(rng)
    {
        let (_, question) = source;
        let mut options: Vec<usize> = (0..question.options.len()).collect();
        options.shuffle(rng);
        options.truncate(MOST_OPTIONS_IN_TURN.min(count - draws.len()));
        draws.extend(options.into_iter().map(|option| (source, option)));
    }
    draws
}

/// The choices and scores of the rows without images. No text stands for yes or for no.
pub fn teachable_questions(rows: &[Row]) -> Vec<Source<'_>> {
    let mut sources = Vec::new();
    for row in rows.iter().filter(|row| row.request.images.is_empty()) {
        let questions = row.request.questions.iter();
        let with_texts = questions.filter(|question| question.kind != QuestionType::Noul);
        sources.extend(with_texts.map(|question| (&row.request, question)));
    }
    sources
}

/// An option's description, or its name. A score's levels are named by mere numbers.
fn option_text(kind: QuestionType, option: &AnswerOption, prefers_name: bool) -> Json {
    let is_named = prefers_name && kind == QuestionType::Choice;
    if is_named || option.description == Json::Null {
        Json::String(option.key.clone())
    } else {
        option.description.clone()
    }
}
