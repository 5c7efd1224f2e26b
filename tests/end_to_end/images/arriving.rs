//! Every way that an image reaches the server, and every refusal.

use super::*;

/// Posts named parts as a zstd-compressed multipart body, and returns the status and the JSON body.
fn multipart(server: &Server, parts: &[(&str, &[u8])]) -> (u16, Value) {
    let mut form = Vec::new();
    for (name, bytes) in parts {
        let header = format!("--Edge\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n");
        form.extend_from_slice(header.as_bytes());
        form.extend_from_slice(bytes);
        form.extend_from_slice(b"\r\n");
    }
    form.extend_from_slice(b"--Edge--\r\n");
    let body = zstd::encode_all(form.as_slice(), 1).unwrap();
    let headers = [
        ("content-type", "multipart/form-data; boundary=Edge"),
        ("content-encoding", "zstd"),
    ];
    let response = server.call("/v1/systemone", &headers, Some(&body));
    (
        response.status().as_u16(),
        serde_json::from_str(response.body()).unwrap(),
    )
}

/// A fixture image as an entry of a request's `assets`. A record refers to such an image by the
/// entry's key.
fn asset(name: &str) -> Value {
    json!({"type": "image", "format": "png", "data_base64": base64(name)})
}

fn serve_qwen() -> Server {
    Server::start(&["serve", "--model", &fixture("qwen3_5")])
}

/// Asserts that a response has the reads that transformers computed for the one image `wide.png`.
#[track_caller]
fn assert_reads_wide_image(response: &Value, case: &str) {
    assert_reads(
        response,
        0,
        &image_reference("qwen3_5")["one/causal"],
        1e-3,
        case,
    );
}

#[test]
fn an_image_inside_the_record_is_read_in_every_form() {
    let server = serve_qwen();
    let wide = uri("wide.png");
    let in_state = [
        json!(wide),
        json!(base64("wide.png")),
        json!({"type": "image_url", "image_url": {"url": wide}}),
        json!({"type": "input_image", "image_url": wide}),
        json!({"type": "image", "image": wide}),
        json!({"type": "image", "source": {"type": "base64", "data": base64("wide.png")}}),
    ];
    for image in in_state {
        let response = server.ask(&about(json!({"photo": image}), json!({})));
        assert_reads_wide_image(&response, "in the record");
    }
}

#[test]
fn an_image_beside_the_record_is_read_from_every_field() {
    let server = serve_qwen();
    let wide = uri("wide.png");
    let at_top = [
        json!({"images": [wide]}),
        json!({"files": [wide], "videos": []}),
        json!({"image": wide, "images": []}),
        json!({"image_url": {"url": wide}}),
        json!({"image_urls": [wide]}),
        // Some tools wrap base64 in lines. The PNG header's zero bytes are `AAAA` in base64.
        json!({"image_data": wide.replacen("AAAA", "AA\nAA", 1)}),
        json!({"image_base64": base64("wide.png")}),
    ];
    for fields in at_top {
        let response = server.ask(&about(json!({"photo": "[image 1]"}), fields));
        assert_reads_wide_image(&response, "beside the record");
    }
}

#[test]
fn llama_servers_files_come_before_images_and_its_videos_and_sounds_are_refused() {
    let server = serve_qwen();
    let [wide, tall] = ["wide.png", "tall.png"].map(uri);
    let logits_with = |fields: Value| logits(&server.ask(&about(json!(""), fields)));
    assert_eq!(
        logits_with(json!({"images": [tall], "files": [wide]})),
        logits_with(json!({"images": [wide, tall]}))
    );
    for (fields, cause) in [
        (json!({"videos": ["data:video/mp4;base64,AAAA"]}), "videos"),
        (json!({"files": ["data:audio/wav;base64,AAAA"]}), "image 1"),
    ] {
        server.assert_refuses(&about(json!(""), fields), 422, cause);
    }
}

