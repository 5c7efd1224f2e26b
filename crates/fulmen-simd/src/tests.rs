//! Compares the micro-kernels with naive loops, for every instruction set that this CPU has.
//!
//! AVX-512's tile shape is also run on portable vectors, so that it is tested on any CPU.

use std::mem::MaybeUninit;

use crate::gemm::MicroGemm;
use crate::portable::Portable;
use crate::{
    Int16Pair, Int16Scales, Isa, LhsRows, MAX_INT16_DEPTH, PANEL_WIDTH, PanelRow, TILE_ROWS,
    WIDE_ROW_COLUMNS, WideGemm, WideRow, quantize_i16,
};

/// The limits on a GEMM's error, relative to the product of the norms of a row and a column.
const F32_TOLERANCE: f64 = 1e-5;
const INT16_TOLERANCE: f64 = 8e-4;

/// A matrix, as a function from a row and a depth to a value.
type MatrixFn<'a> = &'a dyn Fn(usize, usize) -> f32;

fn noise(row: usize, k: usize) -> f32 {
    ((row * 977 + k).pow(2) as f64).sin() as f32
}

fn build_rows(count: usize, depth: usize, matrix: MatrixFn) -> Vec<Vec<f32>> {
    (0..count)
        .map(|row| (0..depth).map(|k| matrix(row, k)).collect())
        .collect()
}

/// Packs the columns of a right-hand matrix into panels, and pads the last panel with zeros.
fn pack_panels<T: Copy + Default>(columns: &[Vec<T>]) -> Vec<PanelRow<T>> {
    let mut panel_rows = Vec::new();
    for panel in columns.chunks(PANEL_WIDTH) {
        for k in 0..panel[0].len() {
            panel_rows.push(PanelRow(std::array::from_fn(|lane| {
                panel.get(lane).map_or(T::default(), |column| column[k])
            })));
        }
    }
    panel_rows
}

/// Returns the quantized rows, and the scale of each.
fn quantize_rows(rows: &[Vec<f32>]) -> (Vec<Vec<Int16Pair>>, Vec<f32>) {
    let quantize_row = |row: &Vec<f32>| {
        let mut pairs = vec![[0; 2]; row.len() / 2];
        let scale = quantize_i16(row, &mut pairs);
        (pairs, scale)
    };
    rows.iter().map(quantize_row).unzip()
}

fn exact_dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter()
        .zip(b)
        .map(|(&a, &b)| f64::from(a) * f64::from(b))
        .sum()
}

/// The operands of one product.
struct GemmCase {
    lhs_rows: Vec<Vec<f32>>,
    rhs_columns: Vec<Vec<f32>>,
    depth: usize,
}

impl GemmCase {
    /// Checks that `gemm` adds this product to its output.
    #[track_caller]
    fn assert_adds_product(&self, name: &str, tolerance: f64, gemm: &dyn Fn(&mut [&mut [f32]])) {
        let height = self.lhs_rows.len();
        let width = self.rhs_columns.len();
        let depth = self.depth;
        let mut output = vec![0.0f32; height * width];
        // The second call shows that the GEMM adds to the output and does not overwrite it.
        for _ in 0..2 {
            let mut rows: Vec<&mut [f32]> = output.chunks_mut(width).collect();
            gemm(&mut rows);
        }
        for (index, &found) in output.iter().enumerate() {
            let row = &self.lhs_rows[index / width];
            let column = &self.rhs_columns[index % width];
            let expected = exact_dot(row, column);
            let error = (f64::from(found) / 2.0 - expected).abs();
            let norms = (exact_dot(row, row) * exact_dot(column, column)).sqrt();
            assert!(
                error <= tolerance * norms + 1e-12,
                "{name}, {height}x{depth}x{width}, at {index}: {found} for twice {expected}"
            );
        }
    }

