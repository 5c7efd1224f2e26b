//! The errors of a model's contract, tokenizer and templates.

use super::BoxedError;

/// Why a contract or a tokenizer cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ContractError {
    #[error("the tokenizer cannot be used: {0}")]
    Tokenizer(UnusableTokenizer),
    #[error("the template of contract {name} is broken: {reason}")]
    Template { name: String, reason: PromptError },
    #[error(
        "the template of contract {name} is broken: a re-read needs its strings before_user and \
         after_user around the user's turn"
    )]
    RereadNeedsUserTurn { name: String },
    #[error(
        "a re-read in the header layout is tokenized in pieces, and this model's tokenizer would \
         put a space before each; set reread_layout to twice"
    )]
    RereadNeedsWholePrompt,
    #[error(
        "label {label:?} of contract {name} is not a token of its own in this model's vocabulary; \
         check that the tokenizer belongs to the model"
    )]
    Label { name: String, label: String },
    #[error(
        "contract {name} has fewer than two labels that are single tokens in this model's \
         vocabulary; use another contract"
    )]
    NoLabels { name: String },
}

impl From<UnusableTokenizer> for ContractError {
    fn from(reason: UnusableTokenizer) -> Self {
        Self::Tokenizer(reason)
    }
}

/// Why a tokenizer cannot be loaded, changed or exported.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum UnusableTokenizer {
    /// A library refused to build a part of the tokenizer.
    #[error("{0}")]
    Build(BoxedError),
    #[error("the contract's `split` is for another kind of vocabulary; remove that key")]
    WrongSplit,
    /// The BPE model marks the tokens inside a word with a prefix, such as `##`. With such a
    /// prefix, `tokenizers` can panic while it loads the merges.
    #[error("continuing_subword_prefix is not supported")]
    SubwordPrefix,
    /// A BPE merge joins two tokens into a third, so its result must be a token too.
    #[error("a merge gives {merged:?}, which is not in the vocabulary")]
    MergeOutsideVocabulary { merged: String },
    /// GGUF stores a merge as two tokens with a space between them, and this one has no space.
    #[error("the merge {merge:?} is not a pair")]
    MergeIsNotPair { merge: String },
    #[error("GGUF has no name for its way of splitting words; export safetensors instead")]
    SplitNotInGguf,
    #[error("GGUF has no name for its normalizer; export safetensors instead")]
    NormalizerNotInGguf,
    #[error("GGUF has no name for its model, which is not BPE; export safetensors instead")]
    ModelNotInGguf,
    #[error("it has {tokens} tokens and the embedding only {rows}; use the model's own tokenizer")]
    LargerThanEmbedding { tokens: usize, rows: usize },
}

/// The `tokenizers` crate could not encode a text.
#[derive(Debug, thiserror::Error)]
#[error("tokenizing failed: {0}")]
pub struct TokenizeError(pub(crate) tokenizers::Error);

/// Why the contract's template did not give a tokenized prompt.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum PromptError {
    #[error("{0}")]
    Jinja(minijinja::Error),
    #[error(transparent)]
    Tokenize(#[from] TokenizeError),
}

/// Why a model's own chat template cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ChatTemplateError {
    #[error("{0}")]
    Jinja(minijinja::Error),
    /// The chat markup is found as the text around the user's message, which the output lacks.
    #[error("it drops the user's message")]
    DropsUserMessage,
    /// The markup before the user's message is cut at the system's text, which is not there.
    #[error("it drops the system message")]
    DropsSystemMessage,
}

/// Why a model takes no images. In the messages, "it" is the model.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum NoImageSupport {
    #[error("it has no vision tower")]
    NoTower,
    /// The code that loads the model opened no vision tower, and gave this explanation.
    #[error("{explanation}")]
    TowerNotLoaded { explanation: String },
    #[error("its contract has no [images] table")]
    NoImagesTable,
    #[error(
        "its tokenizer has no control token {token}; use the model's own tokenizer and contract"
    )]
    MissingControlToken { token: String },
}
