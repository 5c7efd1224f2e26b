//! However prompts are divided, cached or paused, their logits are those of one plain pass.

use std::sync::atomic::{AtomicUsize, Ordering};

use fulmen_formats::Encoding;
use fulmen_kernels::{Isa, Ops};
use fulmen_models::{Architecture, Checkpoint, TextModel};

use super::*;
use crate::caller::CacheOwner;
use crate::engine::PASS_TOKENS;

const LABELS: [u32; 2] = [3, 9];

fn tiny_engine(architecture: Architecture) -> Engine {
    let checkpoint = Checkpoint::tiny(architecture, Encoding::F32);
    let model = TextModel::load(&checkpoint, &Ops::cpu(Isa::best()));
    Engine::new(model, Arc::default(), Vec::new())
}

/// The ids are below 251, and so within the tiny models' vocabulary. With the same seed, a
/// shorter result is a prefix of a longer one.
fn pseudo_random_tokens(seed: u32, length: u32) -> Vec<u32> {
    (0..length)
        .map(|i| (i * i + seed * 31 + i * seed) % 251)
        .collect()
}

fn prompt_of(tokens: &[u32]) -> Prompt {
    let mut prompt = Prompt::of_labels(LABELS.to_vec());
    prompt.token_ids = tokens.to_vec();
    prompt
}

/// Seven sequences that share a record of more than two passes, one that is unrelated, and one
/// that is only the start of the record.
fn branching_sequences() -> Vec<Vec<u32>> {
    let record = pseudo_random_tokens(1, 3100);
    let unrelated = pseudo_random_tokens(2, 1600);
    let endings = [
        pseudo_random_tokens(3, 900),
        pseudo_random_tokens(4, 900),
        vec![],
        vec![],
        vec![7],
        vec![7, 8],
        [vec![7], unrelated.clone()].concat(),
    ];
    let mut sequences: Vec<Vec<u32>> = endings
        .iter()
        .map(|ending| [&record[..], ending].concat())
        .collect();
    sequences.push(unrelated);
    sequences.push(pseudo_random_tokens(1, 30));
    sequences
}

#[test]
fn a_group_too_large_for_a_pass_goes_alone() {
    // The first two groups fill a pass exactly, and the fourth is larger than a pass. The
    // sequences are numbered from 2.
    let groups = [(1, PASS_TOKENS - 24), (1, 24), (2, 1), (1, 5000), (2, 1)]
        .map(|(sequences, tokens)| SequenceGroup { sequences, tokens });
    assert_eq!(
        pack_into_passes(&groups, 2, PASS_TOKENS),
        [2..4, 4..6, 6..7, 7..9]
    );
}

#[test]
fn reading_in_chunks_gives_the_logits_of_one_pass() {
    let sequences = branching_sequences();
    let sequences: Vec<&[u32]> = sequences.iter().map(Vec::as_slice).collect();
    let prompts: Vec<Prompt> = sequences.iter().copied().map(prompt_of).collect();
    let prompts: Vec<&Prompt> = prompts.iter().collect();
    for architecture in Architecture::ALL {
        let engine = tiny_engine(architecture);
        let chunked = engine
            .read(&prompts, AttentionMode::Causal)
            .unwrap()
            .concat();
        // There are 9 sequences with 2 labels each, which makes 18 logits.
        let whole = engine.run(&sequences, &[&LABELS[..]; 9]).unwrap();
        assert_eq!(chunked.len(), 18, "{architecture}");
        for (found, expected) in chunked.iter().zip(&whole) {
            assert!((found - expected).abs() < 1e-4, "{architecture}");
        }
    }
}

/// Reads `prompts` for `owner`, and returns their logits with the number of steps that it took.
fn read_counting(engine: &Engine, owner: CacheOwner, prompts: &[Prompt]) -> (Vec<f32>, usize) {
    let steps = AtomicUsize::new(0);
    let caller = Caller {
        owner,
        before_step: &|| {
            steps.fetch_add(1, Ordering::Relaxed);
            true
        },
    };
    let prompts: Vec<&Prompt> = prompts.iter().collect();
    let logits = engine.read_for(caller, &prompts, AttentionMode::Causal);
    (logits.unwrap().concat(), steps.into_inner())
}

fn prompt_about(record: &[u32], question: &[u32]) -> Prompt {
    let mut prompt = prompt_of(&[record, question].concat());
    prompt.record_end = record.len();
    prompt
}

