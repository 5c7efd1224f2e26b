//! Decodes single values of a stored weight inside a kernel, for each encoding.
//!
//! The block layouts are those of `fulmen_formats::encoding`, and the comments use ggml's names for
//! their fields. `words` is the whole stored matrix, and every offset into it counts bytes. A block
//! of 256 values consists of eight sub-blocks of 32.
//!
//! A *block* here is a quantization block, a run of weights that are encoded together, and not a
//! thread block. A *code* is the integer that is stored for one weight.

use cubecl::prelude::*;
use fulmen_formats::Encoding;

/// WebGPU has no 8-bit type, so a byte is extracted from its 32-bit word.
#[cube]
fn read_u8(words: &[u32], offset: usize) -> u32 {
    (words[offset / 4] >> (offset % 4 * 8) as u32) & 255
}

/// `count` bits of the byte at `offset`, from `first_bit` upwards.
#[cube]
fn read_bits(words: &[u32], offset: usize, first_bit: usize, #[comptime] count: u32) -> u32 {
    (read_u8(words, offset) >> first_bit as u32) & comptime!((1u32 << count) - 1)
}

/// Flipping the sign bit and subtracting 128 gives the byte's value in two's complement.
#[cube]
fn read_i8(words: &[u32], offset: usize) -> f32 {
    f32::cast_from(read_u8(words, offset) ^ 128) - 128.0
}

/// Two bytes in little-endian order.
#[cube]
fn read_u16(words: &[u32], offset: usize) -> u32 {
    read_u8(words, offset) | (read_u8(words, offset + 1) << 8)
}

/// Converts an `f16` by bit operations, since not every device has that type.
#[cube]
fn read_f16(words: &[u32], offset: usize) -> f32 {
    let bits = read_u16(words, offset);
    let magnitude = bits & 0x7fff;
    // The exponent's bias grows by 127 - 15 = 112. From 0x7c00 on, the value is infinite or NaN,
    // and its exponent must grow by 255 - 31 = 224.
    let exponent_shift = select(magnitude >= 0x7c00, 224u32 << 23, 112u32 << 23);
    // Below 0x400 the value is subnormal, a multiple of 2⁻²⁴. Otherwise the mantissa gains 13 bits.
    let value = select(
        magnitude < 0x400,
        f32::cast_from(magnitude) / 16_777_216.0,
        f32::reinterpret((magnitude << 13) + exponent_shift),
    );
    select(bits >= 0x8000, -value, value)
}

/// Code `i` of the 32 four-bit codes in the 16 bytes at `offset`. The low halves of the bytes hold
/// the first 16 codes, and the high halves hold the rest.
#[cube]
fn read_4_bit_code(words: &[u32], offset: usize, i: usize) -> u32 {
    read_bits(words, offset + i % 16, i / 16 * 4, 4u32)
}

/// Code `i` of 32 five-bit codes: 4 bytes of high bits at `offset`, and then 16 bytes of low bits.
#[cube]
fn read_5_bit_code(words: &[u32], offset: usize, i: usize) -> f32 {
    f32::cast_from(
        read_4_bit_code(words, offset + 4, i)
            | (read_bits(words, offset + i / 8, i % 8, 1u32) << 4),
    )
}

/// Code `i` of the 256 two-bit codes in the 64 bytes at `offset`, where each four sub-blocks share
/// 32 bytes.
#[cube]
fn read_2_bit_code(words: &[u32], offset: usize, i: usize) -> u32 {
    read_bits(words, offset + i / 128 * 32 + i % 32, i / 32 % 4 * 2, 2u32)
}

