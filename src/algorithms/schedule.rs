//! Remembers the steps of recent short calls, since programs make the same few again and again.

use super::choice::Planner;
use super::step::{Round, Step};
use crate::call::{Buffers, crossed};
use crate::protocol::signature::{Kind, Signature};

const CAPACITY: usize = 16;
/// In a call with more of either, planning is lost in the time that the bytes take.
const MAX_BYTES: u64 = 1 << 20;
const MAX_STEPS: usize = 128;

/// The shape and length of a signature.
type Key = (u64, u64);

#[derive(Default)]
pub(crate) struct Schedules {
    /// `None` stands for too many steps.
    known: Vec<(Key, Option<Box<[Step]>>)>,
    /// The next to be replaced.
    oldest: usize,
}

impl Schedules {
    /// Where a call's [`steps`](Self::steps) are, if it is short and its signature settles them.
    #[inline]
    pub fn find(
        &mut self,
        planner: &Planner,
        signature: &Signature,
        buffers: &mut Buffers,
    ) -> Option<usize> {
        let key = (signature.shape(), signature.len);
        let index = match self.known.iter().position(|(known, _)| *known == key) {
            Some(index) => index,
            None if may_be_short(signature) => self.add(key, list(planner, signature, buffers)),
            None => return None,
        };
        self.known[index].1.is_some().then_some(index)
    }

    #[inline]
    pub fn steps(&self, index: usize) -> &[Step] {
        self.known[index].1.as_deref().expect("`find` gives only those with steps")
    }

    fn add(&mut self, key: Key, steps: Option<Box<[Step]>>) -> usize {
        crossed("CAPACITY", self.known.len() == CAPACITY);
        let index = self.oldest;
        self.oldest = (index + 1) % CAPACITY;
        match self.known.get_mut(index) {
            Some(entry) => *entry = (key, steps),
            None => self.known.push((key, steps)),
        }
        index
    }
}

fn may_be_short(&Signature { kind, element, compression, len, .. }: &Signature) -> bool {
    use Kind::*;
    let reduces = matches!(kind, AllReduce | Reduce | ReduceScatter | Scan | ExclusiveScan);
    (reduces || matches!(kind, Broadcast | AllGather | Gather | AllToAll | Barrier))
        && compression.is_none()
        && !crossed("MAX_BYTES", len * element.size() as u64 > MAX_BYTES)
}

fn list(planner: &Planner, signature: &Signature, buffers: &mut Buffers) -> Option<Box<[Step]>> {
    let mut algorithm = planner.plan(signature, buffers).algorithm;
    let round = &mut Round { steps: &mut Default::default(), sizes: &[] };
    while round.steps.len() <= MAX_STEPS && algorithm.advance(round) {}
    let is_long = crossed("MAX_STEPS", round.steps.len() > MAX_STEPS);
    (!is_long).then(|| round.steps.drain(..).collect())
}
