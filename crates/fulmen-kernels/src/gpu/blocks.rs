//! One value of a packed matrix, in each encoding. The layouts are those of `fulmen_formats::encoding`, at these byte offsets.

use cubecl::prelude::*;
use fulmen_formats::Encoding;

/// WebGPU has no bytes, so they are cut from words.
#[cube]
fn byte(words: &[u32], at: usize) -> u32 {
    (words[at / 4] >> (at % 4 * 8) as u32) & 255
}

#[cube]
fn bits(words: &[u32], at: usize, first: usize, #[comptime] count: u32) -> u32 {
    (byte(words, at) >> first as u32) & comptime!((1u32 << count) - 1)
}

#[cube]
fn signed_byte(words: &[u32], at: usize) -> f32 {
    f32::cast_from(byte(words, at) ^ 128) - 128.0
}

#[cube]
fn pair(words: &[u32], at: usize) -> u32 {
    byte(words, at) | (byte(words, at + 1) << 8)
}

/// An `f16`, without that type, which not every device has.
#[cube]
fn half_float(words: &[u32], at: usize) -> f32 {
    let code = pair(words, at);
    let magnitude = code & 0x7fff;
    let rebias = select(magnitude >= 0x7c00, 224u32 << 23, 112u32 << 23);
    let value = select(
        magnitude < 0x400,
        f32::cast_from(magnitude) / 16_777_216.0,
        f32::reinterpret((magnitude << 13) + rebias),
    );
    select(code >= 0x8000, -value, value)
}

/// Of 32 codes in 16 bytes.
#[cube]
fn nibble(words: &[u32], start: usize, at: usize) -> u32 {
    bits(words, start + at % 16, at / 16 * 4, 4u32)
}

#[cube]
fn five_bits(words: &[u32], start: usize, at: usize) -> f32 {
    f32::cast_from(nibble(words, start + 4, at) | (bits(words, start + at / 8, at % 8, 1u32) << 4))
}

/// A code on its run's line, for Q4_K and Q5_K.
#[cube]
fn on_line(words: &[u32], block: usize, run: usize, code: u32) -> f32 {
    let own = block + 4 + run;
    let mut scale = byte(words, own) & 63;
    let mut offset = byte(words, own + 4) & 63;
    if run >= 4 {
        scale = (byte(words, own + 4) & 15) | ((byte(words, own - 4) >> 6) << 4);
        offset = (byte(words, own + 4) >> 4) | ((byte(words, own) >> 6) << 4);
    }
    half_float(words, block) * f32::cast_from(scale) * f32::cast_from(code)
        - half_float(words, block + 2) * f32::cast_from(offset)
}

/// An I-quant's value, from its unit, scale code, codebook entry and sign bit.
#[cube]
fn point(unit: f32, scale_code: u32, magnitude: f32, sign: u32) -> f32 {
    let value = unit * f32::cast_from(2 * scale_code + 1) * magnitude;
    select(sign == 1, -value, value)
}

/// The value at index `at` of the block that starts at byte `block`. `table` is the encoding's.
#[cube]
pub fn decode(
    words: &[u32],
    table: &[f32],
    block: usize,
    at: usize,
    #[comptime] encoding: Encoding,
) -> f32 {
    let (run, lane) = (at / 32, at % 32);
    match encoding {
        Encoding::F32 => f32::reinterpret(words[block / 4]),
        Encoding::F16 => half_float(words, block),
        Encoding::BF16 => f32::reinterpret(pair(words, block) << 16),
        Encoding::F8_E4M3 => table[byte(words, block) as usize],
        Encoding::Q8_0 => half_float(words, block) * signed_byte(words, block + 2 + at),
        Encoding::Q5_0 => half_float(words, block) * (five_bits(words, block + 2, at) - 16.0),
        Encoding::Q5_1 => {
            half_float(words, block) * five_bits(words, block + 4, at)
                + half_float(words, block + 2)
        }
        Encoding::IQ4_NL => half_float(words, block) * table[nibble(words, block + 2, at) as usize],
        Encoding::Q4_K => on_line(
            words,
            block,
            run,
            bits(words, block + 16 + run / 2 * 32 + lane, run % 2 * 4, 4u32),
        ),
        Encoding::Q5_K => {
            let low = bits(words, block + 48 + run / 2 * 32 + lane, run % 2 * 4, 4u32);
            on_line(
                words,
                block,
                run,
                low | (bits(words, block + 16 + lane, run, 1u32) << 4),
            )
        }
        Encoding::Q6_K => {
            let low = bits(
                words,
                block + run / 4 * 64 + run % 2 * 32 + lane,
                run % 4 / 2 * 4,
                4u32,
            );
            let high = bits(words, block + 128 + run / 4 * 32 + lane, run % 4 * 2, 2u32);
            half_float(words, block + 208)
                * signed_byte(words, block + 192 + at / 16)
                * (f32::cast_from(low | (high << 4)) - 32.0)
        }
        Encoding::IQ3_XXS => {
            let word =
                pair(words, block + 66 + 4 * run) | (pair(words, block + 68 + 4 * run) << 16);
            let seven = (word >> (lane / 8 * 7) as u32) & 127;
            let signs = seven | (u32::count_ones(seven) << 7);
            let magnitude = table[byte(words, block + 2 + at / 4) as usize * 4 + at % 4];
            point(
                half_float(words, block) / 4.0,
                word >> 28,
                magnitude,
                (signs >> (at % 8) as u32) & 1,
            )
        }
        Encoding::IQ3_S => {
            let entry = byte(words, block + 2 + at / 4)
                | (bits(words, block + 66 + run, lane / 4, 1u32) << 8);
            let scale_code = bits(words, block + 106 + run / 2, run % 2 * 4, 4u32);
            point(
                half_float(words, block),
                scale_code,
                table[entry as usize * 4 + at % 4],
                bits(words, block + 74 + at / 8, at % 8, 1u32),
            )
        }
        Encoding::IQ2_S => {
            let entry = byte(words, block + 2 + at / 8)
                | (bits(words, block + 66 + run, lane / 8 * 2, 2u32) << 8);
            let scale_code = bits(words, block + 74 + run, lane / 16 * 4, 4u32);
            point(
                half_float(words, block) / 8.0,
                scale_code,
                table[entry as usize * 8 + at % 8],
                bits(words, block + 34 + at / 8, at % 8, 1u32),
            )
        }
    }
}
