//! The bounding box that answers a box question.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A box, in fractions of the upright image, measured from its top left corner.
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

    /// Whether the box lies in the image and has an area.
    pub fn is_valid(self) -> bool {
        let is_inside = self.edges().iter().all(|edge| (0.0..=1.0).contains(edge));
        is_inside && self.area() > 0.0
    }

    fn area(self) -> f64 {
        (self.right - self.left).max(0.0) * (self.bottom - self.top).max(0.0)
    }

    /// The intersection over union of two valid boxes.
    pub fn iou(self, other: Self) -> f64 {
        let intersection = Self {
            left: self.left.max(other.left),
            top: self.top.max(other.top),
            right: self.right.min(other.right),
            bottom: self.bottom.min(other.bottom),
        };
        let shared_area = intersection.area();
        shared_area / (self.area() + other.area() - shared_area)
    }
}
