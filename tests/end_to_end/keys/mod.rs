//! A config key or a GGUF key is applied as transformers and llama.cpp apply it, or is refused by
//! name.

mod exports;
mod fields;
mod gguf;
mod peers;
mod unknown;

use std::fs;
use std::path::Path;

use fulmen::{Model, ModelOptions};
use fulmen_formats::TensorHeader;
use fulmen_formats::gguf::{Gguf, Metadata};
use serde_json::{Value, json};

use crate::images::uri;
use crate::support::*;

/// A prompt that is only the images and the record, as in `make_config_fields.py`.
const BARE_CONTRACT: &str = r#"
version = 1
name = "bare"
state_json = "compact"
instructions_json = "compact"
template = "{{ images | join }}{{ state }}"
labels = ["A", "B", "C", "D"]
"#;
const GEMMA_IMAGES: &str = r#"
[images]
marker = ["<|image>", "<|image|>", "<image|>"]
tokens = 70
"#;

/// One model's lines of `config-fields.jsonl`, which `make_config_fields.py` describes.
struct FieldEffects {
    header: Value,
    cases: Vec<Value>,
}

impl FieldEffects {
    fn of(model: &str) -> Self {
        let text = fs::read_to_string(fixture("config-fields.jsonl")).unwrap();
        let mut lines = text
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .skip_while(|line| line["model"] != model);
        Self {
            header: lines.next().unwrap(),
            cases: lines.take_while(|line| line["model"].is_null()).collect(),
        }
    }

    /// transformers' logits for the `text` or the `image` prompt, with nothing changed.
    fn unchanged(&self, prompt: &str) -> Vec<f64> {
        numbers(&self.header["logits"][prompt])
    }

    /// Fulmen's logits for that prompt, or its reason to refuse the model or the image.
    fn read(&self, scratch: &Scratch, model: &str, prompt: &str) -> Result<Vec<f64>, String> {
        let mut contract = BARE_CONTRACT.to_owned();
        if self.header["model"] == "gemma4" {
            contract += GEMMA_IMAGES;
        }
        let options = ModelOptions::default().contract(scratch.write("bare.toml", contract));
        let mut request = json!({
            "state": self.header["record"],
            "questions": {"q": {"criteria": {"a": null, "b": null, "c": null, "d": null}}},
            "debug": true,
        });
        if prompt == "image" {
            request["images"] = json!([uri("wide.png")]);
        }
        let response = Model::open_with(model, &options)
            .and_then(|model| model.decide(&request.to_string()))
            .map_err(|error| error.to_string())?;
        Ok(logits(&response))
    }
}

/// Makes the change of one case in the folder `model`.
fn apply_case(scratch: &Scratch, case: &Value) {
    let (parent, key) = case["key"].as_str().unwrap().rsplit_once('/').unwrap();
    let file = format!("model/{}", case["file"].as_str().unwrap());
    scratch.edit(&file, |config| {
        let section = config.pointer_mut(parent).unwrap().as_object_mut().unwrap();
        match case.get("value") {
            Some(value) => section.insert(key.into(), value.clone()),
            None => section.remove(key),
        };
    });
}

/// Copies the GGUF file `source` to `name` with other keys, and returns the copy's path.
fn with_gguf_keys(
    scratch: &Scratch,
    source: &str,
    name: &str,
    change: impl FnOnce(&mut Metadata),
) -> String {
    let mut gguf = Gguf::open(Path::new(source)).unwrap();
    change(&mut gguf.metadata);
    let mut headers = Vec::new();
    for (name, tensor) in &gguf.tensors {
        headers.push(TensorHeader {
            name: name.clone(),
            encoding: tensor.encoding(),
            shape: tensor.shape().into(),
        });
    }
    let path = scratch.path(name);
    fulmen_formats::gguf::write(Path::new(&path), &gguf.metadata, &headers, |index, out| {
        out.write_all(gguf.tensors[index].bytes())
    })
    .unwrap();
    path
}

/// The file that llama.cpp's converter wrote for a tiny model.
fn converted(architecture: &str) -> String {
    fixture(&format!("{architecture}-llama-cpp-Q8_0.gguf"))
}

/// What `inspect` prints on standard error about a model that opens.
#[track_caller]
fn notices_about(model: &str, flags: &[&str]) -> String {
    result_of(fulmen(&["inspect", model]).args(flags), "").1
}
