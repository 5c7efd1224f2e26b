//! Builds the body that `/health` returns when the server is ready.
//!
//! A profile is the set of serving settings. Each setting has a source. From the lowest precedence
//! to the highest, the sources are the default, the model's files, a named profile, the
//! environment, and a flag.

use fulmen_decision::{AttentionMode, Calibration, Orders, SettingSource, Temperatures};
use fulmen_engine::{CacheOwner, Decider};
use fulmen_formats::identity::Lineage;
use fulmen_loader::ModelFiles;
use serde_json::{Map, Value, json};

use crate::app::AppState;
use crate::models::{ServedModel, ServedModels};

/// The fields of a model that can name a file on the server, or tell what others have sent.
const PRIVATE_FIELDS: [&str; 3] = ["made_from", "notices", "cache"];

/// Describes the default model at the top level, followed by the adapters and the queue. Only a
/// caller that is authorized, and so is an `owner`, gets the private fields.
pub fn describe_server(app: &AppState, models: &ServedModels, owner: Option<CacheOwner>) -> Value {
    let describe = |model: &ServedModel| {
        let mut description = describe_model(app, model, owner);
        if owner.is_none()
            && let Some(fields) = description.as_object_mut()
        {
            fields.retain(|name, _| !PRIVATE_FIELDS.contains(&name.as_str()));
        }
        description
    };
    let mut body = describe(models.default_model());
    body["adapters"] = models
        .adapters()
        .iter()
        .map(|adapter| describe(adapter))
        .collect();
    let load = app.load();
    body["connections"] = json!({"open": load.connections, "limit": app.connections.limit()});
    body["request_memory"] = json!({
        "bytes": load.request_bytes,
        "limit": app.options.request_memory_bytes,
    });
    body["queue"] = json!({
        "depth": load.queue_depth,
        "capacity": app.options.queue_capacity,
        "batch_tokens": app.options.batch_tokens,
    });
    body["timeout_seconds"] = json!(app.options.timeout.map(|timeout| timeout.as_secs_f64()));
    body
}

/// Describes one model with Fulmen's own fields, followed by those of H2O's servers.
fn describe_model(app: &AppState, model: &ServedModel, owner: Option<CacheOwner>) -> Value {
    let is_trusted = owner.is_some();
    let decider = &model.decider;
    let model_files = &decider.files;
    let contract = &model_files.decision.contract;
    // Taken once, so that a concurrent reload cannot mix two calibrations in one report.
    let calibration = decider.calibration();
    let settings = EffectiveSettings {
        model_files,
        calibration: calibration.as_deref(),
    };
    let mut temperatures_by_mode = Map::new();
    for mode in decider.modes() {
        let mut temperatures = settings.temperatures(mode);
        if !is_trusted {
            // These name the owner's questions and their options.
            temperatures.questions.clear();
            temperatures.thresholds.clear();
        }
        temperatures_by_mode.insert(mode.to_string(), json!(temperatures));
    }

    let notices: Vec<String> = decider
        .notices(calibration.as_deref())
        .iter()
        .map(|notice| (app.options.describe_error)(notice))
        .collect();

    let identity = Lineage {
        model: model.lineage.model.digests(),
        sources: model.lineage.sources.clone(),
    };

    let mut description = json!({
        "ok": true,
        "model": model.name(),
        "version": env!("CARGO_PKG_VERSION"),
        "architecture": model_files.checkpoint.config().architecture.to_string(),
        "weights": decider.precision.map(|precision| precision.to_string()),
        // The hashes and names of the files from which the model was made.
        "made_from": model_files.decision.made_from,
        "identity": identity,
        "contract": {
            "name": contract.name,
            // Whether the prompt's layout is known to be the one that the model was trained on.
            "confirmed": contract.confirmed,
            "sha256": contract.sha256(),
            "probability_floor": contract.probability_floor,
        },
        "attention_mode": model_files.serving.attention_mode,
        "modes": decider.modes(),
        "calibrated": calibration.is_some(),
        "temperatures": temperatures_by_mode,
        "score_confidence": model_files.serving.score_confidence,
        "max_options": contract.labels.len(),
        "context": model_files.prompter.context(),
        "images": settings.describe_images(),
        "boxes": model_files.finds_boxes(),
        "profile": {
            "name": model_files.serving.profile.name,
            "overrides": settings.describe_overrides(),
        },
        "settings": settings.describe_all(),
        "cache": owner.map(|owner| describe_cache(decider, owner)),
        "kernels": decider.engines[0].ops().backend_name(),
        // What the inputs of the linear layers are rounded to.
        "arithmetic": decider.arithmetic,
        // How many copies of the weights answer requests in parallel.
        "replicas": decider.engines.len(),
        "self_checks_passed": model.self_checks_passed,
        "notices": notices,
    });
    settings.add_h2o_fields(&mut description);
    description
}

/// Counts the cached records, their bytes and the cached images of `owner`, over all replicas.
fn describe_cache(decider: &Decider, owner: CacheOwner) -> Value {
    let mut total_records = 0;
    let mut total_bytes = 0;
    let mut total_images = 0;
    for engine in &decider.engines {
        let usage = engine.record_cache_usage(owner);
        total_records += usage.records;
        total_bytes += usage.bytes;
        total_images += engine.cached_image_count(owner);
    }
    json!({"records": total_records, "bytes": total_bytes, "images": total_images})
}

