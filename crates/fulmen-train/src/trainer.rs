//! The training loop, and the adapter folder that it leaves.

use std::path::Path;
use std::time::Instant;

use burn::optim::{AdamWConfig, GradientsParams};
use burn::tensor::Tensor;
use fulmen_data::{DataError, Dataset, TrainedOn};
use fulmen_decision::DecisionFile;
use fulmen_engine::{Package, Progress};
use fulmen_formats::stored::Stored;
use fulmen_formats::{FormatError, StagedFolder};
use fulmen_kernels::{Ops, to_vec};
use fulmen_models::{Adapter, AdapterConfig, LoraPair, TextModel};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use serde::Serialize;

use crate::settings::rate_factor;
use crate::{Example, Settings, loss};

const MAX_GRADIENT_NORM: f32 = 1.0;
/// The reported loss is the mean of this many steps.
const LOSS_WINDOW: usize = 20;

/// Why training did not finish.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum TrainError {
    #[error(transparent)]
    File(#[from] FormatError),
    #[error(transparent)]
    Data(#[from] DataError),
    #[error("{0}")]
    Settings(String),
    #[error(
        "the loss or its gradient is not finite at step {0}; lower the learning rate, or check whether the weights are damaged"
    )]
    NotFinite(usize),
}

/// What a finished run reports.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct Summary {
    pub questions: usize,
    pub steps: usize,
    pub learning_rate: f64,
    /// The mean over the last steps.
    pub loss: f32,
    pub seconds: f64,
}

/// Fine-tunes the package's model on `data`, and writes an adapter folder at `out`.
pub fn train(
    package: &Package,
    ops: &Ops,
    mut data: Dataset,
    settings: &Settings,
    out: &Path,
    overwrite: bool,
) -> Result<Summary, TrainError> {
    settings.validate().map_err(TrainError::Settings)?;
    package.check_outside(out)?;
    // Made twice, so that a bad `out` fails now and an interrupted run leaves nothing.
    drop(StagedFolder::new(out, overwrite)?);
    data.truncate(settings.max_questions.unwrap_or(usize::MAX));
    let rows = examples(&data, package)?;
    let mut made_from = package.made_from()?;
    made_from.insert("train_data_sha256".into(), data.sha256.clone());
    made_from.insert("train_settings".into(), serde_json::json!(settings).to_string());

    let earlier = package.adapter.as_ref().map(|(_, folder)| TrainedOn::in_folder(folder)).transpose()?;
    let mut trained_on = earlier.flatten().unwrap_or_default();
    trained_on.add(&data);

    let mut random = Xoshiro256PlusPlus::seed_from_u64(settings.seed);
    let mut model = TextModel::load(&package.checkpoint, ops);
    let mut adapter = starting_adapter(package, &mut model, settings, &mut random)?;
    model.attach(&adapter, true);
    let peak_rate = settings.peak_rate(package.checkpoint.config().hidden_size);
    // On a thread of the pool, the kernels hand out work without putting this thread to sleep.
    let (mut model, summary) = rayon::scope(|_| optimize(model, &rows, settings, peak_rate, &mut random))?;
    adapter
        .pairs
        .extend(model.linears().filter_map(|linear| Some((linear.name().to_owned(), linear.lora_pair()?))));

    let folder = StagedFolder::new(out, overwrite)?;
    adapter.save(folder.path(), package.checkpoint.prefix())?;
    // The loss was taken one-way at temperature 1, so the base's calibration no longer holds.
    let decision = DecisionFile::new(package.decision.name.clone(), package.decision.contract.clone());
    DecisionFile { made_from, profile: package.decision.profile.clone(), ..decision }
        .save(&folder.path().join(DecisionFile::FILE))?;
    trained_on.save(&folder.path().join(TrainedOn::FILE))?;
    folder.commit(AdapterConfig::FILE)?;
    Ok(summary)
}

/// Each row's questions.
fn examples(data: &Dataset, package: &Package) -> Result<Vec<Vec<Example>>, DataError> {
    let rows = data.rows.iter().zip(data.prompts(&package.prompter)?).map(|(row, prompts)| {
        let questions = row.request.questions.iter().zip(&row.golds);
        let targets = questions.map(|(question, gold)| gold.distribution(question.options.len()));
        prompts.into_iter().zip(targets).map(|(prompt, target)| Example { prompt, target }).collect()
    });
    Ok(rows.collect())
}

