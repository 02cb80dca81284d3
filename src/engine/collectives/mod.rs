//! Runs a group's collective calls: queues them, starts their algorithms, and reports their outcomes.
//!
//! Calls start in order and finish in order. A call starts as soon as the previous call has started all
//! its transfers, so the links see no gap between calls.
//!
//! A call that finds nothing else under way may take the [`short_path`], which has no state machine.

mod short_path;

use std::collections::VecDeque;
use std::task::{Context, Poll};

use tracing::{Span, debug, debug_span};

use crate::algorithms::{Action, Algorithm, Direction, Machine, Planner, Schedules};
use crate::call::{Buffer, Buffers, Call, OwnFault, Request, Site, crossed};
use crate::engine::history::SharedHistory;
use crate::engine::members::Members;
use crate::engine::outbox::{EngineEvent, Outbox, Waiter};
use crate::engine::payload::Payload;
use crate::engine::transfers::{Running, Transfers};
use crate::error::Error;
use crate::protocol::collective::{Kind, Shape};
use crate::protocol::control::WORLD;
use crate::protocol::frame::Stamp;
use crate::protocol::signature::Signature;
use crate::reduce;

const MAX_RUNNING: usize = 64;
/// After this many rooted calls in a row, the next call begins with a barrier. A root could otherwise
/// run ahead without end, and its history of unconfirmed calls would grow with it.
const MAX_UNSYNCHRONISED: u32 = 1024;

pub(super) struct Collectives {
    members: Members,
    generation: u64,
    planner: Planner,
    schedules: Schedules,
    /// The scratch area of the short path.
    scratch: Buffer,
    /// The call that is on the short path while nobody drives it. There are then no other calls.
    paused: Option<Paused>,
    /// Where a call has left the short path, until the call is handed in with its buffers.
    left_at: Option<Progress>,
    history: SharedHistory,
    queued: VecDeque<(Call, Waiter)>,
    running: VecDeque<Running>,
    pub transfers: Transfers,
    #[expect(clippy::vec_box, reason = "they move to and from `running`")]
    spare_machines: Vec<Box<Machine>>,
    /// No step can start until a transfer moves, or a call arrives or ends.
    is_blocked: bool,
    next_call: u64,
    hash: u64,
    unsynchronised: u32,
    /// The number of the first call that a departed member never finished, and its error.
    limit: Option<(u64, Error)>,
    /// The cause with which a call first failed. All later calls get the same cause.
    error: Option<Error>,
    /// We have reported a fault of our own, and start nothing more.
    is_halted: bool,
}

/// How far a call has come on the short path.
struct Progress {
    stamp: Stamp,
    schedule: usize,
    /// The number of steps that are done.
    taken: usize,
}

struct Paused {
    progress: Progress,
    buffers: Box<Buffers>,
    site: Site,
    waiter: Waiter,
    span: Span,
}

impl Collectives {
    pub fn new(
        members: Members,
        generation: u64,
        planner: Planner,
        history: SharedHistory,
    ) -> Self {
        Self {
            transfers: Transfers::new(members.clone()),
            members,
            generation,
            planner,
            schedules: Schedules::default(),
            scratch: Buffer::resizable::<u8>(Vec::new()),
            paused: None,
            left_at: None,
            history,
            queued: VecDeque::new(),
            running: VecDeque::new(),
            spare_machines: Vec::new(),
            is_blocked: false,
            next_call: 0,
            hash: 0,
            unsynchronised: 0,
            limit: None,
            error: None,
            is_halted: false,
        }
    }

    /// Queues a call, or fails it at once with `refusal`.
    #[inline(always)]
    pub fn submit(&mut self, call: Call, waiter: Waiter, refusal: Option<Error>, out: &mut Outbox) {
        self.leave_short_path();
        self.is_blocked = false;
        match refusal {
            None if self.queued.is_empty() && self.may_start(&call) => {
                self.start(call, waiter, out)
            }
            None => self.queued.push_back((call, waiter)),
            Some(error) => {
                let number = self.next_call + self.queued.len() as u64;
                self.fail(kind_of(&call), number, String::new(), &error, waiter, out);
            }
        }
    }

    #[inline]
    fn finish(&mut self, payload: Payload, synchronises: bool) -> Box<Buffers> {
        let (signature, size) = (&payload.stamp.signature, self.members.world_ranks.len());
        let mut buffers = payload.workspace.finish(signature.kind, size);
        buffers.finish_reduction(signature, self.members.rank, size);
        self.history.finish(synchronises);
        buffers
    }

