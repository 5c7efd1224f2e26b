//! Every instruction set that this CPU has, and AVX-512's shape of tile on plain arrays, against naive loops.

use std::mem::MaybeUninit;

use crate::portable::Portable;
use crate::tile::Job;
use crate::{Isa, Left, Line, MAX_ROUNDED_DEPTH, PANEL, Pair, Scales, TILE_ROWS, check, round};

type Values<'a> = &'a dyn Fn(usize, usize) -> f32;

fn noise(row: usize, at: usize) -> f32 {
    ((row * 977 + at).pow(2) as f64).sin() as f32
}

fn panels<T: Copy + Default>(rows: &[Vec<T>]) -> Vec<Line<T>> {
    let line = |panel: &[Vec<T>], at: usize| {
        Line(std::array::from_fn(|lane| {
            panel.get(lane).map_or(T::default(), |row| row[at])
        }))
    };
    rows.chunks(PANEL)
        .flat_map(|panel| (0..panel[0].len()).map(move |at| line(panel, at)))
        .collect()
}

fn rounded(rows: &[Vec<f32>]) -> (Vec<Vec<Pair>>, Vec<f32>) {
    let run = |row: &Vec<f32>| {
        let mut pairs = vec![[0; 2]; row.len() / 2];
        let scale = round(row, &mut pairs);
        (pairs, scale)
    };
    rows.iter().map(run).unzip()
}

/// Errors are relative to the product of the two rows' lengths.
#[track_caller]
fn check_products([height, depth, width]: [usize; 3], left: Values, right: Values) {
    let matrix = |count: usize, values: Values| {
        Vec::from_iter((0..count).map(|row| Vec::from_iter((0..depth).map(|at| values(row, at)))))
    };
    let (left, right) = (matrix(height, left), matrix(width, right));
    let dot = |a: &[f32], b: &[f32]| {
        a.iter()
            .zip(b)
            .map(|(&a, &b)| f64::from(a) * f64::from(b))
            .sum::<f64>()
    };
    let compare = |name: &str, limit: f64, add: &dyn Fn(&mut [&mut [f32]])| {
        let mut output = vec![0.0; height * width];
        // Twice, as it must add to what is there.
        (0..2).for_each(|_| add(&mut Vec::from_iter(output.chunks_mut(width))));
        for (at, &found) in output.iter().enumerate() {
            let (a, b) = (&left[at / width], &right[at % width]);
            let error = (f64::from(found) / 2.0 - dot(a, b)).abs();
            assert!(
                error <= limit * (dot(a, a) * dot(b, b)).sqrt() + 1e-12,
                "{name}, {height}x{depth}x{width}, at {at}: {found} for twice {}",
                dot(a, b)
            );
        }
    };

    let (by_row, by_column) = (
        left.concat(),
        Vec::from_iter((0..depth).flat_map(|at| left.iter().map(move |row| row[at]))),
    );
    let (floats, (left_pairs, row_scales), (right_pairs, column_scales)) =
        (panels(&right), rounded(&left), rounded(&right));
    let (left_pairs, pairs) = (left_pairs.concat(), panels(&right_pairs));
    let column_scales = panels(&Vec::from_iter(
        column_scales.into_iter().map(|scale| vec![scale]),
    ));
    let (runs, scales) = (
        Left {
            values: &left_pairs,
            depth: depth / 2,
            strides: [depth / 2, 1],
        },
        Scales {
            rows: &row_scales,
            columns: &column_scales,
        },
    );
    for left in [
        Left {
            values: &by_row,
            depth,
            strides: [depth, 1],
        },
        Left {
            values: &by_column,
            depth,
            strides: [1, height],
        },
    ] {
        Isa::supported().into_iter().for_each(|isa| {
            compare(isa.name(), 1e-5, &|output| {
                isa.add_floats(left, &floats, output)
            })
        });
        compare("wide", 1e-5, &|output| {
            Job {
                left,
                panels: &floats,
                scales: None,
                output,
            }
            .run::<_, 3, 1>(Portable::<16>)
        });
    }
    Isa::supported().into_iter().for_each(|isa| {
        compare(isa.name(), 8e-4, &|output| {
            isa.add_rounded(runs, &pairs, scales, output)
        })
    });
    for isa in Isa::supported() {
        compare("unread", 8e-4, &|output| {
            let mut fresh = vec![MaybeUninit::new(f32::NAN); height * width];
            isa.add_rounded(
                runs,
                &pairs,
                scales,
                &mut Vec::from_iter(fresh.chunks_mut(width)),
            );
            // SAFETY: they were initialized from the start.
            let fresh = unsafe { fresh.assume_init_ref() };
            output
                .iter_mut()
                .flat_map(|row| row.iter_mut())
                .zip(fresh)
                .for_each(|(sum, value)| *sum += value);
        });
    }
    compare("wide, rounded", 8e-4, &|output| {
        Job {
            left: runs,
            panels: &pairs,
            scales: Some(scales),
            output,
        }
        .run::<_, 3, 1>(Portable::<16>)
    });
}

