//! The `fulmen` command.

mod commands;
mod interrupts;
mod model_args;
mod output;
mod profile_args;
mod reads_args;
mod recipe;
mod row_args;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use fulmen_train::TrainError;

use crate::commands::{
    bench, calibrate, decide, doctor, eval, export, init, inspect, plan, read, run, serve, split,
    train, verify,
};
use crate::output::Output;

// A forward pass frees and allocates megabytes for each op; glibc returns them to the kernel each time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Fine-tune, calibrate, release and serve decision models.
#[derive(Parser)]
#[command(version, after_help = example("fulmen init && fulmen run quickstart.toml --serve"))]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Write a starter recipe and sample rows
    #[command(after_help = example("fulmen init && fulmen run quickstart.toml --serve"))]
    Init(init::Args),
    /// Train, calibrate and export as a recipe says; finished stages are not redone
    #[command(after_help = example("fulmen run quickstart.toml --serve"))]
    Run(run::Args),
    /// Fine-tune on labelled rows: a LoRA adapter, all weights, or the label rows alone
    #[command(after_help = example("fulmen train --model MODEL --data train.jsonl --validation held-out.jsonl --out adapter"))]
    Train(Box<train::Args>),
    /// Divide labelled rows into parts, keeping groups together
    #[command(after_help = example("fulmen split --data rows.jsonl --out parts"))]
    Split(split::Args),
    /// Store raw logits for labelled rows, from a model, a server or other files
    #[command(after_help = example("fulmen read --model MODEL --data held-out.jsonl --out reads.jsonl"))]
    Read(read::Args),
    /// Fit a temperature for each question type, and say whether to change it
    #[command(after_help = example("fulmen calibrate --reads reads.jsonl --out calibration.json --report calibration.html"))]
    Calibrate(calibrate::Args),
    /// Score a model: accuracy, NLL, Brier and ECE
    #[command(after_help = example("fulmen eval --model MODEL --data test.jsonl"))]
    Eval(eval::Args),
    /// Write a release: GGUF, FP8 or safetensors, gated on labelled rows, with a manifest
    #[command(after_help = example("fulmen export --model MODEL --to Q8_0,FP8 --data test.jsonl --out release"))]
    Export(export::Args),
    /// Check a release's files and answers against its manifest
    #[command(after_help = example("fulmen verify release"))]
    Verify(verify::Args),
    /// Answer /v1/systemone and /v1/decisions over HTTP
    #[command(after_help = example("fulmen serve --model h2oai/h2o-lightning-4b"))]
    Serve(serve::Args),
    /// Answer one request, without a server
    #[command(after_help = example("fulmen decide --model MODEL request.json"))]
    Decide(decide::Args),
    /// Show a model's architecture, weights, contract and calibration
    #[command(after_help = example("fulmen inspect h2oai/h2o-lightning-4b"))]
    Inspect(inspect::Args),
    /// Say how a model would fit on GPUs of a given size, from its config alone
    #[command(after_help = example("fulmen plan --model h2oai/h2o-lightning-31b --weights fp8 --device-memory 80GB"))]
    Plan(plan::Args),
    /// Check what a device needs, and compare its kernels and tiny models with the CPU's
    #[command(after_help = example("fulmen doctor --device cuda"))]
    Doctor(doctor::Args),
    /// Time a model on seeded requests, alone or beside another server
    #[command(after_help = example("fulmen bench --model MODEL --workloads one-question,six-questions"))]
    Bench(bench::Args),
    /// Print a shell's completions
    #[command(after_help = example("fulmen completions bash > ~/.local/share/bash-completion/completions/fulmen"))]
    Completions { shell: Shell },
}

fn example(line: &str) -> String {
    format!("Example:\n  {line}")
}

fn execute(Cli { command, json }: Cli) -> anyhow::Result<()> {
    interrupts::watch()?;
    let output = Output { json };
    match command {
        Command::Init(args) => args.run(output),
        Command::Run(args) => args.run(output),
        Command::Train(args) => args.run(output),
        Command::Split(args) => args.run(output),
        Command::Read(args) => args.run(output),
        Command::Calibrate(args) => args.run(output),
        Command::Eval(args) => args.run(output),
        Command::Export(args) => args.run(output),
        Command::Verify(args) => args.run(output),
        Command::Serve(args) => args.run(),
        Command::Decide(args) => args.run(),
        Command::Inspect(args) => args.run(output),
        Command::Plan(args) => args.run(output),
        Command::Bench(args) => args.run(output),
        Command::Doctor(args) => args.run(output),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "fulmen", &mut script);
            output::print(String::from_utf8_lossy(&script))
        }
    }
}

fn main() -> ExitCode {
    /// What a shell reports for Ctrl-C.
    const INTERRUPTED: u8 = 130;

    let outcome = execute(Cli::parse());
    drop(interrupts::wait_for_ending());
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            fulmen_engine::log(format_args!("error: {error:#}"));
            if matches!(error.downcast_ref(), Some(TrainError::Interrupted { .. })) {
                INTERRUPTED.into()
            } else {
                ExitCode::FAILURE
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_commands_help_has_an_example_of_it_that_parses() {
        for command in Cli::command().get_subcommands() {
            let help = command.get_after_help().unwrap().to_string();
            let words = Vec::from_iter(
                help.split_whitespace()
                    .skip(1)
                    .take_while(|word| !["&&", ">"].contains(word)),
            );
            assert_eq!(words[1], command.get_name());
            Cli::try_parse_from(words).map(drop).unwrap();
        }
    }
}
