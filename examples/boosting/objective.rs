//! Losses and metrics: the only code that looks at labels.

use std::convert::Infallible;

use allhands::aggregate::{self, Split};
use allhands::sketch::{Batch, ColumnKind, Sketch};
use allhands::table::Column;
use allhands::{Communicator, Result};
use serde::{Deserialize, Serialize};

use crate::data::{Data, Purpose};

/// Each class costs a tree a round and a score a row.
const MAX_CLASSES: usize = 1000;

/// The bins of scores from which ranks that split rows work out the AUC. Scores in one bin count as tied.
const SCORE_BINS: usize = 65_536;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Objective {
    LeastSquares,
    Logistic { above: f32 },
    Softmax { classes: usize },
}

impl Objective {
    pub fn choose(label: Option<&Column>, above: Option<f32>) -> Result<Self, String> {
        let classes = label.ok_or("this rank needs the label")?.categories().map(<[_]>::len);
        match (classes, above) {
            (None, None) => Ok(Self::LeastSquares),
            (None, Some(above)) => Ok(Self::Logistic { above }),
            (Some(_), Some(_)) => Err("--above needs a numeric label".to_owned()),
            (Some(2), None) => Ok(Self::Logistic { above: 0.5 }),
            (Some(classes @ 3..=MAX_CLASSES), None) => Ok(Self::Softmax { classes }),
            (Some(classes), None) => {
                Err(format!("a label needs 2 to {MAX_CLASSES} classes, and this has {classes}"))
            }
        }
    }

    /// The number of scores a row has.
    pub fn outputs(self) -> usize {
        if let Self::Softmax { classes } = self { classes } else { 1 }
    }

    /// Writes a gradient and a hessian for each output and training row. Other rows keep zeros.
    pub fn gradients(
        self,
        data: &Data,
        scores: &[Vec<f64>],
        into: &mut [f32],
    ) -> Result<(), String> {
        let pairs = into.as_chunks_mut().0;
        for row in data.rows_for(Purpose::Training) {
            let (label, score) = (data.labels[row], scores[0][row]);
            let mut set = |output: usize, pair: [f64; 2]| {
                pairs[output * data.rows() + row] = pair.map(|d| d as f32 * data.weights[row]);
            };
            let of_probability = |p: f64, truth: bool| [p - f64::from(truth), p * (1.0 - p)];
            match self {
                Self::LeastSquares => set(0, [score - f64::from(label), 1.0]),
                Self::Logistic { above } => {
                    set(0, of_probability(1.0 / (1.0 + (-score).exp()), label > above));
                }
                Self::Softmax { classes } => {
                    let top = scores[likeliest(scores, row)][row];
                    let odds = |class: usize| (scores[class][row] - top).exp();
                    let total: f64 = (0..classes).map(odds).sum();
                    for class in 0..classes {
                        set(class, of_probability(odds(class) / total, label as usize == class));
                    }
                }
            }
        }
        let finite = into.iter().all(|derivative| derivative.is_finite());
        finite.then_some(()).ok_or("a gradient overflows; scale the labels or weights down".into())
    }

    /// The metric's name and its value on the held-out rows of all ranks.
    pub async fn evaluate(
        self,
        comm: &Communicator,
        split: Split,
        data: &Data,
        scores: &[Vec<f64>],
    ) -> Result<(&'static str, f64)> {
        let rows = || data.rows_for(Purpose::HeldOut);
        let mean = async |term: &dyn Fn(usize) -> f64| {
            let sums = || Ok::<_, Infallible>((rows().map(term).sum(), rows().count() as f64));
            let (sum, count) = aggregate::apply_with_labels(comm, split, sums).await?;
            aggregate::ratio(comm, split, sum, count).await
        };
        Ok(match self {
            Self::LeastSquares => {
                let error = |row: usize| (scores[0][row] - f64::from(data.labels[row])).powi(2);
                ("RMSE", mean(&error).await?.sqrt())
            }
            Self::Softmax { .. } => {
                let right = |row| f64::from(likeliest(scores, row) == data.labels[row] as usize);
                ("accuracy", mean(&right).await?)
            }
            Self::Logistic { above } => {
                let cases: Vec<_> =
                    rows().map(|row| (scores[0][row], data.labels[row] > above)).collect();
                let area = if split == Split::Rows {
                    pooled_auc(comm, &cases).await?
                } else {
                    let measure = || Ok::<_, Infallible>(auc(cases));
                    aggregate::apply_with_labels(comm, split, measure).await?
                };
                ("AUC", area)
            }
        })
    }
}

fn likeliest(scores: &[Vec<f64>], row: usize) -> usize {
    (0..scores.len()).max_by(|&a, &b| scores[a][row].total_cmp(&scores[b][row])).unwrap_or(0)
}

/// The chance that a positive case outscores a negative one, with a tie counting half.
pub fn auc(mut cases: Vec<(f64, bool)>) -> f64 {
    cases.sort_by(|a, b| a.0.total_cmp(&b.0));
    auc_of_ties(cases.chunk_by(|a, b| a.0 == b.0).map(|tied| {
        let positives = tied.iter().filter(|(_, positive)| *positive).count();
        [tied.len() - positives, positives]
    }))
}

/// The AUC of all ranks' cases, from sums over bins of scores, so that no rank sends a case.
async fn pooled_auc(comm: &Communicator, cases: &[(f64, bool)]) -> Result<f64> {
    let mut sketch = Sketch::new([ColumnKind::Numeric], SCORE_BINS);
    sketch.push(Batch::dense_f64(&Vec::from_iter(cases.iter().map(|case| case.0)), 1));
    let cuts = sketch.cuts(comm, Split::Rows).await?;
    let mut counts = vec![0; 2 * cuts.values().len()];
    for &(score, positive) in cases {
        let bin = cuts.bin_f64(0, score).expect("a score is a number");
        counts[2 * bin + usize::from(positive)] += 1;
    }
    let counts = aggregate::sum(comm, Split::Rows, counts).await?;
    Ok(auc_of_ties(counts.as_chunks().0.iter().copied()))
}

/// Takes the numbers of negative and of positive cases that have each score, from the lowest score up.
fn auc_of_ties(ties: impl Iterator<Item = [usize; 2]>) -> f64 {
    let (mut wins, mut negatives, mut positives) = (0.0, 0.0, 0.0);
    for [tied_negatives, tied_positives] in ties.map(|counts| counts.map(|count| count as f64)) {
        wins += tied_positives * (negatives + tied_negatives / 2.0);
        (negatives, positives) = (negatives + tied_negatives, positives + tied_positives);
    }
    wins / (negatives * positives)
}
