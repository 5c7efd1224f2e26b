//! `auto:SIZE`: chooses a type for each group of matrices by its measured effect on the answers.
//!
//! 1. Each group is quantized alone, to the two types nearest the budget's bits per weight, and the
//!    mean change in the answers' probabilities is measured.
//! 2. The change for each other type is estimated from that type's squared error in the weights.
//! 3. Independent errors add in squares, so the types that minimize the sum of squared changes are
//!    chosen. Any type that was chosen on an estimate is measured, and the choice is made again.
//! 4. The result has to beat the largest standard mix that fits, on labelled rows that took no part
//!    in the choice. Otherwise that mix is used.
//!
//! A *type* is a GGUF tensor type, such as `Q4_K`. A *mix*, such as `Q4_K_M`, is llama.cpp's rule
//! for which quantization type each matrix gets. An *assignment* maps the names of matrices to the
//! types that they are converted to. An *importance matrix* is llama.cpp's statistics of each
//! layer's inputs, which tell a quantizer where errors matter most.

mod allocate;

use std::collections::BTreeMap;
use std::sync::Arc;

use fulmen_calibrate::{CalibratedReads, mean_change};
use fulmen_data::{Dataset, DatasetSample, Read};
use fulmen_decision::Prompt;
use fulmen_engine::{
    Engine, EngineError, ImageEncoder, Placement, load_converted_text_model, load_image_encoder,
};
use fulmen_formats::manifest::{GroupChoice, QuantizationCandidate, QuantizationSearch};
use fulmen_formats::{Encoding, ImportanceMatrix};
use fulmen_loader::{LoadError, ModelFiles, Progress};
use fulmen_models::{Assignment, GgufMix, Precision};

use crate::error::ExportError;
use crate::gguf_sizes::MatrixGroup;
use crate::plan::ExportPlan;
use crate::target::SizeBudget;
use allocate::{KnapsackItem, allocate};

/// The number of questions on which each type of each group is measured.
const SEARCH_QUESTIONS: usize = 80;
/// The number of questions on which the result is compared with a standard mix.
const COMPARISON_QUESTIONS: usize = 320;
/// How many times step 3 above is run: types are measured, and then chosen.
const ROUNDS: usize = 3;
/// The number of rows of each matrix from which a type's squared error is estimated.
const SAMPLED_ROWS: usize = 32;

/// The types that a search chose.
pub struct TypeSearchResult {
    pub assignment: Assignment,
    /// The standard mix whose `general.file_type` the file declares.
    pub nearest_mix: GgufMix,
    /// The measurements, for the manifest.
    pub report: QuantizationSearch,
}

/// Measures how much quantizing some matrices changes a model's answers on one dataset.
struct QuantizationEvaluator<'a> {
    model_files: &'a ModelFiles,
    importance: Option<&'a ImportanceMatrix>,
    placement: &'a Placement,
    encoder: Arc<ImageEncoder>,
    dataset: Dataset,
    prompts: Vec<Vec<Prompt>>,
    /// The label logits of the model as it is.
    reference_reads: Vec<Read>,
}

impl<'a> QuantizationEvaluator<'a> {
    fn new(
        model_files: &'a ModelFiles,
        importance: Option<&'a ImportanceMatrix>,
        placement: &'a Placement,
        dataset: Dataset,
    ) -> Result<Self, ExportError> {
        let prompts = dataset.prompts(&model_files.prompter)?;
        let progress = Progress::steps("reading the source", dataset.question_count());
        let mut evaluator = Self {
            model_files,
            importance,
            placement,
            encoder: load_image_encoder(model_files, placement.first_replica()),
            dataset,
            prompts,
            reference_reads: Vec::new(),
        };
        evaluator.reference_reads = evaluator.read(&Assignment::new(), &progress)?;
        Ok(evaluator)
    }

    /// The label logits of the model when the matrices of `assignment` are quantized.
    fn read(&self, assignment: &Assignment, progress: &Progress) -> Result<Vec<Read>, EngineError> {
        let quantized = self
            .model_files
            .convert(assignment, self.importance, |_| ())?;
        let model =
            load_converted_text_model(self.model_files, &quantized, self.placement.first_replica());
        // A GPU now has its own copy, so the one in host memory can be freed.
        drop(quantized);
        let system_prefix = self.model_files.prompter.system_prefix().to_vec();
        let engine = Engine::new(model, Arc::clone(&self.encoder), system_prefix)
            .with_pass_tokens(self.placement.pass_tokens);
        engine.read_rows(
            &self.dataset.rows,
            &self.prompts,
            self.model_files.serving.attention_mode,
            progress,
        )
    }