/// `d·scale·code − dmin·minimum`, the value of a code in Q4_K or Q5_K.
///
/// The block starts with `d` and `dmin` as `f16`. The next 12 bytes pack a 6-bit scale and a 6-bit
/// minimum for each sub-block.
#[cube]
fn k_quant_value(words: &[u32], block: usize, sub_block: usize, code: u32) -> f32 {
    let offset = block + 4 + sub_block;
    // The first four sub-blocks use the low six bits of the first eight bytes.
    let mut scale = read_u8(words, offset) & 63;
    let mut minimum = read_u8(words, offset + 4) & 63;
    // The others have their low four bits in the last four bytes, and their high two bits at the
    // top of the first eight bytes.
    if sub_block >= 4 {
        scale = (read_u8(words, offset + 4) & 15) | ((read_u8(words, offset - 4) >> 6) << 4);
        minimum = (read_u8(words, offset + 4) >> 4) | ((read_u8(words, offset) >> 6) << 4);
    }
    read_f16(words, block) * f32::cast_from(scale) * f32::cast_from(code)
        - read_f16(words, block + 2) * f32::cast_from(minimum)
}

/// `±d·(2·scale_code + 1)·magnitude`, the value in an I-quant whose codebook gives `magnitude`.
#[cube]
fn i_quant_value(d: f32, scale_code: u32, magnitude: f32, sign_bit: u32) -> f32 {
    let value = d * f32::cast_from(2 * scale_code + 1) * magnitude;
    select(sign_bit == 1, -value, value)
}

