//! The data plane's own code under loom. A caller that lends its memory to the engine gets it back, and
//! is woken, whatever other threads do meanwhile. A call that is left running finishes, whichever of the
//! callers and the task drive the engine and give it up.

use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::mpsc::{UnboundedReceiver, unbounded};
use futures::future::LocalBoxFuture;
use futures::{FutureExt, StreamExt};
use loom::future::block_on;
use loom::thread;

use super::{
    CallHistory, Engine, EngineEvent, Input, LinkCounts, Members, SharedHistory, Timer, Waiter,
};
use crate::call::{Buffer, Call, Envelope, Intake, Request, Selector, Site, Ticket};
use crate::config::Config;
use crate::error::{Error, ErrorKind};
use crate::protocol::control::Steering;
use crate::reduce::ElementType;
use crate::runtime::Clock;
use crate::runtime::loom_sync::check;
use crate::transport::WaitStrategy;
use data_plane::{DataPlane, Duty, Owner};

#[allow(dead_code, clippy::duplicate_mod, reason = "it is compiled against the primitives below")]
#[path = "data_plane/mod.rs"]
mod data_plane;

mod sync {
    use futures::FutureExt;

    pub(super) use crate::runtime::loom_sync::{AtomicBool, AtomicU64, Mutex};

    /// Any limit passes as soon as the future has to wait.
    pub(super) fn block_until<T>(
        limit: Option<super::Duration>,
        future: impl Future<Output = T>,
    ) -> Option<T> {
        if limit.is_some() { future.now_or_never() } else { Some(super::block_on(future)) }
    }
}

/// A sleep ends once the other threads have had a turn.
struct TurnClock;

impl Clock for TurnClock {
    fn now(&self) -> Duration {
        Duration::ZERO
    }

    fn sleep(&self, _: Duration) -> LocalBoxFuture<'static, ()> {
        async { thread::yield_now() }.boxed_local()
    }
}

/// Memory whose count of owners shows whether the engine still has it.
struct Tracked([u8; 1], #[expect(dead_code, reason = "it is only counted")] Arc<()>);

impl AsMut<[u8]> for Tracked {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

fn call(request: Request, input: Buffer, output: Buffer) -> Call {
    Call::new(request, input, output, Site { location: Location::caller(), foreign: None })
}

fn sending() -> Call {
    let envelope = Envelope { peer: 0, tag: 0, element: ElementType::U8 };
    call(Request::Send(envelope), Buffer::owned([7u8]), Buffer::default())
}

fn receiving(output: Buffer) -> Call {
    let selector =
        Selector { pattern: (Some(0), Some(0)), element: ElementType::U8, intake: Intake::Exact };
    call(Request::Receive(selector), Buffer::default(), output)
}

fn send(plane: &Arc<DataPlane>) {
    drop(plane.run(sending()));
}

/// The plane of a rank that is alone, and the duties of its task.
fn plane() -> (Arc<DataPlane>, UnboundedReceiver<Duty>) {
    let (driver, duties) = unbounded();
    let owner = Owner {
        notify: Box::new(drop),
        driver,
        shares_thread: false,
        clock: Arc::new(TurnClock),
        callers: Arc::default(),
        journal: None,
        job: 0,
        steering: Steering::of(&Config::default()),
        strategy: WaitStrategy::None,
    };
    (Arc::new(DataPlane::new(Members::on_one_host(0, 1), Arc::new(owner))), duties)
}

fn cancel() -> Input {
    Input::Cancel(Error::new(ErrorKind::Aborted, "cancelled"))
}

/// A rank alone waits for a message from itself, while each of `others` runs on a thread of its own.
fn receive_beside(others: &'static [fn(&Arc<DataPlane>)], may_fail: bool) {
    check(3, move || {
        let ((plane, _duties), owners) = (plane(), Arc::new(()));
        let spawn = |other: &'static fn(&Arc<DataPlane>)| {
            let plane = plane.clone();
            thread::spawn(move || other(&plane))
        };
        let threads = Vec::from_iter(others.iter().map(spawn));
        let output = Buffer::owned(Tracked([0], owners.clone()));
        match plane.run(receiving(output)) {
            Ok(buffers) => assert_eq!(buffers.output.piece(0, 1), [7]),
            Err(error) => assert!(may_fail, "{error}"),
        }
        assert_eq!(Arc::strong_count(&owners), 1, "the engine still holds the memory");
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_call_that_another_thread_finishes_returns() {
    receive_beside(&[send], false);
}

#[test]
fn a_call_that_is_cancelled_returns_only_once_the_engine_has_let_go() {
    receive_beside(&[|plane| plane.post(cancel())], true);
    receive_beside(&[|plane| plane.post(cancel()), send], true);
}

#[test]
fn a_failure_that_does_not_cancel_leaves_the_memory_lent() {
    let fail_then_cancel: &[fn(&Arc<DataPlane>)] = &[|plane| {
        plane.post(Input::Failed(Error::new(ErrorKind::Aborted, "failed")));
        plane.advance();
        plane.post(cancel());
    }];
    receive_beside(fail_then_cancel, true);
}

/// Runs `caller` beside the task, and then leaves the receive that it returns to the task. The receive's
/// message comes through the inbox, which wakes only a driver that is asleep and summons nobody, as a link does.
fn leave_to_the_task(caller: fn(&Arc<DataPlane>) -> Arc<Ticket>) {
    check(2, move || {
        let (plane, duties) = plane();
        let task = thread::spawn(|| block_on(duties.for_each(Duty::run)));
        let ticket = caller(&plane);
        plane.post(Input::Call(sending(), Waiter::Reply(Box::new(drop))));
        block_on(std::future::poll_fn(|cx| ticket.poll(cx)));
        assert_eq!(ticket.take().unwrap().output.piece(0, 1), [7]);
        plane.owner.driver.close_channel();
        task.join().unwrap();
    });
}

fn start_receive(plane: &Arc<DataPlane>) -> Arc<Ticket> {
    plane.start(receiving(Buffer::owned([0u8])))
}

#[test]
fn a_call_that_nobody_waits_for_finishes() {
    leave_to_the_task(start_receive);
}

#[test]
fn a_call_finishes_after_its_waiter_has_given_up() {
    leave_to_the_task(|plane| {
        let ticket = start_receive(plane);
        plane.wait(&[&ticket], Some(Duration::ZERO));
        ticket
    });
}

#[test]
fn a_call_finishes_after_the_waiter_of_another_call_has_left() {
    leave_to_the_task(|plane| {
        let (first, second) = (start_receive(plane), start_receive(plane));
        plane.post(Input::Call(sending(), Waiter::Reply(Box::new(drop))));
        plane.wait(&[&first], None);
        second
    });
}

#[test]
fn a_call_that_starts_as_the_task_ends_its_duty_finishes() {
    leave_to_the_task(|plane| {
        start_receive(plane);
        send(plane);
        start_receive(plane)
    });
}

#[test]
fn a_call_finishes_after_it_has_been_tested_or_handed_over() {
    leave_to_the_task(|plane| {
        let ticket = start_receive(plane);
        plane.advance();
        ticket
    });
    leave_to_the_task(|plane| {
        let ticket = start_receive(plane);
        plane.assist(&ticket);
        ticket
    });
}