    /// For each trial, the mean change in probability when its matrices are quantized.
    fn mean_changes(&self, task: &str, trials: &[Assignment]) -> Result<Vec<f64>, EngineError> {
        let progress = Progress::steps(task, trials.len() * self.dataset.question_count());
        let calibration = self.model_files.calibration();
        let reference = CalibratedReads {
            reads: &self.reference_reads,
            calibration: &calibration,
        };
        let mut changes = Vec::new();
        for trial in trials {
            let reads = self.read(trial, &progress)?;
            changes.push(mean_change(reference, &reads));
        }
        Ok(changes)
    }
}

/// What is known about the effect of each type on one group.
struct GroupSensitivity<'a> {
    group: &'a MatrixGroup,
    /// The squared error in the weights, for each of `group.types`.
    squared_errors: Vec<f64>,
    /// The mean change in probability, for each type that has been measured.
    measured_changes: BTreeMap<Encoding, f64>,
}

impl<'a> GroupSensitivity<'a> {
    fn new(model_files: &ModelFiles, group: &'a MatrixGroup) -> Result<Self, EngineError> {
        let mut squared_errors = Vec::new();
        for &encoding in &group.types {
            let mut squared_error = 0.0;
            for (name, storage) in group.assign(encoding) {
                let recode = model_files.recode(&name, storage, None);
                squared_error += recode
                    .squared_error(SAMPLED_ROWS)
                    .map_err(LoadError::Conversion)?;
            }
            squared_errors.push(squared_error);
        }
        Ok(Self {
            group,
            squared_errors,
            measured_changes: BTreeMap::new(),
        })
    }

    /// The squared change in probability that `encoding` causes, if it has been measured.
    fn measured_loss(&self, encoding: Encoding) -> Option<f64> {
        self.measured_changes
            .get(&encoding)
            .map(|change| change * change)
    }

    /// The mean ratio of loss to squared error, over the types that have been measured.
    fn loss_per_squared_error(&self) -> f64 {
        let mut ratios = Vec::new();
        for (&encoding, &squared_error) in self.group.types.iter().zip(&self.squared_errors) {
            if squared_error > 0.0
                && let Some(loss) = self.measured_loss(encoding)
            {
                ratios.push(loss / squared_error);
            }
        }
        ratios.iter().sum::<f64>() / ratios.len().max(1) as f64
    }

    /// The size and loss of each type. A loss that has not been measured is taken to be
    /// proportional to the type's squared error.
    fn knapsack_items(&self) -> Vec<KnapsackItem> {
        let loss_per_squared_error = self.loss_per_squared_error();
        self.group
            .types
            .iter()
            .zip(&self.squared_errors)
            .map(|(&encoding, &squared_error)| KnapsackItem {
                bytes: self.group.bytes(encoding),
                loss: self
                    .measured_loss(encoding)
                    .unwrap_or(loss_per_squared_error * squared_error),
            })
            .collect()
    }
}

/// One type for one group.
struct GroupType {
    group_index: usize,
    encoding: Encoding,
}

