//! Collects a model's importance matrix from decision prompts, or reads it from a file.
//!
//! As in llama.cpp, the importance matrix has the sum of the squared inputs for each column of each
//! linear layer. A quantizer then keeps the errors smallest in the columns with the largest inputs.
//!
//! llama.cpp calls the text for this its "calibration data". That has nothing to do with a
//! calibration in Fulmen's sense, which holds temperatures.

use std::path::Path;

use fulmen_data::Dataset;
use fulmen_decision::AttentionMode;
use fulmen_engine::{Engine, Placement, load_image_encoder, load_text_model};
use fulmen_formats::privacy::without_location;
use fulmen_formats::{FormatError, ImportanceMatrix, InputSquares};
use fulmen_loader::{ModelFiles, Progress};
use fulmen_models::TensorSpec;

use crate::error::ExportError;

/// The name of the importance matrix in a release.
pub const IMPORTANCE_FILE: &str = "imatrix.gguf";
/// This many questions make some tens of thousands of tokens, as is usual for llama.cpp.
const SAMPLED_QUESTIONS: usize = 512;

/// How an importance matrix from a file fails to fit the model.
#[derive(Debug, thiserror::Error)]
enum ImportanceMismatch {
    #[error("{tensor} has no entry; use this model's importance matrix")]
    MissingEntry { tensor: String },
    #[error(
        "{tensor} has {columns} columns, and its entry {entry_len}; use this model's importance \
         matrix"
    )]
    WrongLength {
        tensor: String,
        columns: usize,
        entry_len: usize,
    },
}

/// Runs a sample of `dataset` through the model, and sums the squared inputs of its linear layers.
/// `whole` is the data that `dataset` is a part of.
pub fn collect(
    model_files: &ModelFiles,
    dataset: &Dataset,
    whole: &Dataset,
    placement: &Placement,
) -> Result<ImportanceMatrix, ExportError> {
    let sample = dataset.sample(SAMPLED_QUESTIONS).selected;
    let prompts = sample.prompts(&model_files.prompter)?;
    let ops = placement.first_replica();
    let mut model = load_text_model(model_files, ops);
    let observers: Vec<_> = model
        .linears()
        .map(|linear| (format!("{}.weight", linear.name()), linear.observe()))
        .collect();
    let question_count = sample.question_count();
    let progress = Progress::steps("collecting the importance matrix", question_count);
    // With no cached prefix, the system prompt counts once in each batch and not just once in all.
    let engine = Engine::new(model, load_image_encoder(model_files, ops), Vec::new())
        .with_pass_tokens(placement.pass_tokens);
    engine.read_rows(&sample.rows, &prompts, AttentionMode::Causal, &progress)?;

    let matrices = observers.into_iter().map(|(name, observer)| {
        let (spec, _) = model_files.checkpoint.tensor(&name);
        let observed = observer.lock().expect("the reading is over");
        let entry = InputSquares {
            sums: in_gguf_order(spec, &observed.squares),
            count: observed.tokens as f32,
        };
        (spec.gguf_name.clone(), entry)
    });
    let token_count: usize = prompts
        .iter()
        .flatten()
        .map(|prompt| prompt.token_ids.len())
        .sum();
    let dataset_name = sample
        .path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy();
    Ok(ImportanceMatrix {
        datasets: vec![dataset_name.into()],
        data_sha256: Some(whole.sha256.clone()),
        // llama.cpp counts its text in chunks of equal length. Here each prompt counts as one
        // chunk.
        chunk_count: question_count,
        chunk_size: token_count / question_count,
        matrices: matrices.collect(),
    })
}

/// Puts a matrix's sums in the order that its columns have in a GGUF file, as finite `f32` values.
fn in_gguf_order(spec: &TensorSpec, sums: &[f64]) -> Vec<f32> {
    (0..sums.len())
        .map(|gguf_column| {
            let column = match &spec.gguf_columns {
                Some(order) => order.source(gguf_column),
                None => gguf_column,
            };
            (sums[column] as f32).min(f32::MAX)
        })
        .collect()
}

/// Reads an importance matrix, which must have an entry of the right length for each linear layer.
pub fn open(model_files: &ModelFiles, path: &Path) -> Result<ImportanceMatrix, FormatError> {
    let mut importance = ImportanceMatrix::open(path)?;
    // llama-imatrix stores the path of its text, and the release gets a copy of this matrix.
    for dataset in &mut importance.datasets {
        *dataset = without_location(dataset).into();
    }
    for (spec, _) in model_files.checkpoint.tensors() {
        if !spec.is_matrix() {
            continue;
        }
        let columns = spec.shape[1];
        let mismatch = match spec.importance(&importance) {
            // The embedding and the head, which are in no layer, need no entry.
            None if spec.layer().is_some() => ImportanceMismatch::MissingEntry {
                tensor: spec.gguf_name.clone(),
            },
            Some(entry) if entry.len() != columns => ImportanceMismatch::WrongLength {
                tensor: spec.gguf_name.clone(),
                columns,
                entry_len: entry.len(),
            },
            _ => continue,
        };
        return Err(FormatError::invalid(path, mismatch));
    }
    Ok(importance)
}
