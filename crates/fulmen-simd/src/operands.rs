//! The memory layouts of a GEMM's operands.
//!
//! A *panel* is a group of adjacent columns of the right-hand matrix, packed together in memory.
//! The *depth* is the dimension that is summed over.

/// The number of columns in a panel of the right-hand matrix.
pub const PANEL_WIDTH: usize = 16;
/// The most rows of the left-hand matrix in one tile of the output. A tile of this height and of
/// [`PANEL_WIDTH`] columns fills AVX2's registers.
pub const TILE_ROWS: usize = 6;

/// Two quantized terms of the same dot product. One instruction multiplies two pairs and adds both
/// products, so the int16 GEMM treats a pair as one element.
pub type Int16Pair = [i16; 2];

/// The elements of a panel's columns at one depth. A `PanelRow` fills one cache line of 64 bytes,
/// and is aligned to one.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(64))]
pub struct PanelRow<T>(pub [T; PANEL_WIDTH]);

/// A strided view of some rows of the left-hand matrix.
#[derive(Clone, Copy)]
pub struct LhsRows<'a, T> {
    /// A slice that starts at the first element of the first row.
    pub values: &'a [T],
    /// How many elements each row has.
    pub depth: usize,
    /// The distance between rows, and then the distance between the elements of a row.
    pub strides: [usize; 2],
}

/// The quantization scales that turn the integer sums of an int16 GEMM back into floats.
#[derive(Clone, Copy)]
pub struct Int16Scales<'a> {
    /// One scale for each row of the left-hand matrix.
    pub rows: &'a [f32],
    /// One scale for each column of the right-hand matrix, grouped by panel.
    pub columns: &'a [PanelRow<f32>],
}

/// An element of four bytes in which every bit pattern is valid, so that it can be moved through an
/// `f32` lane. Nothing outside this crate can name the trait, and so nothing else implements it.
pub trait FourByteElement: Copy {}
impl FourByteElement for f32 {}
impl FourByteElement for Int16Pair {}
