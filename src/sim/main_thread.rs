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

use super::halt;
use crate::communicator::rank::Placement;
use crate::runtime::{Clock, SIMULATED_WAIT, simulated_wait};

/// How a rank's program uses the library. Its process exits when the program returns.
#[derive(Clone, Copy, Debug)]
pub(super) struct MainThread {
    pub placement: Placement,
    pub is_blocking: bool,
    /// How long the main thread is kept off its core once it has begun to join.
    pub join_pause: Duration,
}

/// The size of a real main thread's stack. Only the pages that are touched take memory.
const STACK_BYTES: usize = 8 << 20;
const MAX_SPARE_STACKS: usize = 64;

thread_local! {
    /// The tasks that the running program has spawned beside itself.
    pub(super) static SPAWNED: RefCell<Vec<LocalBoxFuture<'static, ()>>> = RefCell::default();
    /// Stacks that are not in use. A program borrows a stack for each poll, so only a program that is blocked
    /// holds one.
    static SPARE_STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

struct BorrowedStack(Option<DefaultStack>);

impl Drop for BorrowedStack {
    fn drop(&mut self) {
        SPARE_STACKS.with_borrow_mut(|spare| {
            spare.extend(self.0.take().filter(|_| spare.len() < MAX_SPARE_STACKS));
        });
    }
}

/// Clears [`SIMULATED_WAIT`] when the program ends, even if it ends with a panic.
struct Running;

impl Drop for Running {
    fn drop(&mut self) {
        SIMULATED_WAIT.take();
    }
}

/// Runs `work`, which may block in the library's calls. It is given the waker of the calling task.
pub(super) async fn on_own_stack<T>(
    clock: impl Clock + 'static,
    work: impl FnOnce(&Waker) -> T,
) -> T {
    let body = |yielder: &Yielder<Waker, ()>, waker: Waker| {
        let (yielder, own_waker) = (std::ptr::from_ref(yielder), waker.clone());
        let _running = Running;
        SIMULATED_WAIT.set(Some(Rc::new(move |limit, future| {
            // tokio would catch the unwinding by which a blocked process is killed.
            if tokio::task::try_id().is_some() {
                halt::refuse_and_unwind(
                    "blocks in an actor or a local task; only `main` itself may use the blocking handle",
                );
            }
            let mut first =
                select(future, limit.map_or(pending().boxed_local(), |it| clock.sleep(it)));
            while first.poll_unpin(&mut Context::from_waker(&own_waker)).is_pending() {
                let own = SIMULATED_WAIT.take();
                // SAFETY: this closure can be reached only while its own coroutine is running.
                unsafe { &*yielder }.suspend(());
                SIMULATED_WAIT.set(own);
            }
        })));
        work(&waker)
    };
    let mut borrowed = BorrowedStack(SPARE_STACKS.with_borrow_mut(Vec::pop));
    let stack = borrowed.0.get_or_insert_with(|| {
        DefaultStack::new(STACK_BYTES).unwrap_or_else(|error| {
            halt::refuse_and_unwind(&format!("gets no stack, as too many ranks block: {error}"))
        })
    });
    // SAFETY: the coroutine is dropped with this future, which holds all that it borrows.
    let mut thread = unsafe { Coroutine::with_stack_unchecked(stack, body) };
    poll_fn(|cx| thread.resume(cx.waker().clone()).as_return().map_or(Poll::Pending, Poll::Ready))
        .await
}

/// Runs `program` as a task. While the program blocks, so do the tasks that it has spawned.
pub(super) async fn run(clock: impl Clock + 'static, program: LocalBoxFuture<'_, ()>) {
    on_own_stack(clock, |_| {
        let mut beside = FuturesUnordered::new();
        let tasks = poll_fn(|cx| {
            beside.extend(SPAWNED.take());
            while let Poll::Ready(Some(())) = beside.poll_next_unpin(cx) {}
            Poll::<()>::Pending
        });
        let wait = simulated_wait().expect("this runs on a stack of its own");
        wait(None, pin!(select(program, tasks).map(drop)));
    })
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
            let run = sim.run_staged(async |_, comm| {
                let comm = comm?;
                let _other = (has_other && comm.rank() == 1).then(|| comm.receive::<u8>(0, 1));
                blocking::Communicator(comm.clone()).receive::<u8>(1 - comm.rank(), 0)
            });
            let run = run.unwrap();
            let error = run.outcomes[0].error().unwrap_or_else(|| panic!("{run:?}"));
            assert_eq!((error.kind(), run.duration.as_secs() / 60), (kind, minutes), "{error}");
        }
    }
}
