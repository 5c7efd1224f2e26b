use std::path::PathBuf;

use anyhow::Result;
use fulmen_calibrate::{Fit, calibrate};
use fulmen_decision::Calibration;
use fulmen_formats::check_writable;
use fulmen_formats::stored::Stored;
use serde_json::json;

use super::read::ReadsArgs;
use crate::output::{Output, notice, table};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    reads: ReadsArgs,
    /// Where to write the calibration; without it, the fit is only shown
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

impl Args {
    pub fn run(self, output: Output) -> Result<()> {
        self.out.iter().try_for_each(|out| check_writable(out, Calibration::FORMAT))?;
        let (calibration, fits) = calibrate(&self.reads.open()?)?;
        self.out.iter().try_for_each(|out| calibration.save(out))?;
        output.show(&json!({"fits": fits}), report(&fits))
    }
}

/// A table of the fits. Those that kept their temperature give a notice.
pub fn report(fits: &[Fit]) -> String {
    let rows = fits.iter().map(|fit| {
        if let Some(reason) = &fit.kept {
            notice(format!("{} keeps temperature {}: {reason}", fit.kind, fit.temperature));
        }
        let [low, high] = fit.interval;
        [
            fit.kind.to_string(),
            fit.attention_mode.to_string(),
            fit.count.to_string(),
            format!("{:.3} -> {:.3}", fit.previous, fit.temperature),
            format!("{low:.2} to {high:.2}"),
            format!("{:.3} -> {:.3}", fit.nll_before, fit.nll_after),
        ]
    });
    table(&["type", "mode", "count", "temperature", "95% interval", "NLL in sample"], rows)
}
