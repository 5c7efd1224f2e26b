//! H2O's selection of the chunks of a record that match a question, within a budget of tokens.
//!
//! A *run* is a sequence of consecutive kept chunks. The selected text has each run under its
//! heading, with a mark for each gap between runs.

use super::Cancellation;
use super::chunks::{RecordChunk, RecordChunker, TokenEstimator};
use super::ranking::{Bm25Index, best_first};
use crate::error::{RequestError, TokenizeError};
use crate::json::{Json, JsonStyle};
use crate::question::Question;
use crate::tokenizer::Tokenizer;

const GAP_MARK: &str = "\n[…]\n";
/// The ratio of tokens to bytes is measured on this many characters.
const SAMPLE_CHARACTERS: usize = 16_000;
/// The best chunks fill this share of the budget before their neighbours are added.
const BEST_CHUNKS_SHARE: f64 = 0.75;
/// A gap of up to this many tokens is closed. A chunk that is dropped from a selection over the
/// budget is also taken to save this many tokens beyond its own.
const SMALL_GAP_TOKENS: usize = 40;

/// A chunk takes at most a sixth of the budget, within fixed limits.
fn max_chunk_tokens(budget: usize) -> usize {
    (budget / 6).clamp(48, 400)
}

/// A record that is cut into chunks and indexed, ready for any question.
pub struct RecordIndex {
    chunker: RecordChunker,
    bm25: Bm25Index,
}

impl RecordIndex {
    pub(super) fn new(
        record: &Json,
        budget: usize,
        tokenizer: &Tokenizer,
        cancellation: Cancellation,
    ) -> Result<Self, RequestError> {
        let sample: String = record
            .to_text(JsonStyle::Compact)
            .chars()
            .take(SAMPLE_CHARACTERS)
            .collect();
        let sample_ids = tokenizer.encode(&sample);
        let sample_tokens = sample_ids.map_err(RequestError::malformed)?.len();
        let estimator = TokenEstimator {
            tokens_per_byte: sample_tokens as f64 / sample.len().max(1) as f64,
        };
        let mut chunker = RecordChunker {
            estimator,
            max_chunk_tokens: max_chunk_tokens(budget),
            chunks: Vec::new(),
        };
        chunker.add(record, "");
        let mut bm25 = Bm25Index::default();
        for chunk in &chunker.chunks {
            cancellation.check()?;
            bm25.add(&chunk.text);
        }
        Ok(Self { chunker, bm25 })
    }

    /// Whether the chunks have the right size for this budget.
    pub fn suits(&self, budget: usize) -> bool {
        self.chunker.max_chunk_tokens == max_chunk_tokens(budget)
    }

    /// The selected text, or `None` if nothing matches or the record has no parts that fit.
    pub fn select(
        &self,
        question: &Question,
        budget: usize,
        tokenizer: &Tokenizer,
    ) -> Result<Option<String>, TokenizeError> {
        let scores = self.bm25.scores(question);
        let ranked = best_first(&scores);
        let chunk_count = self.chunker.chunks.len();
        if chunk_count <= 2 || ranked.is_empty() {
            return Ok(None);
        }
        let mut selection = ChunkSelection {
            chunker: &self.chunker,
            is_kept: vec![false; chunk_count],
            cost: 0,
        };

        // The last chunk is always kept, and so is the first if both fit.
        let last = chunk_count - 1;
        let has_ends = selection.try_add(&[0, last], budget) || selection.try_add(&[last], budget);
        if !has_ends {
            return Ok(None);
        }
        selection.add_best(
            &ranked,
            (budget as f64 * BEST_CHUNKS_SHARE) as usize,
            budget,
        );
        selection.add_neighbours(&ranked, &scores, budget);
        selection.close_small_gaps(budget);
        selection.add_best(&ranked, budget, budget);
        selection.into_text_within(budget, &scores, tokenizer)
    }
}

/// The chunks that are kept so far. Chunks are named by their indices.
struct ChunkSelection<'a> {
    chunker: &'a RecordChunker,
    is_kept: Vec<bool>,
    /// The estimated tokens of the kept chunks with their headings and gap marks. It counts a gap
    /// mark before every run, which is one mark too many.
    cost: usize,
}

