//! H2O's selection of the parts of a record that bear on a question, within a budget of tokens.

use super::ranking::{Ranking, best_first};
use super::units::{Divider, Estimate, Unit};
use crate::json::{Json, JsonStyle};
use crate::{Question, Tokenizer};

const GAP_MARK: &str = "\n[…]\n";
/// The ratio of tokens to bytes is measured on this many characters.
const SAMPLE_CHARACTERS: usize = 16_000;
/// The best units fill this share of the budget before their neighbours get a turn.
const FIRST_SHARE: f64 = 0.75;
/// A gap this small is closed.
const SMALL_GAP_TOKENS: usize = 40;

fn unit_size(budget: usize) -> usize {
    (budget / 6).clamp(48, 400)
}

/// A divided record, ready for any question.
pub struct Index {
    divided: Divider,
    ranking: Ranking,
}

impl Index {
    pub fn new(state: &Json, budget: usize, tokenizer: &Tokenizer) -> Result<Self, String> {
        let sample = String::from_iter(
            state
                .to_text(JsonStyle::Compact)
                .chars()
                .take(SAMPLE_CHARACTERS),
        );
        let estimate = Estimate {
            tokens_per_byte: tokenizer.encode(&sample)?.len() as f64 / sample.len().max(1) as f64,
        };
        let mut divided = Divider {
            estimate,
            size: unit_size(budget),
            units: Vec::new(),
        };
        divided.add(state, "");
        Ok(Self {
            ranking: Ranking::new(divided.units.iter().map(|unit| unit.text.as_str())),
            divided,
        })
    }

    /// Whether its units have the right size for this budget.
    pub fn suits(&self, budget: usize) -> bool {
        self.divided.size == unit_size(budget)
    }

    /// `None` if nothing matches, or if the record has no parts that fit.
    pub fn select(
        &self,
        question: &Question,
        budget: usize,
        tokenizer: &Tokenizer,
    ) -> Result<Option<String>, String> {
        let (scores, count) = (self.ranking.scores(question), self.divided.units.len());
        let ranked = best_first(&scores);
        let mut kept = Kept {
            divided: &self.divided,
            is_kept: vec![false; count],
            cost: 0,
        };
        if count <= 2
            || ranked.is_empty()
            || !(kept.add_within(&[0, count - 1], budget) || kept.add_within(&[count - 1], budget))
        {
            return Ok(None);
        }
        kept.fill(&ranked, (budget as f64 * FIRST_SHARE) as usize, budget);
        for unit in Vec::from_iter(ranked.iter().copied().filter(|&unit| kept.is_kept[unit])) {
            let mut neighbours = Vec::from_iter(
                [unit.wrapping_sub(1), unit + 1]
                    .into_iter()
                    .filter(|&other| other < count),
            );
            neighbours.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            neighbours
                .into_iter()
                .for_each(|other| _ = kept.add_within(&[other], budget));
        }
        for &[before, after] in kept.units().array_windows() {
            let gap = Vec::from_iter(before + 1..after);
            if gap.len() == 1 || kept.size(&gap) <= SMALL_GAP_TOKENS {
                kept.add_within(&gap, budget);
            }
        }
        kept.fill(&ranked, budget, budget);

        // The estimate can be short. Then the weakest units go, as many at a time as the excess calls for.
        let mut removable = Vec::from_iter(
            kept.units()
                .into_iter()
                .filter(|unit| (1..count - 1).contains(unit)),
        );
        removable.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        loop {
            let text = kept.text();
            let mut excess = tokenizer.encode_long(&text)?.len().saturating_sub(budget);
            if excess == 0 {
                return Ok(Some(text));
            }
            if removable.is_empty() {
                return Ok(None);
            }
            while let Some(weakest) = removable.pop_if(|_| excess > 0) {
                kept.is_kept[weakest] = false;
                excess = excess.saturating_sub(
                    tokenizer.encode(&self.divided.units[weakest].text)?.len() + SMALL_GAP_TOKENS,
                );
            }
        }
    }
}