#[test]
fn products_at_the_edges_of_tiles_and_panels() {
    for height in 1..=TILE_ROWS {
        for (depth, width) in [
            (2, 1),
            (6, 7),
            (32, 15),
            (34, 16),
            (8, 17),
            (4, 47),
            (4, 48),
            (62, 65),
            (MAX_ROUNDED_DEPTH, 96),
        ] {
            check_products([height, depth, width], &noise, &|row, at| {
                noise(row + 9, at)
            });
        }
    }
}

#[test]
fn no_values_overflow_a_rounded_sum() {
    let extremes: [Values; 7] = [
        &|_, _| 1.0,
        &|_, _| -1e15,
        &|_, at| if at == 0 { -3.0 } else { 0.0 },
        &|_, at| if at < 2 { 8e6 } else { 1e-3 },
        &|row, at| if (row + at) % 2 == 0 { 1.0 } else { -1.0 },
        &|_, _| 0.0,
        &|_, _| 1e-30,
    ];
    for left in extremes {
        extremes
            .iter()
            .take(6)
            .for_each(|right| check_products([TILE_ROWS, MAX_ROUNDED_DEPTH, 17], left, right));
    }
}

#[test]
fn rounding_keeps_four_digits_and_passes_damage_on() {
    let (values, mut pairs) = (
        Vec::from_iter((0..MAX_ROUNDED_DEPTH).map(|at| noise(1, at))),
        [[0; 2]; MAX_ROUNDED_DEPTH / 2],
    );
    let scale = round(&values, &mut pairs);
    let in_order = [0, 1]
        .into_iter()
        .flat_map(|half| pairs.map(|pair| pair[half]));
    assert!(
        in_order
            .zip(&values)
            .all(|(rounded, value)| (f32::from(rounded) * scale - value).abs() < 3e-4)
    );
    assert!(
        [f32::NAN, f32::INFINITY]
            .iter()
            .all(|&bad| !round(&[1.0, bad], &mut pairs).is_finite())
    );
}

#[test]
fn transposing_puts_each_row_in_its_lane() {
    let rows: [[f32; 19]; PANEL] =
        std::array::from_fn(|row| std::array::from_fn(|at| noise(row, at)));
    for isa in Isa::supported() {
        let mut panel = [Line([f32::NAN; PANEL]); 19];
        isa.transpose(&rows, &mut panel);
        assert!(
            (0..19).all(|at| panel[at].0 == rows.map(|row| row[at])),
            "{}",
            isa.name()
        );
    }
}

#[test]
fn the_best_instruction_set_passes_its_start_up_check() {
    assert!(Isa::supported().into_iter().all(check::agrees));
    assert_eq!(Isa::best().name(), Isa::supported().pop().unwrap().name());
    println!(
        "ran {:?}",
        Vec::from_iter(Isa::supported().into_iter().map(Isa::name))
    );
}
