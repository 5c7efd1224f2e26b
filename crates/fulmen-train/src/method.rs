//! Each method: the model that it trains, and the weights that it leaves.

use std::collections::BTreeSet;
use std::path::Path;

use fulmen_engine::Package;
use fulmen_kernels::Ops;
use fulmen_models::{Adapter, AdapterConfig, FolderConfig, LoraPair, Origin, TextModel};
use ndarray::{Array2, ArrayView1};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;

use crate::corpus::Corpus;
use crate::{Example, Method, Output, Settings, TrainError};

const MERGE_FIRST: &str = "merge it first with `fulmen export --to safetensors`";

/// What is trained, checked against the model.
pub enum Target {
    Lora(AdapterConfig),
    Full {
        token_ids: Vec<u32>,
        label_ids: Vec<u32>,
    },
    /// They are stored as a side path on the head, with one rank for each row.
    LabelRows(AdapterConfig, Vec<u32>),
}

impl Target {
    pub fn new(package: &Package, settings: &Settings, corpus: &Corpus) -> Result<Self, String> {
        let distinct = |ids: fn(&Example) -> &Vec<u32>| {
            Vec::from_iter(BTreeSet::from_iter(corpus.all().flat_map(ids).copied()))
        };
        let (label_ids, continued) = (
            distinct(|example| &example.prompt.label_ids),
            package.adapter.as_ref().map(|(adapter, _)| adapter),
        );
        let config = |rank: usize, alpha: f32| AdapterConfig {
            base: Some(package.base.reference.clone()),
            revision: package.base.revision.clone(),
            ..continued.map_or(
                AdapterConfig {
                    base: None,
                    revision: None,
                    rank,
                    alpha,
                    use_rslora: false,
                    targets: None,
                },
                |adapter| adapter.config.clone(),
            )
        };
        match settings.method {
            Method::Lora => {
                let rank = settings.rank.unwrap_or(Settings::USUAL_RANK);
                let config @ AdapterConfig { rank, alpha, .. } =
                    config(rank, settings.alpha.unwrap_or(2.0 * rank as f32));
                if settings.rank.is_some_and(|asked| asked != rank)
                    || settings.alpha.is_some_and(|asked| asked != alpha)
                {
                    return Err(format!(
                        "the adapter being continued has rank {rank} and alpha {alpha}; leave those settings out"
                    ));
                }
                Ok(Self::Lora(config))
            }
            Method::Full if continued.is_some() => {
                Err(format!("the method full cannot continue an adapter; {MERGE_FIRST}"))
            }
            Method::Full if !matches!(package.checkpoint.origin(), Origin::Folder { .. }) => {
                Err("the method full needs a checkpoint folder; for a GGUF file, use lora or label-rows"
                    .into())
            }
            Method::Full => {
                Ok(Self::Full { token_ids: distinct(|example| &example.prompt.token_ids), label_ids })
            }
            Method::LabelRows => {
                let (config, count) = (config(label_ids.len(), label_ids.len() as f32), label_ids.len());
                if continued.is_some_and(|adapter| adapter.pair(Adapter::HEAD).is_some()) {
                    return Err(format!(
                        "the adapter has changed the head already; {MERGE_FIRST}, or start from its base"
                    ));
                }
                if count > config.rank || config.scale() == 0.0 {
                    return Err(format!(
                        "{count} label rows do not fit an adapter of rank {} and alpha {}; {MERGE_FIRST}",
                        config.rank, config.alpha
                    ));
                }
                Ok(Self::LabelRows(config, label_ids))
            }
        }
    }

    /// The file that says what kind of folder it leaves.
    pub fn index_file(&self) -> &'static str {
        if matches!(self, Self::Full { .. }) {
            FolderConfig::FILE
        } else {
            AdapterConfig::FILE
        }
    }

    fn adapter(package: &Package, config: &AdapterConfig) -> Adapter {
        Adapter {
            config: config.clone(),
            pairs: package
                .adapter
                .as_ref()
                .map(|(adapter, _)| adapter.pairs.clone())
                .unwrap_or_default(),
        }
    }

    /// The package's model, with trainable parameters that change nothing yet.
    pub fn start(&self, package: &Package, ops: &Ops, seed: u64) -> TextModel {
        match self {
            Self::Lora(config) => {
                let (mut model, mut adapter) = (
                    TextModel::load(&package.checkpoint, &ops.exact()),
                    Self::adapter(package, config),
                );
                let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
                for linear in model.linears() {
                    adapter
                        .pairs
                        .entry(linear.name().into())
                        .or_insert_with(|| {
                            LoraPair::fresh(linear.dims(), config.rank, &mut random)
                        });
                }
                model.attach(&adapter, true);
                model
            }
            Self::Full {
                token_ids,
                label_ids,
            } => TextModel::load_trainable(&package.checkpoint, ops, token_ids, label_ids),
            Self::LabelRows(_, label_ids) => {
                let mut model = package.load(ops);
                model.train_head_rows(label_ids);
                model
            }
        }
    }

    /// Writes the weights into `folder`.
    pub fn save(
        &self,
        package: &Package,
        mut model: TextModel,
        folder: &Path,
        output: &Output,
    ) -> Result<(), TrainError> {
        let (Self::Lora(config) | Self::LabelRows(config, _)) = self else {
            let trained = model.to_checkpoint(&package.checkpoint);
            return (output.write_checkpoint)(&trained, folder).map_err(TrainError::Checkpoint);
        };
        let (mut adapter, sizes) = (Self::adapter(package, config), package.checkpoint.config());
        adapter.pairs.extend(
            model
                .linears()
                .filter_map(|linear| Some((linear.name().to_owned(), linear.lora_pair()?))),
        );
        if let Self::LabelRows(..) = self {
            let mut pair = LoraPair {
                down: Array2::zeros((config.rank, sizes.hidden_size)),
                up: Array2::zeros((sizes.vocab_size, config.rank)),
            };
            for (at, (id, change)) in model.head_changes().into_iter().enumerate() {
                pair.down.row_mut(at).assign(&ArrayView1::from(&change));
                pair.up[[id, at]] = config.scale().recip();
            }
            adapter.pairs.insert(Adapter::HEAD.into(), pair);
        }
        Ok(adapter.save(folder, package.checkpoint.prefix())?)
    }
}
