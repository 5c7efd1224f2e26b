//! `/v1/decisions`, which takes OpenAI's form of a request. Each request must be read like the
//! native request that the manual describes.

use fulmen_image::Image;

use super::*;

const DECISIONS: &str = "/v1/decisions";

/// One yes/no question about "x", with further fields.
fn deciding(fields: Value) -> Value {
    let question = json!({"type": "predicate", "instructions": "?"});
    let body = json!({"model": "qwen3_5", "input": "x", "questions": [question]});
    with(&body, fields)
}

fn user_parts(parts: Value) -> Value {
    json!({"input": [{"role": "user", "content": parts}]})
}

/// The data URL of a fixture image, with `padding` bytes after the end of its file.
fn image_url(name: &str, padding: usize) -> String {
    let mut bytes = std::fs::read(fixture(&format!("images/{name}"))).unwrap();
    bytes.resize(bytes.len() + padding, 0);
    Image::from_bytes(bytes).unwrap().to_data_uri().unwrap()
}

/// Asserts that the yes/no questions of `body` get exactly the answers of the `native` request.
#[track_caller]
fn assert_read_as(server: &Server, body: &impl ToString, native: &impl ToString) {
    let (status, response) = server.send(DECISIONS, Some(body.to_string().as_bytes()));
    assert_eq!(status, 200, "{response}");
    let want = server.ask(native);
    assert_eq!(
        response["usage"]["input_tokens"],
        want["usage"]["input_tokens"]
    );
    let answers = response["answers"].as_array().unwrap().iter();
    let found: Vec<&Value> = answers.map(|answer| &answer["probability"]).collect();
    let native_answers = want["answers"].as_object().unwrap().values();
    let wanted: Vec<&Value> = native_answers.map(|answer| &answer["noul"]).collect();
    assert_eq!(found, wanted);
}

/// The native form of [`deciding`], about the record `state`.
fn native_about(state: Value, fields: Value) -> Value {
    let questions = json!({"q": {"type": "noul", "instructions": "?"}});
    with(&json!({"state": state, "questions": questions}), fields)
}

/// A server whose answers do not depend on what it has read before.
fn serve_uncached() -> Server {
    serve("qwen3_5", &["--cache-mib", "0"])
}

#[test]
fn a_conversation_with_tools_is_the_record() {
    let wide = image_url("wide.png", 0);
    let breakpoint = json!({"mode": "explicit"});
    let body = deciding(json!({
        "input": [
            {"content": "Be fair.", "role": "system", "type": "message"},
            {"role": "developer", "content": [
                {"text": "Be quick.", "prompt_cache_breakpoint": breakpoint, "type": "input_text"},
            ]},
            {"role": "user", "content": "Where is it?"},
            {"role": "assistant", "content": "I will look.", "phase": "commentary"},
            {"name": "track", "arguments": "{}", "call_id": "a", "type": "function_call",
             "id": "unused", "namespace": "shop", "status": null},
            {"type": "function_call_output", "call_id": "a", "status": "incomplete", "output": [
                {"type": "input_image", "image_url": wide, "prompt_cache_breakpoint": breakpoint},
            ]},
            {"type": "custom_tool_call", "call_id": "b", "name": "sql", "input": "select 1"},
            {"type": "custom_tool_call_output", "call_id": "b", "output": "1"},
            {"role": "assistant", "content": [
                {"type": "output_text", "text": "Late."},
                {"type": "refusal", "refusal": "No refund."},
            ]},
        ],
        "prompt_cache_key": "k",
        "prompt_cache_options": {"mode": "explicit", "ttl": "30m"},
        "safety_identifier": "u",
    }));
    let messages = json!([
        {"role": "system", "content": [{"type": "input_text", "text": "Be fair."}]},
        {"role": "developer", "content": [{"text": "Be quick.", "type": "input_text"}]},
        {"role": "user", "content": [{"type": "input_text", "text": "Where is it?"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "I will look."}],
         "phase": "commentary"},
        {"type": "function_call", "call_id": "a", "namespace": "shop", "name": "track",
         "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a",
         "output": [{"type": "input_image", "image_index": 0}], "status": "incomplete"},
        {"type": "custom_tool_call", "call_id": "b", "name": "sql", "input": "select 1"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "1"},
        {"role": "assistant", "content": [
            {"type": "output_text", "text": "Late."},
            {"type": "refusal", "refusal": "No refund."},
        ]},
    ]);
    let native = native_about(json!({"messages": messages}), json!({"images": [wide]}));
    assert_read_as(&serve_uncached(), &body, &native);
}