#[test]
fn an_asset_is_read_where_the_record_refers_to_it() {
    let fields = json!({"assets": {"photo": asset("wide.png")}});
    let response = serve_qwen().ask(&about(json!({"photo": "photo"}), fields));
    assert_reads_wide_image(&response, "asset");
}

#[test]
fn a_reference_inside_a_word_stays_text() {
    let fields = json!({"assets": {"photo": asset("wide.png")}});
    let state = json!("a telephoto photo, photo2, 看photo的");
    let response = serve_qwen().ask(&about(state, fields));
    let reads = response["debug"].to_string();
    let record = "a telephoto [image 1], photo2, 看[image 1]的";
    assert!(reads.contains(record), "{reads}");
}

#[test]
fn an_image_is_read_from_a_multipart_upload() {
    let server = serve_qwen();
    let numbered = about(json!({"photo": "[image 1]"}), json!({}));
    let uploaded = about(
        json!({"photo": "<image:0>"}),
        json!({"assets": {"<image:0>": {"type": "image", "part": "asset-0"}}}),
    );
    for (body, name) in [(uploaded, "asset-0"), (numbered, "image")] {
        let request = body.to_string();
        let (_, response) = multipart(
            &server,
            &[("request", request.as_bytes()), (name, &file("wide.png"))],
        );
        assert_reads_wide_image(&response, name);
    }
}

#[test]
fn top_level_images_come_before_assets_which_follow_their_first_use() {
    let server = serve_qwen();
    let want = image_reference("qwen3_5");
    // One key is a prefix of the other, and the longer key must match first.
    let assets = json!({"IMG": asset("tall.png"), "IMG_A": asset("wide.png")});
    let response = server.ask(&about(
        json!(["IMG_A", "IMG"]),
        json!({"images": [uri("tall.png")], "assets": assets}),
    ));
    assert_reads(&response, 0, &want["three/causal"], 1e-3, "assets");
}

#[test]
fn a_link_or_an_image_token_in_the_record_is_not_an_image() {
    let wide = uri("wide.png");
    let link = serve_qwen().ask(&about(
        json!({"link": "https://example.invalid/a.png", "text": "<|image_pad|>"}),
        json!({"image": wide}),
    ));
    assert_eq!(link["usage"]["images"], 1);
}

#[test]
fn bad_images_get_their_status_and_cause() {
    let server = Server::start(&[
        "serve",
        "--model",
        &fixture("gemma4"),
        SMALL_IMAGES[0],
        SMALL_IMAGES[1],
    ]);
    let wide = uri("wide.png");
    let box_questions = json!({"q": {"type": "box", "instructions": "the block"}});
    // These four bytes of a GIF's header are its width and height.
    let mut huge = file("animated.gif");
    huge[6..10].fill(0xff);
    // An image whose height is over the limit for one side, though it has few pixels.
    let mut thin = std::io::Cursor::new(Vec::new());
    image::GrayImage::new(1, 70_000)
        .write_to(&mut thin, image::ImageFormat::Png)
        .unwrap();
    let inline = |bytes: &[u8]| {
        format!(
            "data:image/png;base64,{}",
            ::base64::Engine::encode(&::base64::prelude::BASE64_STANDARD, bytes)
        )
    };
    let with_asset = |fields: Value| {
        json!({
            "state": "IMG",
            "assets": {"IMG": with(&asset("wide.png"), fields)},
        })
    };
    for (fields, status, cause) in [
        (
            json!({"images": vec![&wide; 5]}),
            422,
            "5 images, and this model takes at most 4",
        ),
        (json!({"images": vec![&wide; 17]}), 422, "over 16 images"),
        (
            json!({"images": [wide, inline(&file("wide.png")[..4000])]}),
            422,
            "image 2: it is cut off",
        ),
        (
            json!({"image": inline(&file("baseline.jpg")[..700])}),
            422,
            "cut off",
        ),
        (
            json!({"image": inline(&huge)}),
            422,
            "65535 by 65535 pixels",
        ),
        (
            json!({"image": inline(b"%PDF-1.7")}),
            422,
            "not a PNG, JPEG, WebP or GIF",
        ),
        (
            json!({"image": "http://example.invalid/a.png"}),
            422,
            "not fetched",
        ),
        (
            json!({"state": {"type": "image_url", "image_url": "file:///a.png"}}),
            422,
            "not fetched",
        ),
        (
            json!({"image": fixture("images/wide.png")}),
            422,
            "not the base64",
        ),
        (
            json!({"image": inline(thin.get_ref())}),
            422,
            "65535 on a side",
        ),
        (
            json!({"questions": {"q": {"type": "noul", "instructions": [wide]}}}),
            422,
            "it holds an image",
        ),
        (json!({"image": 7}), 422, "no content"),
        (
            json!({"assets": {"IMG": asset("wide.png")}}),
            400,
            "unsupported_assets: \"IMG\": it is never referenced",
        ),
        (
            with_asset(json!({"format": "jpg"})),
            400,
            "not in the format",
        ),
        (
            with_asset(json!({"data_base64": null, "path": "wide.png"})),
            400,
            "data_base64",
        ),
        (
            with_asset(json!({"data_base64": null, "part": "asset-0"})),
            400,
            "its part is not in the body",
        ),
        (
            json!({"assets": {"": asset("wide.png")}}),
            400,
            "a reference must have",
        ),
        (
            json!({"image": wide, "questions": box_questions}),
            400,
            "--boxes on",
        ),
        (json!({"image": wide, "reasoning": true}), 400, "text only"),
        (
            json!({"kwargs": {"reasoning": {"max_tokens": 257}}}),
            400,
            "from 1 to 256",
        ),
    ] {
        server.assert_refuses(&about(json!("x"), fields), status, cause);
    }
}

