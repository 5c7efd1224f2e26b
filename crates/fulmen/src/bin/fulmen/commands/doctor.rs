use std::time::Instant;

use anyhow::{Result, ensure};
use fulmen_engine::Engine;
use fulmen_formats::Encoding;
use fulmen_kernels::{DeviceName, Ops};
use fulmen_models::{Architecture, Checkpoint, TextModel};
use serde::Serialize;
use serde_json::json;

use crate::output::{Output, table};

const TIMED_RUNS: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// cpu, cpu-exact, cpu-plain, cuda, cuda:N or wgpu [default: a GPU if there is one, else cpu-plain]
    #[arg(long)]
    device: Option<DeviceName>,
    /// The largest difference in a logit that passes
    #[arg(long, default_value_t = 1e-3)]
    tolerance: f32,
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
        let gpu = || Some(DeviceName::best()).filter(|best| *best != DeviceName::Cpu);
        let name = self.device.or_else(gpu).unwrap_or(DeviceName::CpuPlain);
        let (cpu, device) = (DeviceName::CpuExact.open()?, name.open()?);
        let mut comparisons = Vec::new();
        for architecture in Architecture::ALL {
            for encoding in [Encoding::BF16, Encoding::Q8_0] {
                let checkpoint = Checkpoint::tiny(architecture, encoding);
                let ((want, cpu_ms), (got, device_ms)) =
                    (measure(&checkpoint, &cpu)?, measure(&checkpoint, &device)?);
                comparisons.push(Comparison {
                    architecture: architecture.to_string(),
                    weights: encoding.to_string(),
                    largest_difference: want
                        .iter()
                        .zip(got)
                        .map(|(want, got)| (want - got).abs())
                        .fold(0.0, f32::max),
                    cpu_ms,
                    device_ms,
                });
            }
        }
        let agrees = comparisons.iter().all(|comparison| comparison.largest_difference <= self.tolerance);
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
        let header = [
            "model",
            "weights",
            "largest logit difference",
            &format!("cpu ({})", cpu.kernels()),
            &name.to_string(),
        ];
        let result = json!({"ok": agrees, "device": name.to_string(), "cpu_kernels": cpu.kernels(), "comparisons": comparisons});
        output.show(&result, table(&header, rows))?;
        ensure!(
            agrees,
            "{name} differs from the CPU by more than {}; use --device cpu-exact for exact results",
            self.tolerance
        );
        Ok(())
    }
}

/// The logits and the median time of three questions about one record, after a carried opening.
fn measure(checkpoint: &Checkpoint, ops: &Ops) -> Result<(Vec<f32>, f64)> {
    let vocabulary = checkpoint.config().vocab_size as u32;
    let tokens = |seed: u32, count: u32| {
        Vec::from_iter((0..count).map(|at| (seed + at * at * 31 + at * 7) % vocabulary))
    };
    let (opening, record, labels) = (tokens(1, 40), tokens(2, 300), tokens(3, 8));
    let prompts = [4, 5, 6].map(|seed| [opening.as_slice(), &record, &tokens(seed, 30)].concat());
    let engine = Engine::new(TextModel::load(checkpoint, ops), Default::default(), opening);
    let run = || engine.run(&prompts.each_ref().map(Vec::as_slice), &[labels.as_slice(); 3]);
    // The first run also compiles a GPU's kernels, so it is not timed.
    let logits = run()?;
    let mut times = Vec::new();
    for _ in 0..TIMED_RUNS {
        let started = Instant::now();
        run()?;
        times.push(started.elapsed());
    }
    times.sort();
    Ok((logits, times[TIMED_RUNS / 2].as_secs_f64() * 1e3))
}
