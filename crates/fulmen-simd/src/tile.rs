//! A tile of sums that stays in registers along a whole panel.

use std::hint::black_box;
use std::mem::MaybeUninit;

use crate::{Left, Line, PANEL, Scales, TILE_ROWS};

/// The vectors of an instruction set. A value of the type proves that the CPU has it.
pub trait Vectors: Copy {
    /// It divides [`PANEL`].
    const LANES: usize;
    type Floats: Copy;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32]) -> Self::Floats;
    fn store(self, vector: Self::Floats, values: &mut [f32]);
    /// `a · b + c`
    fn multiply_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;

    #[inline(always)]
    fn multiply(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        self.multiply_add(a, b, self.splat(-0.0))
    }
}

/// Sums of products of `T`.
pub trait Products<T>: Vectors {
    type Factors: Copy;
    type Sums: Copy;

    fn zero(self) -> Self::Sums;
    fn spread(self, value: T) -> Self::Factors;
    fn factors(self, values: &[T]) -> Self::Factors;
    fn add_product(self, sums: Self::Sums, a: Self::Factors, b: Self::Factors) -> Self::Sums;
    fn to_floats(self, sums: Self::Sums) -> Self::Floats;

    /// Called just before a tile's loop.
    #[inline(always)]
    fn place_loop(self) {}
}

impl<V: Vectors> Products<f32> for V {
    type Factors = V::Floats;
    type Sums = V::Floats;

    #[inline(always)]
    fn zero(self) -> V::Floats {
        self.splat(0.0)
    }

    #[inline(always)]
    fn spread(self, value: f32) -> V::Floats {
        self.splat(value)
    }

    #[inline(always)]
    fn factors(self, values: &[f32]) -> V::Floats {
        self.load(values)
    }

    #[inline(always)]
    fn add_product(self, sums: V::Floats, a: V::Floats, b: V::Floats) -> V::Floats {
        self.multiply_add(a, b, sums)
    }

    #[inline(always)]
    fn to_floats(self, sums: V::Floats) -> V::Floats {
        sums
    }
}

/// A place in the output. A float is added to, and one that is not initialized is written without being read.
pub trait Slot: Sized {
    /// What the slots hold, with zeros after them.
    fn starts(slots: &[Self]) -> [f32; PANEL];
    /// Overwrites the slots.
    fn set(slots: &mut [Self], values: &[f32]);
}

impl Slot for f32 {
    #[inline(always)]
    fn starts(slots: &[f32]) -> [f32; PANEL] {
        let mut values = [0.0; PANEL];
        values[..slots.len()].copy_from_slice(slots);
        values
    }

    #[inline(always)]
    fn set(slots: &mut [f32], values: &[f32]) {
        slots.copy_from_slice(values);
    }
}

impl Slot for MaybeUninit<f32> {
    #[inline(always)]
    fn starts(_: &[Self]) -> [f32; PANEL] {
        [0.0; PANEL]
    }

    #[inline(always)]
    fn set(slots: &mut [Self], values: &[f32]) {
        slots.write_copy_of_slice(values);
    }
}

/// `output += left · panels`, for up to [`TILE_ROWS`] rows.
pub struct Job<'a, 'b, T, S> {
    pub left: Left<'a, T>,
    /// Panels of `left.depth` lines each, as many as cover the output's width.
    pub panels: &'a [Line<T>],
    pub scales: Option<Scales<'a>>,
    pub output: &'a mut [&'b mut [S]],
}

impl<T: Copy, S: Slot> Job<'_, '_, T, S> {
    /// A tile is `WIDE` vectors across, and `NARROW`, which make one panel, where fewer panels remain.
    #[inline(always)]
    pub fn run<V: Products<T>, const WIDE: usize, const NARROW: usize>(mut self, vectors: V) {
        const { assert!(NARROW * V::LANES == PANEL && WIDE.is_multiple_of(NARROW)) };
        let (count, mut panel) = (self.output[0].len().div_ceil(PANEL), 0);
        while WIDE > NARROW && panel + WIDE / NARROW <= count {
            self.of_any_height::<V, WIDE>(vectors, panel);
            panel += WIDE / NARROW;
        }
        for panel in panel..count {
            self.of_any_height::<V, NARROW>(vectors, panel);
        }
    }