    #[inline]
    pub fn step(&mut self, out: &mut Outbox) -> usize {
        if self.is_idle() {
            return 0;
        }
        if self.paused.is_some() {
            return self.resume(out);
        }
        let mut moved = if self.is_blocked { 0 } else { self.issue(out) };
        let transferred = self.transfers.pump(&mut self.running, out);
        if transferred > 0 {
            moved += transferred + self.issue(out);
        }
        while self.running.front().is_some_and(|call| call.machine.is_finished()) {
            // The halted call is the last call. Its last step failed, so it must not count as finished.
            if self.is_halted && self.running.len() == 1 {
                break;
            }
            let call = self.running.pop_front().expect("the front was just seen");
            debug!(parent: &call.span, "finished");
            let buffers = self.finish(call.payload, call.synchronises);
            self.spare_machines.push(call.machine);
            out.finish(call.waiter, Ok(buffers));
            moved += 1;
        }
        self.is_blocked = moved == 0;
        moved
    }

    /// Starts every step that can start, but stops after a call's first send, and after a local step
    /// that moved bytes.
    #[inline]
    fn issue(&mut self, out: &mut Outbox) -> usize {
        let mut issued = 0;
        while !self.is_halted {
            if let Some(call) =
                self.running.back_mut().filter(|call| !call.machine.has_started_all())
            {
                match call.machine.poll_step(&call.payload.workspace.sizes) {
                    Some(Action::Start(ticket, transfer)) => {
                        self.transfers.start(call.payload.stamp.call, ticket, transfer, out);
                        // The rest can be set up while the first frame is on its way.
                        if ticket == 0 && transfer.direction == Direction::Send {
                            return issued + 1;
                        }
                    }
                    Some(Action::Perform(local)) => {
                        match call.span.in_scope(|| call.payload.workspace.perform(local)) {
                            Ok(moved) if moved > 4096 => return issued + moved,
                            Ok(_) => {}
                            Err(fault) => {
                                let (stamp, site) = (call.payload.stamp, call.site);
                                self.halt(stamp.signature.kind, stamp.call, site, fault, out);
                            }
                        }
                    }
                    None if call.machine.has_started_all() => {}
                    None => break,
                }
            } else if self.queued.front().is_some_and(|(call, _)| self.may_start(call)) {
                let (call, waiter) = self.queued.pop_front().expect("the front was just seen");
                self.start(call, waiter, out);
            } else {
                break;
            }
            issued += 1;
        }
        issued
    }

    #[inline]
    fn may_start(&self, call: &Call) -> bool {
        let Some(last) = self.running.back() else { return !self.is_halted };
        // A refusal fails the group, so the calls before it finish first.
        matches!(call.request, Request::Collective(_))
            && last.machine.has_started_all()
            && !crossed("MAX_RUNNING", self.running.len() == MAX_RUNNING)
    }

    #[inline(always)]
    fn start(&mut self, mut call: Call, waiter: Waiter, out: &mut Outbox) {
        let number = self.next_call;
        if let Some((_, error)) = self.limit.as_ref().filter(|(limit, _)| number >= *limit) {
            self.next_call += 1;
            return self.fail(kind_of(&call), number, String::new(), &error.clone(), waiter, out);
        }
        let signature = match &call.request {
            Request::Collective(signature) => *signature,
            Request::Refused { kind, reason } => {
                self.halt(*kind, number, call.site, OwnFault::invalid(reason.clone()), out);
                return self.queued.push_front((call, waiter));
            }
            _ => unreachable!("the engine sorts the calls"),
        };
        let mut plan = self.planner.plan(&signature, &call.buffers);
        let synchronises = !signature.kind.is_rooted() || self.unsynchronised == MAX_UNSYNCHRONISED;
        if crossed("MAX_UNSYNCHRONISED", synchronises && signature.kind.is_rooted()) {
            plan = self.planner.after_barrier(plan);
        }
        let caller = call.buffers.caller.take();
        let mut payload =
            Payload::new(self.stamp(signature, synchronises, call.site), call.buffers);
        payload.workspace.bypasses_cache =
            crossed("last_cache_bytes", plan.only_writes && self.overflows_cache(&signature));
        payload.workspace.sizes = plan.sizes;
        let trace = || self.trace(&payload.stamp, plan.name);
        let span = caller.map_or_else(trace, |caller| caller.in_scope(trace));
        self.launch(payload, plan.algorithm, synchronises, call.site, waiter, span);
    }

    /// Logs the start of a call, and returns the span for the rest of it.
    fn trace(&self, stamp: &Stamp, algorithm: &'static str) -> Span {
        let span = debug_span!(
            "call",
            rank = self.members.world_rank(),
            group = (self.members.group != WORLD).then_some(self.members.group),
            number = stamp.call,
            algorithm,
        );
        debug!(parent: &span, "started {}", stamp.signature);
        span
    }

