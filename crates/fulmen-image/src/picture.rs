//! An image resized to a whole number of a vision encoder's tokens.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use image::codecs::png::PngEncoder;
use image::{ExtendedColorType, ImageEncoder, Rgb, RgbImage};

use crate::error::ImageError;
use crate::file::Image;
use crate::resize::resize;
use crate::sizing::ImageSizing;

const OUTLINE_COLOUR: Rgb<u8> = Rgb([255, 0, 0]);
/// An outline is this many times thinner than the image's short side.
const OUTLINE_THINNESS: f64 = 200.0;
const MIN_OUTLINE_WIDTH: f64 = 2.0;

/// An image with the size that a model needs. The pixels are decoded and resized on demand, unless
/// [`prepared`](Self::prepared) has cached them.
#[derive(Clone, Debug)]
pub struct ResizedImage {
    image: Image,
    /// The rows and columns of tokens.
    grid: [usize; 2],
    /// The side of the square that one token covers, in pixels.
    cell: usize,
    /// A box to draw before resizing.
    outline: Option<[f64; 4]>,
    cached_pixels: Option<Vec<u8>>,
    key: String,
}

impl ResizedImage {
    /// Fails for an image whose shape the model cannot take.
    pub fn new(image: &Image, sizing: &ImageSizing) -> Result<Self, ImageError> {
        let grid = sizing.grid(image.size())?;
        let key = format!("{} {grid:?}", image.sha256());
        Ok(Self {
            image: image.clone(),
            grid,
            cell: sizing.cell,
            outline: None,
            cached_pixels: None,
            key,
        })
    }

    /// A copy with a red box drawn on it. `edges` are left, top, right and bottom, as fractions.
    pub fn outlined(&self, edges: [f64; 4]) -> Self {
        Self {
            image: self.image.clone(),
            outline: Some(edges),
            cached_pixels: None,
            key: format!("{} {edges:?}", self.key),
            ..*self
        }
    }

    /// Decodes and resizes the image now, and caches the pixels.
    pub fn prepared(self) -> Result<Self, ImageError> {
        Ok(Self {
            cached_pixels: Some(self.pixels()?.into_owned()),
            ..self
        })
    }

    /// A cache key, made of the file's hash, the grid of tokens and any outline.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The number of rows and of columns of the image's tokens.
    pub fn grid(&self) -> [usize; 2] {
        self.grid
    }

    /// The size of the resized image, at three bytes for a pixel.
    pub fn pixel_bytes(&self) -> usize {
        3 * self.tokens() * self.cell.pow(2)
    }

    /// The number of tokens that the image takes in a prompt.
    pub fn tokens(&self) -> usize {
        self.grid[0] * self.grid[1]
    }

    /// The resized pixels: `[height, width, 3]` bytes of RGB.
    pub fn pixels(&self) -> Result<Cow<'_, [u8]>, ImageError> {
        if let Some(cached_pixels) = &self.cached_pixels {
            return Ok(cached_pixels.into());
        }
        let mut pixels = self.image.decode()?;
        if let Some(outline) = self.outline {
            draw_outline(&mut pixels, outline);
        }
        let target_size = self.grid.map(|tokens| tokens * self.cell);
        Ok(resize(pixels.into_raw(), self.image.size(), target_size).into())
    }

    /// The resized pixels as the `data:` URI of a PNG file, which shows what the model sees.
    pub fn to_data_uri(&self) -> Result<String, ImageError> {
        let [height, width] = self.grid.map(|tokens| (tokens * self.cell) as u32);
        let mut file = Vec::new();
        PngEncoder::new(&mut file)
            .write_image(&self.pixels()?, width, height, ExtendedColorType::Rgb8)
            .map_err(ImageError::undecodable)?;
        Ok(format!("data:image/png;base64,{}", STANDARD.encode(file)))
    }
}

/// Draws the border of a box, whose edges are fractions of the image's width and height.
fn draw_outline(pixels: &mut RgbImage, [left, top, right, bottom]: [f64; 4]) {
    let (width, height) = pixels.dimensions();
    let stroke = (f64::from(width.min(height)) / OUTLINE_THINNESS)
        .round_ties_even()
        .max(MIN_OUTLINE_WIDTH) as u32;
    let to_pixel = |fraction: f64, side: u32| ((fraction * f64::from(side)) as u32).min(side - 1);
    let left = to_pixel(left, width);
    let right = to_pixel(right, width);
    let top = to_pixel(top, height);
    let bottom = to_pixel(bottom, height);
    for y in top..=bottom {
        for x in left..=right {
            let distance_to_edge = (x - left).min(right - x).min(y - top).min(bottom - y);
            if distance_to_edge < stroke {
                pixels.put_pixel(x, y, OUTLINE_COLOUR);
            }
        }
    }
}