    #[inline(always)]
    fn of_any_height<V: Products<T>, const ACROSS: usize>(&mut self, vectors: V, panel: usize) {
        match self.output.len() {
            1 => self.tile::<V, 1, ACROSS>(vectors, panel),
            2 => self.tile::<V, 2, ACROSS>(vectors, panel),
            3 => self.tile::<V, 3, ACROSS>(vectors, panel),
            4 => self.tile::<V, 4, ACROSS>(vectors, panel),
            5 => self.tile::<V, 5, ACROSS>(vectors, panel),
            _ => self.tile::<V, TILE_ROWS, ACROSS>(vectors, panel),
        }
    }

    #[inline(always)]
    fn tile<V: Products<T>, const ROWS: usize, const ACROSS: usize>(
        &mut self,
        vectors: V,
        first_panel: usize,
    ) {
        let Left {
            values,
            depth,
            strides: [row_stride, stride],
        } = self.left;
        let panels = &self.panels[first_panel * depth..][..ACROSS * V::LANES / PANEL * depth];
        let last = (ROWS - 1)
            .saturating_mul(row_stride)
            .saturating_add(depth.saturating_sub(1).saturating_mul(stride));
        assert!(self.output.len() == ROWS && last < values.len());

        // Hidden from the compiler, which would otherwise find each row from the last by an addition in the loop.
        let rows: [_; ROWS] = black_box(std::array::from_fn(|row| {
            values[row * row_stride..].as_ptr()
        }));
        vectors.place_loop();
        let mut sums = [[vectors.zero(); ACROSS]; ROWS];
        for step in 0..depth {
            let mut right = [vectors.spread(values[0]); ACROSS];
            for (at, right) in right.iter_mut().enumerate() {
                // SAFETY: `panels` was cut to `depth` lines for each panel that the vectors span.
                let line = unsafe { panels.get_unchecked(at * V::LANES / PANEL * depth + step) };
                *right = vectors.factors(&line.0[at * V::LANES % PANEL..]);
            }
            for (row, sums) in rows.iter().zip(&mut sums) {
                // SAFETY: this is `values` at `last` at most, which was checked.
                let factor = vectors.spread(unsafe { *row.add(step * stride) });
                for at in 0..ACROSS {
                    sums[at] = vectors.add_product(sums[at], factor, right[at]);
                }
            }
        }

        let (first, width) = (first_panel * PANEL, ACROSS * V::LANES);
        let (mut by_column, mut by_row) = ([vectors.splat(1.0); ACROSS], [1.0; ROWS]);
        if let Some(Scales { rows, columns }) = self.scales {
            by_row.copy_from_slice(&rows[..ROWS]);
            for (at, scales) in by_column.iter_mut().enumerate() {
                *scales = vectors
                    .load(&columns[first_panel + at * V::LANES / PANEL].0[at * V::LANES % PANEL..]);
            }
        }
        for row in 0..ROWS {
            let (mut results, scale) = (by_column, vectors.splat(by_row[row]));
            for at in 0..ACROSS {
                results[at] = vectors.multiply(vectors.to_floats(sums[row][at]), by_column[at]);
            }
            match self.output[row].get_mut(first..first + width) {
                Some(output) => {
                    for (at, result) in results.into_iter().enumerate() {
                        put(
                            vectors,
                            result,
                            scale,
                            &mut output[at * V::LANES..][..V::LANES],
                        );
                    }
                }
                None => {
                    let mut spare = [[0.0; PANEL]; ACROSS];
                    for (at, result) in results.into_iter().enumerate() {
                        vectors.store(result, &mut spare.as_flattened_mut()[at * V::LANES..]);
                    }
                    put_edge(
                        spare.as_flattened(),
                        by_row[row],
                        &mut self.output[row][first..],
                    );
                }
            }
        }
    }
}

#[inline(always)]
fn put<V: Vectors, S: Slot>(vectors: V, result: V::Floats, scale: V::Floats, slots: &mut [S]) {
    let mut values = S::starts(slots);
    vectors.store(
        vectors.multiply_add(result, scale, vectors.load(&values)),
        &mut values,
    );
    S::set(slots, &values[..V::LANES]);
}

/// Out of line, which keeps a tile's own end short enough to unroll.
#[cold]
#[inline(never)]
fn put_edge<S: Slot>(results: &[f32], scale: f32, output: &mut [S]) {
    for (slot, result) in output.chunks_mut(1).zip(results) {
        S::set(slot, &[S::starts(slot)[0] + result * scale]);
    }
}