#[test]
fn every_record_of_a_pass_is_cached_and_continues_rightly() {
    // The second record parts from the first one token before its end, and the third starts with
    // all of the first. The fourth has nothing in common with them.
    let first = pseudo_random_tokens(1, 100);
    let records = [
        first.clone(),
        [&first[..99], &[250]].concat(),
        [first.clone(), pseudo_random_tokens(2, 70)].concat(),
        [vec![249], pseudo_random_tokens(3, 200)].concat(),
    ];
    let ask = |question: &[u32]| {
        records
            .each_ref()
            .map(|record| prompt_about(record, question))
    };
    let owner = CacheOwner::default();
    for architecture in Architecture::ALL {
        let mut engine = tiny_engine(architecture);
        engine.cache_records(64 << 20);
        let (_, steps) = read_counting(&engine, owner, &[ask(&[5, 6]), ask(&[7])].concat());
        assert_eq!(steps, engine.model.layer_count(), "{architecture}");
        for record in &records {
            let cached_len = engine.record_cache.cached_len(owner, record);
            assert_eq!(cached_len, record.len(), "{architecture}");
        }

        for prompt in ask(&[11, 12, 13]) {
            let expected = engine.run(&[&prompt.token_ids], &[&LABELS]).unwrap();
            let (found, _) = read_counting(&engine, owner, &[prompt]);
            for (found, expected) in found.iter().zip(expected) {
                assert!((found - expected).abs() < 1e-4, "{architecture}");
            }
        }
    }
}

#[test]
fn a_pass_copies_a_long_prefix_only_as_often_as_the_cache_can_hold_it() {
    let owner = CacheOwner::default();
    let start = pseudo_random_tokens(1, 1000);
    let mut engine = tiny_engine(Architecture::Llama);
    let cache_start = |engine: &mut Engine, budget_bytes: usize| {
        engine.cache_records(budget_bytes);
        read_counting(engine, owner, &[prompt_about(&start, &[5])]);
        engine.record_cache_usage(owner).bytes
    };
    let start_bytes = cache_start(&mut engine, usize::MAX);
    cache_start(&mut engine, 5 * start_bytes / 2);

    let records = [1, 2, 3, 4].map(|token| [start.clone(), vec![token; 70]].concat());
    let prompts = records.each_ref().map(|record| prompt_about(record, &[5]));
    read_counting(&engine, owner, &prompts);
    // Had the last two been made, they would have evicted the first two.
    let cached = records.map(|record| engine.record_cache.cached_len(owner, &record));
    assert_eq!(cached, [1070, 1070, 0, 0]);
}

#[test]
fn a_cached_record_saves_passes_for_its_owner_alone() {
    let mut engine = tiny_engine(Architecture::ALL[0]);
    engine.cache_records(64 << 20);
    let prompts = [prompt_about(&pseudo_random_tokens(1, 3200), &[5])];
    let passes = |owner| {
        let (_, steps) = read_counting(&engine, CacheOwner(owner), &prompts);
        steps / engine.model.layer_count()
    };
    assert_eq!([0, 0, 1, 1].map(passes), [3, 1, 3, 1]);
}

#[test]
fn a_read_between_the_steps_of_another_changes_neither() {
    let long = prompt_of(&pseudo_random_tokens(1, 1700));
    let short = prompt_of(&pseudo_random_tokens(2, 20));
    for architecture in Architecture::ALL {
        let engine = tiny_engine(architecture);
        for mode in [AttentionMode::Causal, AttentionMode::Bidirectional] {
            let short_alone = engine.read(&[&short], mode).unwrap();
            let interrupting = Caller {
                before_step: &|| engine.read(&[&short], mode).unwrap() == short_alone,
                ..Caller::PATIENT
            };
            let interrupted = engine.read_for(interrupting, &[&long], mode).unwrap();
            assert_eq!(interrupted, engine.read(&[&long], mode).unwrap());
        }
    }
}

#[test]
fn a_cancelled_read_stops_before_its_next_layer() {
    let prompt = prompt_of(&branching_sequences()[0]);
    for architecture in Architecture::ALL {
        for mode in [AttentionMode::Causal, AttentionMode::Bidirectional] {
            let steps = AtomicUsize::new(0);
            let leaving = Caller {
                before_step: &|| steps.fetch_add(1, Ordering::Relaxed) == 0,
                ..Caller::PATIENT
            };
            let outcome = tiny_engine(architecture).read_for(leaving, &[&prompt], mode);
            assert!(matches!(outcome, Err(EngineError::Cancelled)));
            assert_eq!(steps.into_inner(), 2);
        }
    }
}
