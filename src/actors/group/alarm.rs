//! One timer for all of the actor's deadlines. An idle actor has no deadline, and so is never woken.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;

use crate::runtime::Clock;

/// Each ringing makes the actor look at all its deadlines, so deadlines this close together share one.
const RESOLUTION: Duration = Duration::from_millis(5);

pub(super) struct Alarm {
    clock: Arc<dyn Clock>,
    next: Option<(Duration, LocalBoxFuture<'static, ()>)>,
}

impl Alarm {
    pub fn new(clock: Arc<dyn Clock>) -> Self {
        Self { clock, next: None }
    }

    /// Makes the alarm ring at `time`, unless it will ring by then anyway.
    pub fn ring_by(&mut self, time: Duration) {
        if self.next.as_ref().is_none_or(|(next, _)| time + RESOLUTION < *next) {
            let now = self.clock.now();
            let time = time.max(now + RESOLUTION);
            self.next = Some((time, self.clock.sleep(time - now)));
        }
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some((_, sleep)) = &mut self.next else { return Poll::Pending };
        ready!(sleep.poll_unpin(cx));
        self.next = None;
        Poll::Ready(())
    }
}
