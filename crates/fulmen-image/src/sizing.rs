//! Chooses the size to which an image is resized, and so the number of tokens that it becomes.

use crate::error::ImageError;

/// The largest ratio of the long side to the short one that Qwen's image processor accepts.
const MAX_QWEN_ASPECT_RATIO: usize = 200;

/// How a model family chooses the size of an image.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SizingRule {
    /// Qwen3.5's rule: an image keeps its size if its area is between this many pixels and
    /// `max_pixels`, and is scaled into that range otherwise. Either way, its sides are rounded to
    /// whole tokens.
    AtLeast(usize),
    /// Gemma 4's rule: every image is scaled to an area of about `max_pixels`.
    Fill,
}

/// The parameters with which a model's image processor resizes an image.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ImageSizing {
    /// How the size is chosen.
    pub rule: SizingRule,
    /// The side of the square that one token covers, in pixels.
    pub cell: usize,
    /// The largest area of a resized image.
    pub max_pixels: usize,
    /// The most tokens along a side that the model has positions for.
    pub max_side: usize,
}

impl ImageSizing {
    /// The most tokens that an image gets.
    pub fn tokens(&self) -> usize {
        (self.max_pixels / self.cell.pow(2)).max(1)
    }

    /// A copy that allows at most `tokens` tokens for an image.
    pub fn with_tokens(self, tokens: usize) -> Self {
        Self {
            max_pixels: tokens.saturating_mul(self.cell.pow(2)),
            ..self
        }
    }

    /// The `[rows, columns]` of tokens for an image of `[height, width]` pixels. The arithmetic
    /// follows transformers' image processors exactly.
    pub fn grid(&self, size: [usize; 2]) -> Result<[usize; 2], ImageError> {
        let [height, width] = size;
        let too_thin = ImageError::ExtremeAspectRatio { width, height };
        let [rows, columns] = match self.rule {
            SizingRule::AtLeast(min_pixels) => {
                if height.max(width) > height.min(width) * MAX_QWEN_ASPECT_RATIO {
                    return Err(too_thin);
                }
                self.grid_within_area(size, min_pixels)
            }
            SizingRule::Fill => self.grid_filling_budget(size),
        };
        if rows.max(columns) > self.max_side {
            return Err(too_thin);
        }
        Ok([rows, columns])
    }

    /// The grid of [`SizingRule::AtLeast`], which is `smart_resize` in Qwen's processor.
    fn grid_within_area(&self, size: [usize; 2], min_pixels: usize) -> [usize; 2] {
        let sides = size.map(|side| side as f64);
        let area = (size[0] * size[1]) as f64;
        let cell = self.cell as f64;
        let max_area = self.max_pixels as f64;
        let min_area = min_pixels.min(self.max_pixels) as f64;

        let nearest = sides.map(|side| (side / cell).round_ties_even());
        let nearest_area = nearest[0] * nearest[1] * cell * cell;
        let grid = if nearest_area > max_area {
            sides.map(|side| (side / (area / max_area).sqrt() / cell).floor())
        } else if nearest_area < min_area {
            sides.map(|side| (side * (min_area / area).sqrt() / cell).ceil())
        } else {
            nearest
        };
        grid.map(|tokens| (tokens as usize).max(1))
    }

    /// The grid of [`SizingRule::Fill`].
    fn grid_filling_budget(&self, size: [usize; 2]) -> [usize; 2] {
        let [height, width] = size;
        let cell = self.cell as f64;
        let scale = (self.tokens() as f64 * cell * cell / (height * width) as f64).sqrt();
        // If a side would get no token, the image becomes a single row or column of this length.
        let strip_len = self.tokens().min(height.max(width) / height.min(width));
        match size.map(|side| (scale * side as f64 / cell) as usize) {
            [0, _] => [1, strip_len],
            [_, 0] => [strip_len, 1],
            grid => grid,
        }
    }
}
