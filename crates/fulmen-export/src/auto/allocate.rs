//! One choice from each list, with the least total harm that fits the room: a multiple-choice knapsack.

/// The room is counted in this many units at most. Sizes are rounded up to whole units.
const UNITS: u64 = 1 << 16;

#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub bytes: u64,
    pub harm: f64,
}

/// The index chosen from each list. Lists start with their smallest choice, and those must fit together.
/// Of equally harmful totals, the smallest wins.
pub fn allocate(lists: &[Vec<Choice>], room: u64) -> Vec<usize> {
    let spare = room - lists.iter().map(|list| list[0].bytes).sum::<u64>();
    let unit = spare.div_ceil(UNITS).max(1);
    let cost =
        |list: &[Choice], at: usize| (list[at].bytes - list[0].bytes).div_ceil(unit) as usize;

    // For each amount of spare room that is used, the least harm so far, and each list's part in it.
    let mut harms = vec![f64::INFINITY; (spare / unit) as usize + 1];
    harms[0] = 0.0;
    let mut steps = Vec::new();
    for list in lists {
        let best = |used: usize| {
            let totals = (0..list.len()).filter_map(|at| {
                Some((
                    harms[used.checked_sub(cost(list, at))?] + list[at].harm,
                    at as u8,
                ))
            });
            totals
                .min_by(|a, b| a.0.total_cmp(&b.0))
                .expect("the first choice costs nothing")
        };
        let (next, step): (Vec<f64>, Vec<u8>) = (0..harms.len()).map(best).unzip();
        harms = next;
        steps.push(step);
    }
    let mut used = (0..harms.len())
        .min_by(|&a, &b| harms[a].total_cmp(&harms[b]))
        .unwrap_or(0);
    let mut chosen = vec![0; lists.len()];
    for (index, step) in steps.iter().enumerate().rev() {
        chosen[index] = usize::from(step[used]);
        used -= cost(&lists[index], chosen[index]);
    }
    chosen
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        #[test]
        fn no_other_combination_that_fits_does_less_harm(
            lists in prop::array::uniform4(prop::array::uniform3((1..100u64, 0.0..1.0))),
            spare in 0..250u64,
            is_huge: bool,
        ) {
            let scale = if is_huge { 1_000_003 } else { 1 };
            let lists = lists.map(|mut list| {
                list.sort_by_key(|(bytes, _)| *bytes);
                Vec::from(list.map(|(bytes, harm)| Choice { bytes: bytes * scale, harm }))
            });
            let total = |chosen: &[usize]| {
                lists.iter().zip(chosen).fold((0, 0.0), |(bytes, harm), (list, &at)| (bytes + list[at].bytes, harm + list[at].harm))
            };
            // Half a step more, which covers the rounding of huge sizes.
            let room = total(&[0; 4]).0 + spare * scale + scale / 2;
            let (bytes, harm) = total(&allocate(&lists, room));
            let all = (0..81).map(|code: usize| total(&[1, 3, 9, 27].map(|place| code / place % 3)));
            prop_assert!(bytes <= room && all.filter(|other| other.0 <= room).all(|other| other.1 >= harm));
        }
    }
}