/// Searches for the types that fit `budget` and change the answers least.
pub fn search(
    plan: &ExportPlan,
    budget: &SizeBudget,
    importance: Option<&ImportanceMatrix>,
    placement: &Placement,
) -> Result<TypeSearchResult, ExportError> {
    let sizes = plan.gguf_sizes()?;
    let budget_bytes = sizes.budget_bytes(budget)?;
    // These are the labelled rows for tuning the export, and not a set of temperatures.
    let dataset = plan
        .rows
        .tuning
        .as_ref()
        .expect("the plan checked for rows");
    let DatasetSample {
        selected: search_data,
        rest: held_out,
    } = dataset.sample(SEARCH_QUESTIONS);
    // If too few rows are left over, the comparison has to use the search's rows too.
    let comparison_pool = if held_out.rows.len() < search_data.rows.len() {
        dataset
    } else {
        &held_out
    };
    let comparison_data = comparison_pool.sample(COMPARISON_QUESTIONS).selected;

    let evaluator =
        QuantizationEvaluator::new(plan.model_files, importance, placement, search_data)?;
    let (searched, groups) =
        choose_types(evaluator, &sizes.groups, budget_bytes - sizes.fixed_bytes)?;

    let standard_mix = sizes.largest_mix_within(budget_bytes);
    let mut names = vec!["auto".to_owned()];
    let mut assignments = vec![searched];
    if let Some(mix) = standard_mix {
        names.push(Precision::Gguf(mix).to_string());
        assignments.push(sizes.assign(mix));
    }
    let evaluator =
        QuantizationEvaluator::new(plan.model_files, importance, placement, comparison_data)?;
    let changes = evaluator.mean_changes("comparing the mixes", &assignments)?;

    let mut ranking: Vec<usize> = (0..assignments.len()).collect();
    ranking.sort_by(|&a, &b| changes[a].total_cmp(&changes[b]));
    let candidates = ranking
        .iter()
        .map(|&index| QuantizationCandidate {
            mix: names[index].clone(),
            bytes: sizes.file_bytes(&assignments[index]),
            mean_change: changes[index],
        })
        .collect();
    Ok(TypeSearchResult {
        assignment: assignments.swap_remove(ranking[0]),
        // A budget below every standard mix is declared as the smallest of them.
        nearest_mix: standard_mix.unwrap_or(GgufMix::IQ3_XXS),
        report: QuantizationSearch {
            budget_bytes,
            groups,
            candidates,
        },
    })
}

/// Chooses a type for each group, so that they take at most `budget_bytes` together. Returns the
/// matrices' types, and a report on each group.
fn choose_types(
    evaluator: QuantizationEvaluator,
    groups: &[MatrixGroup],
    budget_bytes: u64,
) -> Result<(Assignment, Vec<GroupChoice>), EngineError> {
    let weight_count: usize = groups.iter().map(MatrixGroup::weight_count).sum();
    let bytes_per_weight = budget_bytes as f64 / weight_count as f64;
    let mut sensitivities = Vec::new();
    let mut selected = Vec::new();
    for (group_index, group) in groups.iter().enumerate() {
        sensitivities.push(GroupSensitivity::new(evaluator.model_files, group)?);
        for encoding in group.types_around(bytes_per_weight) {
            selected.push(GroupType {
                group_index,
                encoding,
            });
        }
    }

    for round in 1..=ROUNDS {
        let task = format!("measuring groups, round {round} of {ROUNDS}");
        measure_new_types(&evaluator, &task, selected, &mut sensitivities)?;
        let lists: Vec<_> = sensitivities
            .iter()
            .map(GroupSensitivity::knapsack_items)
            .collect();
        selected = allocate(&lists, budget_bytes)
            .into_iter()
            .enumerate()
            .map(|(group_index, item)| GroupType {
                group_index,
                encoding: groups[group_index].types[item],
            })
            .collect();
    }

    let mut assignment = Assignment::new();
    let mut report = Vec::new();
    for GroupType {
        group_index,
        encoding,
    } in selected
    {
        let group = &groups[group_index];
        assignment.extend(group.assign(encoding));
        report.push(GroupChoice {
            tensors: group.name.clone(),
            encoding: encoding.to_string(),
            mean_change: sensitivities[group_index]
                .measured_changes
                .iter()
                .map(|(encoding, change)| (encoding.to_string(), *change))
                .collect(),
        });
    }
    Ok((assignment, report))
}

/// Measures each of `trials` that has not been measured yet, with only its own group quantized.
fn measure_new_types(
    evaluator: &QuantizationEvaluator,
    task: &str,
    mut trials: Vec<GroupType>,
    sensitivities: &mut [GroupSensitivity],
) -> Result<(), EngineError> {
    trials.retain(|trial| {
        sensitivities[trial.group_index]
            .measured_loss(trial.encoding)
            .is_none()
    });
    let assignments: Vec<Assignment> = trials
        .iter()
        .map(|trial| {
            sensitivities[trial.group_index]
                .group
                .assign(trial.encoding)
        })
        .collect();
    let changes = evaluator.mean_changes(task, &assignments)?;
    for (trial, change) in trials.iter().zip(changes) {
        sensitivities[trial.group_index]
            .measured_changes
            .insert(trial.encoding, change);
    }
    Ok(())
}
