//! The `fulmen` command: parses the command line, and runs one of the `commands`.

mod applied_temperatures;
pub(crate) mod commands;
pub(crate) mod hints;
pub mod in_process;
mod interrupts;
mod logging;
pub(crate) mod model_args;
mod model_config;
mod output;
mod output_file;
mod profile_args;
mod ranks;
mod reads_args;
mod recipe;
mod recipe_switch;
mod refit_history;
pub(crate) mod row_args;
mod server_args;
mod span_args;

use std::ffi::OsString;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use fulmen_train::TrainError;

use crate::cli::commands::{
    bench, calibrate, decide, doctor, eval, export, init, inspect, plan, predict, read, run, serve,
    split, train, verify,
};
use crate::cli::output::OutputFormat;

/// Fine-tune, calibrate, release and serve decision models.
#[derive(Parser)]
#[command(name = "fulmen", version, after_help = example("fulmen init && fulmen run quickstart.toml --serve"))]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result, or the error, as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Write a recipe and its rows: samples, or questions and splits made from your own table
    #[command(after_help = example("fulmen init && fulmen run quickstart.toml --serve"))]
    Init(init::InitCommand),
    /// Train, calibrate and export as a recipe specifies; finished stages are skipped
    #[command(after_help = example("fulmen run quickstart.toml --serve"))]
    Run(run::RunCommand),
    /// Fine-tune on labelled rows: a LoRA adapter, all weights, or only the part of the output head
    /// that scores the options
    #[command(after_help = example(
        "fulmen train --model MODEL --data train.jsonl --validation held-out.jsonl --out adapter"
    ))]
    Train(Box<train::TrainCommand>),
    /// Divide labelled rows into parts, keeping each group of related rows in one part
    #[command(after_help = example("fulmen split --data rows.jsonl --out parts"))]
    Split(split::SplitCommand),
    /// Store the raw logits for labelled rows, taken from a model, a server or other files
    #[command(after_help = example(
        "fulmen read --model MODEL --data held-out.jsonl --out reads.jsonl"
    ))]
    Read(read::ReadCommand),
    /// Fit a temperature for each question type, and say whether each should replace the model's
    /// current temperature
    #[command(after_help = example(
        "fulmen calibrate --reads reads.jsonl --out calibration.json --report calibration.html"
    ))]
    Calibrate(calibrate::CalibrateCommand),
    /// Score a model: accuracy, negative log-likelihood (NLL), Brier score and expected calibration
    /// error (ECE)
    #[command(after_help = example("fulmen eval --model MODEL --data test.jsonl"))]
    Eval(eval::EvalCommand),
    /// Write a release with a manifest: GGUF, FP8 or safetensors, checked on labelled rows
    #[command(after_help = example(
        "fulmen export --model MODEL --to Q8_0,FP8 --data test.jsonl --out release"
    ))]
    Export(export::ExportCommand),
    /// Check a release's files and answers against its manifest
    #[command(after_help = example("fulmen verify release"))]
    Verify(verify::VerifyCommand),
    /// Answer /v1/systemone and /v1/decisions over HTTP
    #[command(after_help = example("fulmen serve --model h2oai/h2o-lightning-4b"))]
    Serve(serve::ServeCommand),
    /// Answer one request, without a server
    #[command(after_help = example("fulmen decide --model MODEL request.json"))]
    Decide(decide::DecideCommand),
    /// Answer every row of a file, which needs no labels, into JSON Lines, CSV or Parquet
    #[command(after_help = example(
        "fulmen predict --model MODEL --data new.xlsx --out answers.csv"
    ))]
    Predict(predict::PredictCommand),
    /// Show a model's architecture, weights, contract, questions, calibration and refits
    #[command(after_help = example("fulmen inspect h2oai/h2o-lightning-4b"))]
    Inspect(inspect::InspectCommand),
    /// Show how a model would fit on GPUs of a given size, from its config alone
    #[command(after_help = example(
        "fulmen plan --model h2oai/h2o-lightning-31b --weights fp8 --device-memory 80GB"
    ))]
    Plan(plan::PlanCommand),
    /// Check a device's requirements, and compare its results with the CPU's
    #[command(after_help = example("fulmen doctor --device cuda"))]
    Doctor(doctor::DoctorCommand),
    /// Time a model on generated requests, alone or against another server
    #[command(after_help = example(
        "fulmen bench --model MODEL --workloads one-question,six-questions"
    ))]
    Bench(bench::BenchCommand),
    /// Print the completion script for a shell
    #[command(after_help = example(
        "fulmen completions bash > ~/.local/share/bash-completion/completions/fulmen"
    ))]
    Completions { shell: Shell },
}

