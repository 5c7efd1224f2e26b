//! Checkpoints with the published models' sizes. Their weights are all zero, in a sparse file that
//! takes no room on disk, and their tokenizers are the tiny models'.

use fulmen_formats::Scaling;
use fulmen_models::{FolderConfig, Precision, VisionConfig};

use super::*;

/// One of H2O's two models.
#[derive(Clone, Copy, Debug)]
pub enum Published {
    Qwen4B,
    Gemma31B,
}

/// How a checkpoint stores the matrices of its layers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storage {
    Bf16,
    /// With a scale for each row, as in H2O's release.
    Fp8,
}

impl Published {
    /// Writes the model after any `change` to its config, and returns its folder.
    pub fn write(
        self,
        scratch: &Scratch,
        storage: Storage,
        change: impl FnOnce(&mut Value),
    ) -> String {
        let folder = scratch.copy(self.architecture(), ".");
        let config_path = match self {
            Self::Qwen4B => config_of_the_4b(scratch),
            Self::Gemma31B => planning::config_of_the_31b(scratch),
        };
        scratch.edit("config.json", |config| {
            change(config);
            if let Self::Qwen4B = self {
                // The tower's output must match the text model, whatever `change` has made of that.
                config["vision_config"]["out_hidden_size"] =
                    config["text_config"]["hidden_size"].clone();
            }
        });
        let config = FolderConfig::open(config_path.as_ref()).unwrap();
        header_of(&config, storage).write_sparse_file(scratch);
        folder
    }

    pub fn architecture(self) -> &'static str {
        match self {
            Self::Qwen4B => "qwen3_5",
            Self::Gemma31B => "gemma4",
        }
    }

    /// Leaves one layer of each kind in the text model, and one layer in the vision tower.
    pub fn cut_layers(self, config: &mut Value) {
        let (local_layer, tower_depth_key) = match self {
            Self::Qwen4B => ("linear_attention", "depth"),
            Self::Gemma31B => ("sliding_attention", "num_hidden_layers"),
        };
        config["text_config"]["num_hidden_layers"] = json!(2);
        config["text_config"]["layer_types"] = json!([local_layer, "full_attention"]);
        config["vision_config"][tower_depth_key] = json!(1);
    }

    /// Leaves the text model's layers and heads as they are, and makes all else tiny.
    pub fn shrink_widths(self, config: &mut Value) {
        let widths = json!({"hidden_size": 64, "intermediate_size": 128, "vocab_size": 512});
        config["text_config"] = with(&config["text_config"], widths);
        let tiny_config = read_json(&fixture(&format!("{}/config.json", self.architecture())));
        config["vision_config"] = tiny_config["vision_config"].clone();
    }
}

/// Writes `config.json`: the tiny Qwen3.5's config with the 4B's published sizes.
fn config_of_the_4b(scratch: &Scratch) -> String {
    let linear = "linear_attention";
    let layer_types = [linear, linear, linear, "full_attention"].repeat(8);
    let text = json!({
        "vocab_size": 248_320,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "layer_types": layer_types,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 262_144,
    });
    let vision = json!({
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_heads": 16,
        "num_position_embeddings": 2304,
    });
    let mut config = read_json(&fixture("qwen3_5/config.json"));
    config["text_config"] = with(&config["text_config"], text);
    config["text_config"]["rope_parameters"]["mrope_section"] = json!([11, 11, 10]);
    config["vision_config"] = with(&config["vision_config"], vision);
    config["dtype"] = json!("bfloat16");
    scratch.write("config.json", config.to_string())
}

/// The header of a safetensors file.
#[derive(Default)]
struct Header {
    tensors: serde_json::Map<String, Value>,
    data_bytes: usize,
}

impl Header {
    fn add(&mut self, name: String, storage: Storage, shape: &[usize]) {
        let (dtype, value_bytes) = match storage {
            Storage::Bf16 => ("BF16", 2),
            Storage::Fp8 => ("F8_E4M3", 1),
        };
        let start = self.data_bytes;
        self.data_bytes += value_bytes * shape.iter().product::<usize>();
        let entry =
            json!({"dtype": dtype, "shape": shape, "data_offsets": [start, self.data_bytes]});
        self.tensors.insert(name, entry);
    }

    fn write_sparse_file(self, scratch: &Scratch) {
        // A safetensors file starts with its header's length, and the header is padded to 8 bytes.
        let mut header = Value::Object(self.tensors).to_string();
        while !header.len().is_multiple_of(8) {
            header.push(' ');
        }
        let preamble = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
        let path = scratch.write("model.safetensors", &preamble);
        let file = fs::File::options().write(true).open(path).unwrap();
        file.set_len((preamble.len() + self.data_bytes) as u64)
            .unwrap();
    }
}

fn header_of(config: &FolderConfig, storage: Storage) -> Header {
    let fp8_matrices = Precision::Fp8(Scaling::Channel)
        .assign(&config.model)
        .unwrap();
    let mut header = Header::default();
    for spec in config.model.plan() {
        let name = spec.full_name(config.model.architecture.prefix());
        if storage == Storage::Fp8 && fp8_matrices.contains_key(&spec.name) {
            header.add(format!("{name}_scale"), Storage::Bf16, &[spec.shape[0], 1]);
            header.add(name, Storage::Fp8, &spec.shape);
        } else {
            header.add(name, Storage::Bf16, &spec.shape);
        }
    }
    for spec in VisionConfig::of_folder(config).unwrap().unwrap().plan() {
        header.add(spec.name, Storage::Bf16, &spec.shape);
    }
    header
}
