use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use fulmen_engine::{Devices, Engine, Progress};
use fulmen_formats::Encoding;
use fulmen_formats::text::gibibytes;
use fulmen_kernels::{DeviceName, Isa, Ops, Requirement, compare_kernels};
use fulmen_models::{Architecture, Checkpoint, ModelConfig, TextModel};
use serde::Serialize;
use serde_json::json;

use crate::model_args::OverrideArgs;
use crate::output::{Output, table};

const TIMED_RUNS: usize = 5;
/// No further run is started after this long.
const TIMED_SPAN: Duration = Duration::from_secs(2);
const FLOAT_TOLERANCE: f32 = 1e-3;
/// Random weights magnify the rounding of `bf16`.
const TENSOR_CORE_TOLERANCE: f32 = 0.2;

#[derive(clap::Args)]
pub struct Args {
    /// cpu, cpu-exact, cpu-plain, cuda[:N], cuda-exact[:N] or wgpu [default: a GPU if there is one, else cpu-plain]
    #[arg(long)]
    device: Option<DeviceName>,
    /// Compare this model with the CPU, instead of tiny ones
    #[arg(long)]
    model: Option<String>,
    /// The largest difference in a logit that passes [default: 0.001, or 0.2 on tensor cores]
    #[arg(long)]
    tolerance: Option<f32>,
}

#[derive(Serialize)]
struct Comparison {
    architecture: String,
    weights: String,
    largest_difference: f32,
    cpu_ms: f64,
    device_ms: f64,
}

impl Args {
    pub fn run(self, output: Output) -> Result<()> {
        let gpu = || Some(DeviceName::best().0).filter(|best| *best != DeviceName::Cpu);
        let name = self.device.or_else(gpu).unwrap_or(DeviceName::CpuPlain);
        let package = self
            .model
            .map(|model| {
                OverrideArgs {
                    text_only: true,
                    ..Default::default()
                }
                .open(&model)
            })
            .transpose()?;
        let (cpu, opened) = (DeviceName::CpuExact.open()?, name.open());
        let machine = requirements(name, opened.as_ref().ok());
        let mut sections = vec![table(
            &[],
            machine.iter().map(|Requirement { name, outcome }| {
                [
                    (*name).into(),
                    outcome
                        .clone()
                        .unwrap_or_else(|problem| format!("PROBLEM: {problem}")),
                ]
            }),
        )];
        let machine = machine.iter().map(|needed| json!({"name": needed.name, "found": needed.outcome.as_ref().ok(), "problem": needed.outcome.as_ref().err()}));
        let mut result = json!({"ok": false, "device": name.to_string(), "cpu_kernels": cpu.kernels(), "machine": Vec::from_iter(machine)});
        let device = match opened {
            Ok(device) => device,
            Err(error) => return output.show(&result, &sections[0]).and(Err(error.into())),
        };

        // The plain ops are the kernels' reference, so for them it is the CPU's kernels that are checked.
        let agreements = compare_kernels(if name == DeviceName::CpuPlain {
            &cpu
        } else {
            &device
        });
        let progress = Progress::steps("checking", agreements.len() + 1);
        let kernels = agreements
            .inspect(|_| progress.advance(1))
            .collect::<Result<Vec<_>, _>>()?;
        let rows = kernels.iter().map(|op| {
            [
                op.name.into(),
                format!("{:.1e}", op.difference),
                format!("{:.0e}", op.limit),
            ]
        });
        sections.push(table(
            &["kernel", "largest relative difference", "limit"],
            rows,
        ));
        result["kernels"] = kernels
            .iter()
            .map(|op| json!({"name": op.name, "difference": op.difference, "limit": op.limit}))
            .collect();

        let comparisons = match package {
            Some(mut package) => {
                Devices::open(&[name], None, false)?.place(&mut package, 0)?;
                let weights = package
                    .quantized_type()
                    .map_or("floats".into(), |encoding| encoding.to_string());
                vec![compare(
                    package.checkpoint.config(),
                    weights,
                    [&cpu, &device],
                    |ops| package.load(ops),
                )?]
            }
            None => compare_tiny_models([&cpu, &device])?,
        };
        drop(progress);
        let rows = comparisons.iter().map(|row| {
            let [cpu, device] = [row.cpu_ms, row.device_ms].map(|time| format!("{time:.1} ms"));
            [
                row.architecture.clone(),
                row.weights.clone(),
                format!("{:.1e}", row.largest_difference),
                cpu,
                device,
            ]
        });
        sections.push(table(
            &[
                "model",
                "weights",
                "largest logit difference",
                &format!("cpu ({})", cpu.kernels()),
                &name.to_string(),
            ],
            rows,
        ));

        let tolerance = self.tolerance.unwrap_or(if device.uses_tensor_cores() {
            TENSOR_CORE_TOLERANCE
        } else {
            FLOAT_TOLERANCE
        });
        let agrees = comparisons
            .iter()
            .all(|comparison| comparison.largest_difference <= tolerance);
        let faulty = kernels.iter().find(|op| op.difference > op.limit);
        (result["ok"], result["comparisons"]) =
            (json!(agrees && faulty.is_none()), json!(comparisons));
        output.show(&result, sections.join("\n\n"))?;
        if let Some(op) = faulty {
            bail!(
                "on {name}, the kernel \"{}\" is wrong for {}; report this, and use another --device",
                op.name,
                op.case
            );
        }
        ensure!(
            agrees,
            "{name} differs from the CPU by more than {tolerance}; use --device cpu-exact for exact results"
        );
        Ok(())
    }
}