    /// Numbers and records a call. This must come before the call's first frame, or a peer could report
    /// a mismatch of which the coordinator finds no trace here.
    #[inline(always)]
    fn stamp(&mut self, signature: Signature, synchronises: bool, site: Site) -> Stamp {
        self.unsynchronised = if synchronises { 0 } else { self.unsynchronised + 1 };
        self.next_call += 1;
        self.hash = signature.extend(self.hash);
        self.history.start(signature, site);
        Stamp { generation: self.generation, call: self.next_call - 1, signature, hash: self.hash }
    }

    fn launch(
        &mut self,
        payload: Payload,
        algorithm: Box<dyn Algorithm>,
        synchronises: bool,
        site: Site,
        waiter: Waiter,
        span: Span,
    ) {
        let mut machine = self.spare_machines.pop().unwrap_or_default();
        machine.start(algorithm);
        self.is_blocked = false;
        self.running.push_back(Running { payload, machine, synchronises, site, waiter, span });
    }

    /// Whether the outputs of all ranks together are more than this host's caches hold.
    fn overflows_cache(&self, signature: &Signature) -> bool {
        let size = self.members.world_ranks.len();
        let parts = if signature.kind.describe().shape == Shape::Gather { size } else { 1 };
        signature.len as usize * signature.element.size() * parts
            >= reduce::last_cache_bytes() / size
    }

    fn halt(&mut self, kind: Kind, number: u64, site: Site, fault: OwnFault, out: &mut Outbox) {
        let reason = format!("{} ({kind} #{number} at {site})", fault.reason);
        self.is_halted = true;
        out.emit(EngineEvent::Fail(self.members.blame_self(OwnFault { reason, ..fault })));
    }

    /// A member has left after `finished` calls. Calls up to that count can still finish, and later calls
    /// fail.
    pub fn limit(&mut self, finished: u64, error: &Error, out: &mut Outbox) {
        self.leave_short_path();
        if self.limit.as_ref().is_none_or(|(limit, _)| finished < *limit) {
            self.limit = Some((finished, error.clone()));
            // A halted call waits for the verdict on its own fault, and must not fail with this error.
            if !self.is_halted {
                self.fail_running(finished, error, out);
            }
        }
    }

    pub fn cancel(&mut self, error: &Error, out: &mut Outbox) {
        self.leave_short_path();
        self.fail_running(0, error, out);
        while let Some((call, waiter)) = self.queued.pop_front() {
            self.next_call += 1;
            self.fail(kind_of(&call), self.next_call - 1, String::new(), error, waiter, out);
        }
    }

    /// Fails the running calls from number `first` on.
    fn fail_running(&mut self, first: u64, error: &Error, out: &mut Outbox) {
        self.is_blocked = false;
        self.transfers.cancel_from(first);
        let spared = self.running.partition_point(|call| call.payload.stamp.call < first);
        for call in self.running.split_off(spared) {
            let step = call.machine.waiting_for().map_or(String::new(), |transfer| {
                let is_send = transfer.direction == Direction::Send;
                let verb = if is_send { "sending to" } else { "receiving from" };
                format!(" while {verb} rank {}", self.members.world_ranks.at(transfer.peer))
            });
            debug!(parent: &call.span, %error, "failed");
            let stamp = &call.payload.stamp;
            self.fail(stamp.signature.kind, stamp.call, step, error, call.waiter, out);
        }
    }

    #[cold]
    fn fail(
        &mut self,
        kind: Kind,
        number: u64,
        step: String,
        error: &Error,
        waiter: Waiter,
        out: &mut Outbox,
    ) {
        // A departure that dooms this call came before any verdict, so it is the first cause.
        let departure =
            self.limit.as_ref().filter(|(limit, _)| number >= *limit && !self.is_halted);
        let cause = match departure {
            Some((_, departure)) if self.error.is_none() => {
                self.history.log.lock().overran = true;
                out.emit(EngineEvent::Overran(departure.clone()));
                departure
            }
            _ => error,
        };
        let cause = self.error.get_or_insert_with(|| cause.clone());
        self.history.timer.end(number, Some(cause));
        out.finish(waiter, Err(cause.context(format_args!("{kind} #{number} failed{step}"))));
    }

    pub fn finished(&self) -> u64 {
        self.history.finished()
    }

    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.queued.is_empty() && self.paused.is_none()
    }

    pub fn unfinished(&self) -> usize {
        self.running.len() + self.queued.len() + usize::from(self.paused.is_some())
    }

    pub fn arm(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.paused.is_some() {
            // The state machine must start its transfers before there is anything to arm.
            self.leave_short_path();
            return Poll::Ready(());
        }
        self.transfers.arm(cx, &self.running)
    }
}

fn kind_of(call: &Call) -> Kind {
    match call.request {
        Request::Collective(signature) => signature.kind,
        Request::Refused { kind, .. } => kind,
        _ => unreachable!("the engine sorts the calls"),
    }
}
