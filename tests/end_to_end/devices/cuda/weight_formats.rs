//! Quantized weights: unpacked at load, kept packed, or multiplied in FP8.
//!
//! The oracle is the CPU. `tests/oracles/check_formats.py` compares that with transformers, whose
//! results are too large to store.

use fulmen_models::Precision;

use super::limits::{assert_within_limit, relative_error};
use super::*;
use crate::gguf_files::{block_types_file, block_types_logits};
use crate::weights::well_conditioned_model;

/// How many weights were unpacked after the first product, and so not at load.
#[track_caller]
fn unpacks_in_passes(log: &[Event]) -> usize {
    let first_product = log.iter().position(|event| event.kind == "multiplied");
    let passes = &log[first_product.expect("cuBLASLt was not used")..];
    passes
        .iter()
        .filter(|event| event.is_launch_of("unpack_kernel"))
        .count()
}

/// A model that is quantized as it loads, and the CPU's logits for it.
struct QuantizedModel {
    machine: Machine,
    architecture: &'static str,
    folder: String,
    format: String,
    want: Vec<f64>,
}

impl QuantizedModel {
    fn new(architecture: &'static str, format: &str) -> Self {
        let machine = Machine::checking_bounds();
        let folder = well_conditioned_model(&machine.scratch, architecture, |_| {});
        let flags = ["--text-only", "--weights", format];
        let want = logits(&decide_on_the_cpu(&folder, &flags, &reference_request()));
        Self {
            machine,
            architecture,
            folder,
            format: format.into(),
            want,
        }
    }

    fn flags(&self) -> Vec<&str> {
        let mut flags = vec![
            "--text-only",
            "--context",
            "1000",
            "--weights",
            &self.format,
        ];
        if self.format.to_lowercase().starts_with("fp8") {
            flags.extend(["--activations", "bf16"]);
        }
        flags
    }

    /// Compares the logits on `device` with the CPU's, and returns what the GPU did.
    #[track_caller]
    fn check(&self, device: &str, memory_flags: &[&str]) -> Vec<Event> {
        let flags = [&self.flags(), memory_flags, &["--device", device]].concat();
        let mut got = Vec::new();
        let log = self.machine.events_during(|| {
            got = logits(
                &self
                    .machine
                    .decide(&self.folder, &flags, &reference_request()),
            );
        });
        print!("{} {memory_flags:?}, ", self.format);
        assert_within_limit(&got, &self.want, device, self.architecture, "wide");
        log
    }

    /// The least `--device-memory` with which the model loads, to within 1 MiB. The unpacked
    /// weights need more than that.
    fn least_memory(&self) -> String {
        let machine = Machine::new(Mode::Count);
        let fits = |mebibytes: usize| {
            let mut command = machine.fulmen(&["decide", "-", "--model", &self.folder]);
            command.args(self.flags()).args(["--device", "cuda"]);
            command.args(["--device-memory", &format!("{mebibytes}MiB")]);
            finish(&mut command, &reference_request()).status.success()
        };
        let sizes: Vec<usize> = (1..4096).collect();
        let least = sizes[sizes.partition_point(|&mebibytes| !fits(mebibytes))];
        format!("{least}MiB")
    }

    fn check_unpacked_at_load(&self) {
        let log = self.check("cuda", &[]);
        assert_eq!(unpacks_in_passes(&log), 0, "{}", self.format);
    }

    fn check_packed(&self) {
        let log = self.check("cuda", &["--device-memory", &self.least_memory()]);
        assert!(unpacks_in_passes(&log) > 0, "{}", self.format);
    }
}

#[test]
fn gguf_weights_are_unpacked_at_load_if_they_fit_and_otherwise_for_each_product() {
    let model = QuantizedModel::new("llama", "q8_0");
    model.check_unpacked_at_load();
    model.check_packed();
}

#[test]
fn thorough_every_weight_format_reads_as_on_the_cpu() {
    for architecture in ARCHITECTURES {
        for format in Precision::all() {
            let format = format.to_string();
            let model = QuantizedModel::new(architecture, &format);
            model.check("cuda-exact", &[]);
            model.check_unpacked_at_load();
            // These formats are no smaller than `bf16`, so they are never worth keeping packed.
            if !["f32", "f16", "bf16"].contains(&format.to_lowercase().as_str()) {
                model.check_packed();
            }
        }
    }
}

/// No `--weights` format has these block types. The oracle for this file is transformers.
#[test]
fn block_types_that_only_llama_cpp_writes_give_transformers_logits() {
    for device in ["cuda-exact", "cuda"] {
        let machine = Machine::checking_bounds();
        let flags = ["--device", device];
        let response = machine.decide(&block_types_file(), &flags, &reference_request());
        machine.assert_launched("unpack_kernel");
        let want = block_types_logits();
        assert_within_limit(&logits(&response), &want, device, "llama", "causal");
    }
}

