//! `fulmen doctor`: checks that a device works.
//!
//! It lists the hardware and the libraries that were found, compares each kernel with its reference
//! implementation, and compares the logits of whole models with the CPU's.

mod models;

use anyhow::{Result, bail, ensure};
use fulmen_engine::has_fp8_weights;
use fulmen_formats::text::gibibytes;
use fulmen_kernels::{DeviceName, DeviceRequirement, Isa, KernelAgreement, Ops, compare_kernels};
use fulmen_loader::Progress;
use serde_json::{Value, json};

use crate::cli::model_args::{ActivationsArg, IgnoreKeyArg, OverrideArgs};
use crate::cli::output::{CommandReport, OutputFormat, table};
use models::{DeviceAndCpu, ModelComparison};

/// The default limit on the difference in a logit, for a device that computes in `f32`.
const FLOAT_TOLERANCE: f32 = 1e-3;
/// The default limit for `cpu`, which may multiply by quantized weights in 16-bit integers.
const INT16_TOLERANCE: f32 = 0.02;
/// The default limit on tensor cores. The tiny models' random weights magnify `bf16` rounding.
const TENSOR_CORE_TOLERANCE: f32 = 0.2;
/// With FP8 activations, the default limit grows by this multiple of their effect on the CPU. The
/// least change in a sum flips some FP8 codes, so two right devices differ from each other about as
/// much as either does from the unrounded logits.
const FP8_EFFECT_FACTOR: f32 = 3.0;

#[derive(clap::Args)]
pub struct DoctorCommand {
    /// The device to check: cpu, cpu-exact (always in f32), cpu-plain (the slow reference
    /// implementation), cuda[:N], cuda-exact[:N] (always in f32) or wgpu [default: a GPU if there
    /// is one, otherwise cpu-plain]
    #[arg(long)]
    device: Option<DeviceName>,
    /// Compare this model's logits with the CPU's, instead of those of tiny built-in models
    #[arg(long)]
    model: Option<String>,
    #[command(flatten)]
    ignored: IgnoreKeyArg,
    /// The largest difference in a logit that passes [default: 0.001, 0.02 on cpu, or 0.2 on
    /// tensor cores, and more with FP8 activations]
    #[arg(long)]
    tolerance: Option<f32>,
    #[command(flatten)]
    activations: ActivationsArg,
}

impl DoctorCommand {
    pub fn run(self, output: OutputFormat) -> Result<()> {
        let name = self.device.unwrap_or_else(default_device);
        let text_only = OverrideArgs {
            text_only: true,
            ..OverrideArgs::ignoring(&self.ignored)
        };
        let model_files = self.model.map(|model| text_only.open(&model)).transpose()?;
        ensure!(
            !self.activations.is_fp8() || model_files.as_ref().is_some_and(has_fp8_weights),
            "--activations fp8 applies only to FP8 weights; name an FP8 folder with --model, or \
             leave it out"
        );
        let cpu = DeviceName::CpuExact.open()?;
        let device = name.open();

        let mut result = CommandReport::new(json!({
            "ok": false,
            "device": name.to_string(),
            "cpu_kernels": cpu.backend_name(),
        }));
        report_requirements(&mut result, &requirements(name, device.as_ref().ok()));
        let device = match device {
            Ok(device) => device,
            Err(error) => {
                // The requirements may show why the device could not be opened.
                output.show_report(&result)?;
                return Err(error.into());
            }
        };

        // `cpu-plain` is itself the reference, so the CPU backend's kernels are checked instead.
        let checked_backend = if name == DeviceName::CpuPlain {
            &cpu
        } else {
            &device
        };
        let pending_checks = compare_kernels(checked_backend);
        // There is one step for each kernel, and one for the models.
        let progress = Progress::steps("checking", pending_checks.len() + 1);
        let mut kernel_checks = Vec::new();
        for check in pending_checks {
            progress.advance(1);
            kernel_checks.push(check?);
        }
        report_kernels(&mut result, &kernel_checks);

        let backends = DeviceAndCpu {
            device_name: name,
            device: &device.with_activations(self.activations.format),
            cpu: &cpu,
        };
        let comparisons = match model_files {
            Some(model_files) => vec![backends.compare_model(&model_files)?],
            None => backends.compare_tiny_models()?,
        };
        drop(progress);
        report_models(&mut result, &comparisons, &backends);

        let tolerance = self
            .tolerance
            .unwrap_or(default_tolerance(name, &device, &comparisons));
        let models_agree = comparisons
            .iter()
            .all(|comparison| comparison.largest_difference <= tolerance);
        let faulty_kernel = kernel_checks
            .iter()
            .find(|check| check.difference > check.limit);
        result.json["ok"] = json!(models_agree && faulty_kernel.is_none());
        output.show_report(&result)?;
        if let Some(kernel) = faulty_kernel {
            bail!(
                "on {name}, the kernel \"{}\" is wrong for {}; report this, and use another \
                 --device",
                kernel.name,
                kernel.case
            );
        }
        ensure!(
            models_agree,
            "{name} differs from the CPU by more than {tolerance}; use --device cpu-exact for \
             exact results"
        );
        Ok(())
    }
}

