//! The fuzz target for the parsers of GGUF files, datasets and requests. Any input must give a
//! value or an error, and never a panic. `run.sh` builds and starts this program.
#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;

use fulmen_data::{Dataset, RowOptions};
use fulmen_decision::{Contract, Prompter, Request, Tokenizer};
use fulmen_formats::Matrix;
use fulmen_formats::gguf::Gguf;

const CONTEXT_TOKENS: usize = 2048;

/// The parser to fuzz: `gguf`, `rows`, `table` or `request`.
static PARSER: LazyLock<String> =
    LazyLock::new(|| std::env::var("PARSER").expect("run.sh sets it"));

/// The file that each input is written to, for the parsers that open a path.
static INPUT_PATH: LazyLock<PathBuf> =
    LazyLock::new(|| std::env::var_os("INPUT").expect("run.sh sets it").into());

static PROMPTER: LazyLock<Prompter> = LazyLock::new(|| {
    let tokenizer =
        Tokenizer::from_json(include_str!("../fixtures/qwen3_5/tokenizer.json")).unwrap();
    let mut contract = Contract::open(Contract::LIGHTNING_4B).unwrap();
    contract.keep_single_token_labels(&tokenizer);
    Prompter::new(contract, tokenizer, CONTEXT_TOKENS).unwrap()
});

/// Checks that every tensor of a GGUF file that opens can be dequantized.
fn fuzz_gguf() {
    let Ok(gguf) = Gguf::open(&INPUT_PATH) else {
        return;
    };
    for tensor in gguf.tensors.into_values() {
        Matrix::from(tensor).to_f32();
    }
}

/// Checks that every question of a dataset that opens has a target distribution that sums to one.
fn fuzz_dataset() {
    let options = RowOptions {
        skip_bad: true,
        keeps_boxes: true,
        ..Default::default()
    };
    let Ok(dataset) = Dataset::open(&INPUT_PATH, &options) else {
        return;
    };
    for row in &dataset.rows {
        assert_eq!(row.golds.len(), row.request.questions.len());
        for (gold, question) in row.golds.iter().zip(&row.request.questions) {
            let total: f64 = gold.distribution(question.options.len()).iter().sum();
            assert!((total - 1.0).abs() < 1e-6);
        }
    }
}

/// Returns the tokens of each of a request's prompts, or `None` if the request is refused.
fn prompt_tokens(request: &Request) -> Option<Vec<Vec<u32>>> {
    let prompts = PROMPTER.prompts(request).ok()?;
    Some(prompts.into_iter().map(|prompt| prompt.token_ids).collect())
}

/// Checks that a request gives the same prompts after it is serialized and parsed again.
fn fuzz_request(text: &str) {
    let Ok(request) = Request::parse(text) else {
        return;
    };
    if let (Some(tokens), Ok(body)) = (prompt_tokens(&request), request.to_body()) {
        let reparsed = Request::parse(&body).unwrap();
        assert_eq!(prompt_tokens(&reparsed), Some(tokens));
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if *PARSER == "request" {
        fuzz_request(&String::from_utf8_lossy(bytes));
        return;
    }
    std::fs::write(&*INPUT_PATH, bytes).unwrap();
    if *PARSER == "gguf" {
        fuzz_gguf();
    } else {
        fuzz_dataset();
    }
});