    /// Checks the `f32` GEMM with a row-major and a column-major left-hand matrix.
    #[track_caller]
    fn check_f32(&self) {
        let depth = self.depth;
        let panels = pack_panels(&self.rhs_columns);
        let row_major_values = self.lhs_rows.concat();
        let column_major_values: Vec<f32> = (0..depth)
            .flat_map(|k| self.lhs_rows.iter().map(move |row| row[k]))
            .collect();
        let row_major = LhsRows {
            values: &row_major_values,
            depth,
            strides: [depth, 1],
        };
        let column_major = LhsRows {
            values: &column_major_values,
            depth,
            strides: [1, self.lhs_rows.len()],
        };
        for lhs in [row_major, column_major] {
            for isa in Isa::supported() {
                self.assert_adds_product(isa.name(), F32_TOLERANCE, &|output| {
                    isa.gemm_f32(lhs, &panels, output)
                });
            }
            self.assert_adds_product("wide tiles", F32_TOLERANCE, &|output| {
                let gemm = MicroGemm {
                    lhs,
                    panels: &panels,
                    scales: None,
                    output,
                };
                gemm.run::<_, 3, 1>(Portable::<16>);
            });
        }
    }

    /// Checks the int16 GEMM with an initialized and an uninitialized output.
    #[track_caller]
    fn check_int16(&self) {
        let height = self.lhs_rows.len();
        let width = self.rhs_columns.len();
        let (lhs_pairs, row_scales) = quantize_rows(&self.lhs_rows);
        let lhs_pairs = lhs_pairs.concat();
        let (rhs_pairs, column_scales) = quantize_rows(&self.rhs_columns);
        let panels = pack_panels(&rhs_pairs);
        // The columns' scales are packed like a matrix of depth 1.
        let column_scales: Vec<Vec<f32>> =
            column_scales.into_iter().map(|scale| vec![scale]).collect();
        let column_scales = pack_panels(&column_scales);
        let lhs = LhsRows {
            values: &lhs_pairs,
            depth: self.depth / 2,
            strides: [self.depth / 2, 1],
        };
        let scales = Int16Scales {
            rows: &row_scales,
            columns: &column_scales,
        };

        for isa in Isa::supported() {
            self.assert_adds_product(isa.name(), INT16_TOLERANCE, &|output| {
                isa.gemm_i16(lhs, &panels, scales, output)
            });
            self.assert_adds_product("uninitialized output", INT16_TOLERANCE, &|output| {
                // A slot that is read, or never written, leaves a NaN in the result.
                let mut slots = vec![MaybeUninit::new(f32::NAN); height * width];
                let mut rows: Vec<&mut [MaybeUninit<f32>]> = slots.chunks_mut(width).collect();
                isa.gemm_i16(lhs, &panels, scales, &mut rows);
                // SAFETY: all slots were initialized from the start.
                let results = unsafe { slots.assume_init_ref() };
                let sums = output.iter_mut().flat_map(|row| row.iter_mut());
                for (sum, result) in sums.zip(results) {
                    *sum += result;
                }
            });
        }
        self.assert_adds_product("wide int16 tiles", INT16_TOLERANCE, &|output| {
            let gemm = MicroGemm {
                lhs,
                panels: &panels,
                scales: Some(scales),
                output,
            };
            gemm.run::<_, 3, 1>(Portable::<16>);
        });
    }
}

#[track_caller]
fn check_gemms(height: usize, depth: usize, width: usize, lhs: MatrixFn, rhs: MatrixFn) {
    let case = GemmCase {
        lhs_rows: build_rows(height, depth, lhs),
        rhs_columns: build_rows(width, depth, rhs),
        depth,
    };
    case.check_f32();
    case.check_int16();
}

#[test]
fn gemms_are_right_at_the_edges_of_tiles_and_panels() {
    for height in 1..=TILE_ROWS {
        // A panel has 16 columns, and a wide tile 48. Depths are even, as the int16 GEMM takes
        // pairs.
        for (depth, width) in [
            (2, 1),
            (6, 7),
            (32, 15),
            (34, 16),
            (8, 17),
            (4, 47),
            (4, 48),
            (62, 65),
            (MAX_INT16_DEPTH, 96),
        ] {
            check_gemms(height, depth, width, &noise, &|row, k| noise(row + 9, k));
        }
    }
}

