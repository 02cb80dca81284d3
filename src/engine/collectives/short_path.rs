//! The *short path* of a collective performs the remembered steps of a short call one after another, on
//! plain slices and with no state machine.
//!
//! Both paths send the same frames, so a state machine can take the call over at any step. It does so when
//! a link is full, when the driver is about to sleep, and when anything else happens to the group's calls.

use tracing::{Level, Span, debug, enabled};

use super::{Collectives, MAX_UNSYNCHRONISED, Paused, Progress};
use crate::algorithms::{self, Area, Direction, Landing, Local, Schedule, Step, replay};
use crate::call::{Buffer, Buffers, Call, Request, Site, crossed, last_step};
use crate::engine::outbox::{Outbox, Waiter};
use crate::engine::payload::Payload;
use crate::engine::wire::Reduction;
use crate::protocol::signature::{Key, Signature};
use crate::reduce;

/// As [`Buffers::as_slices`].
type Slices<'a> = (&'a [u8], &'a mut [u8]);

impl Collectives {
    /// Runs a call that repeats an earlier call, for as long as `goes_on` allows, and says whether it has
    /// finished. If not, it must be [taken over](Self::take_over) next. `None` means that nothing was done.
    #[inline(always)]
    pub fn repeat(
        &mut self,
        key: Key,
        (input, output): Slices<'_>,
        site: Site,
        goes_on: impl FnMut(usize) -> bool,
        out: &mut Outbox,
    ) -> Option<bool> {
        if !self.is_plain() || enabled!(Level::DEBUG) {
            return None;
        }
        let schedule = self.schedules.find_repeated(key, (input.len(), output.len()))?;
        let mut progress = self.enter(schedule, site);
        let is_finished = self.follow(&mut progress, (input, output), goes_on, out);
        if !crossed("short path repeated", is_finished) {
            self.left_at = Some(progress);
        }
        Some(is_finished)
    }

    /// The signature of the call that [`repeat`](Self::repeat) has left unfinished.
    pub fn left_signature(&self) -> Signature {
        self.left_at.as_ref().expect("a call has just been left unfinished").stamp.signature
    }

    /// Takes the call that [`repeat`](Self::repeat) has left unfinished.
    pub fn take_over(&mut self, Call { buffers, site, .. }: Call, waiter: Waiter) {
        let progress = self.left_at.take().expect("a call has just been left unfinished");
        self.paused = Some(Paused { progress, buffers, site, waiter, span: Span::none() });
    }

    /// Runs the call on the short path if it can, for as long as `goes_on` allows. Returns the buffers if
    /// the call finishes there. Otherwise the call goes on as after [`submit`](Self::submit).
    #[inline]
    pub fn run_or_submit(
        &mut self,
        mut call: Call,
        waiter: impl FnOnce() -> Waiter,
        goes_on: impl FnMut(usize) -> bool,
        out: &mut Outbox,
    ) -> Option<Box<Buffers>> {
        let Some(schedule) = self.prepare(&mut call) else {
            self.submit(call, waiter(), None, out);
            return None;
        };
        let (site, mut buffers) = (call.site, call.buffers);
        let mut progress = self.enter(schedule, site);
        let trace = || self.trace(&progress.stamp, self.schedules.get(schedule).algorithm);
        let span = if enabled!(Level::DEBUG) { trace() } else { Span::none() };
        if self.follow(&mut progress, slices_of(&mut buffers), goes_on, out) {
            debug!(parent: &span, "finished on the short path");
            return Some(buffers);
        }
        self.paused = Some(Paused { progress, buffers, site, waiter: waiter(), span });
        None
    }

    /// Goes on with the paused call as far as it can without waiting, and returns the bytes moved.
    #[inline]
    pub(super) fn resume(&mut self, out: &mut Outbox) -> usize {
        let Some(mut call) = self.paused.take() else { return 0 };
        let mut total = 0;
        let goes_on = |moved| {
            total += moved;
            moved > 0
        };
        if self.follow(&mut call.progress, slices_of(&mut call.buffers), goes_on, out) {
            debug!(parent: &call.span, "finished on the short path");
            out.finish(call.waiter, Ok(call.buffers));
            return total + 1;
        }
        let step = self.schedules.get(call.progress.schedule).steps[call.progress.taken];
        self.paused = Some(call);
        if matches!(step, Step::Transfer(it) if it.direction != Direction::Send) {
            return total;
        }
        self.leave_short_path();
        total + 1
    }

    /// Gives the paused call, if there is one, to a state machine.
    #[inline]
    pub(super) fn leave_short_path(&mut self) {
        if crossed("short path left", self.paused.is_some()) {
            self.launch_paused();
        }
    }

    fn launch_paused(&mut self) {
        let Some(Paused { progress, buffers, site, waiter, span }) = self.paused.take() else {
            return;
        };
        let (schedule, taken) = (self.schedules.get(progress.schedule), progress.taken);
        debug!(parent: &span, "left the short path after {taken} steps");
        let mut payload = Payload::new(progress.stamp, buffers);
        let scratch = std::mem::replace(&mut self.scratch, Buffer::resizable::<u8>(Vec::new()));
        payload.workspace.scratch = Some(Box::new(scratch));
        let rest = replay(schedule.steps[taken..].to_vec());
        self.launch(payload, rest, schedule.synchronises, site, waiter, span);
    }

