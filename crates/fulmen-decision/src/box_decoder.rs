//! Constrained decoding of a box such as `{"bbox_2d": [10, 20, 300, 400]}`.
//!
//! Only the tokens that continue this format are candidates, so any weights give a well-formed box.

use std::sync::Arc;

use crate::bounds::Bounds;
use crate::contract::{BoxConvention, BoxRules};
use crate::error::MissingBoxToken;
use crate::probabilities::softmax;
use crate::tokenizer::Tokenizer;

/// A coordinate is an integer from 0 to this.
const COORDINATE_SCALE: u32 = 1000;
const COORDINATE_COUNT: usize = 4;
const SEPARATOR: &str = ", ";
const SUFFIX: &str = "]}";
const DIGITS: &str = "0123456789";
/// A probability is kept this far from 0 and from 1, so that its log-odds are finite.
const PROBABILITY_MARGIN: f64 = 1e-6;

/// The id and the text of every token that consists only of a box's characters.
#[derive(Clone, Debug)]
pub struct BoxTokens(Arc<[(u32, String)]>);

impl BoxTokens {
    /// Fails unless each character is a token by itself, so that any box can be finished.
    pub fn new(convention: BoxConvention, tokenizer: &Tokenizer) -> Result<Self, MissingBoxToken> {
        let alphabet = [convention.answer_prefix(), DIGITS, SEPARATOR, SUFFIX].concat();
        let tokens = tokenizer.tokens_made_of(&alphabet);
        for character in alphabet.chars() {
            let wanted = character.to_string();
            if !tokens.iter().any(|(_, text)| *text == wanted) {
                return Err(MissingBoxToken(character));
            }
        }
        Ok(Self(tokens.into()))
    }
}

/// The state of a box that is being generated.
#[derive(Clone, Debug)]
pub struct BoxDecoder {
    pub rules: BoxRules,
    tokens: BoxTokens,
    /// The text so far, which is always the start of a well-formed box.
    text: String,
    /// The product of the probabilities of each coordinate's first token.
    probability: f64,
}

impl BoxDecoder {
    pub fn new(rules: &BoxRules, tokens: BoxTokens) -> Self {
        Self {
            rules: rules.clone(),
            tokens,
            text: String::new(),
            probability: 1.0,
        }
    }

    /// The most characters, and so the most tokens, that the box can still need.
    pub fn max_characters_left(&self) -> usize {
        if self.text.ends_with(SUFFIX) {
            return 0;
        }
        let longest_box = self.rules.convention.answer_prefix().len()
            + COORDINATE_COUNT * COORDINATE_SCALE.to_string().len()
            + (COORDINATE_COUNT - 1) * SEPARATOR.len()
            + SUFFIX.len();
        longest_box - self.text.len()
    }

    /// The ids of the tokens that may come next.
    pub fn candidates(&self) -> Vec<u32> {
        self.candidate_tokens().map(|(id, _)| *id).collect()
    }

    fn candidate_tokens(&self) -> impl Iterator<Item = &(u32, String)> {
        self.tokens.0.iter().filter(|(_, token_text)| {
            let continued = [self.text.as_str(), token_text.as_str()].concat();
            parse_partial_box(&continued, self.rules.convention).is_some()
        })
    }

    /// The coordinates that have been started so far.
    fn coordinates(&self) -> Vec<u32> {
        parse_partial_box(&self.text, self.rules.convention)
            .expect("only candidate tokens are accepted")
    }

    /// Appends the candidate at index `best`, and returns its token id. `logits` has one logit for
    /// each candidate, and the one at `best` is the largest.
    pub fn accept(&mut self, best: usize, logits: &[f64]) -> u32 {
        let candidates: Vec<(u32, String)> = self.candidate_tokens().cloned().collect();
        let (token_id, token_text) = &candidates[best];
        let coordinates_before = self.coordinates().len();
        self.text.push_str(token_text);
        let starts_coordinate = self.coordinates().len() > coordinates_before;
        if starts_coordinate {
            self.probability *= self.first_token_probability(&candidates, best, logits);
        }
        *token_id
    }

    /// The probability of the token that starts a coordinate. The softmax runs over those of the
    /// `top_logprobs` likeliest candidates that differ from the chosen one only in their digits.
    fn first_token_probability(
        &self,
        candidates: &[(u32, String)],
        best: usize,
        logits: &[f64],
    ) -> f64 {
        let digit_pattern = |index: usize| {
            let (_, text) = &candidates[index];
            text.replace(|character: char| character.is_ascii_digit(), "0")
        };
        // The likeliest come first, and the chosen token wins a tie.
        let mut ranked: Vec<usize> = (0..logits.len()).collect();
        ranked.sort_by(|&a, &b| {
            let by_logit = logits[b].total_cmp(&logits[a]);
            by_logit.then((b == best).cmp(&(a == best)))
        });
        let best_pattern = digit_pattern(best);
        let competing_logits: Vec<f64> = ranked
            .into_iter()
            .take(self.rules.top_logprobs)
            .filter(|&index| digit_pattern(index) == best_pattern)
            .map(|index| logits[index])
            .collect();
        let probabilities = softmax(&competing_logits, self.rules.generation_temperature);
        probabilities.first().copied().unwrap_or(1.0)
    }

