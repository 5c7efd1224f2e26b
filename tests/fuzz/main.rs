//! Any input must give a value or an error, and never a panic. `run.sh` builds and starts this.
#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;

use fulmen_data::{Dataset, RowOptions};
use fulmen_decision::{Contract, Prompter, Request, Tokenizer};
use fulmen_formats::Matrix;
use fulmen_formats::gguf::Gguf;

static PARSER: LazyLock<String> =
    LazyLock::new(|| std::env::var("PARSER").expect("run.sh sets it"));
static FILE: LazyLock<PathBuf> =
    LazyLock::new(|| std::env::var_os("INPUT").expect("run.sh sets it").into());
static PROMPTER: LazyLock<Prompter> = LazyLock::new(|| {
    let tokenizer =
        Tokenizer::from_json(include_str!("../fixtures/qwen3_5/tokenizer.json")).unwrap();
    let mut contract = Contract::open(Contract::LIGHTNING_4B).unwrap();
    contract.keep_single_token_labels(&tokenizer);
    Prompter::new(contract, tokenizer, 2048).unwrap()
});

fn gguf() {
    for tensor in Gguf::open(&FILE)
        .into_iter()
        .flat_map(|gguf| gguf.tensors.into_values())
    {
        Matrix::from(tensor).to_f32();
    }
}

fn rows() {
    let options = RowOptions {
        skip_bad: true,
        keeps_boxes: true,
        ..Default::default()
    };
    for row in Dataset::open(&FILE, &options)
        .iter()
        .flat_map(|data| &data.rows)
    {
        assert_eq!(row.golds.len(), row.request.questions.len());
        for (gold, question) in row.golds.iter().zip(&row.request.questions) {
            assert!(
                (gold
                    .distribution(question.options.len())
                    .iter()
                    .sum::<f64>()
                    - 1.0)
                    .abs()
                    < 1e-6
            );
        }
    }
}

/// A request that is written out again asks the same.
fn request(text: &str) {
    let Ok(request) = Request::parse(text) else {
        return;
    };
    let tokens = |request: &Request| {
        PROMPTER
            .prompts(request)
            .ok()
            .map(|all| Vec::from_iter(all.into_iter().map(|prompt| prompt.token_ids)))
    };
    if let (Some(first), Ok(body)) = (tokens(&request), request.to_body()) {
        assert_eq!(tokens(&Request::parse(&body).unwrap()), Some(first));
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if *PARSER == "request" {
        return request(&String::from_utf8_lossy(bytes));
    }
    std::fs::write(&*FILE, bytes).unwrap();
    if *PARSER == "gguf" { gguf() } else { rows() }
});
