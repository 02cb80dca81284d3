//! Grows one tree, a level at a time, from histograms of gradients.
//!
//! When the table is split by rows, the ranks sum their histograms, and so all choose the same fork. When
//! it is split by columns, each rank offers its best fork, and the rank with the winning fork tells the
//! other ranks which way each row goes.

use allhands::aggregate::{self, Split};
use allhands::sketch::ColumnKind;
use allhands::{Communicator, Op, Result};
use serde::{Deserialize, Serialize};

use crate::data::Binned;

// XGBoost's defaults for eta, lambda and min_child_weight.
const LEARNING_RATE: f64 = 0.3;
const L2_PENALTY: f64 = 1.0;
const MIN_LEAF_HESSIAN: f64 = 1.0;
/// Less than this is rounding.
const MIN_GAIN: f64 = 1e-6;

/// The sums of the gradients and of the hessians of some rows.
type Sums = [f64; 2];

fn add(sums: Sums, more: Sums) -> Sums {
    [sums[0] + more[0], sums[1] + more[1]]
}

fn subtract(sums: Sums, part: Sums) -> Sums {
    [sums[0] - part[0], sums[1] - part[1]]
}

/// The value of a leaf that lowers its rows' loss the most.
fn best_value([gradient, hessian]: Sums) -> f64 {
    -gradient / (hessian + L2_PENALTY)
}

fn loss_saved(sums: Sums) -> f64 {
    -sums[0] * best_value(sums)
}

/// What all ranks learn of a fork. Its column and rule stay with the rank that found it.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Offer {
    gain: f64,
    rank: usize,
    sides: [Sums; 2],
}

struct Fork {
    offer: Offer,
    column: usize,
    /// For each of the column's bins, and last for a missing value.
    goes_right: Vec<bool>,
}

pub struct Grower<'a> {
    pub comm: &'a Communicator,
    pub split: Split,
    pub binned: &'a Binned,
    pub depth: u8,
}

