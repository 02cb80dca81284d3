//! Dividing columns among threads or ranks.

use std::ops::Range;

/// Cuts the columns into `parts` runs with about equal numbers of entries. The runs follow each
/// other and cover every column once; some may be empty.
pub(crate) fn share_columns(entries: &[u64], parts: usize) -> Vec<Range<usize>> {
    let mut left: u64 = entries.iter().sum();
    let mut end = 0;
    let mut next_share = |parts_left: usize| {
        // The goal is recomputed for each part, so that one huge column does not leave later parts empty.
        let goal = left.div_ceil(parts_left as u64);
        let (start, mut taken) = (end, 0);
        while end < entries.len()
            && (parts_left == 1 || taken == 0 || taken + entries[end].div_ceil(2) <= goal)
        {
            taken += entries[end];
            end += 1;
        }
        left -= taken;
        start..end
    };
    (1..=parts).rev().map(&mut next_share).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hundred_equal_columns_keep_thirteen_threads_equally_busy() {
        let shares = share_columns(&[1000; 100], 13);
        assert!(shares.iter().all(|share| (7..=8).contains(&share.len())), "{shares:?}");
    }

    #[test]
    fn a_huge_column_gets_a_thread_to_itself() {
        assert_eq!(share_columns(&[900, 10, 10, 10, 10], 3), [0..1, 1..3, 3..5]);
    }

    #[test]
    fn every_column_is_in_exactly_one_share_and_no_share_is_overloaded() {
        for seed in 0..500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (columns, parts) = (rng.usize(..=100), rng.usize(1..=13));
            let entries: Vec<u64> = (0..columns).map(|_| rng.u64(..10).pow(4)).collect();
            let shares = share_columns(&entries, parts);

            assert_eq!(shares.len(), parts, "seed {seed}");
            assert!(shares.iter().cloned().flatten().eq(0..columns), "seed {seed}");
            let fair = entries.iter().sum::<u64>().div_ceil(parts as u64);
            let slack = 2 * entries.iter().max().unwrap_or(&0);
            for share in shares {
                assert!(entries[share].iter().sum::<u64>() <= fair + slack, "seed {seed}");
            }
        }
    }
}
