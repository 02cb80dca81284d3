//! Columns in which a few values hold most of the weight.

use allhands::aggregate::Split;
use fastrand::Rng;

use crate::{cuts_of, one_column};

const BINS: usize = 64;

/// How many values each bin holds, when ranks take consecutive runs of the values.
fn counts(values: &[f32], ranks: usize) -> Vec<usize> {
    let parts = values.chunks(values.len().div_ceil(ranks)).map(|part| one_column(part, BINS));
    let cuts = cuts_of(&Vec::from_iter(parts), Split::Rows);
    let mut counts = vec![0; cuts.values().len()];
    values.iter().for_each(|&value| counts[cuts.bin(0, value).unwrap()] += 1);
    counts
}

#[test]
fn the_other_values_share_the_remaining_bins_equally() {
    const OTHERS: usize = 4000;
    for (heavy, copies) in [(-1.0, 36_000), (2000.5, 36_000), (1e9, 36_000), (-1.0, 396_000)] {
        let others = (0..OTHERS).map(|value| value as f32);
        let heavy_last = Vec::from_iter(others.chain(vec![heavy; copies]));
        let mut shuffled = heavy_last.clone();
        Rng::with_seed(1).shuffle(&mut shuffled);
        for (values, ranks) in [(&shuffled, 1), (&heavy_last, 5)] {
            let counts = counts(values, ranks);
            assert_eq!(counts.len(), BINS, "{heavy} on {ranks} ranks");
            assert!(counts.contains(&copies), "{heavy} shares its bin: {counts:?}");
            let most = OTHERS / (BINS - 6) + OTHERS / (7 * BINS) + 1;
            assert!(counts.iter().all(|&count| count <= most || count == copies), "{counts:?}");
        }
    }
}

#[test]
fn many_heavy_values_leave_the_rest_of_the_bins_to_a_thin_tail() {
    let heavy = (0..50_000).map(|row| (row % 50) as f32);
    let counts = counts(&Vec::from_iter(heavy.chain((100..380).map(|it| it as f32))), 2);
    assert_eq!((counts.len(), &counts[..50]), (BINS, &[1000; 50][..]));
    assert!(counts[50..].iter().all(|&count| count <= 22), "{counts:?}");
}