/// Returns the best GPU. Without a GPU, returns the reference implementation, which is then
/// compared with the CPU backend.
fn default_device() -> DeviceName {
    let (best, _gpu_error) = DeviceName::best();
    if best == DeviceName::Cpu {
        DeviceName::CpuPlain
    } else {
        best
    }
}

fn default_tolerance(name: DeviceName, device: &Ops, comparisons: &[ModelComparison]) -> f32 {
    let without_fp8 = if device.uses_tensor_cores() {
        TENSOR_CORE_TOLERANCE
    } else if name == DeviceName::Cpu {
        INT16_TOLERANCE
    } else {
        FLOAT_TOLERANCE
    };
    let fp8_effect = comparisons
        .iter()
        .filter_map(|comparison| comparison.fp8_effect)
        .fold(0.0, f32::max);
    without_fp8 + FP8_EFFECT_FACTOR * fp8_effect
}

/// Lists the CPU, CUDA's libraries, and the GPU. `device` is `None` if it could not be opened.
fn requirements(device_name: DeviceName, device: Option<&Ops>) -> Vec<DeviceRequirement> {
    let found = |name, description: String| DeviceRequirement {
        name,
        outcome: Ok(description),
    };
    let instruction_sets: Vec<_> = Isa::supported().into_iter().map(Isa::name).collect();
    let cpu = format!(
        "{} threads; has {}; uses {}",
        rayon::current_num_threads(),
        instruction_sets.join(", "),
        Isa::best().name()
    );
    let mut requirements = vec![found("CPU", cpu)];
    requirements.extend(DeviceName::cuda_requirements());
    if let Some(device) = device {
        if let Some(gpu_name) = device.gpu_name() {
            let description = format!("{gpu_name}; uses {}", device.backend_name());
            requirements.push(found("GPU", description));
        }
        if let Some(bytes) = device_name.free_bytes() {
            requirements.push(found("GPU memory", format!("{} free", gibibytes(bytes))));
        }
    }
    requirements
}

fn report_requirements(result: &mut CommandReport, requirements: &[DeviceRequirement]) {
    let mut rows = Vec::new();
    let mut entries = Vec::new();
    for DeviceRequirement { name, outcome } in requirements {
        match outcome {
            Ok(found) => {
                rows.push([name.to_string(), found.clone()]);
                entries.push(json!({"name": name, "found": found, "problem": null}));
            }
            Err(problem) => {
                let problem = problem.to_string();
                rows.push([name.to_string(), format!("PROBLEM: {problem}")]);
                entries.push(json!({"name": name, "found": null, "problem": problem}));
            }
        }
    }
    result.sections.push(table(&[], rows));
    result.json["machine"] = Value::Array(entries);
}

fn report_kernels(result: &mut CommandReport, checks: &[KernelAgreement]) {
    let rows = checks.iter().map(|check| {
        [
            check.name.to_owned(),
            format!("{:.1e}", check.difference),
            format!("{:.0e}", check.limit),
        ]
    });
    let header = ["kernel", "largest relative difference", "limit"];
    result.sections.push(table(&header, rows));
    result.json["kernels"] = checks
        .iter()
        .map(|check| {
            json!({
                "name": check.name,
                "difference": check.difference,
                "limit": check.limit,
            })
        })
        .collect();
}

fn report_models(
    result: &mut CommandReport,
    comparisons: &[ModelComparison],
    backends: &DeviceAndCpu,
) {
    let rows = comparisons.iter().map(|comparison| {
        [
            comparison.architecture.clone(),
            comparison.weights.clone(),
            format!("{:.1e}", comparison.largest_difference),
            format!("{:.1} ms", comparison.cpu_ms),
            format!("{:.1} ms", comparison.device_ms),
        ]
    });
    let cpu_heading = format!("cpu ({})", backends.cpu.backend_name());
    let device_heading = backends.device_name.to_string();
    let header = [
        "model",
        "weights",
        "largest logit difference",
        cpu_heading.as_str(),
        device_heading.as_str(),
    ];
    result.sections.push(table(&header, rows));
    for comparison in comparisons {
        if let Some(effect) = comparison.fp8_effect {
            result.sections.push(format!(
                "Both round activations to FP8, which on the CPU moves a logit by up to \
                 {effect:.1e}."
            ));
        }
    }
    result.json["comparisons"] = json!(comparisons);
}