#[test]
fn input_json_keeps_its_key_order_its_digits_and_its_links() {
    let server = serve_uncached();
    let numbers = r#"{"z": 123456789012345678901234567890, "a": [1.0, 1e400, null]}"#;
    let link = r#"{"type":"image","url":"https://example.invalid/a.png"}"#;
    let inline = json!({"photo": image_url("wide.png", 0)}).to_string();
    for (data, in_record) in [
        (numbers.to_owned(), numbers.to_owned()),
        (format!("[{link}]"), json!([link]).to_string()),
        (inline.clone(), inline),
    ] {
        let parts = json!([{"type": "input_json", "data": "DATA"}]);
        let state = json!({"messages": user_parts(parts.clone())["input"]});
        let body = deciding(user_parts(parts)).to_string();
        let native = native_about(state, json!({})).to_string();
        assert_read_as(
            &server,
            &body.replace("\"DATA\"", &data),
            &native.replace("\"DATA\"", &in_record),
        );
    }
}

#[test]
fn instructions_may_be_texts_images_and_json() {
    let wide = image_url("wide.png", 0);
    let tall = image_url("tall.png", 0);
    let text = |text: &str| json!({"type": "input_text", "text": text});
    let image = |url: &str| json!({"type": "input_image", "image_url": url});
    let rule = json!({"type": "input_json", "data": {"z": 1, "a": 2}});
    let cases = [
        (json!([text("Late?")]), json!("Late?")),
        (
            json!([text("Like this?"), image(&tall)]),
            json!("Like this?\n[image 2]"),
        ),
        (
            json!([image(&tall), image(&wide)]),
            json!("[image 2]\n[image 1]"),
        ),
        (json!([rule]), json!({"z": 1, "a": 2})),
        (
            json!([text("Apply:"), rule]),
            json!(["Apply:", {"z": 1, "a": 2}]),
        ),
    ];
    let mut questions = Vec::new();
    let mut native_questions = json!({});
    for (index, (parts, instructions)) in cases.into_iter().enumerate() {
        questions.push(json!({"type": "predicate", "instructions": parts}));
        native_questions[index.to_string()] = json!({"type": "noul", "instructions": instructions});
    }
    let body = with(
        &deciding(user_parts(json!([image(&wide)]))),
        json!({"questions": questions}),
    );
    let messages = user_parts(json!([{"type": "input_image", "image_index": 0}]))["input"].take();
    let native = json!({
        "state": {"messages": messages},
        "images": [wide, tall],
        "questions": native_questions,
    });
    assert_read_as(&serve_uncached(), &body, &native);
}

#[test]
fn a_top_level_temperature_is_applied_unless_kwargs_has_one() {
    let server = serve_uncached();
    for (fields, temperature) in [
        (json!({"temperature": 3}), 3),
        (json!({"temperature": 3, "kwargs": {"temperature": 2}}), 2),
        (json!({"temperature": 0}), 1),
    ] {
        let native = native_about(json!("x"), json!({"kwargs": {"temperature": temperature}}));
        assert_read_as(&server, &deciding(fields), &native);
    }
}

#[test]
fn only_real_images_may_make_a_body_larger_than_text_may_be() {
    let server = serve_uncached();
    // In base64, this file is larger than the 16 MiB that a body's text may have.
    let large = image_url("wide.png", 13 << 20);
    let image = json!({"type": "input_image", "image_url": large});
    let question = json!({"type": "predicate", "instructions": [image]});
    let twice = deciding(json!({"questions": [question, question]}));
    assert_eq!(
        server.send(DECISIONS, Some(twice.to_string().as_bytes())).0,
        200
    );

    let text = format!("data:{}", "x".repeat(17 << 20));
    let body = deciding(json!({"input": text}));
    assert_eq!(
        server.send(DECISIONS, Some(body.to_string().as_bytes())).0,
        413
    );
    server.assert_refuses(&asking(text, json!({})), 413, "16 MiB");
}

