//! A *team* is the ranks that run an algorithm together. They are numbered from 0 as its *members*, in
//! the order that the algorithm needs. For example, a broadcast makes its root member 0.

use crate::protocol::runs::Runs;

/// Some ranks of a group as members `0..size`.
#[derive(Clone, Debug)]
pub(super) struct Team {
    pub me: usize,
    pub size: usize,
    shift: usize,
    /// `None` for the whole group in rank order.
    ranks: Option<Runs>,
}

impl Team {
    pub fn everyone(me: usize, size: usize) -> Self {
        Self { me, size, shift: 0, ranks: None }
    }

    /// The team of `ranks`, if `my_rank` is among them.
    pub fn of(ranks: impl IntoIterator<Item = usize>, my_rank: usize) -> Option<Self> {
        Self::of_runs(ranks.into_iter().collect(), my_rank)
    }

    pub fn of_runs(ranks: Runs, my_rank: usize) -> Option<Self> {
        let me = ranks.position(my_rank)?;
        Some(Self { me, size: ranks.len(), shift: 0, ranks: Some(ranks) })
    }

    /// The same team, renumbered so that member `root` is member 0.
    pub fn rooted_at(self, root: usize) -> Self {
        Self { me: self.behind(root), shift: self.wrap(self.shift + root), ..self }
    }

    /// A member's rank in the group.
    #[inline]
    pub fn rank(&self, member: usize) -> usize {
        let index = self.wrap(member + self.shift);
        self.ranks.as_ref().map_or(index, |ranks| ranks.at(index))
    }

    /// The member `distance` places after this one around the ring, for up to one lap.
    pub fn ahead(&self, distance: usize) -> usize {
        self.wrap(self.me + distance)
    }

    /// The member `distance` places before this one around the ring, for up to one lap.
    pub fn behind(&self, distance: usize) -> usize {
        self.wrap(self.me + self.size - distance)
    }

    /// The other members, from the nearest ahead.
    pub fn all_ahead(&self) -> impl Iterator<Item = usize> {
        (1..self.size).map(|distance| self.ahead(distance))
    }

    /// The other members, from the nearest behind.
    pub fn all_behind(&self) -> impl Iterator<Item = usize> {
        (1..self.size).map(|distance| self.behind(distance))
    }

    /// The distances 1, 2, 4... that are less than the team's size.
    pub fn doubling_distances(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.size.next_power_of_two().ilog2()).map(|bit| 1 << bit)
    }

    /// Our row and our column, when the members fill rows of `row_size`.
    pub fn in_grid(self, row_size: usize) -> (Self, Self) {
        let (me, place) = (self.rank(self.me), self.me % row_size);
        if row_size == self.size {
            return (self, Self::everyone(0, 1));
        }
        let row = (self.me - place..).take(row_size).map(|member| self.rank(member));
        let column = (place..self.size).step_by(row_size).map(|member| self.rank(member));
        Self::of(row, me).zip(Self::of(column, me)).expect("both pass through our place")
    }

    /// Our parent in the binomial tree rooted at member 0: our number less its lowest bit.
    pub fn parent(&self) -> Option<usize> {
        (self.me != 0).then(|| self.me & (self.me - 1))
    }

    /// Our children in that tree, nearest first.
    pub fn children(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        let (me, reach) = (self.me, self.subtree_end(self.me) - self.me);
        (0..reach.next_power_of_two().ilog2()).map(move |bit| me + (1 << bit))
    }

    /// The end of a member's subtree. The subtree is the members `member..end`, so it includes `member`
    /// itself.
    pub fn subtree_end(&self, member: usize) -> usize {
        match member {
            0 => self.size,
            _ => self.size.min(member + (1 << member.trailing_zeros())),
        }
    }

    #[inline]
    fn wrap(&self, member: usize) -> usize {
        if member >= self.size { member - self.size } else { member }
    }
}
