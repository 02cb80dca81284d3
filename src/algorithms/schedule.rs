//! Remembers the steps of recent short calls, since programs make the same few calls again and again.

use super::choice::{Plan, Planner};
use super::step::{Area, Local, Round, Step};
use crate::call::{Buffers, crossed};
use crate::protocol::collective::Data;
use crate::protocol::signature::{Key, Signature};
use crate::reduce::{self, Kernel};

const CAPACITY: usize = 16;
/// The limits of a short call. In a call with more bytes or more steps, planning takes a negligible time.
const MAX_BYTES: u64 = 1 << 20;
const MAX_STEPS: usize = 128;

/// All the steps of one call, in order, and what else its signature settles.
pub(crate) struct Schedule {
    pub signature: Signature,
    pub synchronises: bool,
    pub kernel: Option<Kernel>,
    pub algorithm: &'static str,
    /// They use no sizes, and of the local steps only copies, combinations and resizing of the scratch area.
    pub steps: Box<[Step]>,
    /// The length that the output must be given first, unless the call works in place.
    pub output_bytes: Option<usize>,
    /// The bytes that the latest such call could read and could write. They have passed the handle's checks.
    pub checked_lens: Option<(usize, usize)>,
}

/// A call's signature, and whether the call has both an input and an output. An all-reduce, for example, takes
/// different steps with both buffers than it does in place.
type Variant = (Key, bool);

#[inline(always)]
fn variant(key: Key, (input, output): (usize, usize)) -> Variant {
    (key, input > 0 && output > 0)
}

#[derive(Default)]
pub(crate) struct Schedules {
    /// A schedule of `None` marks a call that has too many steps.
    known: Vec<(Variant, Option<Schedule>)>,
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
        let key = variant(signature.key(), (buffers.input.len(), buffers.output.len()));
        let index = match self.position(key) {
            Some(index) => index,
            None if may_be_short(signature) => self.add(key, list(planner, signature, buffers)),
            None => return None,
        };
        self.known[index].1.is_some().then_some(index)
    }

    /// The index of a call's schedule, if the latest call with this signature had buffers of these lengths.
    #[inline]
    pub fn find_repeated(&self, key: Key, lens: (usize, usize)) -> Option<usize> {
        let has_lens = |&index: &usize| {
            self.known[index].1.as_ref().is_some_and(|it| it.checked_lens == Some(lens))
        };
        self.position(variant(key, lens)).filter(has_lens)
    }

    #[inline]
    pub fn get_mut(&mut self, index: usize) -> &mut Schedule {
        self.known[index].1.as_mut().expect("`find` gives only the index of a schedule")
    }

    #[inline]
    fn position(&self, key: Variant) -> Option<usize> {
        self.known.iter().position(|(known, _)| *known == key)
    }

    #[inline]
    pub fn get(&self, index: usize) -> &Schedule {
        self.known[index].1.as_ref().expect("`find` gives only the index of a schedule")
    }

    fn add(&mut self, key: Variant, schedule: Option<Schedule>) -> usize {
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
    if crossed("MAX_STEPS", round.steps.len() > MAX_STEPS) {
        return None;
    }
    let mut output_bytes = None;
    round.steps.retain(|step| match *step {
        Step::Local(Local::Resize { area: Area::Output, len }) => {
            output_bytes = Some(len);
            false
        }
        _ => true,
    });
    Some(Schedule {
        signature: *signature,
        synchronises: !signature.kind.is_rooted(),
        kernel: signature.op.and_then(|op| reduce::kernel(signature.element, op)),
        algorithm: name,
        steps: round.steps.drain(..).collect(),
        output_bytes,
        checked_lens: None,
    })
}
