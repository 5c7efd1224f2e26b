//! The dependency rules in the crate table of docs/architecture.md, checked against each crate's
//! `Cargo.toml`.

use std::collections::BTreeSet;
use std::fs;

use crate::support::repository;

// Each name below also stands for the crates whose names extend it, such as `burn-cubecl`.
const BURN: &[&str] = &["burn", "cubecl"];
const HTTP_CLIENT: &[&str] = &["reqwest", "ureq"];
const HTTP_SERVER: &[&str] = &["axum", "hyper", "multer", "tower", "utoipa-axum"];
const DECISIONS: &[&str] = &["fulmen-decision"];
const MODELS: &[&str] = &["fulmen-models"];
const EVERY_FULMEN_CRATE: &[&str] = &["fulmen"];

/// The `[dependencies]` of a workspace crate, or `None` for a crate from outside the workspace.
fn direct_dependencies(name: &str) -> Option<Vec<String>> {
    let text = fs::read_to_string(repository(&format!("crates/{name}/Cargo.toml"))).ok()?;
    let manifest: toml::Table = text.parse().unwrap();
    let names = match manifest.get("dependencies") {
        Some(table) => table.as_table().unwrap().keys().cloned().collect(),
        None => Vec::new(),
    };
    Some(names)
}

/// What a workspace crate depends on, directly or through other crates of the workspace.
fn dependencies(name: &str) -> BTreeSet<String> {
    let mut pending = direct_dependencies(name).unwrap_or_else(|| panic!("{name} has no manifest"));
    let mut found = BTreeSet::new();
    while let Some(dependency) = pending.pop() {
        if found.insert(dependency.clone()) {
            pending.extend(direct_dependencies(&dependency).unwrap_or_default());
        }
    }
    found
}

#[track_caller]
fn assert_never_depends_on(name: &str, forbidden_groups: &[&[&str]]) {
    let found = dependencies(name);
    // Every crate that is checked here uses serde, so finding serde shows that the `Cargo.toml`
    // files were parsed.
    assert!(found.contains("serde"), "{name} depends only on {found:?}");
    assert_none_forbidden(name, &found, forbidden_groups);
}

#[track_caller]
fn assert_no_direct_dependency(name: &str, forbidden_groups: &[&[&str]]) {
    let direct = direct_dependencies(name).unwrap_or_else(|| panic!("{name} has no manifest"));
    assert_none_forbidden(name, &direct.into_iter().collect(), forbidden_groups);
}

#[track_caller]
fn assert_none_forbidden(name: &str, found: &BTreeSet<String>, forbidden_groups: &[&[&str]]) {
    for forbidden in forbidden_groups.concat() {
        let prefix = format!("{forbidden}-");
        for dependency in found {
            let is_forbidden = dependency == forbidden || dependency.starts_with(&prefix);
            assert!(!is_forbidden, "{name} depends on {dependency}");
        }
    }
}

#[test]
fn formats_and_ranks_depend_on_no_burn_http_or_other_fulmen_crate() {
    for name in ["fulmen-formats", "fulmen-ranks"] {
        assert_never_depends_on(name, &[BURN, HTTP_CLIENT, HTTP_SERVER, EVERY_FULMEN_CRATE]);
    }
}

#[test]
fn image_depends_on_no_burn_http_or_decisions() {
    assert_never_depends_on("fulmen-image", &[BURN, HTTP_CLIENT, HTTP_SERVER, DECISIONS]);
}

#[test]
fn decision_data_and_calibrate_depend_on_no_burn_or_http() {
    for name in ["fulmen-decision", "fulmen-data", "fulmen-calibrate"] {
        assert_never_depends_on(name, &[BURN, HTTP_CLIENT, HTTP_SERVER]);
    }
}

#[test]
fn the_client_depends_on_no_burn_or_http_server() {
    assert_never_depends_on("fulmen-client", &[BURN, HTTP_SERVER]);
}

#[test]
fn simd_depends_on_nothing() {
    let found = dependencies("fulmen-simd");
    assert!(found.is_empty(), "{found:?}");
}

#[test]
fn kernels_depend_on_no_models_decisions_or_http() {
    assert_never_depends_on(
        "fulmen-kernels",
        &[MODELS, DECISIONS, HTTP_CLIENT, HTTP_SERVER],
    );
}

#[test]
fn models_depend_on_no_decisions_or_http() {
    assert_never_depends_on("fulmen-models", &[DECISIONS, HTTP_CLIENT, HTTP_SERVER]);
}

#[test]
fn the_loader_depends_on_no_engine_or_server() {
    assert_never_depends_on(
        "fulmen-loader",
        &[&["fulmen-engine", "fulmen-serve"], HTTP_SERVER],
    );
}

#[test]
fn the_loader_opens_no_device() {
    // The formats of weights come from `fulmen-models`, which itself depends on the kernels.
    assert_no_direct_dependency("fulmen-loader", &[BURN, &["fulmen-kernels"]]);
}

#[test]
fn the_engine_leaves_downloads_to_the_loader() {
    assert_no_direct_dependency("fulmen-engine", &[HTTP_CLIENT]);
}

#[test]
fn the_engine_does_not_depend_on_the_server() {
    assert_never_depends_on("fulmen-engine", &[&["fulmen-serve"], HTTP_SERVER]);
}

#[test]
fn train_export_and_serve_do_not_depend_on_each_other() {
    assert_never_depends_on("fulmen-train", &[&["fulmen-export", "fulmen-serve"]]);
    assert_never_depends_on("fulmen-export", &[&["fulmen-train", "fulmen-serve"]]);
    assert_never_depends_on("fulmen-serve", &[&["fulmen-train", "fulmen-export"]]);
}