#[test]
fn a_multipart_body_with_a_stray_or_missing_part_is_refused() {
    let server = Server::start(&[
        "serve",
        "--model",
        &fixture("gemma4"),
        SMALL_IMAGES[0],
        SMALL_IMAGES[1],
    ]);
    let request = about(json!("x"), json!({})).to_string();
    let image = file("wide.png");
    // A part whose name starts with `asset-` must be claimed by an entry of `assets`.
    let (status, _) = multipart(
        &server,
        &[("request", request.as_bytes()), ("asset-0", &image)],
    );
    assert_eq!(status, 400);
    // This body lacks the part named `request`.
    let (status, _) = multipart(&server, &[("image", &image)]);
    assert_eq!(status, 422);
}

#[test]
fn a_box_question_needs_an_image() {
    let box_questions = json!({"q": {"type": "box", "instructions": "the block"}});
    let qwen = serve_qwen();
    qwen.assert_refuses(
        &about(json!("x"), json!({"questions": box_questions})),
        400,
        "needs an image",
    );
}

#[test]
fn a_text_only_server_refuses_images_and_box_questions() {
    let qwen = fixture("qwen3_5");
    let wide = uri("wide.png");
    let box_questions = json!({"q": {"type": "box", "instructions": "the block"}});
    let text_only = Server::start(&["serve", "--model", &qwen, "--text-only"]);
    text_only.assert_refuses(&about(json!(wide), json!({})), 422, "--text-only");
    text_only.assert_refuses(
        &about(json!("x"), json!({"questions": box_questions})),
        422,
        "no images",
    );
}

#[test]
fn only_images_may_make_a_body_larger_than_text_may_be() {
    let server = serve_qwen();
    // In base64, this file is larger than the 16 MiB that a body's text may have.
    let padded = [file("wide.png"), vec![0; 13 << 20]].concat();
    let image = Image::from_bytes(padded).unwrap().to_data_uri().unwrap();
    let response = server.ask(&about(json!({"photo": image}), json!({})));
    assert_reads_wide_image(&response, "large");
    server.assert_refuses(
        &about(
            json!("x".repeat(17 << 20)),
            json!({"image": uri("wide.png")}),
        ),
        413,
        "16 MiB",
    );
}
