//! Seeded requests whose records never repeat.

use anyhow::{Result, anyhow};
use fulmen_decision::{AttentionMode, Tokenizer};
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Map, Value, json};

const SAMPLE: &str = crate::commands::init::SAMPLES[1].1;
const LONG_RECORD_TOKENS: usize = 4000;
const CLIENTS: usize = 8;

#[derive(Clone, Copy, Eq, PartialEq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    OneQuestion,
    SixQuestions,
    /// 4,000 tokens, or half of the context, and two questions
    LongRecord,
    /// Two more questions about a long record that was just read
    KnownRecord,
    /// Eight callers at once, with one question each
    ManyClients,
}

/// One round of a workload.
pub struct Round {
    /// Sent first, and not timed.
    pub earlier: Option<String>,
    /// Sent at once.
    pub bodies: Vec<String>,
}

pub struct Source<'a> {
    random: Xoshiro256PlusPlus,
    messages: Vec<String>,
    questions: Map<String, Value>,
    tokenizer: &'a Tokenizer,
    usual_tokens: usize,
    long_tokens: usize,
}

impl<'a> Source<'a> {
    pub fn new(seed: u64, tokenizer: &'a Tokenizer, usual_tokens: usize, context: usize) -> Self {
        let rows = Vec::from_iter(
            SAMPLE
                .lines()
                .filter_map(|line| serde_json::from_str::<Value>(line).ok()),
        );
        let more = json!({
            "contact": {"type": "noul", "instructions": "Has the customer written before?"},
            "channel": {"type": "choice", "instructions": "How should we reply?", "criteria": {"email": null, "phone": null, "chat": null}},
            "urgency": {"type": "score", "instructions": "How urgent is this?", "criteria": ["low", "medium", "high"]},
        });
        Self {
            random: Xoshiro256PlusPlus::seed_from_u64(seed),
            messages: rows
                .iter()
                .filter_map(|row| row["state"].as_str())
                .map(String::from)
                .collect(),
            questions: [&rows[0]["questions"], &more]
                .into_iter()
                .filter_map(Value::as_object)
                .flat_map(Map::clone)
                .collect(),
            long_tokens: LONG_RECORD_TOKENS.min(context / 2),
            tokenizer,
            usual_tokens,
        }
    }

    /// Sample messages in a random order, after a ticket's number that no other record starts with.
    fn record(&mut self, tokens: usize) -> Result<String> {
        let mut text = format!("{}:", self.random.random::<u32>());
        while text.len() < 8 * tokens {
            text.extend([
                " ",
                self.messages
                    .choose(&mut self.random)
                    .expect("the sample has rows"),
            ]);
        }
        let ends = self
            .tokenizer
            .token_ends(&text)
            .map_err(|reason| anyhow!(reason))?;
        text.truncate(
            text.floor_char_boundary(
                ends.get(tokens.saturating_sub(1))
                    .copied()
                    .unwrap_or(text.len()),
            ),
        );
        Ok(text)
    }

    pub fn round(&mut self, workload: Workload, mode: AttentionMode) -> Result<Round> {
        let (tokens, callers, asked) = match workload {
            Workload::OneQuestion => (self.usual_tokens, 1, 0..1),
            Workload::SixQuestions => (self.usual_tokens, 1, 0..6),
            Workload::LongRecord | Workload::KnownRecord => (self.long_tokens, 1, 0..2),
            Workload::ManyClients => (self.usual_tokens, CLIENTS, 0..1),
        };
        let records = (0..callers)
            .map(|_| self.record(tokens))
            .collect::<Result<Vec<_>>>()?;
        let body = |record: &String, asked: std::ops::Range<usize>| {
            let questions = Map::from_iter(
                self.questions
                    .clone()
                    .into_iter()
                    .take(asked.end)
                    .skip(asked.start),
            );
            json!({"model": "jev-latest", "state": record, "questions": questions, "attention_mode": mode})
                .to_string()
        };
        Ok(Round {
            earlier: (workload == Workload::KnownRecord).then(|| body(&records[0], 2..4)),
            bodies: records
                .iter()
                .map(|record| body(record, asked.clone()))
                .collect(),
        })
    }
}
