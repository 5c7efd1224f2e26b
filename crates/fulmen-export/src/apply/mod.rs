//! Writing a calibration into a model that already exists, and nothing else about it.

mod holder;
mod manifests;
mod serve_config;

use std::path::{Path, PathBuf};

use fulmen_decision::{AttentionMode, Calibration, DecisionFile, QuestionType, ServeConfig};
use fulmen_engine::{Source, is_in_hub_cache};
use fulmen_formats::{FormatError, IoContext, Manifest, StagedFile, text};
use indexmap::IndexMap;
use serde::Serialize;

use crate::ExportError;
use holder::Holder;

/// The files that hold a model's temperatures.
pub struct Destination {
    holders: Vec<Holder>,
    /// The folder of Fulmen's manifest, if that lists them.
    release: Option<PathBuf>,
    /// For a whole release, the calibration in its manifest.
    shared: Option<Calibration>,
}

/// One value that differs afterwards. `None` is absent.
#[derive(Debug, Serialize)]
#[allow(missing_docs)]
pub struct Change {
    pub file: String,
    pub key: String,
    pub before: Option<f64>,
    pub after: Option<f64>,
}

/// What applying did, or would do.
#[derive(Debug, Default, Serialize)]
#[allow(missing_docs)]
pub struct Applied {
    pub changes: Vec<Change>,
    /// The files that are replaced, in order.
    pub files: Vec<String>,
    pub notices: Vec<String>,
}

/// A file's new content.
enum Edit<'a> {
    Text(PathBuf, String),
    Gguf(
        &'a Path,
        &'a fulmen_formats::gguf::KeyEditor,
        fulmen_formats::gguf::Metadata,
    ),
}

impl Edit<'_> {
    fn path(&self) -> &Path {
        match self {
            Self::Text(path, _) => path,
            Self::Gguf(path, ..) => path,
        }
    }

    fn stage(&self) -> Result<StagedFile, FormatError> {
        StagedFile::new(self.path(), |out| match self {
            Self::Text(_, text) => out.write_all(text.as_bytes()),
            Self::Gguf(_, editor, keys) => editor.write(keys, out),
        })
    }
}

impl Destination {
    /// A GGUF file, a model's or a release's folder, or a config in one. It need not hold the weights.
    pub fn open(given: &Path) -> Result<Self, ExportError> {
        if !given.exists() || is_in_hub_cache(given) {
            let reason = "--apply takes a file or folder of your own, and never edits the hub's cache; copy the model, or write --out and pass that as --calibration";
            return Err(FormatError::invalid(given, reason).into());
        }
        Self::find(given)
    }

    /// The calibration of whatever [`open`](Self::open) takes, in the hub's cache too.
    pub fn calibration_of(given: &Path) -> Result<Option<Calibration>, ExportError> {
        Ok(Self::find(given)?.holders.swap_remove(0).calibration)
    }

    fn find(given: &Path) -> Result<Self, ExportError> {
        let is_config = [
            DecisionFile::FILE,
            ServeConfig::FILE,
            ServeConfig::TWO_WAY_FILE,
        ]
        .iter()
        .any(|name| given.ends_with(name));
        let given = std::path::absolute(given).reading(given)?;
        let path = if is_config {
            given.parent().unwrap_or(&given)
        } else {
            &given
        }
        .canonicalize()
        .reading(&given)?;
        let is_whole_release = Manifest::is_in(&path);
        let (release, models) = if is_whole_release {
            let artifacts = Manifest::open(&path)?
                .artifacts
                .into_iter()
                .filter(|artifact| !artifact.target.starts_with("stock-"));
            (
                Some(path.clone()),
                Vec::from_iter(artifacts.map(|artifact| path.join(artifact.path))),
            )
        } else {
            (
                Source::release_of(&path)?.map(|release| release.folder),
                vec![path],
            )
        };
        let mut holders = Vec::new();
        for model in models {
            if !model.exists() {
                return Err(FormatError::invalid(
                    &model,
                    "this artifact of the release is missing; name one that is there",
                )
                .into());
            }
            holders.extend(Holder::all_in(&model)?);
        }
        if holders.is_empty() {
            return Err(FormatError::invalid(
                &given,
                "the release holds only stock copies, which have no temperatures",
            )
            .into());
        }
        let shared = release
            .as_deref()
            .filter(|_| is_whole_release)
            .map(|release| {
                text::from_value(&Manifest::open(release)?.calibration)
                    .map_err(|reason| FormatError::invalid(&release.join(Manifest::FILE), reason))
            });
        Ok(Self {
            holders,
            shared: shared.transpose()?,
            release,
        })
    }

    /// The model's name, and the calibration that it has now.
    pub fn current(&self) -> (&str, Option<Calibration>) {
        (
            &self.holders[0].name,
            self.shared.clone().or(self.holders[0].calibration.clone()),
        )
    }

    /// H2O's configs have no temperatures by number of options.
    pub fn holds_bands(&self) -> bool {
        self.holders
            .iter()
            .all(|holder| !holder.path.ends_with(ServeConfig::FILE))
    }

