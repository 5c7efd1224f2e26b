mod ledger;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fulmen_calibrate::{calibrate, evaluate, findings, policies, report};
use fulmen_data::{Dataset, Reads, Row};
use fulmen_engine::{Devices, Package, log};
use fulmen_export::{Plan, Rows};
use fulmen_formats::stored::Stored;
use fulmen_formats::{Manifest, sha256_files, write_atomically};
use fulmen_train::Job;
use serde_json::{Value, json};

use super::serve::ServerArgs;
use crate::commands;
use crate::model_args::{DeviceArgs, OverrideArgs};
use crate::output::{Output, notice};
use crate::recipe::Recipe;
use crate::row_args::RowArgs;
use ledger::Ledger;

#[derive(clap::Args)]
pub struct Args {
    /// A recipe, such as the one that `fulmen init` writes
    recipe: PathBuf,
    /// The folder for everything that the run makes [default: runs/ and the recipe's name]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Then serve the first exported model
    #[arg(long)]
    serve: bool,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

/// A model as a stage left it: how to open it, and what identifies it.
#[derive(Clone)]
struct Version {
    model: String,
    overrides: OverrideArgs,
    identity: Value,
}

impl Version {
    fn made_at((path, hash): (PathBuf, String)) -> Self {
        Self {
            model: path.display().to_string(),
            overrides: OverrideArgs::default(),
            identity: json!(hash),
        }
    }

    fn open(&self) -> Result<Package> {
        self.overrides.open(&self.model)
    }

