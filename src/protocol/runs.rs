//! A compact list of ranks, stored as runs with a fixed step, such as "0 to 4,095 in steps of 8".

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::config::MAX_WORLD_SIZE;

/// A list of numbers, stored as runs. Within a run, each number differs from the previous number by the
/// same step.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub(crate) struct Runs(Arc<[Run]>);

#[derive(Deserialize)]
struct Unchecked(Arc<[Run]>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Run {
    first: usize,
    /// Adding the step wraps around, so a run may descend.
    step: usize,
    /// The length of the list up to this run's end.
    end: usize,
}

impl Run {
    #[inline]
    fn at(self, offset: usize) -> usize {
        self.first.wrapping_add(self.step.wrapping_mul(offset))
    }
}

impl Runs {
    /// Each run is given as its first number, its step and its length.
    pub fn of_runs(runs: impl IntoIterator<Item = (usize, usize, usize)>) -> Self {
        let mut end = 0;
        let runs = runs.into_iter().filter(|&(.., len)| len > 0).map(|(first, step, len)| {
            end += len;
            Run { first, step, end }
        });
        Self(runs.collect())
    }

    pub fn up_to(len: usize) -> Self {
        Self::of_runs([(0, 1, len)])
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.last().map_or(0, |run| run.end)
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<usize> {
        let place = self.0.partition_point(|run| run.end <= index);
        let start = place.checked_sub(1).map_or(0, |before| self.0[before].end);
        Some(self.0.get(place)?.at(index - start))
    }

    #[inline]
    pub fn at(&self, index: usize) -> usize {
        self.get(index).expect("the index is within the list")
    }

    pub fn position(&self, number: usize) -> Option<usize> {
        self.with_starts().find_map(|(start, run)| {
            let distance = number.wrapping_sub(run.first) as isize;
            let offset = distance.checked_div(run.step as isize).unwrap_or(0) as usize;
            (offset < run.end - start && run.at(offset) == number).then(|| start + offset)
        })
    }

    pub fn contains(&self, number: usize) -> bool {
        self.position(number).is_some()
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> + Clone {
        self.with_starts().flat_map(|(start, run)| (0..run.end - start).map(move |it| run.at(it)))
    }

    fn with_starts(&self) -> impl Iterator<Item = (usize, Run)> + Clone {
        [0].into_iter().chain(self.0.iter().map(|run| run.end)).zip(self.0.iter().copied())
    }
}

impl FromIterator<usize> for Runs {
    fn from_iter<I: IntoIterator<Item = usize>>(numbers: I) -> Self {
        let mut runs: Vec<(usize, usize, usize)> = Vec::new();
        for number in numbers {
            match runs.last_mut() {
                Some((first, step, len @ 1)) => (*step, *len) = (number.wrapping_sub(*first), 2),
                Some((first, step, len))
                    if first.wrapping_add(step.wrapping_mul(*len)) == number =>
                {
                    *len += 1
                }
                _ => runs.push((number, 0, 1)),
            }
        }
        Self::of_runs(runs)
    }
}

/// Checks a list that a peer has sent, since a few bytes could otherwise stand for an enormous list.
impl TryFrom<Unchecked> for Runs {
    type Error = &'static str;

    fn try_from(Unchecked(runs): Unchecked) -> Result<Self, Self::Error> {
        let runs = Self(runs);
        let ends_ascend = runs.with_starts().all(|(start, run)| start < run.end);
        let is_sane = ends_ascend && runs.len() <= MAX_WORLD_SIZE;
        if is_sane { Ok(runs) } else { Err("a list of ranks is too long") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::codec;

    #[test]
    fn any_list_is_kept_whole() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let list: Vec<usize> = (0..rng.usize(..12)).map(|_| rng.usize(..5)).collect();
            let runs = Runs::from_iter(list.iter().copied());
            assert!(runs.iter().eq(list.iter().copied()) && runs.len() == list.len());
            for probe in 0..13 {
                assert_eq!(runs.get(probe), list.get(probe).copied());
                assert_eq!(runs.position(probe), list.iter().position(|&it| it == probe));
            }
        }
    }

    #[test]
    fn a_regular_list_is_short_and_an_endless_one_is_refused() {
        let send = |runs: Runs| {
            let mut bytes = Vec::new();
            codec::encode(&runs, &mut bytes).unwrap();
            codec::decode::<Runs, 64>(&bytes).map(|received| received == runs)
        };
        assert_eq!(send((0..MAX_WORLD_SIZE).rev().filter(|&it| it != 700).collect()), Ok(true));
        assert!(send(Runs::up_to(MAX_WORLD_SIZE + 1)).unwrap_err().contains("too long"));
    }
}
