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

use clap::{Parser, Subcommand};

use crate::commands::{
    bench, calibrate, decide, doctor, eval, export, inspect, read, run, serve, split, train, verify,
};
use crate::output::Output;

// A forward pass frees and allocates megabytes for each op; glibc returns them to the kernel each time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Fine-tune, calibrate, release and serve decision models.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Train, calibrate and export as a recipe says; finished stages are not redone
    Run(run::Args),
    /// Fine-tune on labelled rows: a LoRA adapter, all weights, or the label rows alone
    Train(Box<train::Args>),
    /// Divide labelled rows into parts, keeping groups together
    Split(split::Args),
    /// Store raw logits for labelled rows, from a model, a server or other files
    Read(read::Args),
    /// Fit a temperature for each question type, and say whether to change it
    Calibrate(calibrate::Args),
    /// Score a model: accuracy, NLL, Brier and ECE
    Eval(eval::Args),
    /// Write a release: GGUF, FP8 or safetensors, gated on labelled rows, with a manifest
    Export(export::Args),
    /// Check a release's files and answers against its manifest
    Verify(verify::Args),
    /// Answer /v1/systemone and /v1/decisions over HTTP
    Serve(serve::Args),
    /// Answer one request, without a server
    Decide(decide::Args),
    /// Show a model's architecture, weights, contract and calibration
    Inspect(inspect::Args),
    /// Compare a device with the CPU on tiny models, and time both
    Doctor(doctor::Args),
    /// Time a model on seeded requests, alone or beside another server
    Bench(bench::Args),
}

fn main() -> ExitCode {
    let Cli { command, json } = Cli::parse();
    let output = Output { json };
    let outcome = match command {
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
        Command::Bench(args) => args.run(output),
        Command::Doctor(args) => args.run(output),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            fulmen_engine::log(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
