//! The machine code of the published models' kernels, by NVIDIA's `ptxas` and `nvdisasm`.
//!
//! Run `tests/install_nvrtc.sh target/nvrtc` first.
//!
//! NVRTC compiles a kernel to PTX, and `ptxas` assembles that for one kind of card, as the driver
//! would. A kernel *spills* if it has more live values than registers. `HMMA` is the instruction
//! with which tensor cores multiply 16-bit matrices.

use std::collections::BTreeSet;

use super::installations::site_packages;
use super::published::{Published, Storage};
use super::*;
use crate::images::{SMALL_IMAGES, about, uri};

/// The kernel cache's name for the version of NVRTC that `ptxas` matches.
const CACHE: &str = "cache/fulmen-nvrtc-12-8";

/// Runs a program that must succeed, and returns its standard output and standard error.
#[track_caller]
fn output_of(command: &mut Command) -> String {
    let output = finish(command, "");
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{command:?}: {printed}");
    printed
}

fn nvidia_tool(name: &str) -> Command {
    let path = repository(&format!("target/nvrtc/tools/bin/{name}"));
    assert!(
        fs::exists(&path).unwrap(),
        "run tests/install_nvrtc.sh target/nvrtc"
    );
    offline(&path)
}

/// The first word after `marker`.
#[track_caller]
fn word_after<'a>(text: &'a str, marker: &str) -> &'a str {
    let (_, rest) = text.split_once(marker).expect(marker);
    rest.split([' ', '\n', '\'', ',']).next().unwrap()
}

/// A kernel that `ptxas` has assembled.
struct Assembled {
    name: String,
    /// The path of its machine code.
    cubin: String,
    registers: usize,
    /// The bytes that it and the functions that it calls store for lack of registers.
    spilled_bytes: usize,
}

impl Assembled {
    /// Assembles the file `ptx`, which has one kernel, for the card `sm`.
    fn new(ptx: &str, sm: &str) -> Self {
        // A target such as `sm_90a` has instructions that only that card has.
        let source = fs::read_to_string(ptx).unwrap();
        let target = word_after(&source, "\n.target ");
        assert_eq!(
            target.trim_end_matches(['a', 'f']),
            format!("sm_{sm}"),
            "{ptx}"
        );

        let cubin = format!("{ptx}.cubin");
        let report =
            output_of(nvidia_tool("ptxas").args(["-v", "-arch", target, ptx, "-o", &cubin]));
        // Each function has a line such as "8 bytes stack frame, 4 bytes spill stores, ...".
        let spills: Vec<usize> = report
            .split(", ")
            .filter_map(|part| part.strip_suffix(" bytes spill stores"))
            .map(|bytes| bytes.parse().unwrap())
            .collect();
        assert!(!spills.is_empty(), "{report}");
        Self {
            name: word_after(&report, "Compiling entry function '").into(),
            cubin,
            registers: word_after(&report, "Used ").parse().unwrap(),
            spilled_bytes: spills.iter().sum(),
        }
    }

    fn tensor_core_instructions(&self) -> usize {
        let listing = output_of(nvidia_tool("nvdisasm").arg(&self.cubin));
        listing.matches(" HMMA.").count()
    }
}

/// A machine with one kind of card, whose kernels the real NVRTC compiles.
struct Card {
    sm: &'static str,
    machine: Machine,
}

impl Card {
    fn new(sm: &'static str) -> Self {
        let machine = Machine::new(Mode::Compile)
            .with_variable("CUDA_EMULATOR_SM", sm)
            .with_variable("CUDA_PATH", &format!("{}/nvidia", site_packages(12)));
        Self { sm, machine }
    }

    /// Compiles the kernels that answer questions about a text and an image, in both modes.
    fn answer(&self, model: Published, storage: Storage) {
        let scratch = Scratch::new();
        let folder = model.write(&scratch, storage, |config| {
            model.cut_layers(config);
            config["text_config"]["vocab_size"] = json!(512);
        });
        let flags = [["--device", "cuda"], SMALL_IMAGES].concat();
        let image = about(
            json!({"photo": uri("wide.png")}),
            json!({"attention_mode": "two-way"}),
        );
        for body in [sized_request(0, 300, 2), image] {
            self.machine.decide(&folder, &flags, &body);
        }
    }

    /// Compiles the kernels of a LoRA step. Attention's kernels depend only on the heads.
    fn train(&self, model: Published) {
        let scratch = Scratch::new();
        let folder = model.write(&scratch, Storage::Bf16, |config| {
            model.cut_layers(config);
            model.shrink_widths(config);
        });
        let data = self
            .machine
            .scratch
            .write("rows.jsonl", learnable_rows(0..1));
        let out = self.machine.scratch.path(model.architecture());
        let mut command = self
            .machine
            .fulmen(&["train", "--model", &folder, "--data", &data]);
        result_of(
            command.args(["--out", &out, "--text-only", "--device", "cuda"]),
            "",
        );
    }

