//! Labelled rows with images: learning, calibrating, releasing and scoring.

use image::RgbImage;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::*;

const COLOURS: [&str; 3] = ["red", "green", "blue"];

/// A noisy dark picture with a square, on its left or right, in the RGB channel `colour`.
fn draw_square(random: &mut Xoshiro256PlusPlus, colour: usize, is_left: bool) -> RgbImage {
    let brightness: u8 = random.random_range(170..=255);
    let left = random.random_range(0..12_u32) + if is_left { 0 } else { 52 };
    let top: u32 = random.random_range(0..16);
    RgbImage::from_fn(96, 48, |x, y| {
        let mut pixel: [u8; 3] = std::array::from_fn(|_| random.random_range(0..20));
        if (left..left + 32).contains(&x) && (top..top + 32).contains(&y) {
            pixel[colour] = brightness;
        }
        pixel.into()
    })
}

/// Writes `count` pictures of a square, and rows that ask for each square's colour and side.
/// Returns the path of the rows. Only the picture tells the answer, because every record is empty.
fn pictures(scratch: &Scratch, name: &str, count: usize, seed: u64) -> String {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let questions = json!({
        "colour": {"instructions": "Colour?", "criteria": {"red": "", "green": "", "blue": ""}},
        "left": {"type": "noul", "instructions": "Left?"},
    });
    let mut rows = String::new();
    for index in 0..count {
        let colour: usize = random.random_range(0..3);
        let is_left = random.random_bool(0.5);
        let path = format!("pictures/{name}-{index}.png");
        draw_square(&mut random, colour, is_left)
            .save(scratch.write(&path, ""))
            .unwrap();
        let row = json!({
            "state": "",
            "image": path,
            "questions": questions,
            "labels": {"colour": COLOURS[colour], "left": is_left},
        });
        rows += &format!("{row}\n");
    }
    scratch.write(&format!("{name}.jsonl"), rows)
}

fn open_reads(path: &str) -> fulmen_data::Reads {
    fulmen_data::Reads::open(path.as_ref()).unwrap()
}

#[test]
fn a_tiny_model_learns_colour_and_side_and_keeps_them_in_a_release() {
    let scratch = Scratch::new();
    let train = pictures(&scratch, "train", 320, 0);
    let test = pictures(&scratch, "test", 60, 1);
    let adapter = scratch.path("adapter");
    let accuracies = |model: &str| {
        let by_type = &run(&["eval", "--model", model, "--data", &test])["by_type"];
        numbers(&json!([
            by_type["choice"]["accuracy"],
            by_type["noul"]["accuracy"]
        ]))
    };
    assert!(
        accuracies(&fixture("qwen3_5"))
            .iter()
            .all(|&accuracy| accuracy < 0.75)
    );
    run(&[
        "train",
        "--model",
        &fixture("qwen3_5"),
        "--data",
        &train,
        "--out",
        &adapter,
        "--epochs",
        "3",
        "--learning-rate",
        "3e-3",
    ]);
    let released = export(&scratch, &adapter, "Q8_0", &["--data", &test]);
    for model in [adapter, released] {
        let accuracies = accuracies(&model);
        println!("{accuracies:?}");
        assert!(
            accuracies.iter().all(|&accuracy| accuracy >= 0.9),
            "{model}: {accuracies:?}"
        );
    }
}

#[test]
fn split_keeps_the_box_labels_of_rows_that_share_a_file_of_questions() {
    let scratch = Scratch::new();
    scratch.write("photo.png", file("wide.png"));
    let question = json!({"type": "box", "instructions": "the cat"});
    let questions = json!({"state": "text", "images": "photo", "questions": {"cat": question}});
    let questions = scratch.write("questions.json", questions.to_string());
    for (label, name) in [
        (json!([0.1, 0.2, 0.6, 0.8]), "present"),
        (json!(false), "absent"),
    ] {
        let row = |text: &str| json!({"text": text, "photo": "photo.png", "cat": label});
        let data = scratch.write("rows.jsonl", format!("{}\n{}\n", row("one"), row("two")));
        let parts = scratch.path(name);
        let mut command = fulmen(&["split", "--data", &data, "--questions", &questions]);
        result_of(command.args(["--out", &parts, "--shares", "a=1,b=1"]), "");
        assert_eq!(
            read_json(&format!("{parts}/a.jsonl"))["labels"]["cat"],
            label
        );
    }
}

#[test]
fn split_rows_keep_their_images_for_a_local_model_and_for_a_server() {
    let scratch = Scratch::new();
    let data = pictures(&scratch, "all", 40, 2);
    let model = fixture("qwen3_5");
    let parts = scratch.path("parts");
    let split = run(&[
        "split", "--data", &data, "--out", &parts, "--shares", "a=3,b=1",
    ]);
    // Each row is a group of its own, and part `a` gets three quarters of the 40 rows.
    assert_eq!(split["parts"][0]["groups"], 30);
    let part = format!("{parts}/a.jsonl");
    let own = scratch.path("own");
    let served = scratch.path("served");
    run(&["read", "--model", &model, "--data", &part, "--out", &own]);
    let server = Server::start(&["serve", "--model", &model]);
    run(&[
        "read",
        "--endpoint",
        &server.url,
        "--data",
        &part,
        "--out",
        &served,
    ]);
    let own_reads = open_reads(&own).reads;
    // Each of the 30 rows has two questions.
    assert_eq!(own_reads.len(), 60);
    assert!(own_reads.iter().all(|read| read.image));
    for (own, served) in own_reads.iter().zip(&open_reads(&served).reads) {
        assert_close(&own.logits, &served.logits, 1e-4, &own.id);
    }
    assert_fails(
        &mut fulmen(&["eval", "--model", &fixture("llama"), "--data", &part]),
        &["no vision tower"],
    );
}

