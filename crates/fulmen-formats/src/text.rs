//! Reads text and JSON files in the encodings that editors save, and formats and parses sizes.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::atomic::write_atomically;
use crate::error::{DocumentError, FormatError, IoContext, JsonSchemaError};

/// The most that is read of a config, tokenizer or other file that is parsed as a whole.
pub const MAX_DOCUMENT_BYTES: u64 = 256 << 20;

/// Reads a text file of at most [`MAX_DOCUMENT_BYTES`].
pub fn read(path: &Path) -> Result<String, FormatError> {
    decode(path, &read_bytes(path, MAX_DOCUMENT_BYTES)?)
}

/// Reads a file or a pipe of at most `limit` bytes.
pub fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>, FormatError> {
    let file = File::open(path).reading(path)?;
    let too_large = || FormatError::document(path, DocumentError::TooLarge { limit_bytes: limit });
    if file.metadata().reading(path)?.len() > limit {
        return Err(too_large());
    }
    // A pipe has no size in its metadata, so reading one byte more shows whether it is too large.
    let mut bytes = Vec::new();
    file.take(limit + 1).read_to_end(&mut bytes).reading(path)?;
    if bytes.len() as u64 > limit {
        return Err(too_large());
    }
    Ok(bytes)
}

/// Decodes UTF-8, or the UTF-16 that Windows tools write, and drops any byte-order mark.
pub fn decode(path: &Path, bytes: &[u8]) -> Result<String, FormatError> {
    // Despite the name `UTF_8`, this call decodes UTF-16 if the bytes start with its byte-order
    // mark.
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if !is_malformed {
        return Ok(text.into_owned());
    }
    let valid_part = text
        .split(char::REPLACEMENT_CHARACTER)
        .next()
        .unwrap_or_default();
    let cause = DocumentError::InvalidText {
        line: 1 + valid_part.matches('\n').count(),
        encoding: encoding.name(),
    };
    Err(FormatError::document(path, cause))
}

/// Reads a JSON file. An error names the key whose value is wrong.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, FormatError> {
    let value: Value = serde_json::from_str(&read(path)?)
        .map_err(|cause| FormatError::document(path, DocumentError::InvalidJson { cause }))?;
    from_value(&value).map_err(|cause| FormatError::document(path, DocumentError::Schema(cause)))
}

/// Deserializes parsed JSON. An error names the key whose value is wrong.
pub fn from_value<T: DeserializeOwned>(value: &Value) -> Result<T, JsonSchemaError> {
    serde_path_to_error::deserialize(value).map_err(|cause| JsonSchemaError { cause })
}

/// Writes indented JSON, whole or not at all.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<(), FormatError> {
    write_atomically(path, |out| {
        serde_json::to_writer_pretty(&mut *out, value)?;
        out.write_all(b"\n")
    })
}

/// Formats a size in MB or GB.
pub fn size(bytes: u64) -> String {
    let bytes = bytes as f64;
    if bytes >= 1e9 {
        format!("{:.2} GB", bytes / 1e9)
    } else {
        format!("{:.1} MB", bytes / 1e6)
    }
}

/// Parses a size such as `2.5GB`, `4G` or `900 mib`. Returns the bytes and the canonical spelling.
pub fn parse_size(text: &str) -> Option<(u64, String)> {
    const UNITS: [(&str, u64); 7] = [
        ("GiB", 1 << 30),
        ("GB", 1_000_000_000),
        ("MiB", 1 << 20),
        ("MB", 1_000_000),
        ("KiB", 1 << 10),
        ("KB", 1000),
        ("B", 1),
    ];

    let number_len = text
        .find(|c: char| !c.is_ascii_digit() && c != '.')
        .unwrap_or(text.len());
    let (number, typed_unit) = text.split_at(number_len);
    let typed_unit = typed_unit.trim();
    // The final B may be left out.
    let typed_unit_with_b = format!("{typed_unit}B");
    let (unit, unit_bytes) = UNITS.into_iter().find(|(name, _)| {
        name.eq_ignore_ascii_case(typed_unit) || name.eq_ignore_ascii_case(&typed_unit_with_b)
    })?;
    let bytes = number.parse::<f64>().ok()? * unit_bytes as f64;
    if !(1.0..1e15).contains(&bytes) {
        return None;
    }
    Some((bytes.round() as u64, format!("{number}{unit}")))
}

/// Formats a size in GiB, the unit in which GPU memory is usually given.
pub fn gibibytes(bytes: u64) -> String {
    format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30))
}