    /// The box, or `None` if it lacks a coordinate or has no area.
    pub fn bounds(&self) -> Option<Bounds> {
        let coordinates = <[u32; COORDINATE_COUNT]>::try_from(self.coordinates()).ok()?;
        // A model that answers in fractions of the image can only write 0 and 1 in this format.
        // So a box of nothing but those two numbers is taken as fractions, and not as thousandths.
        let is_in_fractions = coordinates.iter().all(|&coordinate| coordinate <= 1);
        let scale = if is_in_fractions { 1 } else { COORDINATE_SCALE };
        let fractions = coordinates.map(|coordinate| f64::from(coordinate) / f64::from(scale));
        let [x1, y1, x2, y2] = match self.rules.convention {
            BoxConvention::Qwen1000 => fractions,
            BoxConvention::GemmaY1x1 => {
                let [y1, x1, y2, x2] = fractions;
                [x1, y1, x2, y2]
            }
        };
        let bounds = Bounds {
            left: x1.min(x2),
            top: y1.min(y2),
            right: x1.max(x2),
            bottom: y1.max(y2),
        };
        bounds.is_valid().then_some(bounds)
    }

    /// The coordinates' probability `p` after Platt scaling: `sigmoid(a * logit(p) + b)`.
    pub fn confidence(&self) -> f64 {
        let scaling = self.rules.generation_calibration;
        let probability = self
            .probability
            .clamp(PROBABILITY_MARGIN, 1.0 - PROBABILITY_MARGIN);
        let log_odds = (probability / (1.0 - probability)).ln();
        1.0 / (1.0 + (-scaling.a * log_odds - scaling.b).exp())
    }
}

/// The coordinates that `text` has started, or `None` if no well-formed box starts with `text`.
fn parse_partial_box(text: &str, convention: BoxConvention) -> Option<Vec<u32>> {
    let mut coordinates = Vec::new();
    let mut rest = text;
    for before_coordinate in [convention.answer_prefix(), SEPARATOR, SEPARATOR, SEPARATOR] {
        if before_coordinate.starts_with(rest) {
            return Some(coordinates);
        }
        rest = rest.strip_prefix(before_coordinate)?;
        let digit_count = rest.bytes().take_while(u8::is_ascii_digit).count();
        let (digits, after_digits) = rest.split_at(digit_count);
        let coordinate: u32 = digits.parse().ok()?;
        let has_leading_zero = coordinate.to_string() != digits;
        if coordinate > COORDINATE_SCALE || has_leading_zero {
            return None;
        }
        coordinates.push(coordinate);
        rest = after_digits;
    }
    SUFFIX.starts_with(rest).then_some(coordinates)
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::contract::Contract;

    /// A vocabulary of single characters, and of merged tokens that fit a box in some places only.
    fn test_tokens() -> BoxTokens {
        let characters = "{\"box_2d: [,]}013456789".chars().map(String::from);
        let merged = [
            "{\"", "box", "\":", " [", "00", "07", "999", "1001", ", 5", "0,", "]}", "]}}", "  ",
        ];
        let texts = characters.chain(merged.map(String::from));
        BoxTokens((0..).zip(texts).collect())
    }

    /// Generates a box, and lets each of `choices` in turn select one of the candidates.
    fn decode(contract_name: &str, choices: Vec<Index>) -> BoxDecoder {
        let rules = Contract::open(contract_name).unwrap().boxes.unwrap();
        let mut decoder = BoxDecoder::new(&rules, test_tokens());
        let mut choices = choices.into_iter();
        while decoder.max_characters_left() > 0 {
            let mut logits = vec![0.0; decoder.candidates().len()];
            let best = choices.next().unwrap().index(logits.len());
            logits[best] = 1.0;
            decoder.accept(best, &logits);
        }
        decoder
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            cases: 256,
            ..Default::default()
        })]

        #[test]
        fn any_choice_of_candidates_ends_in_a_box(
            // The longest box has 37 characters, so 40 choices never run out.
            choices in prop::collection::vec(any::<Index>(), 40),
            is_gemma in any::<bool>(),
        ) {
            let name = if is_gemma { Contract::LIGHTNING_31B } else { Contract::LIGHTNING_4B };
            let key = if is_gemma { "box_2d" } else { "bbox_2d" };
            let decoder = decode(name, choices);
            let parsed: HashMap<String, [u32; 4]> = serde_json::from_str(&decoder.text).unwrap();
            prop_assert!(parsed[key].iter().all(|&number| number <= 1000));
            prop_assert!((0.0..1.0).contains(&decoder.confidence()));
        }
    }
}