    /// Assembles each PTX file in `folder` whose name starts with `prefix`.
    fn assemble(&self, folder: &str, prefix: &str) -> Vec<Assembled> {
        names_in(folder)
            .iter()
            .filter(|file| file.starts_with(prefix) && file.ends_with(".ptx"))
            .map(|file| Assembled::new(&format!("{folder}/{file}"), self.sm))
            .collect()
    }

    /// Assembles all kernels that have been compiled so far, those of CubeCL included.
    fn assemble_all(&self) -> Vec<Assembled> {
        let own_folder = self.machine.scratch.path(CACHE);
        let cubecl_folder = self.machine.scratch.path("cubecl-ptx");
        output_of(offline("python3").args([
            &repository("tests/oracles/extract_ptx.py"),
            &format!("{own_folder}.db"),
            &cubecl_folder,
        ]));
        let mut kernels = self.assemble(&own_folder, "");
        kernels.extend(self.assemble(&cubecl_folder, ""));

        let assembled: BTreeSet<&str> = kernels.iter().map(|kernel| kernel.name.as_str()).collect();
        let launches = self.machine.events("launched");
        let launched: BTreeSet<&str> = launches
            .iter()
            .map(|launch| launch.subject.as_str())
            .collect();
        let missed: Vec<_> = launched.difference(&assembled).collect();
        assert!(missed.is_empty(), "no PTX was found for {missed:?}");
        kernels
    }

    fn check_serving_spills_nothing(&self) {
        for model in [Published::Qwen4B, Published::Gemma31B] {
            for storage in [Storage::Bf16, Storage::Fp8] {
                self.answer(model, storage);
            }
        }
        for kernel in ["flash_attention", "delta_recurrence", "add_and_norm"] {
            self.machine.assert_launched(kernel);
        }
        let kernels = self.assemble_all();
        let mut spills = Vec::new();
        for kernel in kernels.iter().filter(|kernel| kernel.spilled_bytes > 0) {
            spills.push(format!(
                "{} spills {} bytes",
                kernel.name, kernel.spilled_bytes
            ));
        }
        assert!(spills.is_empty(), "sm_{}: {spills:#?}", self.sm);
        println!(
            "sm_{}: none of {} serving kernels spills",
            self.sm,
            kernels.len()
        );
    }

    fn check_attention_uses_tensor_cores(&self) {
        for model in [Published::Qwen4B, Published::Gemma31B] {
            self.train(model);
        }
        for name in ["flash_attention", "flash_attention_backward"] {
            let variants = self.assemble(&self.machine.scratch.path(CACHE), &format!("{name}-"));
            // Heads of 256 and of 512 each need a variant.
            assert!(
                variants.len() >= 2,
                "{name} has {} variants",
                variants.len()
            );
            for kernel in variants {
                let instructions = kernel.tensor_core_instructions();
                println!(
                    "sm_{}: {name} has {instructions} HMMA, {} registers and {} bytes of spills",
                    self.sm, kernel.registers, kernel.spilled_bytes
                );
                assert!(
                    instructions > 0,
                    "{name} uses no tensor cores on sm_{}",
                    self.sm
                );
            }
        }
    }
}

fn check_machine_code(sm: &'static str) {
    let card = Card::new(sm);
    // Serving comes first, because only its kernels may be in the cache when spills are checked.
    card.check_serving_spills_nothing();
    card.check_attention_uses_tensor_cores();
}

#[test]
fn on_sm_90_serving_spills_nothing_and_attention_uses_tensor_cores() {
    check_machine_code("90");
}

#[test]
fn thorough_on_each_other_card_serving_spills_nothing_and_attention_uses_tensor_cores() {
    for sm in ["80", "89", "120"] {
        check_machine_code(sm);
    }
}

/// This kernel is allowed 32 registers, and needs 64 values at once.
#[test]
fn a_kernel_that_spills_and_has_no_tensor_core_instruction_is_seen_as_such() {
    let mut body = String::new();
    for instruction in [
        "ld.volatile.global.f32 %v#, [%p+4*#];",
        "st.volatile.global.f32 [%p+4*#], %v#;",
    ] {
        for index in 0..64 {
            body += &instruction.replace('#', &index.to_string());
        }
    }
    let source = format!(
        ".version 8.0\n.target sm_90\n.address_size 64
        .visible .entry crowded(.param .u64 values) .maxnreg 32 {{
            .reg .f32 %v<64>; .reg .u64 %p; ld.param.u64 %p, [values]; {body} ret;
        }}"
    );
    let scratch = Scratch::new();
    let kernel = Assembled::new(&scratch.write("crowded.ptx", source), "90");
    assert_eq!(kernel.name, "crowded");
    assert!(kernel.spilled_bytes > 0);
    assert_eq!(kernel.tensor_core_instructions(), 0);
}
