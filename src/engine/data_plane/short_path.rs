//! The calls that go straight from a caller's slices to the engine's short paths.
//!
//! Building a [`Call`], queueing it and taking it apart again would take most of a small call's time. So
//! these methods pass only a few words along, and build a `Call` only for a call that does not finish on
//! the short path. They hand that `Call` in before they release the lock, since it may be half done.

use std::ops::DerefMut;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::super::{Engine, Waiter};
use super::DataPlane;
use crate::call::{Buffers, Call, Envelope, Loan, Posting, Request, Site, Stub, Ticket};
use crate::error::Result;
use crate::protocol::collective::Shape;
use crate::protocol::signature::Key;
use crate::transport::Waiting;

/// The methods are described at [`Backend`](crate::call::Backend).
impl DataPlane {
    #[inline(always)]
    pub fn repeat(
        self: &Arc<Self>,
        key: Key,
        input: &[u8],
        output: &mut [u8],
        site: Site,
    ) -> Option<Result<()>> {
        let mut engine = self.lock_if(Engine::is_free)?;
        let mut waiting = Waiting::new(self.owner.strategy);
        let outcome = self.guarded(
            &mut engine,
            #[inline(always)]
            |Engine { collectives, outbox, .. }| {
                collectives.repeat(key, (input, output), site, self.patience(&mut waiting), outbox)
            },
        );
        let is_finished = match outcome {
            Ok(is_finished) => is_finished?,
            Err(error) => return Some(Err(error)),
        };
        self.owner.callers.note_call();
        if is_finished {
            return Some(Ok(()));
        }
        let signature = engine.collectives.left_signature();
        // A state machine looks for the data of an in-place call in the output, even where it only reads it.
        let only_reads = output.is_empty() && !input.is_empty();
        let loan = match only_reads && signature.kind.describe().shape == Shape::InPlace {
            true => Loan::default().unwritten_output(input),
            false => Loan::default().input(input).output(output),
        };
        Some(self.carry_on(engine, Request::Collective(signature), loan, site, waiting).map(drop))
    }

    #[inline(always)]
    pub fn send(self: &Arc<Self>, envelope: &Envelope, bytes: &[u8], site: Site) -> Result<()> {
        let request = || Request::Send(*envelope);
        let Some(mut engine) = self.lock_if(Engine::is_healthy) else {
            return self.run_lending(request(), Loan::default().input(bytes), site).map(drop);
        };
        self.owner.callers.note_call();
        if self.guarded(
            &mut engine,
            #[inline(always)]
            |it| it.messages.send_now(envelope, bytes, site, true),
        )? {
            return Ok(());
        }
        self.carry_on(
            engine,
            request(),
            Loan::default().input(bytes),
            site,
            Waiting::new(self.owner.strategy),
        )
        .map(drop)
    }

    #[inline(always)]
    pub fn receive(
        self: &Arc<Self>,
        posting: &Posting,
        bytes: &mut [u8],
        site: Site,
    ) -> Result<usize> {
        let request = || Request::Receive(posting.selector());
        let Some(mut engine) = self.lock_if(Engine::is_free) else {
            return Ok(self
                .run_lending(request(), Loan::default().output(bytes), site)?
                .status()
                .bytes);
        };
        self.owner.callers.note_call();
        let mut waiting = Waiting::new(self.owner.strategy);
        let received = self.guarded(
            &mut engine,
            #[inline(always)]
            |Engine { messages, outbox, .. }| {
                messages.receive_now(posting, bytes, site, self.patience(&mut waiting), outbox)
            },
        )?;
        match received {
            Some(label) => Ok(label.bytes),
            None => Ok(self
                .carry_on(engine, request(), Loan::default().output(bytes), site, waiting)?
                .status()
                .bytes),
        }
    }

    #[inline(always)]
    pub fn start_send(
        self: &Arc<Self>,
        envelope: &Envelope,
        bytes: &'static [u8],
        site: Site,
    ) -> Option<Arc<Ticket>> {
        let call = || Call::lending(Request::Send(*envelope), Loan::default().input(bytes), site);
        let Some(mut engine) = self.lock_if(Engine::is_healthy) else {
            return Some(self.start(call()));
        };
        self.owner.callers.note_call();
        let sent = self.guarded(
            &mut engine,
            #[inline(always)]
            |it| it.messages.send_now(envelope, bytes, site, false),
        );
        if let Ok(true) = sent {
            return None;
        }
        let call = call();
        let ticket = call.ticket();
        self.hand_in(&mut engine, call, &ticket);
        self.sleepers.wake_all();
        self.release(engine);
        Some(ticket)
    }

