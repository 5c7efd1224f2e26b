//! The published test vectors of H2O-Lightning's prompts, with the real tokenizers. A test vector
//! is an input with its known result, and they are numbered V1 to V6.
//!
//! The vectors of the answers' arithmetic need no tokenizer, and are in `fulmen-decision`'s tests.

use std::process::Command;

use fulmen_decision::{AttentionMode, Contract, Prompter, Request, Tokenizer, Usage};
use fulmen_formats::sha256;
use serde_json::{Value, json};

use crate::support::*;

/// A file of the reference folder, which holds H2O's model cards and the real tokenizers.
fn reference_file(name: &str) -> String {
    let path = format!(
        "{}/{name}",
        std::env::var("FULMEN_REFERENCE").expect("FULMEN_REFERENCE names the folder")
    );
    // With these flags, xz also passes on a file that is not compressed.
    let output = Command::new("xz").args(["-dcf", &path]).output().unwrap();
    assert!(output.status.success(), "cannot read {path}");
    String::from_utf8(output.stdout).unwrap()
}

fn real_prompter(contract: &str, tokenizer: &str) -> Prompter {
    let tokenizer = Tokenizer::from_json(&reference_file(&format!(
        "data/tokenizers/{tokenizer}.tokenizer.json.xz"
    )));
    Prompter::new(
        Contract::open(contract).unwrap(),
        tokenizer.unwrap(),
        40_960,
    )
    .unwrap()
}

/// The example request of a model card whose record contains `words`.
fn card_request(card: &str, words: &str) -> Request {
    let card = reference_file(&format!("cards/{card}.txt"));
    let state = card[..card.find(words).unwrap()]
        .rfind("\"state\"")
        .unwrap();
    let text = &card[card[..state].rfind('{').unwrap()..];
    let request: Value = serde_json::Deserializer::from_str(text)
        .into_iter()
        .next()
        .unwrap()
        .unwrap();
    Request::parse(&request.to_string()).unwrap()
}

/// Parses token ids that are separated by whitespace.
fn ids(text: &str) -> Vec<u32> {
    text.split_whitespace()
        .map(|id| id.parse().unwrap())
        .collect()
}

#[test]
#[ignore = "needs the real tokenizer and model cards, in the folder that FULMEN_REFERENCE names"]
fn the_4bs_prompts_tokens_and_counts_are_the_published_ones() {
    let prompter = real_prompter(Contract::LIGHTNING_4B, "qwen3_5");
    // Each prompt's length in bytes, the start of its SHA-256, and its length in tokens.
    let v1 = [
        (487, "f3755c478b1e990c", 108),
        (430, "96a5cb0bfee7a25b", 99),
        (435, "0b29a78345bd88e4", 114),
    ];
    let v2 = [
        (604, "dfcca43d9f9d753d", 153),
        (572, "6e36d69111675d90", 140),
        (543, "1a68d35356de0f0b", 144),
    ];
    for (request, expected, one_way_tokens, two_way_tokens) in [
        (
            card_request("h2o-lightning-4b-gguf", "order 1182"),
            v1,
            193,
            321,
        ),
        (
            card_request("h2o-lightning-31b", "Ticket 4471"),
            v2,
            231,
            437,
        ),
    ] {
        let prompts = prompter.prompts(&request).unwrap();
        for (prompt, want) in prompts.iter().zip(expected) {
            let (bytes, hash_prefix, tokens) = want;
            assert_eq!(prompt.text.len(), bytes);
            assert_eq!(&sha256(&prompt.text)[..16], hash_prefix);
            assert_eq!(prompt.token_ids.len(), tokens);
        }
        let counts = [AttentionMode::Causal, AttentionMode::Bidirectional].map(|mode| {
            Usage::processed(
                mode,
                prompts.iter().map(|prompt| prompt.token_ids.as_slice()),
            )
        });
        assert_eq!(counts, [one_way_tokens, two_way_tokens]);
    }

    let prompt = |question: Value| {
        let request =
            json!({"state": "I was charged twice this month.", "questions": {"q": question}});
        prompter
            .prompts(&Request::parse(&request.to_string()).unwrap())
            .unwrap()
            .remove(0)
    };
    // The token ids of a whole prompt with one yes/no question.
    let v3 =
        "248045 8678 198 2523 513 264 5307 4560 13 1394 1301 264 3150 321 4087 799 3296 883 424
        539 18207 6681 799 2904 13 17308 440 264 3074 6321 13 248046 198 248045 846 198 8286 25 353
        557 11102 10598 411 2182 13 198 7593 25 21134 279 3296 3559 13 198 2782 25 198 32 8 804 25
        279 4952 9687 198 33 8 867 25 424 1503 524 248046 198 248045 74455 198 248068 271 248069 271
        15666 25";
    assert_eq!(prompt(json!({"type": "noul"})).token_ids, ids(v3));

    let labels = prompt(json!({"type": "score", "criteria": vec![0; 255]})).label_ids;
    // The label tokens of a sample of the 255 options.
    let v5 = [0, 1, 2, 3, 4, 25, 26, 51, 52, 74, 75, 254].map(|option| labels[option]);
    assert_eq!(
        v5[..],
        ids("357 417 351 414 458 1799 264 1110 18470 162391 303 24792")
    );

    // The tokenizer that is rebuilt from a GGUF file's vocabulary must give the same tokens.
    let from_gguf =
        Tokenizer::from_vocabulary(&prompter.tokenizer().to_vocabulary(248_320).unwrap()).unwrap();
    for tokenizer in [prompter.tokenizer(), &from_gguf] {
        let v6 = tokenizer
            .encode("<|vision_start|><|image_pad|><|vision_end|>\nकुल और Cafe\u{301}\nAnswer:")
            .unwrap();
        assert_eq!(
            v6,
            ids("248053 248056 248054 198 62516 70184 88646 170729 63457 198 15666 25")
        );
    }
}

#[test]
#[ignore = "needs the real tokenizer, in the folder that FULMEN_REFERENCE names"]
fn the_31bs_labels_are_all_tokens_of_gemma_4() {
    let prompter = real_prompter(Contract::LIGHTNING_31B, "gemma4");
    let prompt = prompter
        .prompts(&Request::parse(&request_with(r#""debug": false"#)).unwrap())
        .unwrap()
        .remove(0);
    assert_eq!(prompter.contract().labels.len(), 255);
    // The two tokens for the first option's letter.
    assert_eq!(prompt.label_ids[..2], [236_776, 303]);
    // The beginning-of-text token, and the token that starts a turn.
    assert_eq!(prompt.token_ids[..2], [2, 105]);
    let from_gguf =
        Tokenizer::from_vocabulary(&prompter.tokenizer().to_vocabulary(262_144).unwrap()).unwrap();
    assert_eq!(from_gguf.encode(&prompt.text).unwrap(), prompt.token_ids);
}
