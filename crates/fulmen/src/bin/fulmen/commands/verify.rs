use std::path::PathBuf;

use anyhow::{Result, ensure};
use fulmen_formats::{Manifest, Verdict};
use serde_json::json;

use crate::output::{Output, table};

#[derive(clap::Args)]
pub struct Args {
    /// A folder that `fulmen export` wrote
    #[arg(value_name = "DIR")]
    release: PathBuf,
}

impl Args {
    pub fn run(self, output: Output) -> Result<()> {
        let checks = Manifest::open(&self.release)?.verify(&self.release)?;
        let status = |verdict: Verdict| format!("{verdict:?}").to_lowercase();
        let failed = checks.iter().filter(|check| check.status != Verdict::Ok);
        let failed: Vec<_> =
            failed.map(|check| format!("{} ({})", check.file, status(check.status))).collect();
        let rows = checks.iter().map(|check| [status(check.status), check.file.clone()]);
        output.show(&json!({"ok": failed.is_empty(), "files": checks}), table(&[], rows))?;
        ensure!(
            failed.is_empty(),
            "the release differs from its manifest: {}; copy or export it again",
            failed.join(", ")
        );
        Ok(())
    }
}
