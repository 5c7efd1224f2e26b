//! Text and JSON files as people save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{FormatError, IoContext, with_suggestion, write_atomically};

/// The most that is read of a config, tokenizer or other file that is parsed as a whole.
pub const MAX_DOCUMENT_BYTES: u64 = 256 << 20;

/// Reads a text file of at most [`MAX_DOCUMENT_BYTES`].
pub fn read(path: &Path) -> Result<String, FormatError> {
    decode(path, &read_bytes(path, MAX_DOCUMENT_BYTES)?)
}

/// Reads a file or a pipe of at most `limit` bytes.
pub fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>, FormatError> {
    let file = File::open(path).reading(path)?;
    let mut bytes = Vec::new();
    let size = file.metadata().reading(path)?.len();
    if size > limit || file.take(limit + 1).read_to_end(&mut bytes).reading(path)? as u64 > limit {
        return Err(FormatError::invalid(
            path,
            format!("the file is over the limit of {} MiB", limit >> 20),
        ));
    }
    Ok(bytes)
}

/// Decodes UTF-8, or the UTF-16 that Windows tools write, without the byte-order mark.
pub fn decode(path: &Path, bytes: &[u8]) -> Result<String, FormatError> {
    let utf16 = |units: &[u8], to_unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = units.as_chunks::<2>();
        let text: Result<String, _> =
            char::decode_utf16(pairs.iter().copied().map(to_unit)).collect();
        let whole = text.ok().filter(|_| odd.is_empty());
        whole.ok_or_else(|| {
            FormatError::invalid(path, "the text is broken UTF-16; save it as UTF-8")
        })
    };
    match bytes {
        [0xFF, 0xFE, units @ ..] => utf16(units, u16::from_le_bytes),
        [0xFE, 0xFF, units @ ..] => utf16(units, u16::from_be_bytes),
        [0x1F, 0x8B, ..] => Err(FormatError::invalid(
            path,
            "the file is gzipped; unpack it first",
        )),
        [0xEF, 0xBB, 0xBF, bytes @ ..] | bytes => {
            str::from_utf8(bytes).map(str::to_owned).map_err(|error| {
                let line = 1 + bytes[..error.valid_up_to()]
                    .iter()
                    .filter(|&&byte| byte == b'\n')
                    .count();
                FormatError::invalid(
                    path,
                    format!("line {line} is not UTF-8 text; save the file as UTF-8"),
                )
            })
        }
    }
}

/// Reads a JSON file. An error names the key whose value is wrong.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, FormatError> {
    let value: Value = serde_json::from_str(&read(path)?)
        .map_err(|error| FormatError::invalid(path, format!("not valid JSON: {error}")))?;
    from_value(&value).map_err(|reason| FormatError::invalid(path, reason))
}

/// Converts parsed JSON. An error names the key whose value is wrong.
pub fn from_value<T: DeserializeOwned>(value: &Value) -> Result<T, String> {
    serde_path_to_error::deserialize(value).map_err(with_suggestion)
}

/// Writes indented JSON, whole or not at all.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<(), FormatError> {
    write_atomically(path, |out| {
        serde_json::to_writer_pretty(&mut *out, value)?;
        out.write_all(b"\n")
    })
}

/// A size for people, in decimal units.
pub fn size(bytes: u64) -> String {
    match bytes as f64 {
        bytes @ 1e9.. => format!("{:.2} GB", bytes / 1e9),
        bytes => format!("{:.1} MB", bytes / 1e6),
    }
}

/// The bytes in a size such as `2.5GB` or `900 mib`, and its usual spelling.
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

    let (number, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len()),
    );
    let unit = unit.trim();
    let is_named = |name: &str| {
        [unit, &format!("{unit}B")]
            .iter()
            .any(|unit| unit.eq_ignore_ascii_case(name))
    };
    let (unit, factor) = UNITS.into_iter().find(|(name, _)| is_named(name))?;
    let count = Some(number.parse::<f64>().ok()? * factor as f64)
        .filter(|count| (1.0..1e15).contains(count))?;
    Some((count.round() as u64, format!("{number}{unit}")))
}

/// A size as GPUs' memory is given.
pub fn gibibytes(bytes: u64) -> String {
    format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30))
}
