//! Decoding and sizing, against Pillow and transformers' processors.

use fulmen_formats::sha256;
use fulmen_image::{Picture, Rule, Sizing};

use super::*;

fn reference(key: &str) -> Value {
    read_json(&fixture("images/reference.json"))[key].take()
}

/// The image with exactly this area, where its proportions allow that.
fn pixels(name: &str, size: &Value) -> Vec<u8> {
    let [height, width]: [usize; 2] = serde_json::from_value(size.clone()).unwrap();
    let sizing = Sizing {
        rule: Rule::Fill,
        cell: 1,
        max_pixels: height * width + 1,
        max_side: usize::MAX,
    };
    let picture = Picture::new(&Image::from_bytes(file(name)).unwrap(), &sizing).unwrap();
    assert_eq!(picture.grid(), [height, width], "{name}");
    picture.pixels().unwrap().into()
}

#[test]
fn files_as_people_save_them_give_pillows_upright_pixels() {
    for (name, want) in reference("decoded").as_object().unwrap() {
        let (got, rgb) = (
            pixels(name, &want["size"]),
            hex::decode(want["rgb"].as_str().unwrap()).unwrap(),
        );
        let gaps = Vec::from_iter(
            got.iter()
                .zip(&rgb)
                .map(|(got, want)| usize::from(got.abs_diff(*want))),
        );
        let (largest, mean) = (
            gaps.iter().max().unwrap(),
            gaps.iter().sum::<usize>() as f64 / gaps.len() as f64,
        );
        // JPEG decoders differ in their rounding, and in how they spread colour at the edges.
        assert!(
            if name.ends_with(".jpg") {
                mean < 0.5
            } else {
                *largest == 0
            },
            "{name}: {largest}, {mean}"
        );
    }
}

#[test]
fn resizing_gives_torchvisions_bytes() {
    for case in reference("resized").as_array().unwrap() {
        assert_eq!(sha256(pixels("wide.png", &case[0])), case[1], "{}", case[0]);
    }
}

#[test]
fn each_size_gets_the_processors_tokens() {
    type Case = ([usize; 2], String, usize, Option<[usize; 2]>);
    for (size, rule, tokens, want) in
        serde_json::from_value::<Vec<Case>>(reference("grids")).unwrap()
    {
        let (rule, cell) = if rule == "fill" {
            (Rule::Fill, 48)
        } else {
            (Rule::AtLeast(65_536), 32)
        };
        let sizing = Sizing {
            rule,
            cell,
            max_pixels: 0,
            max_side: usize::MAX,
        }
        .with_tokens(tokens);
        assert_eq!(sizing.grid(size).ok(), want, "{size:?} {sizing:?}");
    }
}