/// The package's own adapter if it has one, and a side path that changes nothing on every other linear layer.
fn starting_adapter(
    package: &Package,
    model: &mut TextModel,
    settings: &Settings,
    random: &mut Xoshiro256PlusPlus,
) -> Result<Adapter, TrainError> {
    let rank = settings.rank.unwrap_or(Settings::USUAL_RANK);
    let alpha = settings.alpha.unwrap_or(2.0 * rank as f32);
    let config = AdapterConfig { base: None, revision: None, rank, alpha, use_rslora: false, targets: None };
    let mut adapter =
        package.adapter.as_ref().map_or(Adapter { config, pairs: [].into() }, |(own, _)| own.clone());
    let AdapterConfig { rank, alpha, .. } = adapter.config;
    if settings.rank.is_some_and(|asked| asked != rank) || settings.alpha.is_some_and(|asked| asked != alpha)
    {
        let reason = format!(
            "the adapter being continued has rank {rank} and alpha {alpha}; leave those settings out"
        );
        return Err(TrainError::Settings(reason));
    }
    (adapter.config.base, adapter.config.revision) =
        (Some(package.base.reference.clone()), package.base.revision.clone());
    for linear in model.linears() {
        adapter
            .pairs
            .entry(linear.name().into())
            .or_insert_with(|| LoraPair::fresh(linear.dims(), rank, random));
    }
    Ok(adapter)
}

fn optimize(
    mut model: TextModel,
    rows: &[Vec<Example>],
    settings: &Settings,
    peak_rate: f64,
    random: &mut Xoshiro256PlusPlus,
) -> Result<(TextModel, Summary), TrainError> {
    let questions: usize = rows.iter().map(Vec::len).sum();
    let steps = settings.epochs * questions.div_ceil(settings.batch);
    // PyTorch's epsilon; Burn's default is a thousand times larger.
    let mut optimizer = AdamWConfig::new().with_epsilon(1e-8).with_weight_decay(0.0).init();
    let (progress, started) = (Progress::steps("training", steps), Instant::now());
    let (mut losses, mut recent_loss) = (Vec::new(), 0.0);
    let mut order: Vec<&Vec<Example>> = rows.iter().collect();
    for _ in 0..settings.epochs {
        // Rows are shuffled whole: questions about one record then share it within a step.
        order.shuffle(random);
        let examples: Vec<&Example> = order.iter().copied().flatten().collect();
        for batch in examples.chunks(settings.batch) {
            let step = losses.len();
            let loss = loss(&model, batch);
            let mut gradients = GradientsParams::from_grads(loss.backward(), &model);
            let (loss, norm) = (to_vec(loss)[0], clip(&mut gradients, &mut model));
            if !(loss.is_finite() && norm.is_finite()) {
                return Err(TrainError::NotFinite(step + 1));
            }
            model = optimizer.step(peak_rate * rate_factor(step, steps), model, gradients);
            losses.push(loss);
            let window = &losses[losses.len().saturating_sub(LOSS_WINDOW)..];
            recent_loss = window.iter().sum::<f32>() / window.len() as f32;
            progress.note(format!("loss {recent_loss:.3}"));
            progress.advance(1);
        }
    }
    let seconds = started.elapsed().as_secs_f64();
    Ok((model, Summary { questions, steps, learning_rate: peak_rate, loss: recent_loss, seconds }))
}

/// Scales all gradients down together, and returns their norm before that. Burn clips each on its own.
fn clip(gradients: &mut GradientsParams, model: &mut TextModel) -> f32 {
    let ids: Vec<_> = model
        .linears()
        .flat_map(|linear| linear.lora_parameters().map(|pair| pair.map(|p| p.id)))
        .flatten()
        .collect();
    let tensors: Vec<_> = ids.into_iter().filter_map(|id| Some((id, gradients.remove::<2>(id)?))).collect();
    let squares = tensors.iter().map(|(_, gradient)| gradient.clone().square().sum()).collect();
    let norm = to_vec(Tensor::cat(squares, 0).sum())[0].sqrt();
    let scale = (MAX_GRADIENT_NORM / norm).min(1.0);
    tensors.into_iter().for_each(|(id, gradient)| gradients.register(id, gradient * scale));
    norm
}