impl Grower<'_> {
    /// The one score that suits all rows best, to a second-order estimate.
    pub async fn base_score(&self, gradients: &[[f32; 2]]) -> Result<f64> {
        let [gradient, hessian] = gradients.iter().map(|g| g.map(f64::from)).fold([0.0; 2], add);
        aggregate::ratio(self.comm, self.split, -gradient, hessian).await
    }

    /// Adds a tree to `scores`, and returns the column and gain of each fork in our columns.
    pub async fn grow(
        &self,
        gradients: &[[f32; 2]],
        scores: &mut [f64],
    ) -> Result<Vec<(usize, f64)>> {
        let mut nodes: Vec<Vec<usize>> = vec![(0..scores.len()).collect()];
        let mut gains = Vec::new();
        for level in 1..=self.depth {
            let mut totals = Vec::new();
            let mut forks = Vec::new();
            for histogram in self.histograms(&nodes, gradients).await?.chunks(self.width()) {
                let (&total, bins) = histogram.as_chunks().0.split_last().expect("a total is last");
                totals.push(total);
                forks.push(self.best_fork(bins, total));
            }
            let offers = self.settle(&mut forks).await?;
            gains.extend(forks.iter().flatten().map(|fork| (fork.column, fork.offer.gain)));
            let goes_right = self.directions(&nodes, &forks, scores.len()).await?;

            let mut make_leaf = |rows: &[usize], sums| {
                rows.iter().for_each(|&row| scores[row] += LEARNING_RATE * best_value(sums));
            };
            for ((rows, offer), total) in std::mem::take(&mut nodes).iter().zip(offers).zip(totals)
            {
                let Some(Offer { sides, .. }) = offer else {
                    make_leaf(rows, total);
                    continue;
                };
                let (right, left): (Vec<_>, _) =
                    rows.iter().partition(|&row| goes_right[row / 64] >> (row % 64) & 1 == 1);
                if level < self.depth {
                    nodes.extend([left, right]);
                } else {
                    make_leaf(&left, sides[0]);
                    make_leaf(&right, sides[1]);
                }
            }
        }
        Ok(gains)
    }

    /// The numbers in a node's histogram: sums for each bin, then for the whole node.
    fn width(&self) -> usize {
        2 * (self.binned.cuts.values().len() + 1)
    }

    async fn histograms(&self, nodes: &[Vec<usize>], gradients: &[[f32; 2]]) -> Result<Vec<f64>> {
        let mut histograms = vec![0.0; nodes.len() * self.width()];
        for (rows, histogram) in nodes.iter().zip(histograms.chunks_mut(self.width())) {
            let (total, bins) = histogram.as_chunks_mut().0.split_last_mut().expect("never empty");
            for &row in rows {
                let sums = gradients[row].map(f64::from);
                *total = add(*total, sums);
                self.binned.row(row).for_each(|bin| bins[bin] = add(bins[bin], sums));
            }
        }
        aggregate::sum(self.comm, self.split, histograms).await
    }

    fn best_fork(&self, histogram: &[Sums], total: Sums) -> Option<Fork> {
        let cuts = &self.binned.cuts;
        let mut best: Option<Fork> = None;
        for (column, &[start, end]) in cuts.pointers().array_windows().enumerate() {
            let bins = &histogram[start..end];
            let missing = subtract(total, bins.iter().copied().fold([0.0; 2], add));
            let mut order: Vec<usize> = (0..bins.len()).collect();
            if cuts.kinds()[column] == ColumnKind::Categorical {
                // The best set of categories is a run of them in the order of their values.
                order.sort_by(|&a, &b| best_value(bins[a]).total_cmp(&best_value(bins[b])));
            }
            let mut to_beat = best.as_ref().map_or(MIN_GAIN, |fork| fork.offer.gain);
            let (mut present, mut found) = ([0.0; 2], None);
            for (last_left, &bin) in order.iter().enumerate() {
                present = add(present, bins[bin]);
                for (left, missing_right) in [(present, true), (add(present, missing), false)] {
                    let right = subtract(total, left);
                    let gain = loss_saved(left) + loss_saved(right) - loss_saved(total);
                    if gain > to_beat && left[1].min(right[1]) >= MIN_LEAF_HESSIAN {
                        let offer = Offer { gain, rank: self.comm.rank(), sides: [left, right] };
                        (to_beat, found) = (gain, Some((offer, last_left, missing_right)));
                    }
                }
            }
            if let Some((offer, last_left, missing_right)) = found {
                let mut goes_right = vec![true; bins.len()];
                order[..=last_left].iter().for_each(|&bin| goes_right[bin] = false);
                goes_right.push(missing_right);
                best = Some(Fork { offer, column, goes_right });
            }
        }
        best
    }

    /// Each node's best offer among all ranks. Those of our forks that lost are dropped.
    async fn settle(&self, forks: &mut [Option<Fork>]) -> Result<Vec<Option<Offer>>> {
        let ours: Vec<_> = forks.iter().map(|fork| Some(fork.as_ref()?.offer)).collect();
        if self.split == Split::Rows {
            return Ok(ours);
        }
        // A tie goes to the lower rank, as it goes to the earlier column within one.
        let merge = |lower: Vec<Option<Offer>>, upper: Vec<Option<Offer>>| {
            let gain = |offer: Option<Offer>| offer.map_or(0.0, |offer| offer.gain);
            lower
                .into_iter()
                .zip(upper)
                .map(|(a, b)| if gain(b) > gain(a) { b } else { a })
                .collect()
        };
        let winners = self.comm.all_reduce_value(ours, merge).await?;
        for (fork, winner) in forks.iter_mut().zip(&winners) {
            fork.take_if(|_| winner.is_some_and(|winner| winner.rank != self.comm.rank()));
        }
        Ok(winners)
    }

    /// A bit for each row, set if it goes right.
    async fn directions(
        &self,
        nodes: &[Vec<usize>],
        forks: &[Option<Fork>],
        row_count: usize,
    ) -> Result<Vec<u64>> {
        let mut bits = vec![0u64; row_count.div_ceil(64)];
        for (rows, fork) in nodes.iter().zip(forks) {
            let Some(Fork { column, goes_right, .. }) = fork else { continue };
            let pointers = self.binned.cuts.pointers();
            let bins = pointers[*column]..pointers[column + 1];
            for &row in rows {
                let bin = self.binned.row(row).find(|bin| bins.contains(bin)).unwrap_or(bins.end);
                bits[row / 64] |= u64::from(goes_right[bin - bins.start]) << (row % 64);
            }
        }
        if self.split == Split::Rows {
            Ok(bits)
        } else {
            self.comm.all_reduce(bits, Op::BitOr).await
        }
    }
}
