//! The fixture's reads as questions that another server has answered, in other tools' formats.

use fulmen_decision::softmax;

use super::*;

/// The temperatures that the other server applied to choice, noul and score questions.
pub const APPLIED_TEMPERATURES: [f64; 3] = [0.75, 0.8, 0.65];

/// The fixture has this many reads of each type, in the order of [`APPLIED_TEMPERATURES`].
const READS_PER_TYPE: usize = 100;

/// One of the fixture's reads, as a question that was answered at [`APPLIED_TEMPERATURES`].
pub struct AnsweredQuestion {
    /// The question's id. The same text is sent as the record (`state`), so that a mock server can
    /// tell from a request which question it is asked.
    pub id: String,
    /// The question as a request has it.
    pub question: Value,
    /// The names of the options, in the order of `probabilities`.
    pub options: Vec<String>,
    /// The index of the right option.
    pub gold: usize,
    /// The soft label, which is a probability for each option, or null if there is none.
    target: Value,
    /// The server's probability for each option.
    pub probabilities: Vec<f64>,
}

/// All 300 of the fixture's reads, in their order.
pub fn answered_questions() -> Vec<AnsweredQuestion> {
    let lines = read_jsonl(&fixture("reads.jsonl"));
    let mut questions = Vec::new();
    for (index, read) in lines[1..].iter().enumerate() {
        let mut options: Vec<String> = serde_json::from_value(read["options"].clone()).unwrap();
        let criteria: Value = match read["type"].as_str().unwrap() {
            "choice" => options
                .iter()
                .map(|key| (key.clone(), Value::Null))
                .collect(),
            "score" => json!(options),
            _ => Value::Null,
        };
        if read["type"] == "noul" {
            // JevBench names these two options yes and no.
            options = vec!["yes".into(), "no".into()];
        }
        let temperature = APPLIED_TEMPERATURES[index / READS_PER_TYPE];
        questions.push(AnsweredQuestion {
            id: format!("item-{index}"),
            question: json!({"type": read["type"], "criteria": criteria}),
            options,
            gold: read["gold"].as_u64().unwrap() as usize,
            target: read["target"].clone(),
            probabilities: softmax(&numbers(&read["logits"]), temperature),
        });
    }
    questions
}

impl AnsweredQuestion {
    /// The right answer: a level's index for a score, and otherwise the option's name.
    pub fn expected(&self) -> Value {
        if self.question["type"] == "score" {
            json!(self.gold)
        } else {
            json!(self.options[self.gold])
        }
    }

    /// The labelled question, as an *item*, which is JevBench's word for a labelled row.
    pub fn jevbench_item(&self) -> Value {
        json!({
            "id": self.id,
            "state": self.id,
            "question": self.question,
            "labels": self.options,
            "expected": self.expected(),
            "provenance": {"gold_probs": self.target},
        })
    }

    /// The server's answer, as a line of JevBench's results.
    pub fn jevbench_result(&self) -> Value {
        json!({
            "task_id": self.id,
            "status": "ok",
            "ok": true,
            "valid": true,
            "probs": self.probabilities_by_option(),
            "model": "m",
        })
    }

    /// The server's answer, as the body of its HTTP response.
    pub fn response(&self) -> Value {
        let answer = if self.question["type"] == "noul" {
            json!({"noul": self.probabilities[0]})
        } else {
            json!({"probabilities": self.probabilities_by_option()})
        };
        json!({"model": "m", "answers": {"q": answer}})
    }

    /// An object from each option's name to its probability. The keys are in reverse order, so that
    /// a test fails if Fulmen matches them to the options by position and not by name.
    fn probabilities_by_option(&self) -> Value {
        self.options
            .iter()
            .cloned()
            .zip(self.probabilities.iter().copied())
            .rev()
            .collect()
    }
}