#[test]
fn a_table_column_holds_images_only_if_the_questions_file_says_so() {
    let scratch = Scratch::new();
    pictures(&scratch, "all", 1, 2);
    let model = fixture("qwen3_5");
    let out = scratch.path("reads");

    let table = scratch.write("table.csv", "image,left\npictures/all-0.png,yes\n");
    for (keys, is_image) in [("images: image\n", true), ("", false)] {
        let questions = scratch.write(
            "questions.yaml",
            format!("{keys}questions: {{left: {{type: noul}}}}"),
        );
        let mut command = fulmen(&["read", "--model", &model, "--data", &table]);
        command.args(["--questions", &questions, "--out", &out]);
        let (_, notices) = result_of(&mut command, "");
        assert_eq!(open_reads(&out).reads[0].image, is_image);
        assert_eq!(notices.contains("is not read as an image"), !is_image);
    }
}

#[test]
fn each_row_with_a_bad_image_is_reported() {
    let scratch = Scratch::new();
    let model = fixture("qwen3_5");

    let row = |image: &str| {
        json!({
            "state": "",
            "images": [image],
            "questions": {"q": {"type": "noul"}},
            "labels": {"q": true},
        })
    };
    scratch.write("cut.png", &file("wide.png")[..4000]);
    let bad = scratch.write(
        "bad.jsonl",
        ["missing.png", "../outside.png", "cut.png"]
            .map(|image| row(image).to_string())
            .join("\n"),
    );
    assert_fails(
        &mut fulmen(&["eval", "--model", &model, "--data", &bad]),
        &["missing.png", "leaves the data file's folder", "cut off"],
    );
}

#[test]
fn the_image_temperature_is_fitted_on_rows_and_then_served() {
    let scratch = Scratch::new();
    let model = fixture("qwen3_5");
    let body = about(json!(uri("wide.png")), json!({}));
    // With the model's own probabilities at temperature 2.5 as soft labels, the best fit is 2.5.
    let logits = &answer(&model, &[], &body)["debug"]["colour"][0]["logits"];
    let mut rows = String::new();
    for index in 0..20_u8 {
        // A trailing byte makes each file different, and leaves its pixels the same.
        let name = format!("{index}.png");
        scratch.write(&name, [file("wide.png"), vec![index]].concat());
        let row = json!({
            "state": {"type": "image", "image": name},
            "questions": {"q": body["questions"]["colour"]},
            "targets": {"q": softmax(logits, 3, 2.5)},
        });
        rows += &format!("{row}\n");
    }
    let data = scratch.write("rows.jsonl", rows);
    let out = scratch.path("calibration.json");
    run(&[
        "calibrate",
        "--model",
        &model,
        "--data",
        &data,
        "--out",
        &out,
        "--always-refit",
    ]);
    let temperatures = [body, about(json!("text"), json!({}))].map(|body| {
        answer(&model, &["--calibration", &out], &body)["debug"]["colour"][0]["temperature"].take()
    });
    assert_close(
        &numbers(&json!(temperatures)),
        &[2.5, 1.0],
        1e-3,
        "image, then text",
    );
}

#[test]
fn eval_scores_boxes_by_their_overlap() {
    let scratch = Scratch::new();
    scratch.write("tall.png", file("tall.png"));
    let [left, top, right, bottom] = numbers(&image_reference("qwen3_5")["box"]["edges"])[..]
    else {
        panic!("a box has four edges")
    };
    // IoU is the intersection of two boxes over their union. The labels are the model's own box
    // (IoU 1), the top quarter of that box (IoU 0.25), and no object at all.
    let labels = [
        json!([left, top, right, bottom]),
        json!({"left": left, "top": top, "right": right, "bottom": top + (bottom - top) / 4.0}),
        json!(false),
    ];
    let rows = labels.map(|label| {
        let question = json!({"type": "box", "instructions": "the block in `photo`"});
        json!({
            "state": {"photo": {"type": "image", "image": "tall.png"}},
            "questions": {"q": question},
            "labels": {"q": label},
        })
        .to_string()
    });
    let data = scratch.write("rows.jsonl", rows.join("\n"));
    let reads = scratch.path("reads");
    let model = fixture("qwen3_5");
    let server = Server::start(&["serve", "--model", &model]);
    run(&["read", "--model", &model, "--data", &data, "--out", &reads]);
    for source in [
        &["--reads", &reads, "--report", &scratch.path("page.html")][..],
        &["--endpoint", &server.url, "--data", &data],
    ] {
        let scores = &run(&[&["eval"], source].concat())["boxes"];
        for (key, want) in [
            ("count", 3.0),
            ("absent", 1.0),
            ("mean_iou", 0.625),
            ("accuracy", 0.5),
            ("presence_accuracy", 2.0 / 3.0),
        ] {
            let case = format!("{} {key}", source[0]);
            assert_close(&[scores[key].as_f64().unwrap()], &[want], 1e-9, &case);
        }
    }
    assert_eq!(
        run(&["eval", "--reads", &reads, "--against", &reads])["against_boxes"]["count"],
        3
    );
    assert!(
        fs::read_to_string(scratch.path("page.html"))
            .unwrap()
            .contains("mean IoU 0.625")
    );
    assert_fails(
        &mut fulmen(&[
            "train",
            "--model",
            &model,
            "--data",
            &data,
            "--out",
            &scratch.path("out"),
        ]),
        &["left out 3 box questions"],
    );
    let pixels = scratch.write("pixels.jsonl", rows[2].replace("false", "[10, 20, 30, 40]"));
    assert_fails(
        &mut fulmen(&["eval", "--model", &model, "--data", &pixels]),
        &["fractions from 0 to 1"],
    );
}
