//! Makes the response of an inquiry whose prompts have all been read.
//!
//! An *inquiry* is one request with its prompts and their logits. A *re-read* asks an unsure
//! question again, with the record shown twice or with larger images.

use indexmap::IndexMap;

use super::read::{QuestionRead, ReadKind};
use super::{Inquiry, ServingPolicy};
use crate::answer::Answer;
use crate::attention::AttentionMode;
use crate::box_search::{BoxCheck, BoxSearch};
use crate::calibration::{CalibrationOverrides, Temperatures};
use crate::generation::Generation;
use crate::images::image_placeholder;
use crate::question::{Question, QuestionType};
use crate::response::{DebugGeneration, DebugRead, EffortUsed, Reread, Response};
use crate::usage::Usage;

/// A request's `effort` names a *tier*: `fast`, `balanced` or `thorough`. Fulmen accepts all three,
/// and runs each as this one.
const SERVED_TIER: &str = "fast";

/// The weight of each of two reads that count the same.
const EQUAL_WEIGHT: f64 = 0.5;

/// The reads of one question, with its first read first.
type ReadsOfQuestion<'a> = Vec<&'a QuestionRead>;

impl Inquiry {
    /// Makes the response. No prompt may be pending.
    pub fn respond(&self, policy: &ServingPolicy) -> Response {
        let by_question = self.reads_by_question();
        let mut answers = IndexMap::new();
        for (index, question) in self.request.questions.iter().enumerate() {
            let answer = self.answer(index, &by_question[index], policy);
            answers.insert(question.id.clone(), answer);
        }
        for search in &self.box_searches {
            answers.insert(search.question_id.clone(), search.answer());
        }

        let wants_debug = self.request.debug;
        let has_boxes = !self.box_searches.is_empty();
        let has_generations = !self.analyses.is_empty() || has_boxes;
        Response {
            model: policy.model_name.clone(),
            answers,
            analysis: self.request.reasoning.map(|_| self.analysis_texts()),
            // The probabilities always come from the model's own logits.
            probability_source: "native",
            effort_used: self.effort_used(&by_question, policy),
            usage: self.usage(),
            attention_mode: self.attention_mode,
            attention_reason: self.attention_reason,
            debug: wants_debug.then(|| self.debug_reads(&by_question)),
            debug_generations: (wants_debug && has_generations).then(|| self.debug_generations()),
            debug_images: (wants_debug && has_boxes).then(|| self.debug_images()),
        }
    }

    /// The calibration's values that the answers are given at, with any overrides.
    pub fn temperatures(&self) -> &Temperatures {
        &self.temperatures
    }

    /// For each question that was read more than once, its answer's probabilities before any floor.
    pub fn averaged_probabilities(&self, policy: &ServingPolicy) -> Vec<Option<Vec<f64>>> {
        self.reads_by_question()
            .iter()
            .map(|reads| (reads.len() > 1).then(|| self.average_reads(reads, policy)))
            .collect()
    }