/// Value `i` of the block that starts at the byte offset `block`. A block of an unquantized
/// encoding is a single value. `table` is the lookup table from `Encoding::table`.
#[cube]
pub fn decode(
    words: &[u32],
    table: &[f32],
    block: usize,
    i: usize,
    #[comptime] encoding: Encoding,
) -> f32 {
    let sub_block = i / 32;
    // The value's index within its sub-block.
    let lane = i % 32;
    // Each comment lists a block's fields with their byte offsets.
    match encoding {
        Encoding::F32 => f32::reinterpret(words[block / 4]),
        Encoding::F16 => read_f16(words, block),
        Encoding::BF16 => f32::reinterpret(read_u16(words, block) << 16),
        Encoding::F8_E4M3 => table[read_u8(words, block) as usize],
        // 0: d, 2: codes
        Encoding::Q8_0 => read_f16(words, block) * read_i8(words, block + 2 + i),
        // 0: d, 2: codes
        Encoding::Q5_0 => read_f16(words, block) * (read_5_bit_code(words, block + 2, i) - 16.0),
        // 0: d, 2: minimum, 4: codes
        Encoding::Q5_1 => {
            read_f16(words, block) * read_5_bit_code(words, block + 4, i)
                + read_f16(words, block + 2)
        }
        // 0: d, 2: codes
        Encoding::Q4_0 => {
            read_f16(words, block) * (f32::cast_from(read_4_bit_code(words, block + 2, i)) - 8.0)
        }
        // 0: d, 2: minimum, 4: codes
        Encoding::Q4_1 => {
            read_f16(words, block) * f32::cast_from(read_4_bit_code(words, block + 4, i))
                + read_f16(words, block + 2)
        }
        // 0: d, 2: indices into the table
        Encoding::IQ4_NL => {
            read_f16(words, block) * table[read_4_bit_code(words, block + 2, i) as usize]
        }
        // 0: d, 2: the high two bits of each sub-block's scale, 4: its low four bits, 8: indices
        // into the table
        Encoding::IQ4_XS => {
            let low = read_bits(words, block + 4 + sub_block / 2, sub_block % 2 * 4, 4u32);
            let high = read_bits(words, block + 2 + sub_block / 4, sub_block % 4 * 2, 2u32);
            read_f16(words, block)
                * (f32::cast_from(low | (high << 4)) - 32.0)
                * table[read_4_bit_code(words, block + 8 + sub_block * 16, lane) as usize]
        }
        // 0: a byte with a scale and a minimum for each 16 values, 16: codes, 80: d, 82: dmin
        Encoding::Q2_K => {
            let scale_and_minimum = read_u8(words, block + i / 16);
            read_f16(words, block + 80)
                * f32::cast_from(scale_and_minimum & 15)
                * f32::cast_from(read_2_bit_code(words, block + 16, i))
                - read_f16(words, block + 82) * f32::cast_from(scale_and_minimum >> 4)
        }
        // 0: high bits, 32: low two bits, 96: the low four bits of a scale for each 16 values,
        // 104: the scales' high two bits, 108: d
        Encoding::Q3_K => {
            let group = i / 16;
            let scale_code = read_bits(words, block + 96 + group % 8, group / 8 * 4, 4u32)
                | (read_bits(words, block + 104 + group % 4, group / 4 * 2, 2u32) << 4);
            let code = read_2_bit_code(words, block + 32, i)
                | (read_bits(words, block + lane, sub_block, 1u32) << 2);
            read_f16(words, block + 108)
                * (f32::cast_from(scale_code) - 32.0)
                * (f32::cast_from(code) - 4.0)
        }
        // 0: d, 2: dmin, 4: scales, 16: codes, where each two sub-blocks share 32 bytes
        Encoding::Q4_K => k_quant_value(
            words,
            block,
            sub_block,
            read_bits(
                words,
                block + 16 + sub_block / 2 * 32 + lane,
                sub_block % 2 * 4,
                4u32,
            ),
        ),
        // 0: d, 2: dmin, 4: scales, 16: high bits, 48: low four bits as in Q4_K
        Encoding::Q5_K => {
            let low = read_bits(
                words,
                block + 48 + sub_block / 2 * 32 + lane,
                sub_block % 2 * 4,
                4u32,
            );
            k_quant_value(
                words,
                block,
                sub_block,
                low | (read_bits(words, block + 16 + lane, sub_block, 1u32) << 4),
            )
        }
        // 0: low four bits, 128: high two bits, 192: a signed scale for each 16 values, 208: d
        Encoding::Q6_K => {
            let low = read_bits(
                words,
                block + sub_block / 4 * 64 + sub_block % 2 * 32 + lane,
                sub_block % 4 / 2 * 4,
                4u32,
            );
            let high = read_bits(
                words,
                block + 128 + sub_block / 4 * 32 + lane,
                sub_block % 4 * 2,
                2u32,
            );
            read_f16(words, block + 208)
                * read_i8(words, block + 192 + i / 16)
                * (f32::cast_from(low | (high << 4)) - 32.0)
        }
        // 0: d, 2: a codebook index for each 4 values, 66: 32 bits for each sub-block, which hold
        // seven sign bits for each 8 values and then the scale code
        Encoding::IQ3_XXS => {
            let signs_and_scale = read_u16(words, block + 66 + 4 * sub_block)
                | (read_u16(words, block + 68 + 4 * sub_block) << 16);
            let seven_signs = (signs_and_scale >> (lane / 8 * 7) as u32) & 127;
            // The eighth sign is the parity of the other seven.
            let signs = seven_signs | (u32::count_ones(seven_signs) << 7);
            let magnitude = table[read_u8(words, block + 2 + i / 4) as usize * 4 + i % 4];
            i_quant_value(
                read_f16(words, block) / 4.0,
                signs_and_scale >> 28,
                magnitude,
                (signs >> (i % 8) as u32) & 1,
            )
        }
        // 0: d, 2: the low byte of a codebook index for each 4 values, 66: the indices' ninth bits,
        // 74: signs, 106: a scale code for each sub-block
        Encoding::IQ3_S => {
            let codebook_index = read_u8(words, block + 2 + i / 4)
                | (read_bits(words, block + 66 + sub_block, lane / 4, 1u32) << 8);
            let scale_code = read_bits(words, block + 106 + sub_block / 2, sub_block % 2 * 4, 4u32);
            i_quant_value(
                read_f16(words, block),
                scale_code,
                table[codebook_index as usize * 4 + i % 4],
                read_bits(words, block + 74 + i / 8, i % 8, 1u32),
            )
        }
        // 0: d, 2: the low byte of a codebook index for each 8 values, 34: signs, 66: the indices'
        // high two bits, 74: a scale code for each 16 values
        Encoding::IQ2_S => {
            let codebook_index = read_u8(words, block + 2 + i / 8)
                | (read_bits(words, block + 66 + sub_block, lane / 8 * 2, 2u32) << 8);
            let scale_code = read_bits(words, block + 74 + sub_block, lane / 16 * 4, 4u32);
            i_quant_value(
                read_f16(words, block) / 8.0,
                scale_code,
                table[codebook_index as usize * 8 + i % 8],
                read_bits(words, block + 34 + i / 8, i % 8, 1u32),
            )
        }
    }
}
