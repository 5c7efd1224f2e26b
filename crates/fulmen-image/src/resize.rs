//! Antialiased bicubic resizing with the rounding of torchvision's 8-bit path, which the models were trained on.
//! The resizing crates differ from it in the order of the passes and in their rounding.

const CHANNELS: usize = 3;
/// In source pixels, when enlarging.
const RADIUS: f64 = 2.0;
const MAX_FRACTION_BITS: u32 = 22;

/// Keys' kernel with a = -0.5.
fn cubic(distance: f64) -> f64 {
    match distance.abs() {
        x if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        x if x < 2.0 => ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0,
        _ => 0.0,
    }
}

/// Resamples runs of `from` items, each of `item` bytes, to runs of `to`.
fn resample(source: Vec<u8>, item: usize, from: usize, to: usize) -> Vec<u8> {
    if from == to {
        return source;
    }
    let step = from as f64 / to as f64;
    let spread = step.max(1.0);
    let windows = Vec::from_iter((0..to).map(|at| {
        let centre = (at as f64 + 0.5) * step;
        let [first, end] =
            [-RADIUS, RADIUS].map(|reach| ((centre + reach * spread + 0.5) as usize).min(from));
        let weights =
            Vec::from_iter((first..end).map(|at| cubic((at as f64 - centre + 0.5) / spread)));
        let total: f64 = weights.iter().sum();
        (
            first,
            Vec::from_iter(weights.into_iter().map(|weight| weight / total)),
        )
    }));
    // As many fraction bits as keep the largest weight within 16.
    let largest = windows
        .iter()
        .flat_map(|(_, weights)| weights)
        .copied()
        .fold(0.0, f64::max);
    let fixed = |weight: f64, bits: u32| (weight * f64::from(1 << bits)).round() as i32;
    let bits = (1..=MAX_FRACTION_BITS)
        .rev()
        .find(|&bits| fixed(largest, bits) <= i16::MAX.into())
        .unwrap_or(1);
    let windows = Vec::from_iter(windows.into_iter().map(|(first, weights)| {
        (
            first * item,
            Vec::from_iter(weights.into_iter().map(|weight| fixed(weight, bits))),
        )
    }));

    let (mut output, mut sums) = (Vec::with_capacity(source.len() / from * to), vec![0; item]);
    for run in source.chunks(from * item) {
        for (start, weights) in &windows {
            sums.fill(1 << (bits - 1));
            for (values, weight) in run[*start..].chunks_exact(item).zip(weights) {
                sums.iter_mut()
                    .zip(values)
                    .for_each(|(sum, &value)| *sum += weight * i32::from(value));
            }
            output.extend(sums.iter().map(|sum| (sum >> bits).clamp(0, 255) as u8));
        }
    }
    output
}

/// Sizes are `[height, width]`, and pixels are RGB, row by row.
pub fn resize(pixels: Vec<u8>, from: [usize; 2], to: [usize; 2]) -> Vec<u8> {
    resample(
        resample(pixels, CHANNELS, from[1], to[1]),
        CHANNELS * to[1],
        from[0],
        to[0],
    )
}