/// A tiny model with FP8 weights, and the CPU's logits with and without FP8 activations.
struct Fp8Model {
    architecture: &'static str,
    rounded: Vec<f64>,
    unrounded: Vec<f64>,
}

impl Fp8Model {
    const FLAGS: [&str; 3] = ["--text-only", "--weights", "fp8"];

    /// A request with so many options that the size of the logits' errors is not a matter of luck.
    fn request() -> Value {
        let mut body = sized_request(0, 20, 3);
        for question in body["questions"].as_object_mut().unwrap().values_mut() {
            for option in 'a'..='p' {
                question["criteria"][option.to_string()] = Value::Null;
            }
        }
        body
    }

    fn new(architecture: &'static str) -> Self {
        let logits_with = |activations: &str| {
            let flags = [&Self::FLAGS[..], &["--activations", activations]].concat();
            logits(&decide_on_the_cpu(
                &fixture(architecture),
                &flags,
                &Self::request(),
            ))
        };
        Self {
            architecture,
            rounded: logits_with("fp8"),
            unrounded: logits_with("bf16"),
        }
    }

    fn logits_on(&self, machine: &Machine, flags: &[&str]) -> Vec<f64> {
        let flags = [&Self::FLAGS, flags, &["--device", "cuda"]].concat();
        logits(&machine.decide(&fixture(self.architecture), &flags, &Self::request()))
    }

    /// The error that rounding the activations causes.
    fn rounding_error(&self) -> f64 {
        relative_error(&self.rounded, &self.unrounded)
    }

    /// An error in `bf16` can tip an activation to the next FP8 code, and after a few layers two
    /// devices round independently. They then differ by √2 times the rounding's own error.
    #[track_caller]
    fn assert_rounded(&self, got: &[f64], case: &str) {
        let ratio = relative_error(got, &self.rounded) / self.rounding_error();
        let title = format!("{} {case}", self.architecture);
        println!(
            "{title}: a logit is {:.1e} from the CPU's in FP8, which is {:.1e} from unrounded; \
             {ratio:.2} times as far in the L2 norm",
            largest_gap(got, &self.rounded),
            largest_gap(&self.rounded, &self.unrounded),
        );
        assert!(ratio < 2.0, "{title}: {ratio}");
    }

    /// `bf16` has four bits more than FP8, so its error is a small part of FP8's.
    #[track_caller]
    fn assert_unrounded(&self, got: &[f64], case: &str) {
        let ratio = relative_error(got, &self.unrounded) / self.rounding_error();
        let title = format!("{} {case}", self.architecture);
        println!("{title}: {ratio:.2} times the error of FP8 activations");
        assert!(ratio < 0.5, "{title}: {ratio}");
    }
}

fn card(sm: &str) -> Machine {
    Machine::checking_bounds().with_variable("CUDA_EMULATOR_SM", sm)
}

fn uses_fp8_products(machine: &Machine) -> bool {
    machine.log().iter().any(Event::is_fp8_product)
}

#[test]
fn fp8_weights_are_multiplied_in_fp8_from_sm_89_on() {
    for architecture in ARCHITECTURES {
        let model = Fp8Model::new(architecture);
        for sm in ["89", "90"] {
            let machine = card(sm);
            model.assert_rounded(&model.logits_on(&machine, &[]), &format!("on sm_{sm}"));
            assert!(uses_fp8_products(&machine), "{architecture} on sm_{sm}");
            assert_eq!(
                unpacks_in_passes(&machine.log()),
                0,
                "{architecture} on sm_{sm}"
            );
        }
    }
}

#[test]
fn sm_80_and_bf16_activations_use_no_fp8_product() {
    let model = Fp8Model::new("gemma4");
    for (sm, flags) in [("80", &[][..]), ("90", &["--activations", "bf16"])] {
        let machine = card(sm);
        let case = format!("on sm_{sm} with {flags:?}");
        model.assert_unrounded(&model.logits_on(&machine, flags), &case);
        assert!(!uses_fp8_products(&machine), "{case}");
    }
}

#[test]
fn sm_80_rounds_activations_to_fp8_when_asked_to() {
    let model = Fp8Model::new("llama");
    let machine = card("80");
    let got = model.logits_on(&machine, &["--activations", "fp8"]);
    model.assert_rounded(&got, "on sm_80");
    assert!(!uses_fp8_products(&machine));
    let error = relative_error(&got, &model.unrounded);
    assert!(error > 0.5 * model.rounding_error(), "nothing was rounded");
}

#[test]
fn an_fp8_product_that_cublaslt_declines_is_still_computed() {
    let model = Fp8Model::new("llama");
    let machine = card("90");
    machine.trigger("decline-matmul", "");
    model.assert_rounded(&model.logits_on(&machine, &[]), "declined");
    assert!(machine.events("multiplied").is_empty());
    machine.assert_launched("tiled_matmul");
}
