//! The cores on which a rank may run. From these, the coordinator works out whether each rank of a
//! machine can have a core to itself.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Cores {
    /// Equal for the ranks of one kernel. Containers count as hosts of their own, yet share its cores.
    pub machine: u64,
    /// Its affinity, as a bit for each core. It is empty where the system does not tell.
    pub allowed: Vec<u64>,
    /// Equal for the ranks of one cgroup.
    pub cgroup: u64,
    /// How many cores that cgroup may keep busy.
    pub quota: u32,
}

impl Cores {
    pub const MAX_WORDS: usize = 16;

    /// Whether this rank can have a core to itself beside `neighbours`, which include it.
    pub fn suffice_beside<'a>(&self, neighbours: impl Iterator<Item = &'a Self>) -> bool {
        let (mut in_cgroup, mut rivals, mut confined) = (0, 0, 0);
        let mut reachable = [0; Self::MAX_WORDS];
        for other in neighbours {
            in_cgroup += u32::from(other.cgroup == self.cgroup);
            let common = count(self.allowed.iter().zip(&other.allowed).map(|(a, b)| a & b));
            if common > 0 {
                rivals += 1;
                confined += u32::from(common == count(other.allowed.iter().copied()));
                reachable.iter_mut().zip(&other.allowed).for_each(|(all, theirs)| *all |= theirs);
            }
        }
        in_cgroup <= self.quota
            && rivals <= count(reachable)
            && confined <= count(self.allowed.iter().copied())
    }

    /// The core for the rank with this `index` among `ranks` ranks that all have these cores. There is
    /// none unless each core gets the same number of ranks, since the kernel would then keep moving them.
    pub fn home(&self, index: usize, ranks: usize) -> Option<u16> {
        let cores = count(self.allowed.iter().copied()) as usize;
        let is_allowed = |core: &u16| self.allowed[usize::from(core / 64)] >> (core % 64) & 1 == 1;
        let all = 0..64 * self.allowed.len().min(Self::MAX_WORDS) as u16;
        (cores > 1 && ranks.is_multiple_of(cores))
            .then(|| all.filter(is_allowed).nth(index * cores / ranks))?
    }
}

fn count(words: impl IntoIterator<Item = u64>) -> u32 {
    words.into_iter().map(u64::count_ones).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rank has a mask of cores and a cgroup.
    fn suffice(quota: u32, ranks: &[(u64, u64)]) -> Vec<bool> {
        let cores = |&(mask, cgroup)| Cores { machine: 0, allowed: vec![0, mask], cgroup, quota };
        let ranks: Vec<Cores> = ranks.iter().map(cores).collect();
        ranks.iter().map(|rank| rank.suffice_beside(ranks.iter())).collect()
    }

    #[test]
    fn ranks_share_cores_only_where_their_masks_leave_no_other_way() {
        assert_eq!(suffice(8, &[(0b01, 0), (0b10, 0)]), [true; 2]);
        assert_eq!(suffice(8, &[(0b11, 0); 2]), [true; 2]);
        assert_eq!(suffice(8, &[(0b11, 0); 3]), [false; 3]);
        assert_eq!(suffice(8, &[(0b01, 0), (0b01, 0), (0b10, 0)]), [false, false, true]);
        assert_eq!(suffice(8, &[(0b01, 0), (0b01, 0), (0xff, 0)]), [false, false, true]);
    }

    #[test]
    fn neighbours_share_a_home_if_the_ranks_divide_evenly() {
        let homes = |mask, ranks| {
            let cores = Cores { allowed: vec![0, mask], ..Cores::default() };
            Vec::from_iter((0..ranks).filter_map(|index| cores.home(index, ranks)))
        };
        assert_eq!(homes(0b1010, 4), [65, 65, 67, 67]);
        assert!([homes(0b1010, 5), homes(0b1, 4), homes(0, 4)].iter().all(Vec::is_empty));
    }

    #[test]
    fn a_quota_counts_for_the_ranks_of_its_cgroup() {
        assert_eq!(suffice(1, &[(0b01, 0), (0b10, 0)]), [false; 2]);
        assert_eq!(suffice(1, &[(0b01, 0), (0b10, 1)]), [true; 2]);
    }
}
