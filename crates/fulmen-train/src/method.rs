//! For each training method: which weights it trains, how they start, and how they are saved.
//!
//! A *row* in this file is a row of the embedding matrix or of the output head, and belongs to one
//! token. It is not a labelled row of the dataset.

use std::collections::BTreeSet;
use std::path::Path;

use fulmen_engine::load_text_model;
use fulmen_kernels::Ops;
use fulmen_loader::ModelFiles;
use fulmen_models::{Adapter, AdapterConfig, CheckpointOrigin, FolderConfig, LoraPair, TextModel};
use ndarray::{Array2, ArrayView1};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;

use crate::dataset::TrainingDataset;
use crate::error::{MethodError, TrainError};
use crate::output::TrainingOutput;
use crate::settings::{TrainingMethod, TrainingSettings};

/// The weights that a run trains, checked against the model.
pub enum TrainableWeights {
    /// A LoRA branch on every linear layer.
    Lora { config: AdapterConfig },
    /// Every layer, and the rows of the embedding and the output head that the data uses.
    Full {
        token_ids: Vec<u32>,
        label_ids: Vec<u32>,
    },
    /// The output head's rows for the label tokens. The change to these rows is saved as a LoRA
    /// branch on the head, which uses one rank for each row.
    LabelRows {
        config: AdapterConfig,
        label_ids: Vec<u32>,
    },
}

impl TrainableWeights {
    pub fn new(
        model_files: &ModelFiles,
        settings: &TrainingSettings,
        dataset: &TrainingDataset,
    ) -> Result<Self, MethodError> {
        match settings.method {
            TrainingMethod::Lora => Self::lora(model_files, settings),
            TrainingMethod::Full => Self::full(model_files, dataset),
            TrainingMethod::LabelRows => Self::label_rows(model_files, dataset),
        }
    }

    fn lora(model_files: &ModelFiles, settings: &TrainingSettings) -> Result<Self, MethodError> {
        let rank = settings.rank.unwrap_or(TrainingSettings::DEFAULT_RANK);
        let alpha = settings.alpha.unwrap_or(2.0 * rank as f32);
        let config = adapter_config(model_files, rank, alpha);
        if settings.rank.is_some_and(|rank| rank != config.rank)
            || settings.alpha.is_some_and(|alpha| alpha != config.alpha)
        {
            return Err(MethodError::AdapterMismatch {
                rank: config.rank,
                alpha: config.alpha,
            });
        }
        Ok(Self::Lora { config })
    }

    fn full(model_files: &ModelFiles, dataset: &TrainingDataset) -> Result<Self, MethodError> {
        if existing_adapter(model_files).is_some() {
            return Err(MethodError::FullOnAdapter);
        }
        if !matches!(
            model_files.checkpoint.origin(),
            CheckpointOrigin::Folder { .. }
        ) {
            return Err(MethodError::FullOnGguf);
        }
        let token_ids = dataset
            .samples()
            .flat_map(|sample| &sample.prompt.token_ids);
        Ok(Self::Full {
            token_ids: sorted_unique(token_ids),
            label_ids: used_label_ids(dataset),
        })
    }

    fn label_rows(
        model_files: &ModelFiles,
        dataset: &TrainingDataset,
    ) -> Result<Self, MethodError> {
        if existing_adapter(model_files)
            .is_some_and(|adapter| adapter.pair(Adapter::HEAD).is_some())
        {
            return Err(MethodError::HeadAlreadyAdapted);
        }
        let label_ids = used_label_ids(dataset);
        let count = label_ids.len();
        // Each trained row needs one rank. An alpha equal to the rank makes LoRA's scale 1.
        let config = adapter_config(model_files, count, count as f32);
        if count > config.rank || config.scale() == 0.0 {
            return Err(MethodError::LabelRowsDoNotFit {
                count,
                rank: config.rank,
                alpha: config.alpha,
            });
        }
        Ok(Self::LabelRows { config, label_ids })
    }

