//! Switches that a recipe can set too.

use clap::{Arg, value_parser};

/// Extends clap's [`Arg`], so that `#[arg(long, recipe_switch())]` can stand on an `Option<bool>`.
pub trait RecipeSwitch {
    /// `--flag` turns the setting on, and `--flag=false` turns it off whatever the recipe says.
    fn recipe_switch(self) -> Self;
}

impl RecipeSwitch for Arg {
    fn recipe_switch(self) -> Self {
        self.value_parser(value_parser!(bool))
            .value_name("BOOL")
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true")
            .hide_possible_values(true)
    }
}
