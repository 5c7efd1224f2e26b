//! The modules that layers are built from. Their fields are named as in the checkpoints.

mod attention;
mod delta_net;
mod embedding;
mod linear;
mod loader;
mod mlp;
mod pre_norm_layer;
mod rms_norm;

pub(crate) use attention::{Attention, AttentionStyle};
pub(crate) use embedding::EmbeddingTable;
pub use linear::{InputSums, Linear};
pub(crate) use loader::{ParameterNames, WeightLoader};
pub(crate) use mlp::Mlp;
pub(crate) use pre_norm_layer::PreNormLayer;
pub(crate) use rms_norm::RmsNorm;
