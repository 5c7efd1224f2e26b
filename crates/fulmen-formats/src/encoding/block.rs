//! The traits that every storage format implements.

use bytemuck::Pod;

/// Every quantized format can be dequantized in sub-blocks of this many values. A block of Q8_0 is
/// one sub-block, and a K-quant's super-block of 256 values (ggml's `QK_K`) is eight.
pub const SUB_BLOCK_LEN: usize = 32;

/// A fixed number of values in a fixed number of bytes. A block has alignment 1, because files
/// promise no more.
///
/// Implementations are `#[inline(always)]`, so that their loops are compiled for the instruction
/// set of the caller.
pub trait Block: Pod + Send {
    /// The number of values in a block.
    const VALUES: usize;

    /// Encodes exactly `VALUES` values. `importance` weights the error of each value.
    fn encode(values: &[f32], importance: Option<&[f32]>) -> Self;

    /// Fills `values` with the values of `blocks` from index `start` on.
    fn decode(blocks: &[Self], start: usize, values: &mut [f32]);
}

/// One of ggml's quantized blocks. Implementing this trait also implements [`Block`].
pub trait QuantizedBlock: Pod + Send {
    /// The number of sub-blocks of [`SUB_BLOCK_LEN`] values in a block.
    const SUB_BLOCKS: usize;

    /// Quantizes one block's values. `importance` weights the error of each value.
    fn quantize(values: &[f32], importance: Option<&[f32]>) -> Self;

    /// Dequantizes the sub-block with the index `sub_block`.
    fn dequantize(&self, sub_block: usize, values: &mut [f32; SUB_BLOCK_LEN]);
}

impl<Q: QuantizedBlock> Block for Q {
    const VALUES: usize = Q::SUB_BLOCKS * SUB_BLOCK_LEN;

    #[inline(always)]
    fn encode(values: &[f32], importance: Option<&[f32]>) -> Self {
        Self::quantize(values, importance)
    }

    #[inline(always)]
    fn decode(blocks: &[Self], mut start: usize, mut values: &mut [f32]) {
        // The fast path dequantizes whole sub-blocks straight into the output.
        if start.is_multiple_of(SUB_BLOCK_LEN) {
            let (outputs, remainder) = values.as_chunks_mut::<SUB_BLOCK_LEN>();
            // The sub-blocks of the first block that lie before `start`.
            let skipped = start / SUB_BLOCK_LEN % Q::SUB_BLOCKS;
            let block_count = (skipped + outputs.len()).div_ceil(Q::SUB_BLOCKS);
            for (index, block) in blocks[start / Self::VALUES..][..block_count]
                .iter()
                .enumerate()
            {
                // The compiler vectorizes only if it knows that the block cannot overlap the
                // output, and it knows that of a local copy.
                let block = *block;
                for sub_block in 0..Q::SUB_BLOCKS {
                    // For a skipped sub-block, the index wraps around and is out of range.
                    let output_index = (index * Q::SUB_BLOCKS + sub_block).wrapping_sub(skipped);
                    if let Some(output) = outputs.get_mut(output_index) {
                        block.dequantize(sub_block, output);
                    }
                }
            }
            start += outputs.len() * SUB_BLOCK_LEN;
            values = remainder;
        }

        // The general path also handles a part of a sub-block, through a scratch buffer.
        while !values.is_empty() {
            let sub_block = start / SUB_BLOCK_LEN;
            let offset = start % SUB_BLOCK_LEN;
            let length = values.len().min(SUB_BLOCK_LEN - offset);
            let (part, rest) = values.split_at_mut(length);
            let mut scratch = [0.0; SUB_BLOCK_LEN];
            let output = part.first_chunk_mut().unwrap_or(&mut scratch);
            blocks[sub_block / Q::SUB_BLOCKS].dequantize(sub_block % Q::SUB_BLOCKS, output);
            if length < SUB_BLOCK_LEN {
                part.copy_from_slice(&scratch[offset..offset + length]);
            }
            start += length;
            values = rest;
        }
    }
}
