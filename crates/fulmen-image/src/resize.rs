//! Antialiased bicubic resizing with the rounding of torchvision's 8-bit path, which the models
//! were trained with. The resizing crates differ from it in their order of passes and in rounding.

const CHANNELS: usize = 3;
/// The kernel's radius in source pixels when enlarging. It widens by the scale when shrinking.
const RADIUS: f64 = 2.0;
/// The most fraction bits of the fixed-point weights.
const MAX_FRACTION_BITS: u32 = 22;

/// The bicubic kernel (Keys, 1981) with a = -0.5.
fn cubic(distance: f64) -> f64 {
    match distance.abs() {
        x if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        x if x < 2.0 => ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0,
        _ => 0.0,
    }
}

/// The weights with which consecutive source pixels contribute to one output pixel.
struct FilterWindow<W> {
    first_source: usize,
    weights: Vec<W>,
}

/// For each output pixel along one axis, its window with weights that sum to 1.
fn filter_windows(source_len: usize, target_len: usize) -> Vec<FilterWindow<f64>> {
    let scale = source_len as f64 / target_len as f64;
    // Widening the kernel when shrinking is what antialiases.
    let kernel_scale = scale.max(1.0);
    let mut windows = Vec::with_capacity(target_len);
    for target in 0..target_len {
        let centre = (target as f64 + 0.5) * scale;
        let first_source = ((centre - RADIUS * kernel_scale + 0.5) as usize).min(source_len);
        let end = ((centre + RADIUS * kernel_scale + 0.5) as usize).min(source_len);
        let mut weights: Vec<f64> = (first_source..end)
            .map(|source| cubic((source as f64 - centre + 0.5) / kernel_scale))
            .collect();
        let total: f64 = weights.iter().sum();
        for weight in &mut weights {
            *weight /= total;
        }
        windows.push(FilterWindow {
            first_source,
            weights,
        });
    }
    windows
}

fn to_fixed_point(weight: f64, fraction_bits: u32) -> i32 {
    (weight * f64::from(1 << fraction_bits)).round() as i32
}

/// The most fraction bits with which the largest weight still fits an `i16`.
fn fraction_bits(windows: &[FilterWindow<f64>]) -> u32 {
    let largest = windows
        .iter()
        .flat_map(|window| &window.weights)
        .copied()
        .fold(0.0, f64::max);
    (1..=MAX_FRACTION_BITS)
        .rev()
        .find(|&bits| to_fixed_point(largest, bits) <= i32::from(i16::MAX))
        .unwrap_or(1)
}

/// Resamples the middle axis: `[outer, source_len, inner]` becomes `[outer, target_len, inner]`.
fn resample(source: Vec<u8>, inner: usize, source_len: usize, target_len: usize) -> Vec<u8> {
    if source_len == target_len {
        return source;
    }
    let windows = filter_windows(source_len, target_len);
    let bits = fraction_bits(&windows);
    let windows: Vec<FilterWindow<i32>> = windows
        .into_iter()
        .map(|window| FilterWindow {
            first_source: window.first_source,
            weights: window
                .weights
                .iter()
                .map(|&weight| to_fixed_point(weight, bits))
                .collect(),
        })
        .collect();

    let mut output = Vec::with_capacity(source.len() / source_len * target_len);
    let mut sums = vec![0i32; inner];
    for line in source.chunks(source_len * inner) {
        for window in &windows {
            // Starting from one half makes the final shift round to the nearest.
            sums.fill(1 << (bits - 1));
            let inputs = line[window.first_source * inner..].chunks_exact(inner);
            for (values, weight) in inputs.zip(&window.weights) {
                for (sum, &value) in sums.iter_mut().zip(values) {
                    *sum += weight * i32::from(value);
                }
            }
            output.extend(sums.iter().map(|sum| (sum >> bits).clamp(0, 255) as u8));
        }
    }
    output
}

/// Resizes `[height, width, 3]` RGB pixels, first horizontally and then vertically. Both sizes are
/// `[height, width]`.
pub fn resize(pixels: Vec<u8>, source_size: [usize; 2], target_size: [usize; 2]) -> Vec<u8> {
    let [source_height, source_width] = source_size;
    let [target_height, target_width] = target_size;
    let resized_rows = resample(pixels, CHANNELS, source_width, target_width);
    resample(
        resized_rows,
        CHANNELS * target_width,
        source_height,
        target_height,
    )
}