    #[inline(always)]
    fn is_plain(&self) -> bool {
        self.is_idle()
            && !self.is_halted
            && self.limit.is_none()
            && self.unsynchronised < MAX_UNSYNCHRONISED
    }

    /// Finds the call's schedule and gives its output the right length, if it can take the short path.
    #[inline]
    fn prepare(&mut self, Call { request, buffers, .. }: &mut Call) -> Option<usize> {
        let (Request::Collective(signature), true) = (request, self.is_plain()) else {
            return None;
        };
        let index = self.schedules.find(&self.planner, signature, buffers)?;
        let schedule = self.schedules.get_mut(index);
        if let Some(bytes) = schedule.output_bytes {
            buffers.output.resize(bytes).ok()?;
        }
        let (input, output) = buffers.as_slices()?;
        schedule.checked_lens = Some((input.len(), output.len()));
        Some(index)
    }

    #[inline(always)]
    fn enter(&mut self, schedule: usize, site: Site) -> Progress {
        let Schedule { signature, synchronises, .. } = *self.schedules.get(schedule);
        Progress { stamp: self.stamp(signature, synchronises, site), schedule, taken: 0 }
    }

    /// Takes steps until one cannot be completed, and says whether the call has finished.
    #[inline(always)]
    fn follow(
        &mut self,
        Progress { stamp, schedule, taken }: &mut Progress,
        (input, output): Slices<'_>,
        mut goes_on: impl FnMut(usize) -> bool,
        out: &mut Outbox,
    ) -> bool {
        let Schedule { steps, kernel, signature, synchronises, .. } = self.schedules.get(*schedule);
        let mut memory = Memory { input, output, scratch: &mut self.scratch };
        while let Some(step) = steps.get(*taken) {
            let is_done = match step {
                Step::Transfer(transfer) => match transfer.direction {
                    Direction::Send => {
                        self.transfers.send_now(transfer, stamp, memory.get(transfer.span), out)
                    }
                    Direction::Receive(landing) => {
                        let kernel = kernel.filter(|_| landing != Landing::Copy);
                        let reduction = kernel
                            .map(|kernel| Reduction { kernel, unit: signature.element.size() });
                        let target = (memory.get_mut(transfer.span), reduction);
                        self.transfers.receive_now(transfer.peer, stamp, target, &mut goes_on, out)
                    }
                },
                Step::Local(local) => memory.perform(local),
                Step::Wait => true,
            };
            if !is_done {
                return false;
            }
            *taken += 1;
        }
        if let Some(step) = last_step(signature, self.members.rank, self.members.world_ranks.len())
        {
            step(memory.output);
        }
        self.history.finish(*synchronises);
        crossed("short path finished", true)
    }
}

#[inline(always)]
fn slices_of(buffers: &mut Buffers) -> Slices<'_> {
    buffers.as_slices().expect("only buffers in one piece take the short path")
}

/// The memory that a schedule's spans refer to.
struct Memory<'a> {
    input: &'a [u8],
    output: &'a mut [u8],
    scratch: &'a mut Buffer,
}

impl Memory<'_> {
    #[inline(always)]
    fn get(&self, span: algorithms::Span) -> &[u8] {
        match span.area {
            Area::Scratch => self.scratch.piece(span.start, span.len),
            _ => of_caller(self.input, self.output, span),
        }
    }

    #[inline(always)]
    fn get_mut(&mut self, span: algorithms::Span) -> &mut [u8] {
        match span.area {
            Area::Scratch => self.scratch.piece_mut(span.start, span.len),
            _ => &mut self.output[span.start..][..span.len],
        }
    }

    /// Says whether the step has succeeded. If not, a state machine tries it again, and reports why.
    #[inline(always)]
    fn perform(&mut self, local: &Local) -> bool {
        match *local {
            Local::Copy { from, to } if to.area == Area::Scratch => {
                reduce::copy(
                    self.scratch.piece_mut(to.start, to.len),
                    of_caller(self.input, self.output, from),
                );
            }
            Local::Copy { from, to } => {
                let source = match from.area {
                    Area::Scratch => self.scratch.piece(from.start, from.len),
                    _ => &self.input[from.start..][..from.len],
                };
                reduce::copy(&mut self.output[to.start..][..to.len], source);
            }
            Local::Resize { len, .. } => return self.scratch.resize(len).is_ok(),
            Local::Combine { operands, len, element, op } => {
                let (first, others) = self.get_mut(operands).split_at_mut(len);
                reduce::combine(element, op, first, others);
            }
            Local::Encode { .. } | Local::Decode { .. } | Local::Merge => return false,
        }
        true
    }
}

/// A call that works in place, and may not write, has its data in the input.
#[inline(always)]
fn of_caller<'a>(input: &'a [u8], output: &'a [u8], span: algorithms::Span) -> &'a [u8] {
    let is_output = span.area == Area::Output && !output.is_empty();
    let bytes = if is_output { output } else { input };
    &bytes[span.start..][..span.len]
}
