//! Tests of this crate's public API. They run no model, so they need no Burn.

mod answers;
mod cancellation;
mod json;
mod requests;
mod text;

use proptest::test_runner::{Config, RngSeed};

/// Makes a property test try the same cases on every run, and write no file.
fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

/// The content of a file in the repository's `tests/fixtures`.
fn read_fixture(name: &str) -> String {
    let crate_folder = env!("CARGO_MANIFEST_DIR");
    std::fs::read_to_string(format!("{crate_folder}/../../tests/fixtures/{name}")).unwrap()
}
