//! Decoding and resizing, against Pillow and transformers' image processors.
//!
//! `tests/oracles/make_images.py` wrote the image files and the expected values.

use std::fs;

use fulmen_formats::sha256;
use fulmen_image::{Image, ImageSizing, ResizedImage, SizingRule};
use serde_json::Value;

/// The bytes of a file in `tests/fixtures/images`.
fn read_fixture(name: &str) -> Vec<u8> {
    let crate_folder = env!("CARGO_MANIFEST_DIR");
    fs::read(format!("{crate_folder}/../../tests/fixtures/images/{name}")).unwrap()
}

/// One section of the expected values.
fn reference(section: &str) -> Value {
    let mut sections: Value = serde_json::from_slice(&read_fixture("reference.json")).unwrap();
    sections[section].take()
}

/// The RGB bytes of a fixture at `size`, which is `[height, width]` in the image's proportions.
fn pixels_at_size(name: &str, size: &Value) -> Vec<u8> {
    let [height, width]: [usize; 2] = serde_json::from_value(size.clone()).unwrap();
    // With one pixel to a token, the grid is the size in pixels. The area has one pixel to spare,
    // so that rounding down cannot lose a row or a column.
    let sizing = ImageSizing {
        rule: SizingRule::Fill,
        cell: 1,
        max_pixels: height * width + 1,
        max_side: usize::MAX,
    };
    let image = Image::from_bytes(read_fixture(name)).unwrap();
    let picture = ResizedImage::new(&image, &sizing).unwrap();
    assert_eq!(picture.grid(), [height, width], "{name}");
    picture.pixels().unwrap().into()
}

#[test]
fn every_file_format_decodes_to_pillows_upright_pixels() {
    for (name, want) in reference("decoded").as_object().unwrap() {
        let pixels = pixels_at_size(name, &want["size"]);
        let pillow_pixels = hex::decode(want["rgb"].as_str().unwrap()).unwrap();
        let errors: Vec<usize> = pixels
            .iter()
            .zip(&pillow_pixels)
            .map(|(got, want)| usize::from(got.abs_diff(*want)))
            .collect();
        if name.ends_with(".jpg") {
            // JPEG decoders differ in their rounding, and in how they upsample chroma at the edges.
            let mean_error = errors.iter().sum::<usize>() as f64 / errors.len() as f64;
            assert!(mean_error < 0.5, "{name}: {mean_error}");
        } else {
            assert_eq!(errors.iter().max(), Some(&0), "{name}");
        }
    }
}

#[test]
fn resizing_gives_torchvisions_bytes() {
    for case in reference("resized").as_array().unwrap() {
        let size = &case[0];
        let want_hash = &case[1];
        assert_eq!(
            sha256(pixels_at_size("wide.png", size)),
            *want_hash,
            "{size}"
        );
    }
}

#[test]
fn each_image_size_gets_the_processors_token_grid() {
    /// The image's size, the resizing rule, the token budget, and the grid unless it is refused.
    type Case = ([usize; 2], String, usize, Option<[usize; 2]>);
    let cases: Vec<Case> = serde_json::from_value(reference("grids")).unwrap();
    for (size, rule, tokens, want) in cases {
        // Gemma fills the token budget. Qwen enlarges only the images under a minimum area. `cell`
        // is the side of the square of pixels that one token covers in each model.
        let (rule, cell) = if rule == "fill" {
            (SizingRule::Fill, 48)
        } else {
            (SizingRule::AtLeast(65_536), 32)
        };
        let sizing = ImageSizing {
            rule,
            cell,
            max_pixels: 0,
            max_side: usize::MAX,
        }
        .with_tokens(tokens);
        assert_eq!(sizing.grid(size).ok(), want, "{size:?} {sizing:?}");
    }
}

#[test]
fn a_file_over_20_mib_is_refused() {
    let padded = [read_fixture("wide.png"), vec![0; 20 << 20]].concat();
    let error = Image::from_bytes(padded).unwrap_err();
    assert!(error.to_string().contains("20 MiB"), "{error}");
}
