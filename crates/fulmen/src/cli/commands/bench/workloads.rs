//! Generates the benchmark's requests from a seed. No record (the text that a request asks about)
//! is repeated, so a server's cache only helps where a workload intends it to.

use std::ops::Range;

use anyhow::Result;
use fulmen_decision::{AttentionMode, Tokenizer};
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Map, Value, json};

use crate::cli::commands::init::SAMPLE_CALIBRATION_ROWS;

const LONG_RECORD_TOKENS: usize = 4000;
const CONCURRENT_CLIENTS: usize = 8;
/// More bytes than a token has on average, so that a generated text has enough tokens to cut from.
const BYTES_PER_TOKEN_BOUND: usize = 8;

/// A pattern of requests that can be timed.
#[derive(Clone, Copy, Eq, PartialEq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    /// One question about a record
    OneQuestion,
    /// Six questions about a record, in one request
    SixQuestions,
    /// Two questions about a record of 4,000 tokens, or half of the context if that is less
    LongRecord,
    /// Two more questions about a long record that the server has just read
    KnownRecord,
    /// Eight clients at once, with one question each
    ManyClients,
}

/// The request bodies of one round of a workload.
pub struct RoundRequests {
    /// A request that is sent first to fill the server's cache, and is not timed.
    pub priming_body: Option<String>,
    /// The timed requests, which are sent concurrently.
    pub bodies: Vec<String>,
}

/// Builds requests from the sample rows that `fulmen init` writes.
pub struct RequestGenerator<'a> {
    rng: Xoshiro256PlusPlus,
    /// The sample's support messages, from which records are assembled.
    messages: Vec<String>,
    /// Six questions by their ids: the sample's three, and three more.
    questions: Map<String, Value>,
    tokenizer: &'a Tokenizer,
    record_tokens: usize,
    long_record_tokens: usize,
}

impl<'a> RequestGenerator<'a> {
    pub fn new(seed: u64, tokenizer: &'a Tokenizer, record_tokens: usize, context: usize) -> Self {
        let rows: Vec<Value> = SAMPLE_CALIBRATION_ROWS
            .lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect();
        // A row's `state` is its record.
        let messages = rows
            .iter()
            .filter_map(|row| row["state"].as_str())
            .map(String::from)
            .collect();
        let extra_questions = json!({
            "contact": {"type": "noul", "instructions": "Has the customer written before?"},
            "channel": {
                "type": "choice",
                "instructions": "How should we reply?",
                "criteria": {"email": null, "phone": null, "chat": null},
            },
            "urgency": {
                "type": "score",
                "instructions": "How urgent is this?",
                "criteria": ["low", "medium", "high"],
            },
        });
        let mut questions = Map::new();
        for group in [&rows[0]["questions"], &extra_questions] {
            if let Value::Object(group) = group {
                questions.extend(group.clone());
            }
        }
        Self {
            rng: Xoshiro256PlusPlus::seed_from_u64(seed),
            messages,
            questions,
            tokenizer,
            record_tokens,
            long_record_tokens: LONG_RECORD_TOKENS.min(context / 2),
        }
    }

    /// Generates the requests for one round of `workload`.
    pub fn next_round(&mut self, workload: Workload, mode: AttentionMode) -> Result<RoundRequests> {
        let record_tokens = match workload {
            Workload::LongRecord | Workload::KnownRecord => self.long_record_tokens,
            _ => self.record_tokens,
        };
        let question_count = match workload {
            Workload::OneQuestion | Workload::ManyClients => 1,
            Workload::LongRecord | Workload::KnownRecord => 2,
            Workload::SixQuestions => 6,
        };
        let client_count = match workload {
            Workload::ManyClients => CONCURRENT_CLIENTS,
            _ => 1,
        };

        let mut priming_body = None;
        let mut bodies = Vec::new();
        for _ in 0..client_count {
            let record = self.random_record(record_tokens)?;
            bodies.push(self.request_body(&record, 0..question_count, mode));
            if workload == Workload::KnownRecord {
                // The priming request asks other questions, so that only the record is cached.
                let other_questions = question_count..2 * question_count;
                priming_body = Some(self.request_body(&record, other_questions, mode));
            }
        }
        Ok(RoundRequests {
            priming_body,
            bodies,
        })
    }

    /// Joins random sample messages into a record of `token_count` tokens. The record starts with a
    /// random ticket number, so that it shares no prefix with another record.
    fn random_record(&mut self, token_count: usize) -> Result<String> {
        let mut text = format!("{}:", self.rng.random::<u32>());
        while text.len() < BYTES_PER_TOKEN_BOUND * token_count {
            let message = self
                .messages
                .choose(&mut self.rng)
                .expect("the sample has rows");
            text.push(' ');
            text.push_str(message);
        }
        let token_ends = self.tokenizer.token_ends(&text)?;
        if let Some(&end) = token_ends.get(token_count.saturating_sub(1)) {
            text.truncate(text.floor_char_boundary(end));
        }
        Ok(text)
    }

    /// Returns a request that asks the questions at `question_indices` about `record`.
    fn request_body(
        &self,
        record: &str,
        question_indices: Range<usize>,
        mode: AttentionMode,
    ) -> String {
        let questions: Map<String, Value> = self
            .questions
            .clone()
            .into_iter()
            .skip(question_indices.start)
            .take(question_indices.len())
            .collect();
        let body = json!({
            // TypeSafe's default model name, which a server answers with its own model.
            "model": "jev-latest",
            "state": record,
            "questions": questions,
            "attention_mode": mode,
        });
        body.to_string()
    }
}