/// A model's profile together with its current calibration.
struct EffectiveSettings<'a> {
    model_files: &'a ModelFiles,
    calibration: Option<&'a Calibration>,
}

impl EffectiveSettings<'_> {
    /// Returns the calibration's temperatures for `mode`, with the profile's overrides applied.
    fn temperatures(&self, mode: AttentionMode) -> Temperatures {
        let calibration = self.calibration.cloned().unwrap_or_default();
        let overrides = self
            .model_files
            .serving
            .profile
            .values
            .calibration_overrides();
        overrides.apply(calibration.for_mode(mode).clone())
    }

    /// Returns the temperatures for the attention mode that requests get by default.
    fn default_mode_temperatures(&self) -> Temperatures {
        self.temperatures(self.model_files.serving.attention_mode)
    }

    /// Returns where a calibration value comes from: the source with the highest precedence among
    /// the model's calibration and the settings whose keys start with `key_prefix`.
    fn calibration_source(&self, key_prefix: &str) -> SettingSource {
        let mut highest = if self.calibration.is_some() {
            SettingSource::Model
        } else {
            SettingSource::Default
        };
        for (key, source) in &self.model_files.serving.profile.sources {
            if key.starts_with(key_prefix) {
                highest = highest.max(*source);
            }
        }
        highest
    }

    /// Returns the profile as a JSON object, with the context length that is in effect.
    fn profile_values(&self) -> Value {
        let mut values = json!(self.model_files.serving.profile.values);
        values["context"] = json!(self.model_files.prompter.context());
        values
    }

    /// Lists every setting with its value and its source.
    fn describe_all(&self) -> Map<String, Value> {
        let sources = &self.model_files.serving.profile.sources;
        let values = self.profile_values();
        let mut settings = Map::new();
        for (&key, source) in sources {
            settings.insert(key.into(), json!({"value": values[key], "source": source}));
        }

        // The `temperature` setting applies to every question type at once.
        let all_types_source = sources
            .get("temperature")
            .copied()
            .unwrap_or(SettingSource::Default);
        let temperatures = self.default_mode_temperatures();
        for (question_type, value) in temperatures.by_type() {
            let key = format!("temperature_{question_type}");
            let source = self.calibration_source(&key).max(all_types_source);
            settings.insert(key, json!({"value": value, "source": source}));
        }
        settings.insert("noul_floor".into(), self.describe_noul_floor());
        settings
    }

    fn describe_noul_floor(&self) -> Value {
        json!({
            "value": self.default_mode_temperatures().noul_floor,
            "source": self.calibration_source("noul_floor"),
        })
    }

    /// Lists the values that an environment variable or a flag has set on top of the profile.
    fn describe_overrides(&self) -> Map<String, Value> {
        let values = self.profile_values();
        let mut overrides = Map::new();
        for (&key, source) in &self.model_files.serving.profile.sources {
            if *source > SettingSource::Profile {
                overrides.insert(key.into(), values[key].clone());
            }
        }
        overrides
    }

    /// Describes how images are handled. Returns `None` if the model accepts no images.
    fn describe_images(&self) -> Option<Value> {
        let sizing = self.model_files.prompter.sizing().ok()?;
        // "mmproj" is llama.cpp's name for the separate file that holds a vision tower.
        let mmproj_name = self
            .model_files
            .vision
            .as_ref()
            .and_then(|tower| Some(tower.file.as_ref()?.file_name()?.to_string_lossy()));
        Some(json!({
            "max_images": self.model_files.serving.profile.values.max_images,
            "max_pixels": sizing.max_pixels,
            "tokens": sizing.tokens(),
            "temperature": self.default_mode_temperatures().image,
            "mmproj": mmproj_name,
        }))
    }

    /// Repeats some of the settings under the names that clients of H2O's servers look for.
    fn add_h2o_fields(&self, description: &mut Value) {
        let profile = &self.model_files.serving.profile.values;
        let mode = self.model_files.serving.attention_mode;
        // With a token limit on two-way attention, each request's length decides its mode.
        let has_two_way_limit = profile.two_way_window > 0 || profile.max_total_tokens > 0;
        let mode_name = if mode == AttentionMode::Bidirectional && has_two_way_limit {
            "auto".to_owned()
        } else {
            mode.to_string()
        };
        // H2O's name for reading a choice's options in only one order is `off`.
        let orders = if profile.orders == Orders::One {
            json!("off")
        } else {
            json!(profile.orders)
        };
        let context = self.model_files.prompter.context();

        description["temperature_by_type"] = json!(self.default_mode_temperatures().by_type());
        description["temperature_source"] = json!(self.calibration_source("temperature"));
        description["noul_floor"] = self.describe_noul_floor();
        // The selector shortens a record that has more than `max_state_tokens` tokens.
        description["selector"] = json!(profile.selector);
        description["max_state_tokens"] = json!(profile.state_limit(context));
        description["serving"] = json!({"attention_mode": mode_name});
        // The limits over which a request falls back to one-way attention. `engine` is always
        // `one`, because the same loaded weights serve both attention modes.
        description["auto"] = json!({
            "engine": "one",
            "max_total_tokens": profile.max_total_tokens,
            "two_way_window": profile.two_way_window,
        });
        // Whether a choice is also read with its options reversed, and the top probability below
        // which `auto` does so.
        description["readout"] = json!({"orders": orders, "choice_cutoff": profile.orders_cutoff});
    }
}