    #[inline(always)]
    pub fn post_receive(
        self: &Arc<Self>,
        posting: &Posting,
        bytes: &'static mut [u8],
        site: Site,
    ) -> Result<u64, &'static mut [u8]> {
        let room = bytes.len();
        let Some(mut engine) = self.lock_if(|it| it.may_post(posting, room)) else {
            return Err(bytes);
        };
        let number = engine.messages.post_slice(posting, bytes, site);
        self.owner.callers.note_call();
        self.release(engine);
        Ok(number)
    }

    #[inline(always)]
    pub fn collect(self: &Arc<Self>, number: u64, may_wait: bool) -> Result<usize, Arc<Ticket>> {
        let mut engine = self.engine.lock();
        self.collect_now(&mut engine, number, may_wait)
            .ok_or_else(|| engine.messages.take_ticket(number))
    }

    /// Finishes this call on the short path, if it is a posted receive and that takes only a moment.
    #[inline]
    pub(super) fn collect_ticket(&self, ticket: &Ticket) {
        if let Some(mut engine) = self.lock_if(|_| true) {
            self.collect_now(&mut engine, ticket.serial.load(Relaxed), true);
        }
    }

    #[inline(always)]
    fn collect_now(&self, engine: &mut Engine, serial: u64, may_wait: bool) -> Option<usize> {
        let mut waiting = Waiting::new(self.owner.strategy);
        let mut patience = self.patience(&mut waiting);
        let goes_on = |moved| if may_wait { patience(moved) } else { moved > 0 };
        self.waits.add(1);
        let received = self.guarded(
            engine,
            #[inline(always)]
            |engine| {
                let is_alone = engine.collectives.is_idle();
                let collect = || engine.messages.collect_now(serial, goes_on, &mut engine.outbox);
                let len = is_alone.then(collect).flatten();
                if len.is_none() {
                    engine.messages.submit_posted(&mut engine.outbox);
                }
                self.dispatch(engine);
                len
            },
        );
        let len = received.ok()??;
        self.final_waits.add((!engine.needs_driver()).into());
        Some(len)
    }

    /// Locks the engine, unless it is locked already, has inputs to take first, or does not `suit`.
    #[inline(always)]
    fn lock_if(
        &self,
        suits: impl FnOnce(&Engine) -> bool,
    ) -> Option<impl DerefMut<Target = Engine>> {
        self.engine.try_lock().filter(|engine| !self.has_input.load(Acquire) && suits(engine))
    }

    #[inline(never)]
    fn run_lending(
        self: &Arc<Self>,
        request: Request,
        loan: Loan<'_>,
        site: Site,
    ) -> Result<Box<Buffers>> {
        loan.run(|input, output| self.run(Call::new(request, input, output, site)))
    }

    /// Goes on with a blocking call that has not finished on the short path.
    #[inline(never)]
    fn carry_on(
        self: &Arc<Self>,
        mut engine: impl DerefMut<Target = Engine>,
        request: Request,
        loan: Loan<'_>,
        site: Site,
        waiting: Waiting,
    ) -> Result<Box<Buffers>> {
        loan.run(|input, output| {
            let call = Call::new(request, input, output, site);
            let ticket = Ticket::new(site, call.is_message(), true);
            self.hand_in(&mut engine, call, &ticket);
            drop(engine);
            self.finish(&ticket, waiting)
        })
    }

    fn hand_in(&self, engine: &mut Engine, call: Call, ticket: &Arc<Ticket>) {
        let waiter = Waiter::Ticket(Stub::of(ticket));
        // A panic fails the call, and its ticket says so.
        let _ = self.guarded(engine, |engine| {
            match call.is_message() {
                true => engine.submit(call, waiter),
                false => engine.collectives.adopt(call, waiter),
            }
            self.dispatch(engine);
        });
    }
}
