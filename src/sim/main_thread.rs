//! Runs a rank's program on a stack of its own, so that it can block while the simulation goes on.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::future::{pending, poll_fn};
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, Yielder};
use futures::future::{LocalBoxFuture, select};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use crate::communicator::rank::Placement;
use crate::runtime::{Clock, SIMULATED_WAIT, Wait};

/// How a rank's program uses the library. Its process exits when the program returns.
#[derive(Clone, Copy, Debug)]
pub(super) struct MainThread {
    pub placement: Placement,
    pub is_blocking: bool,
    /// How long the main thread is kept off its core once it has begun to join.
    pub join_pause: Duration,
}

thread_local! {
    /// The tasks that the running program has spawned beside itself.
    pub(super) static SPAWNED: RefCell<Vec<LocalBoxFuture<'static, ()>>> = RefCell::default();
}

/// Clears [`SIMULATED_WAIT`] when the program ends, even if it ends with a panic.
struct Running;

impl Drop for Running {
    fn drop(&mut self) {
        SIMULATED_WAIT.take();
    }
}

/// Runs `program` as a task. While the program blocks, so do the tasks that it has spawned.
pub(super) async fn run(clock: impl Clock + 'static, program: LocalBoxFuture<'_, ()>) {
    let body = |yielder: &Yielder<Waker, ()>, waker: Waker| {
        let yielder = std::ptr::from_ref(yielder);
        let wait: Rc<Wait> = Rc::new(move |limit, future| {
            let mut first =
                select(future, limit.map_or(pending().boxed_local(), |it| clock.sleep(it)));
            while first.poll_unpin(&mut Context::from_waker(&waker)).is_pending() {
                let own = SIMULATED_WAIT.take();
                // SAFETY: this closure can be reached only while its own coroutine is running.
                unsafe { &*yielder }.suspend(());
                SIMULATED_WAIT.set(own);
            }
        });
        let (_running, mut beside) = (Running, FuturesUnordered::new());
        SIMULATED_WAIT.set(Some(wait.clone()));
        let tasks = poll_fn(|cx| {
            beside.extend(SPAWNED.take());
            while let Poll::Ready(Some(())) = beside.poll_next_unpin(cx) {}
            Poll::<()>::Pending
        });
        wait(None, pin!(select(program, tasks).map(drop)));
    };
    // SAFETY: the coroutine is dropped with this future, which holds all that it borrows.
    let mut thread = unsafe { Coroutine::with_stack_unchecked(DefaultStack::default(), body) };
    poll_fn(|cx| thread.resume(cx.waker().clone()).as_return().map_or(Poll::Pending, Poll::Ready))
        .await;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::Sim;
    use crate::{Config, ErrorKind, blocking};

    #[test]
    fn a_deadlock_fails_early_only_if_no_rank_has_another_call_under_way() {
        let (placement, join_pause) = (Placement::OwnThread, Duration::ZERO);
        let main_threads = vec![MainThread { placement, is_blocking: true, join_pause }; 2];
        // So long that the simulator does not end the run itself.
        let config = Config::default().liveness_timeout(Duration::from_mins(11));
        let sim = Sim { main_threads, ..Sim::new(0, 2).config(config) };
        for (has_other, kind, minutes) in
            [(false, ErrorKind::Mismatch, 1), (true, ErrorKind::Timeout, 30)]
        {
            let run = sim.run(async |comm| {
                let _other = (has_other && comm.rank() == 1).then(|| comm.receive::<u8>(0, 1));
                blocking::Communicator(comm.clone()).receive::<u8>(1 - comm.rank(), 0)
            });
            let run = run.unwrap();
            let error = run.outcomes[0].error().unwrap_or_else(|| panic!("{run:?}"));
            assert_eq!((error.kind(), run.duration.as_secs() / 60), (kind, minutes), "{error}");
        }
    }
}
