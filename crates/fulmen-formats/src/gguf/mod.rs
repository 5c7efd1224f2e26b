//! GGUF version 3, little-endian: llama.cpp's file of metadata and packed tensors.

mod format;
mod header;
mod keys;
mod reader;
mod split;
mod start;
mod value;
mod writer;

pub use keys::KeyEditor;
pub use reader::Gguf;
pub use split::{GgufModel, PartName, require_first_part};
pub use start::read_start;
pub use value::{FromValue, Metadata, Value};
pub use writer::{data_len, header_len, write};

#[cfg(test)]
mod tests {
    use std::path::Path;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::{Encoding, FormatError, TensorHeader};

    fn file_with(metadata: &Metadata) -> Vec<u8> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.gguf");
        let headers = [
            ("a", Encoding::Q8_0, vec![3, 32]),
            ("b", Encoding::F32, vec![8]),
        ]
        .map(|(name, encoding, shape)| TensorHeader {
            name: name.into(),
            encoding,
            shape,
        });
        write(&path, metadata, &headers, |index, out| {
            out.write_all(&vec![7; headers[index].byte_len()])
        })
        .unwrap();
        std::fs::read(path).unwrap()
    }

    fn sample() -> Vec<u8> {
        let mut metadata = Metadata::default();
        metadata.set("general.architecture", "llama");
        metadata.set("tokens", vec!["a", "bc"]);
        file_with(&metadata)
    }

    fn parse(bytes: &[u8]) -> Result<Gguf, FormatError> {
        Gguf::parse(Path::new("model.gguf"), bytes.to_vec().into())
    }

    #[test]
    fn a_truncated_file_is_reported_as_cut_off() {
        let whole = sample();
        for length in 0..whole.len() {
            assert!(
                matches!(parse(&whole[..length]), Err(FormatError::CutOff { .. })),
                "cut at {length}"
            );
        }
    }

    #[test]
    fn bad_tensor_entries_are_refused_by_name() {
        let whole = sample();
        // Tensor b's info starts with its name: the length 1 as a `u64`, and then the letter.
        let entry = whole
            .windows(9)
            .position(|window| window == b"\x01\0\0\0\0\0\0\0b")
            .unwrap();
        // After the name's 9 bytes come the rank (4 bytes), the one dimension (8), the type (4) and
        // the offset. Each number of a type is ggml's, as in gguf-py's `GGMLQuantizationType`.
        let dimension = entry + 13;
        let ggml_type = entry + 21;
        let offset = entry + 25;
        for (position, byte, message) in [
            (ggml_type, 16, "tensor b has type IQ2_XXS"),
            (ggml_type, 17, "tensor b has type IQ2_XS"),
            (ggml_type, 19, "tensor b has type IQ1_S"),
            (ggml_type, 39, "tensor b has type MXFP4"),
            (ggml_type, 200, "tensor b has type number 200"),
            (
                ggml_type,
                12,
                "tensor b has the impossible shape [8] in Q4_K",
            ),
            // Tensor a starts at 0 and tensor b at 128, and the alignment is 32.
            (offset, 0, "overlaps"),
            (offset, 129, "tensor b is not aligned"),
            // Setting the dimension's highest byte makes the tensor's size overflow.
            (dimension + 7, 255, "tensor b has the impossible shape"),
            (entry + 8, b'a', "tensor a appears twice"),
        ] {
            let mut broken = whole.clone();
            broken[position] = byte;
            let error = parse(&broken).unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    }

    fn values() -> impl Strategy<Value = Value> {
        prop_oneof![
            any::<u32>().prop_map(Value::from),
            any::<bool>().prop_map(Value::from),
            (-1e9f32..1e9).prop_map(Value::from),
            any::<String>().prop_map(Value::from),
            any::<Vec<i32>>().prop_map(Value::from),
            any::<Vec<String>>().prop_map(Value::from),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            cases: 128,
            ..Default::default()
        })]

        #[test]
        fn metadata_and_tensors_read_back(
            entries in prop::collection::vec(("[a-z.]{1,9}", values()), 0..6),
        ) {
            let mut metadata = Metadata::default();
            for (key, value) in entries {
                metadata.set(key, value);
            }
            let gguf = parse(&file_with(&metadata)).unwrap();
            prop_assert_eq!(gguf.metadata, metadata);
            prop_assert_eq!(gguf.tensors["a"].shape(), [3, 32]);
            // `file_with` fills the tensors with the byte 7, and b has 8 values of 4 bytes.
            prop_assert_eq!(&**gguf.tensors["b"].bytes(), [7; 32]);
        }

        #[test]
        fn a_damaged_header_is_an_error_or_a_file_in_bounds(
            // The first 200 bytes include the sample's whole header.
            damage in prop::collection::vec((0..200usize, any::<u8>()), 1..4),
        ) {
            let mut bytes = sample();
            for (position, byte) in damage {
                bytes[position] = byte;
            }
            match parse(&bytes) {
                Ok(gguf) => {
                    let sizes = gguf.tensors.values().map(|tensor| tensor.bytes().len());
                    prop_assert!(sizes.sum::<usize>() < bytes.len());
                }
                Err(error) => prop_assert!(error.to_string().starts_with("model.gguf")),
            }
        }
    }
}
