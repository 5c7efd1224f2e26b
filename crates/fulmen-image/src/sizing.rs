//! How many tokens an image becomes.

/// Of the long side to the short one, as Qwen's processor limits it.
const MAX_AREA_RULE_ASPECT: usize = 200;

/// A family's way to choose a size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// Qwen3.5's: the image keeps its size while its area lies between this and the most.
    AtLeast(usize),
    /// Gemma 4's: every image is scaled to fill the most.
    Fill,
}

/// What a model does with an image of any size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sizing {
    /// How the size is chosen.
    pub rule: Rule,
    /// The side of the square that one token covers, in pixels.
    pub cell: usize,
    /// The largest area.
    pub max_pixels: usize,
    /// The most tokens along a side that the model has positions for.
    pub max_side: usize,
}

impl Sizing {
    /// The most tokens that an image gets.
    pub fn tokens(&self) -> usize {
        (self.max_pixels / self.cell.pow(2)).max(1)
    }

    /// The same with another budget.
    pub fn with_tokens(self, tokens: usize) -> Self {
        Self {
            max_pixels: tokens.saturating_mul(self.cell.pow(2)),
            ..self
        }
    }

    /// The rows and columns of tokens for an image of `[height, width]`, in the arithmetic of transformers' processors.
    pub fn grid(&self, size: [usize; 2]) -> Result<[usize; 2], String> {
        let [height, width] = size;
        let (long, short) = (height.max(width), height.min(width));
        let (sides, area, cell) = (
            size.map(|side| side as f64),
            (height * width) as f64,
            self.cell as f64,
        );
        let (grid, is_too_thin) = match self.rule {
            Rule::AtLeast(least) => {
                let (near, least) = (
                    sides.map(|side| (side / cell).round_ties_even()),
                    least.min(self.max_pixels) as f64,
                );
                let grid = match near[0] * near[1] * cell * cell {
                    rounded if rounded > self.max_pixels as f64 => sides
                        .map(|side| (side / (area / self.max_pixels as f64).sqrt() / cell).floor()),
                    rounded if rounded < least => {
                        sides.map(|side| (side * (least / area).sqrt() / cell).ceil())
                    }
                    _ => near,
                };
                (
                    grid.map(|count| (count as usize).max(1)),
                    long > short * MAX_AREA_RULE_ASPECT,
                )
            }
            Rule::Fill => {
                let (factor, strip) = (
                    (self.tokens() as f64 * cell * cell / area).sqrt(),
                    self.tokens().min(long / short),
                );
                let grid = match sides.map(|side| (factor * side / cell) as usize) {
                    [0, _] => [1, strip],
                    [_, 0] => [strip, 1],
                    grid => grid,
                };
                (grid, false)
            }
        };
        if is_too_thin || grid[0].max(grid[1]) > self.max_side {
            return Err(format!(
                "at {width} by {height} pixels it is too long and thin for this model; crop it"
            ));
        }
        Ok(grid)
    }
}