    fn reads_by_question(&self) -> Vec<ReadsOfQuestion<'_>> {
        let mut by_question = vec![Vec::new(); self.request.questions.len()];
        for read in &self.reads {
            by_question[read.question_index].push(read);
        }
        by_question
    }

    fn answer(
        &self,
        question_index: usize,
        reads: &[&QuestionRead],
        policy: &ServingPolicy,
    ) -> Answer {
        let question = &self.request.questions[question_index];
        let mut probabilities = self.average_reads(reads, policy);
        if question.kind == QuestionType::Noul {
            let scaling = self.calibrators[question_index].scaling;
            scaling.apply_noul_floor(&mut probabilities, Question::YES);
        }
        let mut answer = Answer::new(question, &probabilities, policy.score_confidence);
        if let Answer::Choice { orders, .. } = &mut answer
            && reads.iter().any(|read| read.kind == ReadKind::Reversed)
        {
            *orders = Some(2);
        }
        if self.has_promises {
            answer.set_automate(reads.len() == 1 && self.first_read_is_promised(question_index));
        }
        answer
    }

    /// Averages the probabilities of a question's reads. The two orders of its options are averaged
    /// first, and a re-read is then weighed against that average.
    fn average_reads(&self, reads: &[&QuestionRead], policy: &ServingPolicy) -> Vec<f64> {
        let mut average = self.probabilities(reads[0]);
        for read in &reads[1..] {
            let earlier_weight = if read.kind == ReadKind::Reread {
                policy.profile.first_read_weight()
            } else {
                EQUAL_WEIGHT
            };
            for (earlier, later) in average.iter_mut().zip(self.probabilities(read)) {
                *earlier = earlier_weight * *earlier + (1.0 - earlier_weight) * later;
            }
        }
        average
    }

    /// Each analysis by its question's id.
    fn analysis_texts(&self) -> IndexMap<String, String> {
        let mut texts = IndexMap::new();
        for (question, analysis) in self.request.questions.iter().zip(&self.analyses) {
            texts.insert(
                question.id.clone(),
                analysis.text.clone().unwrap_or_default(),
            );
        }
        texts
    }

    fn reads_of_kind(&self, kind: ReadKind) -> impl Iterator<Item = &QuestionRead> + Clone {
        self.reads.iter().filter(move |read| read.kind == kind)
    }

    fn usage(&self) -> Usage {
        // A common prefix counts once for each kind of read.
        let mut read_tokens = 0;
        for kind in ReadKind::ALL {
            let prompts = self
                .reads_of_kind(kind)
                .map(|read| read.prompt.token_ids.as_slice());
            read_tokens += Usage::processed(self.attention_mode, prompts);
        }

        let generations = self.analyses.iter().map(|analysis| &analysis.generation);
        let analysis_prompts = generations
            .clone()
            .map(|generation| generation.prompt.token_ids.as_slice());
        let analysis_input_tokens = Usage::sharing_a_prefix(analysis_prompts);
        let analysis_output_tokens: usize = generations
            .map(|generation| generation.token_ids.len())
            .sum();

        let box_tokens: usize = self.box_searches.iter().map(BoxSearch::input_tokens).sum();
        let answer_count = self.request.questions.len() + self.box_searches.len();
        Usage {
            input_tokens: self.billed_tokens + box_tokens,
            processed_input_tokens: read_tokens + analysis_input_tokens + box_tokens,
            output_tokens: answer_count + analysis_output_tokens,
            reasoning_tokens: self.request.reasoning.map(|_| analysis_output_tokens),
            images: self.has_images().then_some(self.request.images.len()),
            latency_ms: self.arrived.elapsed().as_secs_f64() * 1e3,
        }
    }

    fn effort_used(&self, by_question: &[ReadsOfQuestion], policy: &ServingPolicy) -> EffortUsed {
        let profile = &policy.profile;
        let has_overrides = self.request.calibration_overrides != CalibrationOverrides::default();
        EffortUsed {
            tier: SERVED_TIER,
            passes_per_decision: self.most_passes(by_question),
            requested: self
                .request
                .effort
                .clone()
                .filter(|tier| tier != SERVED_TIER),
            attention_mode: self.attention_mode,
            attention_reason: self.attention_reason,
            state_selection: self.shortening_methods(),
            reread: self.reread_summary(
                ReadKind::Reread,
                profile.reread_below,
                profile.first_read_weight(),
            ),
            image_reread: self.reread_summary(
                ReadKind::ImageReread,
                profile.image_reread_below,
                EQUAL_WEIGHT,
            ),
            temperature: has_overrides.then(|| self.temperatures_by_name()),
            noul_floor: has_overrides.then_some(self.temperatures.noul_floor),
        }
    }

    /// The most passes that any one question took. Each read and each generation is one pass.
    fn most_passes(&self, by_question: &[ReadsOfQuestion]) -> usize {
        let analysis_passes = usize::from(!self.analyses.is_empty());
        let mut most: usize = 1;
        for reads in by_question {
            most = most.max(reads.len() + analysis_passes);
        }
        for search in &self.box_searches {
            most = most.max(1 + search.checks().count());
        }
        most
    }

    /// The distinct ways in which the prompts were shortened, if any was.
    fn shortening_methods(&self) -> Option<String> {
        let mut names: Vec<&str> = Vec::new();
        for shortened in self.shortened.iter().flatten() {
            let name = shortened.method.name();
            if !names.contains(&name) {
                names.push(name);
            }
        }
        (!names.is_empty()).then(|| names.join(" | "))
    }

    /// Lists the questions that got a read of this kind, if any did.
    fn reread_summary(&self, kind: ReadKind, below: f64, first_weight: f64) -> Option<Reread> {
        let questions: Vec<String> = self
            .reads_of_kind(kind)
            .map(|read| self.request.questions[read.question_index].id.clone())
            .collect();
        if questions.is_empty() {
            return None;
        }
        Some(Reread {
            below,
            first_weight,
            questions,
        })
    }

    /// The temperature of each type, and the image temperature if it applies to this request.
    fn temperatures_by_name(&self) -> IndexMap<String, f64> {
        let mut by_name = self.temperatures.by_type();
        if self.has_images()
            && let Some(image_temperature) = self.temperatures.image
        {
            by_name.insert("image".to_owned(), image_temperature);
        }
        by_name
    }

    fn debug_reads(&self, by_question: &[ReadsOfQuestion]) -> IndexMap<String, Vec<DebugRead>> {
        let mut by_id: IndexMap<String, Vec<DebugRead>> = IndexMap::new();
        for (question, reads) in self.request.questions.iter().zip(by_question) {
            let described = reads.iter().map(|read| self.debug_read(read));
            by_id.insert(question.id.clone(), described.collect());
        }
        for search in &self.box_searches {
            let temperature = search.check_temperature();
            let described = search
                .checks()
                .map(|check| debug_box_check(check, temperature));
            by_id.insert(search.question_id.clone(), described.collect());
        }
        by_id
    }

    fn debug_read(&self, read: &QuestionRead) -> DebugRead {
        let options = &self.request.questions[read.question_index].options;
        let prompt = &read.prompt;
        let option_keys = prompt.label_options.iter().map(|&position| {
            let index = if read.is_reversed {
                options.len() - 1 - position
            } else {
                position
            };
            options[index].key.clone()
        });
        let calibrator = &self.calibrators[read.question_index];
        let mut biases = IndexMap::new();
        for (option, &bias) in options.iter().zip(&calibrator.biases) {
            biases.insert(option.key.clone(), bias);
        }
        DebugRead {
            prompt: prompt.text.clone(),
            token_ids: prompt.token_ids.clone(),
            label_ids: prompt.label_ids.clone(),
            logits: read.state.label_logits().to_vec(),
            label_options: option_keys.collect(),
            attention_mode: self.attention_mode,
            temperature: calibrator.scaling.temperature,
            fit_by_question: calibrator.has_own_values,
            biases: (!biases.is_empty()).then_some(biases),
        }
    }

    fn debug_generations(&self) -> IndexMap<String, DebugGeneration> {
        let mut by_id = IndexMap::new();
        for (question, analysis) in self.request.questions.iter().zip(&self.analyses) {
            by_id.insert(question.id.clone(), debug_generation(&analysis.generation));
        }
        for search in &self.box_searches {
            let described = DebugGeneration {
                image: Some(image_placeholder(search.image_index)),
                ..debug_generation(&search.generation)
            };
            by_id.insert(search.question_id.clone(), described);
        }
        by_id
    }

    /// Each searched image once, however many box questions are about it.
    fn debug_images(&self) -> IndexMap<String, String> {
        let mut by_placeholder = IndexMap::new();
        for search in &self.box_searches {
            let picture = &self.media.pictures[search.image_index];
            by_placeholder
                .entry(image_placeholder(search.image_index))
                .or_insert_with(|| {
                    picture
                        .to_data_uri()
                        .expect("an inquiry's images are already decoded")
                });
        }
        by_placeholder
    }
}

fn debug_box_check(check: &BoxCheck, temperature: f64) -> DebugRead {
    let prompt = &check.prompt;
    let option_keys = prompt.label_options.iter().map(|&option| {
        let key = if option == Question::YES {
            "true"
        } else {
            "false"
        };
        key.to_owned()
    });
    DebugRead {
        prompt: prompt.text.clone(),
        token_ids: prompt.token_ids.clone(),
        label_ids: prompt.label_ids.clone(),
        logits: check.state.label_logits().to_vec(),
        label_options: option_keys.collect(),
        attention_mode: AttentionMode::Causal,
        temperature,
        fit_by_question: false,
        biases: None,
    }
}

fn debug_generation(generation: &Generation) -> DebugGeneration {
    DebugGeneration {
        prompt: generation.prompt.text.clone(),
        token_ids: generation.prompt.token_ids.clone(),
        generated_ids: generation.token_ids.clone(),
        image: None,
    }
}
