//! The constants of the GGUF format that the reader and the writer share.

use crate::encoding::Encoding;

pub const MAGIC: &[u8; 4] = b"GGUF";
pub const VERSION: u32 = 3;
/// The alignment of tensor data, unless the key `general.alignment` sets another.
pub const DEFAULT_ALIGNMENT: usize = 32;

/// The `ggml_type` id of each tensor type that Fulmen reads and writes.
pub const GGML_TYPE_IDS: [(Encoding, u32); 18] = [
    (Encoding::F32, 0),
    (Encoding::F16, 1),
    (Encoding::BF16, 30),
    (Encoding::Q8_0, 8),
    (Encoding::Q6_K, 14),
    (Encoding::Q5_K, 13),
    (Encoding::Q5_1, 7),
    (Encoding::Q5_0, 6),
    (Encoding::Q4_K, 12),
    (Encoding::Q4_1, 3),
    (Encoding::Q4_0, 2),
    (Encoding::Q3_K, 11),
    (Encoding::Q2_K, 10),
    (Encoding::IQ4_NL, 20),
    (Encoding::IQ4_XS, 23),
    (Encoding::IQ3_S, 21),
    (Encoding::IQ3_XXS, 18),
    (Encoding::IQ2_S, 22),
];

/// The `gguf_type` id of each kind of metadata value.
pub mod value_type {
    pub const UINT8: u32 = 0;
    pub const INT8: u32 = 1;
    pub const UINT16: u32 = 2;
    pub const INT16: u32 = 3;
    pub const UINT32: u32 = 4;
    pub const INT32: u32 = 5;
    pub const FLOAT32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const STRING: u32 = 8;
    pub const ARRAY: u32 = 9;
    pub const UINT64: u32 = 10;
    pub const INT64: u32 = 11;
    pub const FLOAT64: u32 = 12;
}
