//! Solves a multiple-choice knapsack problem by dynamic programming: one item from each list, with
//! the least total loss that fits a budget of bytes.
//!
//! For `auto`, a list is a group of matrices, an item is a quantization type for that group, and
//! the loss is the squared change in the answers' probabilities.

/// The budget is divided into at most this many units. That bounds the search's time and memory.
/// Sizes are rounded up to whole units.
const MAX_UNITS: u64 = 1 << 16;

/// One item of a list.
#[derive(Clone, Copy, Debug)]
pub struct KnapsackItem {
    pub bytes: u64,
    pub loss: f64,
}

/// Returns the index of the item chosen from each list. Of equal losses, the smallest size wins.
///
/// Each list must start with its smallest item, and those first items must fit together.
pub fn allocate(lists: &[Vec<KnapsackItem>], budget_bytes: u64) -> Vec<usize> {
    // Only the bytes beyond each list's first item are allocated.
    let spare_bytes = budget_bytes - lists.iter().map(|list| list[0].bytes).sum::<u64>();
    let unit_bytes = spare_bytes.div_ceil(MAX_UNITS).max(1);
    let spare_units = (spare_bytes / unit_bytes) as usize;
    let extra_units = |list: &[KnapsackItem], item: usize| {
        (list[item].bytes - list[0].bytes).div_ceil(unit_bytes) as usize
    };

    // `least_loss[u]` is the least loss of the lists so far that uses exactly `u` units.
    // `best_items[l][u]` is the item of list `l` that gives it, when `l` is the last list so far.
    let mut least_loss = vec![f64::INFINITY; spare_units + 1];
    least_loss[0] = 0.0;
    let mut best_items: Vec<Vec<u8>> = Vec::new();
    for list in lists {
        let best_for = |units: usize| {
            (0..list.len())
                .filter_map(|item| {
                    let units_before = units.checked_sub(extra_units(list, item))?;
                    Some((least_loss[units_before] + list[item].loss, item as u8))
                })
                .min_by(|(a, _), (b, _)| a.total_cmp(b))
                .expect("the first item takes no extra units")
        };
        let (losses, items): (Vec<f64>, Vec<u8>) = (0..=spare_units).map(best_for).unzip();
        least_loss = losses;
        best_items.push(items);
    }

    // Trace the best total back through the lists.
    let mut units = (0..=spare_units)
        .min_by(|&a, &b| least_loss[a].total_cmp(&least_loss[b]))
        .unwrap_or(0);
    let mut chosen = vec![0; lists.len()];
    for (index, items) in best_items.iter().enumerate().rev() {
        chosen[index] = usize::from(items[units]);
        units -= extra_units(&lists[index], chosen[index]);
    }
    chosen
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The summed size and loss of the `chosen` items.
    fn total(lists: &[Vec<KnapsackItem>], chosen: &[usize]) -> KnapsackItem {
        let mut total = KnapsackItem {
            bytes: 0,
            loss: 0.0,
        };
        for (list, &item) in lists.iter().zip(chosen) {
            total.bytes += list[item].bytes;
            total.loss += list[item].loss;
        }
        total
    }

    /// Every way to choose from four lists of three: the digits of each number in base 3.
    fn all_combinations() -> impl Iterator<Item = [usize; 4]> {
        (0..81).map(|number: usize| [1, 3, 9, 27].map(|place| number / place % 3))
    }

    fn sorted_list(mut items: [(u64, f64); 3], scale: u64) -> Vec<KnapsackItem> {
        items.sort_by_key(|(bytes, _)| *bytes);
        items
            .into_iter()
            .map(|(bytes, loss)| KnapsackItem {
                bytes: bytes * scale,
                loss,
            })
            .collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            cases: 64,
            ..Default::default()
        })]

        #[test]
        fn no_other_combination_that_fits_has_less_loss(
            lists in prop::array::uniform4(prop::array::uniform3((1..100u64, 0.0..1.0))),
            spare in 0..250u64,
            is_huge: bool,
        ) {
            // Huge sizes take the spare bytes past `MAX_UNITS`, so that a unit is many bytes.
            let scale = if is_huge { 1_000_003 } else { 1 };
            let lists = lists.map(|items| sorted_list(items, scale));
            // The extra `scale / 2` covers the rounding of huge sizes up to whole units.
            let budget = total(&lists, &[0; 4]).bytes + spare * scale + scale / 2;
            let best = total(&lists, &allocate(&lists, budget));
            prop_assert!(best.bytes <= budget);
            for combination in all_combinations() {
                let other = total(&lists, &combination);
                if other.bytes <= budget {
                    prop_assert!(other.loss >= best.loss);
                }
            }
        }
    }
}
