//! Box questions: where in an image something is.

mod rules;
mod search;
mod writer;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use rules::BoxRules;
pub(crate) use search::{Check, Search};
pub(crate) use writer::{Pieces, Writer};

use crate::json::Json;

/// One box question of a request.
#[derive(Clone, Debug, PartialEq)]
pub struct BoxQuestion {
    /// The key of its answer.
    pub id: String,
    /// What to find.
    pub instructions: Json,
}

/// A box, in fractions of the upright image from its top left corner.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, ToSchema)]
#[allow(missing_docs)]
pub struct Bounds {
    pub left: f64,
    pub top: f64,
    pub right: f64,
    pub bottom: f64,
}

impl From<[f64; 4]> for Bounds {
    fn from([left, top, right, bottom]: [f64; 4]) -> Self {
        Self {
            left,
            top,
            right,
            bottom,
        }
    }
}

impl Bounds {
    /// The whole image.
    pub const WHOLE: Self = Self {
        left: 0.0,
        top: 0.0,
        right: 1.0,
        bottom: 1.0,
    };

    /// Left, top, right and bottom.
    pub fn edges(self) -> [f64; 4] {
        [self.left, self.top, self.right, self.bottom]
    }

    /// Whether it lies in the image and has an area.
    pub fn is_sound(self) -> bool {
        self.edges().iter().all(|edge| (0.0..=1.0).contains(edge)) && self.area() > 0.0
    }

    fn area(self) -> f64 {
        (self.right - self.left).max(0.0) * (self.bottom - self.top).max(0.0)
    }

    /// The area that two sound boxes share, over the area that they cover.
    pub fn iou(self, other: Self) -> f64 {
        let shared = Self::from([
            self.left.max(other.left),
            self.top.max(other.top),
            self.right.min(other.right),
            self.bottom.min(other.bottom),
        ])
        .area();
        shared / (self.area() + other.area() - shared)
    }
}
