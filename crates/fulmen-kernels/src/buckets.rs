//! The token counts that products on tensor cores are padded to, so that all of them can be tuned ahead.

/// Longer passes are padded to a multiple of 512, and use the routines that were tuned for this count.
pub const LARGEST_BUCKET: usize = 2048;
/// In ascending order.
pub const BUCKETS: [usize; 11] = [16, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, LARGEST_BUCKET];

/// The count that `tokens` is padded to.
pub fn bucket(tokens: usize) -> usize {
    BUCKETS.into_iter().find(|&bucket| bucket >= tokens).unwrap_or(tokens.next_multiple_of(512))
}
