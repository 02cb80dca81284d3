//! Remembers the steps of recent short calls, since programs make the same few calls again and again.

use super::choice::{Plan, Planner};
use super::step::{Round, Step};
use crate::call::{Buffers, crossed};
use crate::protocol::collective::Data;
use crate::protocol::signature::Signature;

const CAPACITY: usize = 16;
/// The limits of a short call. In a call with more bytes or more steps, planning takes a negligible time.
const MAX_BYTES: u64 = 1 << 20;
const MAX_STEPS: usize = 128;

/// The shape and length of a signature.
type Key = (u64, u64);

/// All the steps of one call, in order.
pub(crate) struct Schedule {
    pub algorithm: &'static str,
    pub steps: Box<[Step]>,
}

#[derive(Default)]
pub(crate) struct Schedules {
    /// A schedule of `None` marks a call that has too many steps.
    known: Vec<(Key, Option<Schedule>)>,
    /// The index of the entry that is replaced next.
    oldest: usize,
}

impl Schedules {
    /// The index of a call's schedule, if the call is short and its signature settles its steps.
    #[inline]
    pub fn find(
        &mut self,
        planner: &Planner,
        signature: &Signature,
        buffers: &Buffers,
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
    pub fn get(&self, index: usize) -> &Schedule {
        self.known[index].1.as_ref().expect("`find` gives only the index of a schedule")
    }

    fn add(&mut self, key: Key, schedule: Option<Schedule>) -> usize {
        crossed("CAPACITY", self.known.len() == CAPACITY);
        let index = self.oldest;
        self.oldest = (index + 1) % CAPACITY;
        match self.known.get_mut(index) {
            Some(entry) => *entry = (key, schedule),
            None => self.known.push((key, schedule)),
        }
        index
    }
}

fn may_be_short(&Signature { kind, element, compression, len, .. }: &Signature) -> bool {
    matches!(kind.describe().data, Data::EqualArrays | Data::Internal)
        && compression.is_none()
        && !crossed("MAX_BYTES", len * element.size() as u64 > MAX_BYTES)
}

fn list(planner: &Planner, signature: &Signature, buffers: &Buffers) -> Option<Schedule> {
    let Plan { name, mut algorithm, .. } = planner.plan(signature, buffers);
    let round = &mut Round { steps: &mut Default::default(), sizes: &[] };
    while round.steps.len() <= MAX_STEPS && algorithm.advance(round) {}
    let is_long = crossed("MAX_STEPS", round.steps.len() > MAX_STEPS);
    (!is_long).then(|| Schedule { algorithm: name, steps: round.steps.drain(..).collect() })
}
