//! Everything about a release that can be settled, or refused, before any weight is read.

use fulmen_data::Dataset;
use fulmen_decision::{Band, DecisionFile, QuestionType};
use fulmen_engine::Package;
use fulmen_formats::Importance;
use fulmen_models::{Assignment, Mix, Precision};

use crate::auto::Sizes;
use crate::card::Card;
use crate::folder::Folder;
use crate::gguf::{self, Keys};
use crate::{ExportError, Settings, Target, importance};

/// What an export is measured on.
#[derive(Clone, Copy, Default)]
pub struct Rows<'a> {
    /// Each artifact is compared with its source on these.
    pub gate: Option<&'a Dataset>,
    /// For the importance matrix, `auto` and refits. Without them, the gate's rows serve.
    pub calibration: Option<&'a Dataset>,
    /// The model that the gate compares with, if that is not the source.
    pub reference: Option<&'a Package>,
}

/// A release that is ready to be written.
pub struct Plan<'a> {
    /// What the user should know before it is.
    pub notices: Vec<String>,
    pub(crate) package: &'a Package,
    pub(crate) settings: &'a Settings,
    pub(crate) rows: Rows<'a>,
    /// The package's own, under the release's name.
    pub(crate) decision: DecisionFile,
    pub(crate) license: Option<String>,
    pub(crate) card: Card,
    /// The matrix that the settings name.
    pub(crate) importance: Option<Importance>,
    /// Whether some encoder would use an importance matrix.
    pub(crate) wants_importance: bool,
    keys: Option<Keys>,
}

impl<'a> Plan<'a> {
    /// Fails if the package cannot be written in one of the formats.
    pub fn new(
        package: &'a Package,
        settings: &'a Settings,
        rows: Rows<'a>,
    ) -> Result<Self, ExportError> {
        settings.validate()?;
        let name = settings
            .name
            .clone()
            .unwrap_or(package.decision.name.clone());
        let license = settings.license.clone().or_else(|| package.license());
        let has_gguf = settings.to.iter().any(Target::is_gguf);
        let mut plan = Self {
            notices: Vec::from_iter(gguf::notice(package).filter(|_| has_gguf)),
            keys: has_gguf
                .then(|| Keys::of_package(package, &name, license.as_deref()))
                .transpose()?,
            decision: DecisionFile {
                name,
                ..package.decision.clone()
            },
            card: Card::open(settings.card.as_deref())?,
            importance: settings
                .imatrix
                .as_deref()
                .map(|path| importance::open(package, path))
                .transpose()?,
            rows: Rows {
                calibration: rows.calibration.or(rows.gate),
                ..rows
            },
            wants_importance: false,
            license,
            package,
            settings,
        };
        // A GGUF file has no profile, so its contract carries the size that the profile gave images.
        if let (Some(rules), Ok(sizing)) = (
            &mut plan.decision.contract.images,
            package.prompter.sizing(),
        ) {
            rules.tokens = sizing.tokens();
        }
        plan.keys
            .iter()
            .try_for_each(|keys| keys.for_file(Mix::F32, Some(&plan.decision)).map(drop))?;
        if !settings.to.iter().all(Target::is_gguf) {
            plan.notices.extend(Folder::of(package)?.notice());
        }
        for target in settings.targets() {
            if let Target::Auto(budget) = target {
                plan.sizes()?.check(budget)?;
                plan.wants_importance = true;
            } else if let Target::Fixed(precision) = target {
                let (assignment, notices) = (plan.assignment(target)?, &mut plan.notices);
                notices.extend(precision.misfits(package.checkpoint.config()));
                notices.extend(
                    package
                        .requantizing_notice(&assignment)
                        .filter(|notice| !notices.contains(notice)),
                );
                plan.wants_importance |= plan.searches(&assignment);
            }
        }
        let is_tuned = settings.refit
            || settings
                .to
                .iter()
                .any(|target| matches!(target, Target::Auto(_)));
        if is_tuned
            && plan
                .rows
                .gate
                .zip(plan.rows.calibration)
                .is_some_and(|(a, b)| a.sha256 == b.sha256)
        {
            let advice = "the gate's rows also choose types or temperatures, which flatters its figures; pass --calibration-data";
            plan.notices.push(advice.into());
        }
        plan.notices.extend(plan.quantized_reference_note());
        let named = settings
            .gates
            .keys()
            .filter_map(|key| key.parse().ok())
            .chain(settings.stock.iter().cloned());
        let unused = Vec::from_iter(
            named
                .filter(|target| !settings.to.contains(target))
                .map(|target| target.to_string()),
        );
        if !unused.is_empty() {
            plan.notices.push(format!(
                "the recipe has gates or stock copies for {}, which this export does not write",
                unused.join(", ")
            ));
        }
        Ok(plan)
    }