    /// The name of the config file that marks the output folder as a model or as an adapter.
    pub fn config_file(&self) -> &'static str {
        match self {
            Self::Full { .. } => FolderConfig::FILE,
            Self::Lora { .. } | Self::LabelRows { .. } => AdapterConfig::FILE,
        }
    }

    /// Loads the model with trainable parameters that do not change its output yet.
    pub fn init_model(&self, model_files: &ModelFiles, ops: &Ops, seed: u64) -> TextModel {
        match self {
            Self::Lora { config } => {
                let mut model = TextModel::load(&model_files.checkpoint, &ops.for_training());
                let mut adapter = starting_adapter(model_files, config);
                let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
                for linear in model.linears() {
                    adapter
                        .pairs
                        .entry(linear.name().into())
                        .or_insert_with(|| LoraPair::fresh(linear.dims(), config.rank, &mut rng));
                }
                let is_trainable = true;
                model.attach(&adapter, is_trainable);
                model
            }
            Self::Full {
                token_ids,
                label_ids,
            } => TextModel::load_trainable(
                &model_files.checkpoint,
                &ops.for_training(),
                token_ids,
                label_ids,
            ),
            Self::LabelRows { label_ids, .. } => {
                let mut model = load_text_model(model_files, ops);
                model.train_head_rows(label_ids);
                model
            }
        }
    }

    /// Writes the trained weights into `folder`, as a whole model or as an adapter.
    pub fn save(
        &self,
        model_files: &ModelFiles,
        mut model: TextModel,
        folder: &Path,
        output: &TrainingOutput,
    ) -> Result<(), TrainError> {
        let config = match self {
            Self::Lora { config } | Self::LabelRows { config, .. } => config,
            Self::Full { .. } => {
                let trained = model.to_checkpoint(&model_files.checkpoint);
                return (output.write_checkpoint)(&trained, folder).map_err(TrainError::WriteModel);
            }
        };
        let mut adapter = starting_adapter(model_files, config);
        for linear in model.linears() {
            if let Some(pair) = linear.lora_pair() {
                adapter.pairs.insert(linear.name().to_owned(), pair);
            }
        }
        if let Self::LabelRows { .. } = self {
            let pair = head_changes_as_lora(model_files, &model, config);
            adapter.pairs.insert(Adapter::HEAD.into(), pair);
        }
        adapter.save(folder, &model_files.checkpoint)?;
        Ok(())
    }
}

/// The model's own adapter, if it has one. Training then continues that adapter.
fn existing_adapter(model_files: &ModelFiles) -> Option<&Adapter> {
    model_files.adapter.as_ref().map(|(adapter, _)| adapter)
}

/// The config of the adapter to train. An existing adapter keeps its own ranks and alphas.
fn adapter_config(model_files: &ModelFiles, rank: usize, alpha: f32) -> AdapterConfig {
    let mut config = match existing_adapter(model_files) {
        Some(adapter) => adapter.config.clone(),
        None => AdapterConfig::new(rank, alpha),
    };
    config.base = Some(model_files.base.name_for_adapter());
    config.revision = model_files.base.revision.clone();
    config
}

/// An adapter with `config` and the existing adapter's weights, or with no weights.
fn starting_adapter(model_files: &ModelFiles, config: &AdapterConfig) -> Adapter {
    let Some(existing) = existing_adapter(model_files) else {
        return Adapter::new(config.clone(), &model_files.checkpoint);
    };
    let mut adapter = existing.clone();
    adapter.config = config.clone();
    adapter
}

/// Expresses the changes of the head's trained rows as a LoRA branch, `scale × B × A`.
///
/// Row `i` of `A` is the change of the `i`-th trained row. Column `i` of `B` is zero except for
/// `1 / scale` at that row's token id.
fn head_changes_as_lora(
    model_files: &ModelFiles,
    model: &TextModel,
    config: &AdapterConfig,
) -> LoraPair {
    let model_config = model_files.checkpoint.config();
    let mut pair = LoraPair {
        down: Array2::zeros((config.rank, model_config.hidden_size)),
        up: Array2::zeros((model_config.vocab_size, config.rank)),
    };
    for (index, (token_id, change)) in model.head_changes().into_iter().enumerate() {
        pair.down.row_mut(index).assign(&ArrayView1::from(&change));
        pair.up[[token_id, index]] = config.scale().recip();
    }
    pair
}

fn used_label_ids(dataset: &TrainingDataset) -> Vec<u32> {
    sorted_unique(
        dataset
            .samples()
            .flat_map(|sample| &sample.prompt.label_ids),
    )
}

fn sorted_unique<'a>(ids: impl Iterator<Item = &'a u32>) -> Vec<u32> {
    let unique: BTreeSet<u32> = ids.copied().collect();
    unique.into_iter().collect()
}
