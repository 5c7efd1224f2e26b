//! Labelled rows with images: learning, calibrating, releasing and scoring.

use image::RgbImage;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::*;

const COLOURS: [&str; 3] = ["red", "green", "blue"];

/// Pictures of a coloured square on the left or the right, beside their rows. The text gives nothing away.
fn pictures(scratch: &Scratch, name: &str, count: usize, seed: u64) -> String {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let row = |at: usize| {
        let (colour, is_left, shade) = (
            random.random_range(0..3),
            random.random_bool(0.5),
            random.random_range(170..=255),
        );
        let (left, top) = (
            random.random_range(0..12) + if is_left { 0 } else { 52 },
            random.random_range(0..16),
        );
        let pixel = |x: u32, y: u32| {
            let is_square = (left..left + 32).contains(&x) && (top..top + 32).contains(&y);
            [0, 1, 2]
                .map(|channel| {
                    random
                        .random_range(0..20)
                        .max(if is_square && channel == colour {
                            shade
                        } else {
                            0
                        })
                })
                .into()
        };
        let path = format!("pictures/{name}-{at}.png");
        RgbImage::from_fn(96, 48, pixel)
            .save(scratch.write(&path, ""))
            .unwrap();
        let questions = json!({"colour": {"instructions": "Colour?", "criteria": {"red": "", "green": "", "blue": ""}}, "left": {"type": "noul", "instructions": "Left?"}});
        format!(
            "{}\n",
            json!({"state": "", "image": path, "questions": questions, "labels": {"colour": COLOURS[colour], "left": is_left}})
        )
    };
    scratch.write(
        &format!("{name}.jsonl"),
        String::from_iter((0..count).map(row)),
    )
}

#[test]
fn a_tiny_model_learns_colour_and_side_and_keeps_them_in_a_release() {
    let scratch = Scratch::new();
    let ([train, test], adapter) = (
        [("train", 320, 0), ("test", 60, 1)]
            .map(|(name, count, seed)| pictures(&scratch, name, count, seed)),
        scratch.path("adapter"),
    );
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
fn rows_are_split_read_and_calibrated_with_their_images() {
    let scratch = Scratch::new();
    let (data, model, parts) = (
        pictures(&scratch, "all", 40, 2),
        fixture("qwen3_5"),
        scratch.path("parts"),
    );
    let split = run(&[
        "split", "--data", &data, "--out", &parts, "--shares", "a=3,b=1",
    ]);
    assert_eq!(split["parts"][0]["groups"], 30);
    let (part, [own, served]) = (
        format!("{parts}/a.jsonl"),
        ["own", "served"].map(|name| scratch.path(name)),
    );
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
    let [own_reads, served_reads] =
        [&own, &served].map(|path| fulmen_data::Reads::open(path.as_ref()).unwrap().reads);
    assert!(own_reads.len() == 60 && own_reads.iter().all(|read| read.image));
    own_reads
        .iter()
        .zip(&served_reads)
        .for_each(|(own, served)| assert_close(&own.logits, &served.logits, 1e-4, &own.id));

    let table = scratch.write("table.csv", "image,left\npictures/all-0.png,yes\n");
    let from_table = |keys: &str| {
        let questions = scratch.write(
            "questions.yaml",
            format!("{keys}questions: {{left: {{type: noul}}}}"),
        );
        let notices = result_of(
            &mut fulmen(&[
                "read",
                "--model",
                &model,
                "--data",
                &table,
                "--questions",
                &questions,
                "--out",
                &own,
            ]),
            "",
        )
        .1;
        (
            fulmen_data::Reads::open(own.as_ref()).unwrap().reads[0].image,
            notices.contains("is not read as an image"),
        )
    };
    assert_eq!(
        [from_table("images: image\n"), from_table("")],
        [(true, false), (false, true)]
    );

    let row = |image: &str| json!({"state": "", "images": [image], "questions": {"q": {"type": "noul"}}, "labels": {"q": true}});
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
    assert_fails(
        &mut fulmen(&["eval", "--model", &fixture("llama"), "--data", &part]),
        &["no vision tower"],
    );
}

#[test]
fn the_image_temperature_is_fitted_on_rows_and_then_served() {
    let (scratch, model, body) = (
        Scratch::new(),
        fixture("qwen3_5"),
        about(json!(uri("wide.png")), json!({})),
    );
    // The same pixels in 20 different files.
    let files = (0..20).map(|at| (format!("{at}.png"), [file("wide.png"), vec![at]].concat()));
    // Soft labels at temperature 2.5 of the model's own logits are fitted best by just that.
    let logits = &answer(&model, &[], &body)["debug"]["colour"][0]["logits"];
    let rows = files.map(|(name, bytes)| { scratch.write(&name, bytes);
let row = json!({"state": {"type": "image", "image": name}, "questions": {"q": body["questions"]["colour"]}, "targets": {"q": softmax(logits, 3, 2.5)}}); format!("{row}\n") });
    let (data, out) = (
        scratch.write("rows.jsonl", String::from_iter(rows)),
        scratch.path("calibration.json"),
    );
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
    let [left, top, right, bottom] = numbers(&sightings("qwen3_5")["box"]["edges"])[..] else {
        unreachable!()
    };
    let labels = [
        json!([left, top, right, bottom]),
        json!({"left": left, "top": top, "right": right, "bottom": top + (bottom - top) / 4.0}),
        json!(false),
    ];
    let rows = labels.map(|label| {
        let question = json!({"type": "box", "instructions": "the block in `photo`"});
        json!({"state": {"photo": {"type": "image", "image": "tall.png"}}, "questions": {"q": question}, "labels": {"q": label}}).to_string()
    });
    let (data, reads, model) = (
        scratch.write("rows.jsonl", rows.join("\n")),
        scratch.path("reads"),
        fixture("qwen3_5"),
    );
    let server = Server::start(&["serve", "--model", &model]);
    run(&["read", "--model", &model, "--data", &data, "--out", &reads]);
    for source in [
        &["--reads", &reads, "--report", &scratch.path("page.html")][..],
        &["--endpoint", &server.url, "--data", &data],
    ] {
        let scores = &run(&[&["eval"], source].concat())["boxes"];
        let got = json!([
            scores["count"],
            scores["absent"],
            scores["mean_iou"],
            scores["accuracy"],
            scores["presence_accuracy"]
        ]);
        assert_close(
            &numbers(&got),
            &[3.0, 1.0, 0.625, 0.5, 2.0 / 3.0],
            1e-9,
            source[0],
        );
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
