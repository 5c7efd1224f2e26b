//! A box as it is generated. Only tokens that keep to its format are offered, so any weights give a well-formed one.

use std::sync::Arc;

use super::Bounds;
use super::rules::{BoxRules, Convention};
use crate::{Tokenizer, softmax};

const SCALE: u32 = 1000;
const SEPARATOR: &str = ", ";
const CLOSING: &str = "]}";
const DIGITS: &str = "0123456789";
/// Keeps the log-odds of the digits' probability finite.
const SURENESS_MARGIN: f64 = 1e-6;

/// The tokens that a box can be made of, with their texts.
#[derive(Clone, Debug)]
pub struct Pieces(Arc<[(u32, String)]>);

impl Pieces {
    pub fn new(convention: Convention, tokenizer: &Tokenizer) -> Result<Self, String> {
        let alphabet = [convention.opening(), DIGITS, SEPARATOR, CLOSING].concat();
        let pieces = tokenizer.spelled_with(&alphabet);
        match alphabet.chars().find(|character| {
            pieces
                .iter()
                .all(|(_, text)| *text != character.to_string())
        }) {
            Some(missing) => Err(format!(
                "the vocabulary has no token for {missing:?}, which a box needs"
            )),
            None => Ok(Self(pieces.into())),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Writer {
    pub rules: BoxRules,
    pieces: Pieces,
    text: String,
    /// The product of the probabilities of each number's first token.
    sureness: f64,
}

/// The numbers that have been started, if `text` is the start of a box.
fn numbers_in(mut text: &str, convention: Convention) -> Option<Vec<u32>> {
    let mut numbers = Vec::new();
    for literal in [convention.opening(), SEPARATOR, SEPARATOR, SEPARATOR] {
        if literal.starts_with(text) {
            return Some(numbers);
        }
        let digits;
        text = text.strip_prefix(literal)?;
        (digits, text) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
        numbers.push(
            digits
                .parse()
                .ok()
                .filter(|number: &u32| *number <= SCALE && number.to_string() == digits)?,
        );
    }
    CLOSING.starts_with(text).then_some(numbers)
}

impl Writer {
    pub fn new(rules: &BoxRules, pieces: Pieces) -> Self {
        Self {
            rules: rules.clone(),
            pieces,
            text: String::new(),
            sureness: 1.0,
        }
    }

    /// At most.
    pub fn characters_left(&self) -> usize {
        let longest = self.rules.convention.opening().len()
            + 4 * SCALE.to_string().len()
            + 3 * SEPARATOR.len()
            + CLOSING.len();
        if self.text.ends_with(CLOSING) {
            0
        } else {
            longest - self.text.len()
        }
    }

    fn allowed(&self) -> impl Iterator<Item = &(u32, String)> {
        self.pieces.0.iter().filter(|(_, piece)| {
            numbers_in(&[self.text.as_str(), piece].concat(), self.rules.convention).is_some()
        })
    }

    pub fn candidates(&self) -> Vec<u32> {
        self.allowed().map(|(id, _)| *id).collect()
    }

    fn numbers(&self) -> Vec<u32> {
        numbers_in(&self.text, self.rules.convention).expect("only what fits is written")
    }

    /// Writes the candidate at index `best`, whose logit is the largest, and returns its token.
    pub fn write(&mut self, best: usize, logits: &[f64]) -> u32 {
        let (allowed, started) = (
            Vec::from_iter(self.allowed().cloned()),
            self.numbers().len(),
        );
        self.text += &allowed[best].1;
        if self.numbers().len() > started {
            let shape = |at: usize| {
                allowed[at]
                    .1
                    .replace(|character: char| character.is_ascii_digit(), "0")
            };
            let mut ranked = Vec::from_iter(0..logits.len());
            ranked.sort_by(|&a, &b| {
                logits[b]
                    .total_cmp(&logits[a])
                    .then((b == best).cmp(&(a == best)))
            });
            let rivals = ranked
                .into_iter()
                .take(self.rules.top_logprobs)
                .filter(|&at| shape(at) == shape(best));
            self.sureness *= softmax(
                &Vec::from_iter(rivals.map(|at| logits[at])),
                self.rules.generation_temperature,
            )
            .first()
            .unwrap_or(&1.0);
        }
        allowed[best].0
    }

    /// The finished box, unless it has no area.
    pub fn bounds(&self) -> Option<Bounds> {
        let numbers = <[u32; 4]>::try_from(self.numbers()).ok()?;
        // A model that answers in fractions can only say 0 and 1.
        let scale = if numbers.iter().all(|&number| number <= 1) {
            1
        } else {
            SCALE
        };
        let [x1, y1, x2, y2] = match (
            self.rules.convention,
            numbers.map(|number| f64::from(number) / f64::from(scale)),
        ) {
            (Convention::Qwen1000, edges) => edges,
            (Convention::GemmaY1x1, [y1, x1, y2, x2]) => [x1, y1, x2, y2],
        };
        Some(Bounds::from([
            x1.min(x2),
            y1.min(y2),
            x1.max(x2),
            y1.max(y2),
        ]))
        .filter(|bounds| bounds.is_sound())
    }

    /// The digits' probability, calibrated.
    pub fn confidence(&self) -> f64 {
        let (line, sureness) = (
            self.rules.generation_calibration,
            self.sureness.clamp(SURENESS_MARGIN, 1.0 - SURENESS_MARGIN),
        );
        1.0 / (1.0 + (-line.a * (sureness / (1.0 - sureness)).ln() - line.b).exp())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::Contract;

    proptest! {
            #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 256, ..Default::default() })]

            #[test]
            fn any_choice_of_candidates_ends_in_a_box(choices in prop::collection::vec(any::<prop::sample::Index>(), 40), is_gemma: bool) {
                let name = if is_gemma { Contract::LIGHTNING_31B } else { Contract::LIGHTNING_4B };
                let rules = Contract::open(name).unwrap().boxes.unwrap();
                let merged = ["{\"", "box", "\":", " [", "00", "07", "999", "1001", ", 5", "0,", "]}", "]}}", "  "];
                let texts = "{\"box_2d: [,]}013456789".chars().map(String::from).chain(merged.map(String::from));
                let (mut writer, mut choices) = (Writer::new(&rules, Pieces((0..).zip(texts).collect())), choices.into_iter());
                while writer.characters_left() > 0 {
                    let mut logits = vec![0.0; writer.candidates().len()];
                    let best = choices.next().unwrap().index(logits.len());
                    logits[best] = 1.0;
                    writer.write(best, &logits);
                }
                let parsed: std::collections::HashMap<String, [u32; 4]> = serde_json::from_str(&writer.text).unwrap();
                let key = if is_gemma { "box_2d" } else { "bbox_2d" };
    prop_assert!(parsed[key].iter().all(|&number| number <= 1000));
                prop_assert!((0.0..1.0).contains(&writer.confidence()));
            }
        }
}
