//! An image at the size in which a model sees it.

use std::borrow::Cow;

use image::{Rgb, RgbImage};

use crate::resize::resize;
use crate::{Image, Sizing};

const OUTLINE_COLOUR: Rgb<u8> = Rgb([255, 0, 0]);
/// An outline is this many times thinner than the image's short side.
const OUTLINE_THINNESS: f64 = 200.0;
const MIN_OUTLINE_WIDTH: f64 = 2.0;

/// Its pixels are made when they are needed, unless they have been kept.
#[derive(Clone, Debug)]
pub struct Picture {
    image: Image,
    grid: [usize; 2],
    cell: usize,
    outline: Option<[f64; 4]>,
    kept: Option<Vec<u8>>,
    key: String,
}

impl Picture {
    /// Fails for an image whose shape the model cannot take.
    pub fn new(image: &Image, sizing: &Sizing) -> Result<Self, String> {
        let grid = sizing.grid(image.size())?;
        let key = format!("{} {grid:?}", image.sha256());
        Ok(Self {
            image: image.clone(),
            grid,
            cell: sizing.cell,
            outline: None,
            kept: None,
            key,
        })
    }

    /// The same with a red box drawn on it: left, top, right and bottom, as fractions.
    pub fn outlined(&self, edges: [f64; 4]) -> Self {
        Self {
            image: self.image.clone(),
            outline: Some(edges),
            kept: None,
            key: format!("{} {edges:?}", self.key),
            ..*self
        }
    }

    /// Decodes and resizes it now, and keeps the result.
    pub fn prepared(self) -> Result<Self, String> {
        Ok(Self {
            kept: Some(self.pixels()?.into_owned()),
            ..self
        })
    }

    /// The same for pictures with the same pixels.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The rows and columns of its tokens.
    pub fn grid(&self) -> [usize; 2] {
        self.grid
    }

    /// How many tokens it takes.
    pub fn tokens(&self) -> usize {
        self.grid[0] * self.grid[1]
    }

    /// RGB, row by row.
    pub fn pixels(&self) -> Result<Cow<'_, [u8]>, String> {
        if let Some(kept) = &self.kept {
            return Ok(kept.into());
        }
        let mut pixels = self.image.decode()?;
        self.outline
            .into_iter()
            .for_each(|outline| draw(&mut pixels, outline));
        Ok(resize(
            pixels.into_raw(),
            self.image.size(),
            self.grid.map(|count| count * self.cell),
        )
        .into())
    }
}

fn draw(pixels: &mut RgbImage, [left, top, right, bottom]: [f64; 4]) {
    let (width, height) = pixels.dimensions();
    let stroke = (f64::from(width.min(height)) / OUTLINE_THINNESS)
        .round_ties_even()
        .max(MIN_OUTLINE_WIDTH) as u32;
    let place = |fraction: f64, side: u32| ((fraction * f64::from(side)) as u32).min(side - 1);
    let ([left, right], [top, bottom]) = (
        [left, right].map(|x| place(x, width)),
        [top, bottom].map(|y| place(y, height)),
    );
    for y in top..=bottom {
        for x in (left..=right)
            .filter(|x| (x - left).min(right - x).min(y - top).min(bottom - y) < stroke)
        {
            pixels.put_pixel(x, y, OUTLINE_COLOUR);
        }
    }
}