#[test]
fn wide_gemms_are_right_at_the_edges_of_tiles_and_vectors() {
    const DEPTH: usize = 19;

    let wide_row = |seed| WideRow(std::array::from_fn(|column| noise(seed, column)));
    let rhs: Vec<WideRow> = (100..100 + DEPTH).map(wide_row).collect();
    let scales = wide_row(200);
    for isa in Isa::supported() {
        for rows in [1, 3, 4, 7, 8, 9, 17] {
            for columns in [1, 4, 5, 8, 9, 16, 17, 24, 25, 32, 33, WIDE_ROW_COLUMNS] {
                // The left-hand matrix is stored by rows when overwriting, and else by columns.
                for (output_scales, strides) in [(None, [DEPTH, 1]), (Some(&scales), [1, rows])] {
                    let values = build_rows(1, rows * DEPTH, &noise).concat();
                    let before: Vec<WideRow> = match output_scales {
                        Some(_) => (300..300 + rows).map(wide_row).collect(),
                        None => vec![WideRow::splat(f32::NAN); rows],
                    };
                    let mut output = before.clone();
                    isa.gemm_wide(WideGemm {
                        lhs: LhsRows {
                            values: &values,
                            depth: DEPTH,
                            strides,
                        },
                        rhs: &rhs,
                        columns,
                        output_scales,
                        output: &mut output,
                    });
                    for (row, column) in (0..rows * columns).map(|at| (at / columns, at % columns))
                    {
                        let term =
                            |k: usize| values[row * strides[0] + k * strides[1]] * rhs[k].0[column];
                        let kept = output_scales
                            .map_or(0.0, |scales| before[row].0[column] * scales.0[column]);
                        let want = kept + (0..DEPTH).map(term).sum::<f32>();
                        let error = (output[row].0[column] - want).abs();
                        assert!(error < 1e-5, "{} {rows}x{columns}", isa.name());
                    }
                }
            }
        }
    }
}

#[test]
fn extreme_values_do_not_overflow_an_int16_gemm() {
    let extremes: [MatrixFn; 6] = [
        &|_, _| 1.0,
        &|_, _| -1e15,
        &|_, k| if k == 0 { -3.0 } else { 0.0 },
        &|_, k| if k < 2 { 8e6 } else { 1e-3 },
        &|row, k| if (row + k) % 2 == 0 { 1.0 } else { -1.0 },
        &|_, _| 0.0,
    ];
    let tiny: MatrixFn = &|_, _| 1e-30;
    for lhs in extremes.into_iter().chain([tiny]) {
        for rhs in extremes {
            check_gemms(TILE_ROWS, MAX_INT16_DEPTH, 17, lhs, rhs);
        }
    }
}

#[test]
fn quantization_keeps_four_digits() {
    let values: Vec<f32> = (0..MAX_INT16_DEPTH).map(|k| noise(1, k)).collect();
    let mut pairs = [[0; 2]; MAX_INT16_DEPTH / 2];
    let scale = quantize_i16(&values, &mut pairs);
    let first_half = pairs.iter().map(|pair| pair[0]);
    let second_half = pairs.iter().map(|pair| pair[1]);
    for (quantized, value) in first_half.chain(second_half).zip(&values) {
        // This is just over half of a step: the norm is about 18, so the scale is about 5.5e-4.
        assert!((f32::from(quantized) * scale - value).abs() < 3e-4);
    }
}

#[test]
fn a_value_that_is_not_finite_gives_a_scale_that_is_not_finite() {
    for value in [f32::NAN, f32::INFINITY] {
        let scale = quantize_i16(&[1.0, value], &mut [[0; 2]]);
        assert!(!scale.is_finite(), "{value}");
    }
}

#[test]
fn transposing_puts_each_row_in_its_lane() {
    // AVX2 transposes in blocks of eight, so this is two blocks and a remainder.
    const DEPTH: usize = 19;

    let rows: [[f32; DEPTH]; PANEL_WIDTH] =
        std::array::from_fn(|row| std::array::from_fn(|k| noise(row, k)));
    for isa in Isa::supported() {
        let mut panel = [PanelRow([f32::NAN; PANEL_WIDTH]); DEPTH];
        isa.transpose(&rows, &mut panel);
        for (k, panel_row) in panel.iter().enumerate() {
            assert_eq!(panel_row.0, rows.map(|row| row[k]), "{}", isa.name());
        }
    }
}

#[test]
fn the_best_instruction_set_is_the_fastest_supported_one() {
    let names: Vec<&str> = Isa::supported().into_iter().map(Isa::name).collect();
    assert_eq!(Isa::best().name(), *names.last().unwrap());
    println!("ran {names:?}");
}
