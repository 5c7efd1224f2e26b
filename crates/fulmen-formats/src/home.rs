//! Where Fulmen keeps what belongs to this machine and to no model.

use std::path::PathBuf;

/// The variable that names one folder for everything that Fulmen keeps on the machine.
const HOME_VARIABLE: &str = "FULMEN_HOME";

/// The folder for what can be computed again: `$FULMEN_HOME/cache`, or else `fulmen` in the user's
/// cache folder. It need not exist yet. There is none for a user without a home.
pub fn cache_folder() -> Option<PathBuf> {
    match chosen_home() {
        Some(home) => Some(home.join("cache")),
        None => Some(dirs::cache_dir()?.join("fulmen")),
    }
}

/// The folder for what cannot be computed again: `$FULMEN_HOME/data`, or else `fulmen` in the
/// user's data folder. It need not exist yet. There is none for a user without a home.
pub fn data_folder() -> Option<PathBuf> {
    match chosen_home() {
        Some(home) => Some(home.join("data")),
        None => Some(dirs::data_local_dir()?.join("fulmen")),
    }
}

fn chosen_home() -> Option<PathBuf> {
    std::env::var_os(HOME_VARIABLE)
        .filter(|home| !home.is_empty())
        .map(PathBuf::from)
}
