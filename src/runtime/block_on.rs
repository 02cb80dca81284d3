//! Waits for a future on the calling thread.
//!
//! The usual executors panic when nested, but blocking calls and destructors must work anywhere.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// Wakes a waiting thread. Each wait has a flag of its own, since a nested wait may use up the
/// thread's only wake-up token.
struct Signal {
    thread: Thread,
    is_raised: AtomicBool,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_raised.store(true, Ordering::Release);
        self.thread.unpark();
    }
}

thread_local! {
    /// The signal and waker of the last wait. They are kept so that a blocking call need not
    /// allocate them again.
    static SPARE: Cell<Option<(Arc<Signal>, Waker)>> = const { Cell::new(None) };
    static CHECK: Cell<Option<PeriodicCheck>> = const { Cell::new(None) };
    /// The simulator's way to wait. It is set while the simulator runs blocking code that expects
    /// to have a thread of its own.
    pub(crate) static SIMULATED_WAIT: RefCell<Option<Rc<Wait>>> = const { RefCell::new(None) };
}

/// Waits for a future, or until a time has passed.
type Wait = dyn Fn(Option<Duration>, Pin<&mut dyn Future<Output = ()>>);

pub(crate) fn simulated_wait() -> Option<Rc<Wait>> {
    SIMULATED_WAIT.try_with(|wait| wait.borrow().clone()).ok()?
}

struct PeriodicCheck {
    period: Duration,
    check: Box<dyn FnMut()>,
    panic: Option<Box<dyn Any + Send>>,
}

/// Runs `work`, and calls `check` once a `period` whenever it waits. No lock is
/// held then, so `check` may abort the group to end the wait.
///
/// A panic of `check` is held back until `work` has returned, since the call that is waiting may
/// have lent out its caller's memory.
pub fn watching<T>(period: Duration, check: impl FnMut() + 'static, work: impl FnOnce() -> T) -> T {
    let outer = CHECK.replace(Some(PeriodicCheck { period, check: Box::new(check), panic: None }));
    let outcome = catch_unwind(AssertUnwindSafe(work));
    let panic = CHECK.replace(outer).and_then(|periodic| periodic.panic);
    panic.map_or(outcome, Err).unwrap_or_else(|panic| resume_unwind(panic))
}

/// Blocks until `future` is done. Unlike the usual executors, it may be nested.
#[inline]
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    block_until(None, future).expect("there is no deadline to pass")
}

/// Blocks until `future` is done, or gives up after `limit`.
#[inline]
pub fn block_until<T>(limit: Option<Duration>, future: impl Future<Output = T>) -> Option<T> {
    let (signal, waker) = SPARE.try_with(Cell::take).ok().flatten().unwrap_or_else(|| {
        let signal =
            Arc::new(Signal { thread: thread::current(), is_raised: AtomicBool::new(false) });
        (signal.clone(), signal.into())
    });
    let (mut future, mut next_check) = (pin!(future), None);
    let deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
    let output = 'waiting: loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            break Some(output);
        }
        if let Some(wait) = simulated_wait() {
            let mut output = None;
            wait(limit, pin!(async { output = Some(future.await) }));
            return output;
        }
        loop {
            let until_check = check_if_due(&mut next_check);
            // This comes before the signal, which a future that is making progress raises all the time.
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left == Some(Duration::ZERO) {
                break 'waiting None;
            }
            if signal.is_raised.swap(false, Ordering::Acquire) {
                break;
            }
            left.into_iter()
                .chain(until_check)
                .min()
                .map_or_else(thread::park, thread::park_timeout);
        }
    };
    // This fails only while the thread is being torn down.
    let _ = SPARE.try_with(|spare| spare.set(Some((signal, waker))));
    output
}

/// Calls this thread's check if it is `due`, and returns the time until it is due again.
fn check_if_due(due: &mut Option<Instant>) -> Option<Duration> {
    // The check is taken out of its cell, so that a wait inside the check does not call the check
    // again.
    let mut periodic = CHECK.try_with(Cell::take).ok()??;
    let now = Instant::now();
    let due = due.get_or_insert(now + periodic.period);
    if now >= *due {
        if periodic.panic.is_none() {
            periodic.panic = catch_unwind(AssertUnwindSafe(&mut periodic.check)).err();
        }
        *due = now + periodic.period;
    }
    CHECK.set(Some(periodic));
    Some(*due - now)
}
