//! Recognizes the kinds of files that come with a model by their names.

use std::path::Path;

use fulmen_formats::Manifest;
use fulmen_models::{AdapterConfig, FolderConfig};

/// The subfolder of a checkpoint that has its tokenizer in the form that transformers and vLLM must
/// load, if they would tokenize differently with the checkpoint's own files.
pub const TOKENIZER_FOLDER: &str = "tokenizer";

/// Whether this is a licence or notice file. Licences often require that such files are
/// distributed with the weights.
pub(crate) fn is_legal_text(file_name: &str) -> bool {
    ["LICENSE", "LICENCE", "NOTICE"]
        .iter()
        .any(|prefix| file_name.starts_with(prefix))
}

/// Whether this is an `mmproj` file, in which llama.cpp keeps a model's vision tower.
pub(crate) fn is_mmproj(file_name: &str) -> bool {
    file_name.ends_with(".gguf") && file_name.to_lowercase().contains("mmproj")
}

/// Whether this is a GGUF file that holds a text model, or a part of one.
pub(crate) fn is_gguf_model(file_name: &str) -> bool {
    let is_importance_matrix =
        file_name.starts_with("imatrix") || file_name.ends_with("imatrix.gguf");
    file_name.ends_with(".gguf") && !is_mmproj(file_name) && !is_importance_matrix
}

/// Whether this is the folder of a checkpoint, an adapter or a release.
pub(crate) fn is_model_folder(path: &Path) -> bool {
    [FolderConfig::FILE, AdapterConfig::FILE, Manifest::FILE]
        .iter()
        .any(|file| path.join(file).exists())
}