    fn read(
        &self,
        ledger: &mut Ledger,
        output: &str,
        data: &Dataset,
        devices: &Devices,
    ) -> Result<Reads> {
        let read = |path: &Path| Ok(devices.load(self.open()?)?.read(data)?.save(path)?);
        Ok(Reads::open(
            &ledger
                .stage(output, (&self.identity, &data.sha256), read)?
                .0,
        )?)
    }
}

impl Args {
    pub fn run(self, output: Output) -> Result<()> {
        let Recipe {
            model,
            contract,
            calibration,
            data,
            train: settings,
            calibrate: fitting,
            export: formats,
        } = Recipe::open(&self.recipe)?;
        let out = self
            .out
            .unwrap_or_else(|| Path::new("runs").join(self.recipe.file_stem().unwrap_or_default()));
        let model = model.with_context(|| {
            format!(
                "{} names no model; add a `model` key",
                self.recipe.display()
            )
        })?;
        let row_args = RowArgs::default().or(&data);
        let open = |path: Option<PathBuf>| row_args.open_any(path.as_deref());
        let (train_rows, calibration_rows, test_rows) =
            (open(data.train)?, open(data.calibration)?, open(data.test)?);
        let (replay, validation) = (open(data.replay)?, open(data.validation)?);

        // Whatever can fail quickly is tried before the long stages.
        let (devices, mut ledger) = (self.device.open()?, Ledger::open(&out)?);
        self.serve.then(|| self.server.listen()).transpose()?;
        let overrides = OverrideArgs {
            contract,
            calibration,
            ..Default::default()
        };
        let package = overrides.open(&model)?;
        let suit = |rows| row_args.suit_any(rows, &package);
        let (calibration_rows, test_rows) = (suit(calibration_rows)?, suit(test_rows)?);
        let train_rows = train_rows
            .map(|train| {
                row_args.suit_training(
                    fulmen_train::Rows {
                        train,
                        replay,
                        validation,
                    },
                    &package,
                )
            })
            .transpose()?;
        let export_rows = Rows {
            gate: test_rows.as_ref().filter(|_| !formats.gates.is_empty()),
            calibration: calibration_rows.as_ref(),
            reference: None,
        };
        let plan = Plan::new(&package, &formats, export_rows)?;
        package
            .reading_notices()
            .iter()
            .chain(&plan.notices)
            .for_each(notice);
        package.check_outside(&out)?;
        plan.check_rows()?;
        drop(plan);
        let all_rows = [&test_rows, &calibration_rows].into_iter().flatten();
        all_rows
            .clone()
            .try_for_each(|rows| rows.prompts(&package.prompter).map(drop))?;
        let example = all_rows
            .chain(train_rows.iter().map(|rows| &rows.train))
            .map(|rows| rows.rows[0].clone())
            .next();

        let base = Version {
            model,
            overrides,
            identity: json!((package.made_from()?, &package.decision)),
        };
        let mut tuned = base.clone();
        if let Some(rows) = train_rows {
            let hashes = [
                Some(&rows.train),
                rows.replay.as_ref(),
                rows.validation.as_ref(),
            ]
            .map(|data| Some(&data?.sha256));
            let inputs = json!((&base.identity, &package.base.reference, hashes, &settings));
            tuned = Version::made_at(ledger.stage("adapter", inputs, |path| {
                let job = Job::new(&package, &settings, rows)?;
                job.notices().iter().for_each(notice);
                log(commands::train::train(job, &package, &devices, path, true)?.text());
                Ok(())
            })?);
            crate::interrupts::obey();
        }

        let (mut result, mut sections) = (json!({"out": out.to_string_lossy()}), Vec::new());
        if let Some(rows) = &calibration_rows {
            let reads = tuned.read(&mut ledger, "calibration-reads.jsonl", rows, &devices)?;
            let findings = findings(&reads);
            findings.iter().for_each(|finding| notice(&finding.message));
            match calibrate(&reads, fitting) {
                Ok((calibration, fits)) => {
                    let page = report::of_fits(
                        &reads,
                        &findings,
                        &fits,
                        &policies(&reads, &calibration, &fits),
                    );
                    write_atomically(&out.join("calibration.html"), |out| {
                        out.write_all(page.as_bytes())
                    })?;
                    let (path, hash) = ledger.stage("calibration.json", &calibration, |path| {
                        Ok(calibration.save(path)?)
                    })?;
                    (tuned.overrides.calibration, tuned.identity) =
                        (Some(path), json!((tuned.identity, hash)));
                    sections.push(format!(
                        "Temperatures:\n{}",
                        commands::calibrate::fits(&fits)
                    ));
                    result["fits"] = json!(fits);
                }
                Err(error) => notice(format!("{error}; the temperatures stay as they are")),
            }
        }

        let write = |path: &Path| {
            let mut package = tuned.open()?;
            let ops = commands::export::place(
                &devices,
                &mut package,
                export_rows.gate.or(export_rows.calibration).is_some(),
            )?;
            Ok(Plan::new(&package, &formats, export_rows)?
                .write(path, true, &ops)
                .map(drop)?)
        };
        let files = sha256_files(&Vec::from_iter(
            [&formats.imatrix, &formats.card].into_iter().flatten(),
        ))?;
        let rows =
            [export_rows.gate, export_rows.calibration].map(|rows| rows.map(|rows| &rows.sha256));
        let (release, hash) =
            ledger.stage("release", (&tuned.identity, &formats, files, rows), write)?;
        let manifest = Manifest::open(&release)?;
        sections.push(format!(
            "Release:\n{}",
            commands::export::report(&manifest, &release)
        ));
        result["manifest"] = json!(manifest);
        if let Err(failure) = commands::export::require_gates(&manifest) {
            output.show(&result, sections.join("\n\n"))?;
            return Err(failure);
        }
        let released = Version::made_at((release, hash));

        if let Some(rows) = &test_rows {
            let before =
                evaluate(&base.read(&mut ledger, "test-reads-before.jsonl", rows, &devices)?);
            let after =
                evaluate(&released.read(&mut ledger, "test-reads-after.jsonl", rows, &devices)?);
            let (target, scores) = (
                &manifest.artifacts[0].target,
                commands::eval::by_type(&[&before, &after]),
            );
            sections.push(format!(
                "Test rows, base model -> {target} release:\n{scores}"
            ));
            (result["before"], result["after"]) = (json!(before), json!(after));
        }

        if !self.serve {
            return output.show(&result, sections.join("\n\n"));
        }
        let (package, listener) = (released.open()?, self.server.listen()?);
        let curl = curl_line(listener.local_addr()?, example.as_ref());
        sections.push(format!("Try it:\n{curl}\n"));
        result["curl"] = json!(curl);
        output.show(&result, sections.join("\n\n"))?;
        self.server
            .serve(listener, devices, move || Ok((package, Vec::new())))
    }
}

/// A shell command that asks the server about one of the user's own rows.
fn curl_line(address: SocketAddr, row: Option<&Row>) -> String {
    let plain = r#"{"state":"Parcel is late.","questions":{"late":{"type":"noul","instructions":"Is it late?"}}}"#;
    let body = row
        .filter(|row| row.request.images.is_empty())
        .and_then(|row| row.request.to_body().ok())
        .unwrap_or(plain.into())
        .replace('\'', r"'\''");
    format!("curl http://{address}/v1/systemone -H 'Content-Type: application/json' -d '{body}'")
}
