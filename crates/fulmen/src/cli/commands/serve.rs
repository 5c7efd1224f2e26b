//! `fulmen serve`: runs the HTTP server for one model, and any adapters on that model's weights.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, ensure};
use fulmen_loader::ModelFiles;

use crate::cli::hints;
use crate::cli::model_args::InferenceArgs;
use crate::cli::output::notice;
use crate::cli::server_args::{BaseAndAdapters, ServerArgs};

#[derive(clap::Args)]
pub struct ServeCommand {
    /// Also serve this adapter on the model's weights, for requests whose `model` is NAME. The flag
    /// can be repeated
    #[arg(long, value_name = "[NAME=]ADAPTER")]
    adapter: Vec<String>,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    inference: InferenceArgs,
}

impl ServeCommand {
    pub fn run(mut self) -> Result<()> {
        self.server.check_can_listen()?;
        if let Some(log) = &self.server.log_reads {
            self.inference.continue_log(log);
        }
        let base = self.inference.open()?;
        base.mapped_files.record_checksums();
        let devices = self.inference.open_devices()?;
        let adapters = open_adapters(&self.adapter, &base)?;

        let listener = self.server.listen()?;
        let inference = self.inference;
        self.server.serve(listener, devices, move || {
            let converted = inference.quantize(&base)?;
            Ok(BaseAndAdapters {
                base,
                converted,
                adapters,
            })
        })
    }
}

/// Opens each `--adapter`, checks that every model has a name of its own, and prints the notices.
fn open_adapters(flag_values: &[String], base: &ModelFiles) -> Result<Vec<ModelFiles>> {
    let adapters = flag_values
        .iter()
        .map(|flag_value| open_adapter(flag_value, base))
        .collect::<Result<Vec<_>>>()?;
    let mut names = HashSet::from([base.serving.name.clone()]);
    for adapter in &adapters {
        adapter.check_own_calibration()?;
        let name = &adapter.serving.name;
        let is_new_name = names.insert(name.clone());
        ensure!(
            is_new_name,
            "two models are called {name}; name each adapter, as in --adapter NAME=ADAPTER"
        );
        for adapter_notice in adapter.answering_notices() {
            let text = hints::describe(&adapter_notice);
            notice(format_args!("{name}: {text}"));
        }
    }
    Ok(adapters)
}

/// Opens `[NAME=]ADAPTER`. An existing path is taken as a whole, even if it contains `=`.
fn open_adapter(flag_value: &str, base: &ModelFiles) -> Result<ModelFiles> {
    let opened = match flag_value.split_once('=') {
        Some((name, location)) if !name.is_empty() && !Path::new(flag_value).exists() => {
            base.open_adapter(location, Some(name))
        }
        _ => base.open_adapter(flag_value, None),
    };
    Ok(opened?)
}
