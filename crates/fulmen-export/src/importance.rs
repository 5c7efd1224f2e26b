//! The importance matrix of a model: collected from decision prompts, or read from a file.

use std::path::Path;

use fulmen_data::Dataset;
use fulmen_decision::AttentionMode;
use fulmen_engine::{Package, Progress};
use fulmen_formats::{FormatError, Importance, InputSquares};
use fulmen_kernels::Ops;

use crate::ExportError;

/// Some tens of thousands of tokens, which is what llama.cpp's users collect on.
const QUESTIONS: usize = 512;

pub fn collect(package: &Package, rows: &Dataset, ops: &Ops) -> Result<Importance, ExportError> {
    let [rows, _] = rows.sample(QUESTIONS);
    let prompts = rows.prompts(&package.prompter)?;
    let mut model = package.load(ops);
    let observers = Vec::from_iter(
        model
            .linears()
            .map(|linear| (format!("{}.weight", linear.name()), linear.observe())),
    );
    // With no opening kept, the system text counts once in each batch and not once in all.
    let progress = Progress::steps("collecting the importance matrix", rows.question_count());
    package
        .engine_after(model, package.image_encoder(ops), &[])
        .read_rows(&rows.rows, &prompts, AttentionMode::Causal, &progress)?;

    let entries = observers.into_iter().map(|(name, observer)| {
        let ((spec, _), seen) = (
            package.checkpoint.tensor(&name),
            observer.lock().expect("the reading is over"),
        );
        let column = |at: usize| {
            spec.gguf_columns
                .as_ref()
                .map_or(at, |order| order.source(at))
        };
        let sums = (0..seen.squares.len())
            .map(|at| (seen.squares[column(at)] as f32).min(f32::MAX))
            .collect();
        (
            spec.gguf_name.clone(),
            InputSquares {
                sums,
                count: seen.tokens as f32,
            },
        )
    });
    let tokens: usize = prompts
        .iter()
        .flatten()
        .map(|prompt| prompt.token_ids.len())
        .sum();
    Ok(Importance {
        datasets: vec![
            rows.path
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
        ],
        chunk_count: rows.question_count(),
        chunk_size: tokens / rows.question_count(),
        matrices: entries.collect(),
    })
}

/// Reads a file, which must have an entry of the right length for each linear layer.
pub fn open(package: &Package, path: &Path) -> Result<Importance, FormatError> {
    let importance = Importance::open(path)?;
    for (spec, _) in package
        .checkpoint
        .tensors()
        .filter(|(spec, _)| spec.is_matrix())
    {
        let fault = match spec.importance(&importance).map(<[f32]>::len) {
            None if spec.layer().is_some() => "has no entry".into(),
            Some(found) if found != spec.shape[1] => {
                format!("has {} columns, and its entry {found}", spec.shape[1])
            }
            _ => continue,
        };
        return Err(FormatError::invalid(
            path,
            format!(
                "{} {fault}; use this model's importance matrix",
                spec.gguf_name
            ),
        ));
    }
    Ok(importance)
}
