//! Cuts and quantiles against an exact sort.

use allhands::aggregate::Split;
use allhands::sketch::{Batch, ColumnKind::Numeric, Sketch};
use fastrand::Rng;

use crate::{cuts_of, on_ranks, one_column, sketch_of};

const ROWS: usize = 320_000;

fn normal(rng: &mut Rng) -> f32 {
    ((-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos()) as f32
}

/// Checks the rows that `draw(rng, row)` gives, dealt to the ranks in consecutive runs.
fn check(draw: impl Fn(&mut Rng, usize) -> (f32, f32)) {
    let mut rng = Rng::with_seed(7);
    let mut rows: Vec<(f32, f32)> = (0..ROWS).map(|row| draw(&mut rng, row)).collect();
    let (values, weights): (Vec<f32>, Vec<f32>) = rows.iter().copied().unzip();
    rows.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
    let mut below = vec![0.0];
    rows.iter().for_each(|row| below.push(below[below.len() - 1] + f64::from(row.1)));
    let weight_of = |equal: &[(f32, f32)]| equal.iter().map(|row| f64::from(row.1)).sum();
    let heaviest = rows.chunk_by(|a, b| a.0 == b.0).map(weight_of).fold(0.0, f64::max);

    for (ranks, bins) in [(1, 256), (4, 256), (64, 256), (1, 16), (7, 64), (64, 64)] {
        let run = ROWS.div_ceil(ranks);
        let parts = values.chunks(run).zip(weights.chunks(run));
        let sketches: Vec<Sketch> = parts
            .map(|(v, w)| sketch_of(&[Numeric], bins, Batch::dense(v, 1).weights(w)))
            .collect();
        let cuts = cuts_of(&sketches, Split::Rows);
        assert_eq!(cuts.values().len(), bins);

        let bin = below[ROWS] / bins as f64;
        let errors = cuts.values()[..bins - 1].iter().zip(1..).map(|(&cut, index)| {
            (below[rows.partition_point(|row| row.0 < cut)] / bin - f64::from(index)).abs()
        });
        let worst = errors.fold(0.0, f64::max);
        let promised = 1.0 / 16.0 + heaviest / bin / 2.0;
        assert!(worst <= promised.min(0.1), "{worst} of a bin on {ranks} ranks with {bins} bins");
    }
}

#[test]
fn normal_values() {
    check(|rng, _| (normal(rng), 1.0));
}

#[test]
fn heavy_tails() {
    check(|rng, _| (normal(rng) / normal(rng), 1.0));
}

#[test]
fn sorted_values_so_that_each_rank_has_its_own_range() {
    check(|_, row| (row as f32, 1.0));
    check(|_, row| (-(row as f32), 1.0));
}

#[test]
fn weighted_values() {
    check(|rng, _| {
        let value = normal(rng);
        (value, rng.f32() * if value > 1.0 { 10.0 } else { 1.0 })
    });
}

#[test]
fn ranks_that_differ_in_range_and_in_weight() {
    check(|rng, row| {
        let rank = (row / (ROWS / 64)) as f32;
        (rank * rank + normal(rng) * (1.0 + rank), 1.0 + rank)
    });
}

#[test]
fn quantiles_are_within_the_bound_and_exact_at_the_ends() {
    let mut values: Vec<f32> = (0..90_000).map(|value| value as f32).collect();
    Rng::with_seed(3).shuffle(&mut values);
    let bound = 90_000.0 / 100.0 / 16.0 + 1.0;
    on_ranks(3, async |comm| {
        let sketch = one_column(values.chunks(30_000).nth(comm.rank()).unwrap(), 100);
        let quantiles = sketch.quantiles(comm, Split::Rows).await.unwrap();
        for fraction in [0.001, 0.5, 0.99] {
            let exact = fraction * 90_000.0;
            assert!((f64::from(quantiles.quantile(0, fraction).unwrap()) - exact).abs() <= bound);
            assert!((quantiles.weight_below(0, exact as f32).unwrap() - exact).abs() <= bound);
        }
        let ends = [0.0, 1.0, 1.5, f64::NAN].map(|fraction| quantiles.quantile(0, fraction));
        assert_eq!(ends, [Some(0.0), Some(89_999.0), None, None]);
        assert_eq!(quantiles.weight_below(0, f32::INFINITY), Some(90_000.0));
        assert_eq!(quantiles.quantile(1, 0.5), None);
    });
}

#[test]
fn the_error_shrinks_towards_both_ends() {
    const ROWS: u32 = 100_000;
    // Each value is its own rank, so an answer shows how far off it is.
    let ascending: Vec<f32> = (0..ROWS).map(|value| value as f32).collect();
    let mut shuffled = ascending.clone();
    Rng::with_seed(4).shuffle(&mut shuffled);
    for (values, ranks) in [(&shuffled, 1), (&shuffled, 8), (&ascending, 3)] {
        let parts = Vec::from_iter(values.chunks(values.len().div_ceil(ranks)));
        let all = on_ranks(ranks, async |comm| {
            one_column(parts[comm.rank()], 16).quantiles(comm, Split::Rows).await.unwrap()
        });
        for distance in (1..2000).map(f64::from) {
            for exact in [distance, f64::from(ROWS) - distance] {
                let found = all[0].quantile_f64(0, (exact + 0.5) / f64::from(ROWS)).unwrap();
                assert!((found - exact).abs() <= distance / 16.0 + 0.5, "{found} for {exact}");
                let below = all[0].weight_below_f64(0, exact).unwrap();
                assert!((below - exact).abs() <= distance / 16.0, "{below} below {exact}");
            }
        }
    }
}
