//! The dependency rules of docs/architecture.md.

use std::collections::BTreeSet;
use std::fs;

use crate::support::repository;

/// What a crate depends on, directly or through other crates of the workspace.
fn dependencies(name: &str) -> BTreeSet<String> {
    let Ok(manifest) = fs::read_to_string(repository(&format!("crates/{name}/Cargo.toml"))) else {
        return BTreeSet::new();
    };
    let manifest: toml::Table = manifest.parse().unwrap();
    let direct = manifest["dependencies"].as_table().unwrap().keys();
    direct
        .flat_map(|name| dependencies(name).into_iter().chain([name.clone()]))
        .collect()
}

#[test]
fn each_crate_knows_only_what_it_should() {
    let no_burn_or_http = ["burn", "axum", "hf-hub", "reqwest"];
    for (name, forbidden) in [
        (
            "fulmen-formats",
            &["burn", "axum", "hf-hub", "fulmen-decision"][..],
        ),
        (
            "fulmen-image",
            &["burn", "axum", "hf-hub", "fulmen-decision"],
        ),
        ("fulmen-decision", &no_burn_or_http),
        ("fulmen-data", &no_burn_or_http),
        ("fulmen-calibrate", &no_burn_or_http),
        (
            "fulmen-kernels",
            &["fulmen-models", "fulmen-decision", "axum", "hf-hub"],
        ),
        ("fulmen-models", &["fulmen-decision", "axum", "hf-hub"]),
        ("fulmen-client", &["burn", "axum"]),
        ("fulmen-engine", &["axum"]),
        ("fulmen-train", &["fulmen-export", "fulmen-serve"]),
        ("fulmen-export", &["fulmen-train", "fulmen-serve"]),
        ("fulmen-serve", &["fulmen-train", "fulmen-export"]),
    ] {
        let found = dependencies(name);
        assert!(found.contains("serde"), "the manifest of {name} was read");
        assert_eq!(
            forbidden.iter().find(|other| found.contains(**other)),
            None,
            "{name}"
        );
    }
}
