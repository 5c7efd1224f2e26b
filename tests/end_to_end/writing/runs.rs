//! What a repeated `run` keeps: applied temperatures, and the adapter and release that it replaces.

use std::fs;

use serde_json::{Value, json};

use super::{command_in, project, succeed, write_calibration, write_recipe};
use crate::support::*;

const RUN: &str = "run recipe.toml --out run";

fn apply(scratch: &Scratch, noul: f64, target: &str) {
    write_calibration(scratch, "fit.json", noul);
    let line = format!("calibrate --calibration fit.json --apply run/{target}");
    succeed(scratch, &line);
}

/// The yes/no temperatures of the run's adapter and release, whose names end with `suffix`.
fn temperatures(scratch: &Scratch, suffix: &str) -> Value {
    let noul =
        |file: String| read_json(&scratch.path(&file))["calibration"]["causal"]["noul"].take();
    json!([
        noul(format!("run/adapter{suffix}/decision.json")),
        noul(format!("run/release{suffix}/manifest.json")),
    ])
}

#[test]
fn applied_temperatures_are_never_reverted() {
    let scratch = project();
    write_recipe(&scratch, "");
    succeed(&scratch, RUN);

    // The adapter's temperatures reach the release, without another training.
    apply(&scratch, 0.5, "adapter");
    let notices = succeed(&scratch, RUN);
    assert!(notices.contains("adapter is up to date"), "{notices}");
    assert_eq!(temperatures(&scratch, ""), json!([0.5, 0.5]));

    apply(&scratch, 0.25, "release");
    let notices = succeed(&scratch, RUN);
    assert!(notices.contains("release is up to date"), "{notices}");
    assert_eq!(temperatures(&scratch, ""), json!([0.5, 0.25]));

    write_recipe(&scratch, "[export]\nto = ['F16']");
    assert_fails(&mut command_in(&scratch, RUN), &["would revert"]);
    assert_eq!(temperatures(&scratch, ""), json!([0.5, 0.25]));

    // The temperatures do not fit another model, and stay with the one that they were applied to.
    write_recipe(&scratch, "[train]\nseed = 1");
    succeed(&scratch, RUN);
    assert_eq!(temperatures(&scratch, ""), json!([null, 1.0]));
    assert_eq!(temperatures(&scratch, ".previous"), json!([0.5, 0.25]));
}

#[test]
fn an_undone_refit_leaves_the_release_too_and_a_history_stays_with_its_model() {
    let scratch = project();
    write_recipe(&scratch, "");
    succeed(&scratch, RUN);
    apply(&scratch, 0.5, "adapter");
    succeed(&scratch, RUN);
    succeed(&scratch, "calibrate --undo run/adapter");
    let notices = succeed(&scratch, RUN);
    assert!(notices.contains("adapter is up to date"), "{notices}");
    assert_eq!(temperatures(&scratch, ""), json!([null, 1.0]));

    apply(&scratch, 0.5, "adapter");
    apply(&scratch, 0.25, "release");
    write_recipe(&scratch, "[train]\nseed = 1");
    succeed(&scratch, RUN);
    for target in ["adapter", "release"] {
        let undo = format!("calibrate --undo run/{target}");
        assert_fails(&mut command_in(&scratch, &undo), &["no refit to undo"]);
        succeed(&scratch, &format!("{undo}.previous"));
    }
    assert_eq!(temperatures(&scratch, ".previous"), json!([null, 1.0]));
}

#[test]
fn temperatures_that_an_earlier_version_applied_are_not_reverted() {
    let scratch = project();
    write_recipe(&scratch, "");
    succeed(&scratch, RUN);
    apply(&scratch, 0.25, "release");
    scratch.edit("run/release/manifest.json", |manifest| {
        let made_from = manifest["made_from"].as_object_mut().unwrap();
        made_from.remove("manifest_before_apply_sha256").unwrap();
    });
    let mut repeated = command_in(&scratch, RUN);
    assert_fails(&mut repeated, &["changed by another command"]);
    assert_eq!(temperatures(&scratch, ""), json!([null, 0.25]));
}

#[test]
fn the_one_earlier_adapter_and_release_are_kept() {
    let scratch = project();
    let read_outputs = |suffix: &str| {
        let files = [
            format!("run/adapter{suffix}/adapter_model.safetensors"),
            format!("run/release{suffix}/manifest.json"),
        ];
        files.map(|file| fs::read(scratch.path(&file)).ok())
    };
    for seed in 0..3 {
        let earlier = read_outputs("");
        write_recipe(&scratch, &format!("[train]\nseed = {seed}"));
        succeed(&scratch, RUN);
        assert!(read_outputs("") != earlier, "seed {seed}");
        assert!(read_outputs(".previous") == earlier, "seed {seed}");
    }
    succeed(&scratch, "verify run/release.previous");
    succeed(&scratch, "inspect run/adapter.previous");
}