/// The units chosen so far, and an estimate of their tokens with headings and gap marks.
struct Kept<'a> {
    divided: &'a Divider,
    is_kept: Vec<bool>,
    /// Counts a gap mark before every run, which is one too many.
    cost: usize,
}

impl Kept<'_> {
    fn units(&self) -> Vec<usize> {
        (0..self.is_kept.len())
            .filter(|&unit| self.is_kept[unit])
            .collect()
    }

    fn padded(&self, text: &str) -> usize {
        self.divided.estimate.tokens(text.len()) + 1
    }

    fn size(&self, units: &[usize]) -> usize {
        units
            .iter()
            .map(|&unit| self.padded(&self.divided.units[unit].text))
            .sum()
    }

    fn mark_cost(&self) -> usize {
        self.padded(GAP_MARK) + 1
    }

    /// What it costs that a run starts at this unit.
    fn opening_cost(&self, unit: usize) -> usize {
        let Unit { text, heading, .. } = &self.divided.units[unit];
        self.mark_cost()
            + if text.starts_with(&**heading) {
                0
            } else {
                self.padded(heading)
            }
    }

    /// Adds all of `units`, unless that would take the cost over `limit`.
    fn add_within(&mut self, units: &[usize], limit: usize) -> bool {
        let new = Vec::from_iter(units.iter().copied().filter(|&unit| !self.is_kept[unit]));
        let mut cost = self.cost + self.size(&new);
        for &unit in &new {
            if unit == 0 || !self.is_kept[unit - 1] {
                cost += self.opening_cost(unit);
            }
            if self.is_kept.get(unit + 1) == Some(&true) {
                cost -= self.opening_cost(unit + 1);
            }
            self.is_kept[unit] = true;
        }
        let fits = cost <= limit + self.mark_cost();
        match fits {
            true => self.cost = cost,
            false => new.iter().for_each(|&unit| self.is_kept[unit] = false),
        }
        fits
    }

    /// Adds the `ranked` units in turn while they fit `limit`, each with the rest of its line if that is small.
    fn fill(&mut self, ranked: &[usize], limit: usize, budget: usize) {
        let (units, longest_line) = (&self.divided.units, self.divided.size.max(budget / 3));
        for &unit in ranked {
            let room = (limit + self.mark_cost()).saturating_sub(self.cost);
            if self.is_kept[unit] || self.size(&[unit]) > room {
                continue;
            }
            let (first, mut rest, mut size) = (units[unit].line, Vec::new(), 0);
            for other in (first..units.len())
                .take_while(|&other| units[other].line == first)
                .filter(|&other| !self.is_kept[other])
            {
                size += self.size(&[other]);
                rest.push(other);
                if size > longest_line {
                    break;
                }
            }
            if !(size <= longest_line.min(room) && self.add_within(&rest, limit)) {
                self.add_within(&[unit], limit);
            }
        }
    }

    /// The kept units in their order, each under its heading.
    fn text(&self) -> String {
        let (units, kept) = (&self.divided.units, self.units());
        let runs = kept.chunk_by(|a, b| a + 1 == *b).map(|run| {
            let lacks_heading = |at: usize| {
                let is_new = at == run[0] || units[at].heading != units[at - 1].heading;
                is_new && !units[at].text.trim_start().starts_with(&*units[at].heading)
            };
            let mut lines = Vec::new();
            for passage in run.chunk_by(|_, &next| units[next].continues && !lacks_heading(next)) {
                let (first, text) = (
                    &units[passage[0]],
                    String::from_iter(passage.iter().map(|&at| units[at].text.as_str())),
                );
                lines.extend(lacks_heading(passage[0]).then(|| first.heading.to_string()));
                lines.push(if first.is_prose {
                    text.trim_matches('\n').into()
                } else {
                    text
                });
            }
            lines.join("\n")
        });
        Vec::from_iter(runs).join(GAP_MARK)
    }
}