/// Formats the example at the end of a command's help.
fn example(line: &str) -> String {
    format!("Example:\n  {line}")
}

fn execute(cli: Cli) -> anyhow::Result<()> {
    interrupts::install_handler()?;
    let output = if cli.json {
        OutputFormat::Json
    } else {
        OutputFormat::Text
    };
    match cli.command {
        Command::Init(command) => command.run(output),
        Command::Run(command) => command.run(output),
        Command::Train(command) => command.run(output),
        Command::Split(command) => command.run(output),
        Command::Read(command) => command.run(output),
        Command::Calibrate(command) => command.run(output),
        Command::Eval(command) => command.run(output),
        Command::Export(command) => command.run(output),
        Command::Verify(command) => command.run(output),
        Command::Serve(command) => command.run(),
        Command::Decide(command) => command.run(),
        Command::Predict(command) => command.run(output),
        Command::Inspect(command) => command.run(output),
        Command::Plan(command) => command.run(output),
        Command::Bench(command) => command.run(output),
        Command::Doctor(command) => command.run(output),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "fulmen", &mut script);
            output::print(String::from_utf8_lossy(&script))
        }
    }
}

/// Runs the command line `arguments`, of which the first is the program's name, and returns the exit
/// code. It takes over the process's logging and signals, so a process calls it only once.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    /// The exit code that a shell reports after Ctrl-C.
    const INTERRUPTED_EXIT_CODE: u8 = 130;

    logging::install();
    let arguments = Vec::from_iter(arguments);
    let cli = match Cli::try_parse_from(&arguments) {
        Ok(cli) => cli,
        Err(error) => return print_usage(&error, &arguments),
    };
    let prints_json = cli.json;
    ranks::allow_joining();
    let error = execute(cli).err();
    interrupts::block_if_exiting();

    let message = error.as_ref().map(|error| hints::describe(&**error));
    let has_failed = ranks::finish(message, |message| {
        tracing::error!("{message}");
        if prints_json {
            output::print_json_error(message);
        }
    });
    match error.as_ref().and_then(|error| error.downcast_ref()) {
        Some(TrainError::Interrupted { .. }) => INTERRUPTED_EXIT_CODE,
        _ => has_failed.into(),
    }
}

/// Prints the help, the version or a misuse of the flags, and returns the exit code.
fn print_usage(error: &clap::Error, arguments: &[OsString]) -> u8 {
    const MISUSE_EXIT_CODE: u8 = 2;

    // A closed pipe, as in `fulmen --help | head`, is not an error.
    _ = error.print();
    if !error.use_stderr() {
        return 0;
    }
    // The arguments did not parse, so the flag has to be looked for among them.
    let mut flags = arguments.iter().take_while(|&argument| argument != "--");
    if flags.any(|flag| flag == "--json") {
        output::print_json_error(&describe_misuse(error));
    }
    MISUSE_EXIT_CODE
}

/// Clap's message, without the word "error" before it and the usage after it.
fn describe_misuse(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let paragraphs: Vec<&str> = text
        .trim_start_matches("error: ")
        .split("\n\n")
        .take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more information"))
        .collect();
    paragraphs.join("\n").trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_commands_help_has_an_example_of_it_that_parses() {
        for command in Cli::command().get_subcommands() {
            let help = command.get_after_help().unwrap().to_string();
            // Skip the word "Example:", and stop at the first shell operator.
            let words: Vec<&str> = help
                .split_whitespace()
                .skip(1)
                .take_while(|word| !["&&", ">"].contains(word))
                .collect();
            assert_eq!(words[1], command.get_name());
            Cli::try_parse_from(words).map(drop).unwrap();
        }
    }
}
