use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use fulmen_export::{Target, export, gguf_notice};
use fulmen_formats::Manifest;

use crate::model_args::{MODEL_HELP, OverrideArgs};
use crate::output::{Output, megabytes, notice, table};

#[derive(clap::Args)]
#[command(mut_arg("context", |arg| arg.hide(true)))]
pub struct Args {
    #[arg(long, help = MODEL_HELP)]
    model: String,
    /// The formats to write: F32, F16, BF16, Q8_0 (GGUF) or safetensors
    #[arg(long, value_name = "FORMATS", value_delimiter = ',', required = true)]
    to: Vec<Target>,
    /// The release folder
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Write into a folder that is not empty, replacing any release there
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    overrides: OverrideArgs,
}

impl Args {
    pub fn run(self, output: Output) -> Result<()> {
        ensure!(self.overrides.context.is_none(), "a release does not store --context; pass it when serving");
        let package = self.overrides.open(&self.model)?;
        package.notices.iter().for_each(notice);
        if package.decision.calibration.is_none() {
            notice("the model is not calibrated, so the release has temperature 1; pass --calibration");
        }
        gguf_notice(&package, &self.to).iter().for_each(notice);
        let manifest = export(&package, &self.to, &self.out, self.overwrite)?;
        output.show(&manifest, report(&manifest, &self.out))
    }
}

pub fn report(manifest: &Manifest, release: &Path) -> String {
    let rows = manifest.artifacts.iter().map(|artifact| {
        let bytes = artifact.files.values().map(|file| file.bytes).sum();
        [artifact.target.clone(), megabytes(bytes), release.join(&artifact.path).display().to_string()]
    });
    table(&["format", "size", "path"], rows)
}
