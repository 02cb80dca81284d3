//! Decides which ranks to blame when ranks disagree. The ranks that hold the same value form a *camp*.
//! The ranks outside the largest camp are blamed, or all ranks if there is a tie.

/// Each value with the ranks that hold it. The largest camp comes first, and camps of equal size are
/// ordered by their lowest rank.
pub(crate) struct Vote<T>(pub Vec<(T, Vec<usize>)>);

impl<T: PartialEq> Vote<T> {
    /// `ballots` are in rank order.
    pub fn count(ballots: impl IntoIterator<Item = (usize, T)>) -> Self {
        let mut camps: Vec<(T, Vec<usize>)> = Vec::new();
        for (rank, value) in ballots {
            match camps.iter_mut().find(|(held, _)| *held == value) {
                Some((_, ranks)) => ranks.push(rank),
                None => camps.push((value, vec![rank])),
            }
        }
        camps.sort_by_key(|(_, ranks)| std::cmp::Reverse(ranks.len()));
        Self(camps)
    }

    /// The ranks outside the largest camp, or all ranks if several camps tie for the largest.
    pub fn culprits(&self) -> impl Iterator<Item = usize> {
        let is_tied =
            matches!(&self.0[..], [(_, first), (_, second), ..] if first.len() == second.len());
        self.0.iter().skip((!is_tied).into()).flat_map(|(_, ranks)| ranks).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_camp_is_not_blamed_unless_it_is_tied() {
        let culprits =
            |values: &str| Vec::from_iter(Vote::count(values.chars().enumerate()).culprits());
        assert_eq!(culprits("aaa"), [0; 0]);
        assert_eq!(culprits("abb"), [0]);
        assert_eq!(culprits("abbc"), [0, 3]);
        assert_eq!(culprits("abab"), [0, 2, 1, 3]);
    }
}