#[test]
fn what_cannot_be_read_is_refused_and_its_field_is_named() {
    let server = serve_uncached();
    let link = json!({"type": "input_image", "image_url": "https://example.invalid/a.png"});
    let part = |part: Value| user_parts(json!([{"type": "input_text", "text": "x"}, part]));
    let item = |item: Value| json!({"input": [item]});
    let question = |question: Value| json!({"questions": [question]});
    let choices = |choices: Value| {
        question(json!({"type": "choice", "instructions": "?", "choices": choices}))
    };
    let cases = [
        (
            part(link.clone()),
            "input[0].content[1].image_url",
            "not fetched",
        ),
        (
            item(json!({"type": "function_call_output", "call_id": "a", "output": [link]})),
            "input[0].output[0].image_url",
            "not fetched",
        ),
        (
            question(json!({"type": "predicate", "instructions": [link]})),
            "questions[0].instructions[0].image_url",
            "not fetched",
        ),
        (
            part(json!({"type": "input_image", "file_id": "f"})),
            "input[0].content[1]",
            "file_id",
        ),
        (
            part(json!({"type": "input_file"})),
            "input[0].content[1].type",
            "input_file",
        ),
        (
            part(json!({"type": "input_audio"})),
            "input[0].content[1].type",
            "input_audio",
        ),
        (
            part(json!(["input_text", "x"])),
            "input[0].content[1]",
            "object",
        ),
        (
            item(json!({"type": "reasoning"})),
            "input[0].type",
            "reasoning",
        ),
        (
            item(json!({"role": "tool", "content": "x"})),
            "input[0].role",
            "tool",
        ),
        (
            item(json!({"role": "user", "content": 1})),
            "input[0].content",
            "a list of parts",
        ),
        (json!({"input": []}), "input", "at least one message"),
        (json!({"input": {}}), "input", "send a string"),
        (json!({"debug": true}), "debug", "unknown field"),
        (json!({"model": "other"}), "model", "is not served"),
        (json!({"questions": []}), "questions", "from 1 to 400"),
        (
            choices(json!([{"value": "a"}])),
            "questions[0]",
            "a choice needs at least two options",
        ),
        (
            choices(json!([{"value": "a"}, {"value": "a"}])),
            "questions[0]",
            "same value",
        ),
        (
            choices(json!([{"value": "a"}, {"value": 1}])),
            "questions[0]",
            "a string or a boolean",
        ),
    ];
    let refusal = |fields: Value| {
        let body = deciding(fields).to_string();
        let (status, mut response) = server.send(DECISIONS, Some(body.as_bytes()));
        (status, response["error"].take())
    };
    for (fields, param, cause) in cases {
        let (status, error) = refusal(fields);
        assert_eq!(status, 400, "{param}: {error}");
        assert_eq!(error["param"], param, "{error}");
        assert!(
            error["message"].as_str().unwrap().contains(cause),
            "{error}"
        );
    }

    // These errors are the same as on the native route.
    let broken = json!({"type": "input_image", "image_url": "data:image/png;base64,AAAA"});
    let deep: Value = (0..64).fold(json!(0), |inner, _| json!([inner]));
    for (fields, want, cause) in [
        (part(broken), 422, "image 1: it is not"),
        (
            part(json!({"type": "input_json", "data": deep})),
            422,
            "nested deeper",
        ),
        (
            json!({"attention_mode": "up"}),
            400,
            "use causal or bidirectional",
        ),
        (json!({"temperature": "hot"}), 400, "use a number"),
    ] {
        let (status, error) = refusal(fields);
        assert_eq!(status, want, "{error}");
        assert!(
            error["message"].as_str().unwrap().contains(cause),
            "{error}"
        );
    }
}