fn requirements(name: DeviceName, opened: Option<&Ops>) -> Vec<Requirement> {
    let found = |name, text: String| Requirement {
        name,
        outcome: Ok(text),
    };
    let sets = Vec::from_iter(Isa::supported().into_iter().map(Isa::name)).join(", ");
    let cpu = found(
        "CPU",
        format!(
            "{} threads; has {sets}; uses {}",
            rayon::current_num_threads(),
            Isa::best().name()
        ),
    );
    let gpu = opened.and_then(|ops| {
        Some(found(
            "GPU",
            format!("{}; uses {}", ops.gpu_name()?, ops.kernels()),
        ))
    });
    let memory = opened
        .and_then(|_| name.free_bytes())
        .map(|bytes| found("GPU memory", format!("{} free", gibibytes(bytes))));
    [cpu]
        .into_iter()
        .chain(DeviceName::cuda_requirements())
        .chain(gpu)
        .chain(memory)
        .collect()
}

fn compare_tiny_models(sides: [&Ops; 2]) -> Result<Vec<Comparison>> {
    let cases = Architecture::ALL.into_iter().flat_map(|architecture| {
        [Encoding::BF16, Encoding::Q8_0].map(|encoding| (architecture, encoding))
    });
    let compare = |(architecture, encoding): (Architecture, Encoding)| {
        let checkpoint = Checkpoint::tiny(architecture, encoding);
        compare(checkpoint.config(), encoding.to_string(), sides, |ops| {
            TextModel::load(&checkpoint, ops)
        })
    };
    cases.map(compare).collect()
}

fn compare(
    config: &ModelConfig,
    weights: String,
    sides: [&Ops; 2],
    load: impl Fn(&Ops) -> TextModel,
) -> Result<Comparison> {
    let [on_cpu, on_device] = sides.map(|ops| measure(load(ops), config.vocab_size as u32));
    let ((want, cpu_ms), (got, device_ms)) = (on_cpu?, on_device?);
    let largest_difference = want
        .iter()
        .zip(got)
        .map(|(want, got)| (want - got).abs())
        .fold(0.0, f32::max);
    Ok(Comparison {
        architecture: config.architecture.to_string(),
        weights,
        largest_difference,
        cpu_ms,
        device_ms,
    })
}

/// The logits and the median time of three questions about one record, after a carried opening.
fn measure(model: TextModel, vocabulary: u32) -> Result<(Vec<f32>, f64)> {
    let tokens = |seed: u32, count: u32| {
        Vec::from_iter((0..count).map(|at| (seed + at * at * 31 + at * 7) % vocabulary))
    };
    let (opening, record, labels) = (tokens(1, 40), tokens(2, 300), tokens(3, 8));
    let prompts = [4, 5, 6].map(|seed| [opening.as_slice(), &record, &tokens(seed, 30)].concat());
    let engine = Engine::new(model, Default::default(), opening);
    let run = || {
        engine.run(
            &prompts.each_ref().map(Vec::as_slice),
            &[labels.as_slice(); 3],
        )
    };
    // The first run also compiles a GPU's kernels, so it is not timed.
    let logits = run()?;
    let mut times = Vec::new();
    while times.len() < TIMED_RUNS && times.iter().sum::<Duration>() < TIMED_SPAN {
        let started = Instant::now();
        run()?;
        times.push(started.elapsed());
    }
    times.sort();
    Ok((logits, times[times.len() / 2].as_secs_f64() * 1e3))
}
