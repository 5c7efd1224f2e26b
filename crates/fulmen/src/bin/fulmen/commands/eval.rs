use anyhow::Result;
use fulmen_calibrate::{Evaluation, Metrics, evaluate};

use super::read::ReadsArgs;
use crate::output::{Output, notice, table};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    reads: ReadsArgs,
}

impl Args {
    pub fn run(self, output: Output) -> Result<()> {
        let reads = self.reads.open()?;
        if reads.header.calibration.is_none() {
            notice("the model is not calibrated, so these scores are at temperature 1");
        }
        let evaluation = evaluate(&reads);
        output.show(&evaluation, report(&[&evaluation]))
    }
}

/// A table of scores. With several evaluations of the same rows, each cell leads from the first to the last.
pub fn report(evaluations: &[&Evaluation]) -> String {
    let row = |name: &str, metrics: Vec<&Metrics>| {
        let cell = |value: fn(&Metrics) -> f64| {
            Vec::from_iter(metrics.iter().map(|m| format!("{:.3}", value(m)))).join(" -> ")
        };
        [
            name.into(),
            metrics[0].count.to_string(),
            cell(|m| m.accuracy),
            cell(|m| m.nll),
            cell(|m| m.brier),
            cell(|m| m.ece),
        ]
    };
    let by_type = evaluations[0].by_type.keys().map(|kind| {
        row(kind.name(), evaluations.iter().filter_map(|evaluation| evaluation.by_type.get(kind)).collect())
    });
    let overall = row("overall", evaluations.iter().map(|evaluation| &evaluation.overall).collect());
    table(&["type", "count", "accuracy", "NLL", "Brier", "ECE"], by_type.chain([overall]))
}