    /// With `is_refit`, each file takes only the values that differ from the [`current`](Self::current) ones.
    /// Every file is written beside its target before any is renamed, and the manifests come last.
    pub fn apply(
        &self,
        calibration: &Calibration,
        is_refit: bool,
        dry_run: bool,
    ) -> Result<Applied, ExportError> {
        let (mut applied, mut edits, mut stored) = (Applied::default(), Vec::new(), Vec::new());
        for holder in &self.holders {
            let calibration = &match (is_refit, &holder.calibration) {
                (true, Some(own)) => {
                    with_changes(own, &self.current().1.unwrap_or_default(), calibration)
                }
                _ => calibration.clone(),
            };
            let (own, after) = holder.edits(calibration)?;
            let (file, before) = (
                holder.path.display().to_string(),
                values(holder.calibration.as_ref()),
            );
            let (asked, held) = (values(Some(calibration)), values(Some(&after)));
            let served = |key: &str| {
                held.get(key)
                    .or_else(|| held.get(key.strip_prefix(TWO_WAY)?))
            };
            let lost = asked
                .iter()
                .filter(|(key, value)| served(key).is_none_or(|held| (held - *value).abs() > 1e-6));
            let lost = Vec::from_iter(lost.map(|(key, _)| key.as_str()));
            applied.notices.extend(
                (!lost.is_empty()).then(|| format!("{file} has no place for: {}", lost.join(", "))),
            );

            let keys = before
                .keys()
                .chain(held.keys().filter(|key| !before.contains_key(*key)));
            let changes = keys.map(|key| Change {
                file: file.clone(),
                key: key.clone(),
                before: before.get(key).copied(),
                after: held.get(key).copied(),
            });
            let changes = Vec::from_iter(changes.filter(|change| change.before != change.after));
            if !changes.is_empty() {
                edits.extend(own);
                stored.push((holder.path.as_path(), after));
            }
            applied.changes.extend(changes);
        }
        applied.files = edits
            .iter()
            .map(|edit| edit.path().display().to_string())
            .collect();
        if dry_run || edits.is_empty() {
            return Ok(applied);
        }
        let mut staged = edits
            .iter()
            .map(Edit::stage)
            .collect::<Result<Vec<_>, _>>()?;
        let mut lists = manifests::of_h2o(&staged)?;
        if let Some(release) = &self.release {
            let shared = self.shared.as_ref().map(|_| calibration);
            lists.extend(manifests::of_fulmen(
                release,
                &staged,
                &stored,
                shared,
                &mut applied.notices,
            )?);
        }
        for edit in lists {
            applied.files.push(edit.path().display().to_string());
            staged.push(edit.stage()?);
        }
        StagedFile::commit_all(staged)?;
        Ok(applied)
    }
}

/// `own`, with whatever changed from `old` to `new`.
fn with_changes(own: &Calibration, old: &Calibration, new: &Calibration) -> Calibration {
    let mut changed = Calibration {
        causal: own.causal.clone(),
        bidirectional: own.bidirectional.clone(),
        ..new.clone()
    };
    let two_way = new
        .bidirectional
        .as_ref()
        .filter(|_| new.bidirectional != old.bidirectional)
        .map(|_| AttentionMode::Bidirectional);
    for mode in two_way.into_iter().chain([AttentionMode::Causal]) {
        let (changed, old, new) = (
            changed.for_mode_mut(mode),
            old.for_mode(mode),
            new.for_mode(mode),
        );
        for kind in QuestionType::ALL {
            let [old_bands, new_bands] = [old, new].map(|side| {
                Vec::from_iter(side.bands.iter().filter(|band| band.kind == kind).cloned())
            });
            if old.of_type(kind) != new.of_type(kind) || old_bands != new_bands {
                changed.set(kind, new.of_type(kind));
                changed.bands.extend(new_bands);
            }
        }
        changed.image = if old.image == new.image {
            changed.image
        } else {
            new.image
        };
        changed.noul_floor = if old.noul_floor == new.noul_floor {
            changed.noul_floor
        } else {
            new.noul_floor
        };
    }
    changed
}

const TWO_WAY: &str = "two-way ";

/// Every value under a name for people.
fn values(calibration: Option<&Calibration>) -> IndexMap<String, f64> {
    let mut values = IndexMap::new();
    let Some(calibration) = calibration else {
        return values;
    };
    let two_way = calibration
        .bidirectional
        .as_ref()
        .map(|_| (TWO_WAY, AttentionMode::Bidirectional));
    for (prefix, mode) in [("", AttentionMode::Causal)].into_iter().chain(two_way) {
        let own = calibration.for_mode(mode);
        let types = QuestionType::ALL.map(|kind| (kind.to_string(), own.of_type(kind)));
        let bands = own.bands.iter().map(|band| {
            (
                format!(
                    "{} of {} to {} options",
                    band.kind, band.options[0], band.options[1]
                ),
                band.temperature,
            )
        });
        let others = [
            ("image", own.image),
            (
                "noul_floor",
                Some(own.noul_floor).filter(|&floor| floor > 0.0),
            ),
        ];
        let others = others
            .into_iter()
            .filter_map(|(name, value)| Some((name.to_owned(), value?)));
        values.extend(
            types
                .into_iter()
                .chain(bands)
                .chain(others)
                .map(|(name, value)| (format!("{prefix}{name}"), value)),
        );
    }
    values
}