    /// The model that the gate compares with.
    pub(crate) fn reference(&self) -> &'a Package {
        self.rows.reference.unwrap_or(self.package)
    }

    fn quantized_reference_note(&self) -> Option<String> {
        let encoding = self
            .reference()
            .quantized_type()
            .filter(|_| self.rows.gate.is_some())?;
        Some(format!(
            "the gate compares with a model that is itself quantized ({encoding}); --reference names the unquantized one"
        ))
    }

    /// What the gate's figures hold besides the effect of the weights.
    pub(crate) fn notes(&self) -> Vec<String> {
        let contract = gguf::notice(self.package).filter(|_| self.keys.is_some());
        contract
            .into_iter()
            .chain(self.quantized_reference_note())
            .collect()
    }

    /// Fails if the settings need rows that were not given, or if the model cannot take the rows.
    pub fn check_rows(&self) -> Result<(), ExportError> {
        let missing = |reason: String| Err(ExportError::Settings(reason));
        let Rows {
            gate, calibration, ..
        } = self.rows;
        if gate.is_none() && !self.settings.gates.is_empty() {
            return missing(
                "export.gates needs labelled rows; pass --data, or set data.test in the recipe"
                    .into(),
            );
        }
        let fix = "pass --data, or set data.calibration in the recipe";
        if calibration.is_none() && self.settings.refit {
            return missing(format!("a refit needs labelled rows; {fix}"));
        }
        for target in self.settings.targets().filter(|_| calibration.is_none()) {
            match target {
                Target::Auto(_) => return missing(format!("{target} needs labelled rows; {fix}")),
                Target::Fixed(Precision::Gguf(mix))
                    if mix.needs_importance()
                        && self.importance.is_none()
                        && self.searches(&self.assignment(target)?) =>
                {
                    return missing(format!(
                        "{target} needs an importance matrix; pass --imatrix, or {fix}"
                    ));
                }
                _ => {}
            }
        }
        Ok([gate, calibration]
            .into_iter()
            .flatten()
            .try_for_each(|rows| rows.prompts(&self.package.prompter).map(drop))?)
    }

    /// Whether any matrix goes through an encoder that weighs its errors.
    fn searches(&self, assignment: &Assignment) -> bool {
        assignment.iter().any(|(name, storage)| {
            storage.encoding().uses_importance()
                && !self.package.recode(name, *storage, None).is_copy()
        })
    }

    /// The matrices that a target with fixed types converts.
    pub(crate) fn assignment(&self, target: &Target) -> Result<Assignment, ExportError> {
        match target {
            Target::Fixed(precision) => precision
                .assign(self.package.checkpoint.config())
                .map_err(ExportError::Settings),
            Target::Auto(_) | Target::Safetensors => Ok(Assignment::new()),
        }
    }

    pub(crate) fn keys(&self) -> &Keys {
        self.keys.as_ref().expect("a GGUF target has keys")
    }

    /// The sizes of this release's GGUF files, with room for refitted temperatures.
    pub(crate) fn sizes(&self) -> Result<Sizes<'a>, ExportError> {
        let mut decision = self.decision.clone();
        if self.settings.refit {
            let bands = [QuestionType::Choice, QuestionType::Score]
                .into_iter()
                .flat_map(|kind| {
                    Band::RANGES.map(|options| Band {
                        kind,
                        options,
                        temperature: 1.0,
                    })
                });
            decision
                .calibration
                .get_or_insert_default()
                .causal
                .bands
                .extend(bands);
        }
        Ok(Sizes::new(
            self.package.checkpoint.config(),
            &self.keys().for_file(Mix::F32, Some(&decision))?,
            0,
        ))
    }
}
