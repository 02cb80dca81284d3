//! A few numbers by which ranks can tell whether their copies of a tensor differ.

use serde::{Deserialize, Serialize};

/// Ranks on unlike processors may round an update differently, so states are not compared bit by bit.
const ROUNDING: f64 = 1e-3;
/// The most values in a tensor's sample.
const SAMPLED: usize = 64;

/// What is compared of a tensor of floats. The norm shows a large change anywhere in the tensor. The sample
/// shows small changes all over it, which would cancel in the norm.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Summary {
    norm: f64,
    sample: Vec<f64>,
}

impl Summary {
    pub fn of<T: Copy + Into<f64>>(values: &[T]) -> Self {
        // An odd stride keeps the sample from lying in one column of a typical matrix.
        let sample = values.iter().step_by(values.len().div_ceil(SAMPLED) | 1);
        let norm = values.iter().map(|&it| it.into().abs()).sum();
        Self { norm, sample: sample.map(|&it| it.into()).collect() }
    }

    pub fn is_like(&self, other: &Self) -> bool {
        are_close(&[self.norm], &[other.norm]) && are_close(&self.sample, &other.sample)
    }
}

/// Values that are not finite must be in the same places, and are otherwise left out.
fn are_close(ours: &[f64], theirs: &[f64]) -> bool {
    let pairs = || ours.iter().zip(theirs);
    let finite = || pairs().filter(|(ours, _)| ours.is_finite());
    let gap: f64 = finite().map(|(ours, theirs)| (ours - theirs).abs()).sum();
    pairs().all(|(ours, theirs)| ours.is_finite() == theirs.is_finite())
        && gap <= ROUNDING * finite().map(|(ours, _)| ours.abs()).sum::<f64>()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_is_no_drift_but_changes_that_cancel_or_that_miss_the_sample_are() {
        let is_like = |change: fn(usize) -> f32| {
            let changed = Vec::from_iter((0..4096).map(|at| 1.0 + change(at)));
            Summary::of(&[1f32; 4096]).is_like(&Summary::of(&changed))
        };
        assert!(is_like(|_| 1e-5));
        assert!(!is_like(|at| [0.01, -0.01][at % 2]));
        assert!(!is_like(|at| if at == 1 { 10.0 } else { 0.0 }));
        assert!(!is_like(|at| if at == 1 { f32::NAN } else { 0.0 }));
        for values in [&[][..], &[0.0], &[f32::NAN, f32::NEG_INFINITY, 1.0]] {
            assert!(Summary::of(values).is_like(&Summary::of(values)));
        }
    }
}
