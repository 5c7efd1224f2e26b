//! The text model, and what training does with it.

mod parameters;
mod text_model;
mod training;

pub use parameters::Parameters;
pub use text_model::TextModel;