impl ChunkSelection<'_> {
    fn kept_chunks(&self) -> Vec<usize> {
        (0..self.is_kept.len())
            .filter(|&chunk| self.is_kept[chunk])
            .collect()
    }

    /// The estimated tokens of a text and the line break after it.
    fn line_cost(&self, text: &str) -> usize {
        self.chunker.estimator.tokens(text.len()) + 1
    }

    fn chunks_cost(&self, chunks: &[usize]) -> usize {
        chunks
            .iter()
            .map(|&chunk| self.line_cost(&self.chunker.chunks[chunk].text))
            .sum()
    }

    fn gap_mark_cost(&self) -> usize {
        self.line_cost(GAP_MARK) + 1
    }

    /// The cost of the gap mark and the heading that a run needs if it starts at this chunk.
    fn run_start_cost(&self, chunk: usize) -> usize {
        let RecordChunk { text, heading, .. } = &self.chunker.chunks[chunk];
        let heading_cost = if text.starts_with(&**heading) {
            0
        } else {
            self.line_cost(heading)
        };
        self.gap_mark_cost() + heading_cost
    }

    /// Adds all of `chunks` and returns true, unless that would take the cost over `limit`.
    fn try_add(&mut self, chunks: &[usize], limit: usize) -> bool {
        let new_chunks: Vec<usize> = chunks
            .iter()
            .copied()
            .filter(|&chunk| !self.is_kept[chunk])
            .collect();
        let mut cost = self.cost + self.chunks_cost(&new_chunks);
        for &chunk in &new_chunks {
            if chunk == 0 || !self.is_kept[chunk - 1] {
                cost += self.run_start_cost(chunk);
            }
            // If the next chunk started a run, it no longer does.
            if self.is_kept.get(chunk + 1) == Some(&true) {
                cost -= self.run_start_cost(chunk + 1);
            }
            self.is_kept[chunk] = true;
        }
        // The cost has one gap mark too many, so the limit is raised by one mark.
        if cost > limit + self.gap_mark_cost() {
            for chunk in new_chunks {
                self.is_kept[chunk] = false;
            }
            return false;
        }
        self.cost = cost;
        true
    }

    /// Adds each of the `ranked` chunks that fits `limit`, with the rest of its line if that line
    /// is short for the whole `budget`.
    fn add_best(&mut self, ranked: &[usize], limit: usize, budget: usize) {
        let max_line_tokens = self.chunker.max_chunk_tokens.max(budget / 3);
        for &chunk in ranked {
            let room = (limit + self.gap_mark_cost()).saturating_sub(self.cost);
            if self.is_kept[chunk] || self.chunks_cost(&[chunk]) > room {
                continue;
            }
            let added_line = match self.rest_of_line(chunk, max_line_tokens.min(room)) {
                Some(line) => self.try_add(&line, limit),
                None => false,
            };
            if !added_line {
                self.try_add(&[chunk], limit);
            }
        }
    }

    /// The chunks of this chunk's line that are not kept yet, unless they cost over `max_tokens`.
    fn rest_of_line(&self, chunk: usize, max_tokens: usize) -> Option<Vec<usize>> {
        let chunks = &self.chunker.chunks;
        let line_start = chunks[chunk].line_start;
        let line =
            (line_start..chunks.len()).take_while(|&other| chunks[other].line_start == line_start);
        let mut rest = Vec::new();
        let mut cost = 0;
        for other in line.filter(|&other| !self.is_kept[other]) {
            cost += self.chunks_cost(&[other]);
            if cost > max_tokens {
                return None;
            }
            rest.push(other);
        }
        Some(rest)
    }

    /// Adds the chunks on both sides of each kept chunk that matches, the better one first.
    fn add_neighbours(&mut self, ranked: &[usize], scores: &[f64], budget: usize) {
        let kept_matches: Vec<usize> = ranked
            .iter()
            .copied()
            .filter(|&chunk| self.is_kept[chunk])
            .collect();
        for chunk in kept_matches {
            let mut neighbours: Vec<usize> = Vec::new();
            if chunk > 0 {
                neighbours.push(chunk - 1);
            }
            if chunk + 1 < self.is_kept.len() {
                neighbours.push(chunk + 1);
            }
            neighbours.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            for neighbour in neighbours {
                self.try_add(&[neighbour], budget);
            }
        }
    }

    /// Fills each gap that is one chunk or a few tokens wide.
    fn close_small_gaps(&mut self, budget: usize) {
        let kept = self.kept_chunks();
        for &[before, after] in kept.array_windows() {
            let gap: Vec<usize> = (before + 1..after).collect();
            if gap.len() == 1 || self.chunks_cost(&gap) <= SMALL_GAP_TOKENS {
                self.try_add(&gap, budget);
            }
        }
    }

    /// The selected text, after a real count of its tokens. If the estimate was too low, the
    /// weakest chunks are dropped, as many at a time as the excess calls for. The record's first
    /// and last chunks are never dropped, and `None` means that they alone are too long.
    fn into_text_within(
        mut self,
        budget: usize,
        scores: &[f64],
        tokenizer: &Tokenizer,
    ) -> Result<Option<String>, TokenizeError> {
        let last = self.is_kept.len() - 1;
        let mut removable = self.kept_chunks();
        removable.retain(|&chunk| chunk != 0 && chunk != last);
        removable.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        loop {
            let text = self.text();
            let mut excess = tokenizer
                .encode_in_pieces(&text)?
                .len()
                .saturating_sub(budget);
            if excess == 0 {
                return Ok(Some(text));
            }
            if removable.is_empty() {
                return Ok(None);
            }
            while excess > 0
                && let Some(weakest) = removable.pop()
            {
                self.is_kept[weakest] = false;
                let chunk_tokens = tokenizer.encode(&self.chunker.chunks[weakest].text)?.len();
                excess = excess.saturating_sub(chunk_tokens + SMALL_GAP_TOKENS);
            }
        }
    }

    /// The kept chunks in the record's order.
    fn text(&self) -> String {
        let kept = self.kept_chunks();
        let runs: Vec<String> = kept
            .chunk_by(|&chunk, &next| chunk + 1 == next)
            .map(|run| self.run_text(run))
            .collect();
        runs.join(GAP_MARK)
    }

    /// The text of a run, with each heading written where it starts to apply.
    fn run_text(&self, run: &[usize]) -> String {
        let chunks = &self.chunker.chunks;
        let needs_heading = |index: usize| {
            let chunk = &chunks[index];
            let is_new_heading = index == run[0] || chunk.heading != chunks[index - 1].heading;
            is_new_heading && !chunk.text.trim_start().starts_with(&*chunk.heading)
        };
        let mut lines = Vec::new();
        // A passage is a sequence of chunks that were one unbroken text in the record.
        for passage in run.chunk_by(|_, &next| chunks[next].continues && !needs_heading(next)) {
            let first = &chunks[passage[0]];
            if needs_heading(passage[0]) {
                lines.push(first.heading.to_string());
            }
            let text: String = passage
                .iter()
                .map(|&index| chunks[index].text.as_str())
                .collect();
            if first.is_prose {
                lines.push(text.trim_matches('\n').to_owned());
            } else {
                lines.push(text);
            }
        }
        lines.join("\n")
    }
}
