//! Every way that an image reaches the server, and every refusal.

use super::*;

fn multipart(server: &Server, parts: &[(&str, &[u8])]) -> (u16, Value) {
    let part = |(name, bytes): &(&str, &[u8])| {
        [
            format!("--Edge\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n").as_bytes(),
            bytes,
            b"\r\n",
        ]
        .concat()
    };
    let body = zstd::encode_all(
        &[
            parts.iter().flat_map(part).collect(),
            b"--Edge--\r\n".to_vec(),
        ]
        .concat()[..],
        1,
    )
    .unwrap();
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

fn asset(name: &str) -> Value {
    json!({"type": "image", "format": "png", "data_base64": base64(name)})
}

#[test]
fn every_way_gives_the_same_read() {
    let server = Server::start(&["serve", "--model", &fixture("qwen3_5")]);
    let (want, wide, named) = (
        sightings("qwen3_5"),
        uri("wide.png"),
        json!({"photo": "[image 1]"}),
    );
    let in_state = [
        json!(wide),
        json!(base64("wide.png")),
        json!({"type": "image_url", "image_url": {"url": wide}}),
        json!({"type": "input_image", "image_url": wide}),
        json!({"type": "image", "image": wide}),
        json!({"type": "image", "source": {"type": "base64", "data": base64("wide.png")}}),
    ];
    let at_top = [
        json!({"images": [wide]}),
        json!({"image": wide, "images": []}),
        json!({"image_url": {"url": wide}}),
        json!({"image_urls": [wide]}),
        json!({"image_data": wide.replacen("AAAA", "AA\nAA", 1)}),
        json!({"image_base64": base64("wide.png")}),
    ];
    let bodies = in_state
        .map(|image| about(json!({"photo": image}), json!({})))
        .into_iter()
        .chain(at_top.map(|fields| about(named.clone(), fields)));
    for body in bodies.chain([about(
        json!({"photo": "photo"}),
        json!({"assets": {"photo": asset("wide.png")}}),
    )]) {
        assert_reads(&server.ask(&body), 0, &want["one/causal"], 1e-3, "inline");
    }
    let uploaded = about(
        json!({"photo": "<image:0>"}),
        json!({"assets": {"<image:0>": {"type": "image", "part": "asset-0"}}}),
    );
    for (body, name) in [(uploaded, "asset-0"), (about(named, json!({})), "image")] {
        let response = multipart(
            &server,
            &[
                ("request", body.to_string().as_bytes()),
                (name, &file("wide.png")),
            ],
        )
        .1;
        assert_reads(&response, 0, &want["one/causal"], 1e-3, name);
    }

    // Top-level images come first, then assets at their first use, longest reference first.
    let assets = json!({"IMG": asset("tall.png"), "IMG_A": asset("wide.png")});
    let response = server.ask(&about(
        json!(["IMG_A", "IMG"]),
        json!({"images": [uri("tall.png")], "assets": assets}),
    ));
    assert_reads(&response, 0, &want["three/causal"], 1e-3, "assets");
    let link = server.ask(&about(
        json!({"link": "https://example.invalid/a.png", "text": "<|image_pad|>"}),
        json!({"image": wide}),
    ));
    assert_eq!(link["usage"]["images"], 1);
}

#[test]
fn bad_images_get_their_status_and_cause() {
    let server = Server::start(&["serve", "--model", &fixture("gemma4"), SMALL[0], SMALL[1]]);
    let (wide, boxed) = (
        uri("wide.png"),
        json!({"q": {"type": "box", "instructions": "the block"}}),
    );
    let mut huge = file("animated.gif");
    huge[6..10].fill(0xff);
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
    let with_asset = |fields: Value| json!({"state": "IMG", "assets": {"IMG": with(&asset("wide.png"), fields)}});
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
            json!({"image": wide, "questions": boxed}),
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
    let request = about(json!("x"), json!({})).to_string();
    assert_eq!(
        multipart(
            &server,
            &[
                ("request", request.as_bytes()),
                ("asset-0", &file("wide.png"))
            ]
        )
        .0,
        400
    );
    assert_eq!(multipart(&server, &[("image", &file("wide.png"))]).0, 422);

    let qwen = fixture("qwen3_5");
    Server::start(&["serve", "--model", &qwen]).assert_refuses(
        &about(json!("x"), json!({"questions": boxed})),
        400,
        "needs an image",
    );
    let text_only = Server::start(&["serve", "--model", &qwen, "--text-only"]);
    text_only.assert_refuses(&about(json!(wide), json!({})), 422, "--text-only");
    text_only.assert_refuses(
        &about(json!("x"), json!({"questions": boxed})),
        422,
        "no images",
    );
}

#[test]
fn only_images_may_make_a_body_larger_than_text_may_be() {
    let server = Server::start(&["serve", "--model", &fixture("qwen3_5")]);
    let padded = |mebibytes: usize| [file("wide.png"), vec![0; mebibytes << 20]].concat();
    let image = Image::from_bytes(padded(13))
        .unwrap()
        .to_data_uri()
        .unwrap();
    assert_reads(
        &server.ask(&about(json!({"photo": image}), json!({}))),
        0,
        &sightings("qwen3_5")["one/causal"],
        1e-3,
        "large",
    );
    server.assert_refuses(
        &about(
            json!("x".repeat(17 << 20)),
            json!({"image": uri("wide.png")}),
        ),
        413,
        "16 MiB",
    );
    assert!(
        Image::from_bytes(padded(20))
            .unwrap_err()
            .contains("20 MiB")
    );
}
