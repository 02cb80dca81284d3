//! Our requests to one member, from when the program sends them until that member has handled them.
//!
//! Only a *window* of requests is at the member at any time, which bounds its actors' mailboxes. Further
//! requests wait in a *backlog* here. When that is full too, new requests are refused.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use humantime::format_duration;

use super::channel::Channel;
use super::reply::Caller;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::fleet::{Body, Mail, Request};

const WINDOW: Load = Load { count: 1024, bytes: 16 << 20 };
/// A few large requests do not fill a queue, since their handlers may need to send further requests.
const MIN_COUNT: usize = 4;
const BACKLOG: Load = Load { count: 65_536, bytes: 256 << 20 };

#[derive(Clone, Copy, Default)]
struct Load {
    count: usize,
    bytes: usize,
}

impl Load {
    fn has_reached(self, limit: Self) -> bool {
        self.count >= limit.count || self.bytes >= limit.bytes && self.count >= MIN_COUNT
    }
}

/// Who waits for a request, and until when.
pub(super) struct Pending {
    pub caller: Rc<dyn Caller>,
    pub finish: Box<dyn FnOnce(Result<Body>)>,
    pub deadline: Duration,
    pub timeout: Duration,
}

/// A request in the window. It keeps its place after its timeout, since the member still holds it.
struct Sent {
    bytes: usize,
    wants_answer: bool,
    pending: Option<Pending>,
}

#[derive(Default)]
pub(super) struct Requests {
    next_number: u64,
    window: BTreeMap<u64, Sent>,
    window_bytes: usize,
    backlog: VecDeque<(Request, Pending)>,
    backlog_bytes: usize,
}

impl Requests {
    pub fn push(&mut self, request: Request, pending: Pending, channel: &mut Channel) {
        let (count, bytes) = (self.backlog.len(), self.backlog_bytes);
        if (Load { count, bytes }).has_reached(BACKLOG) {
            let text = format!("{count} requests with {bytes} bytes are waiting for it already");
            return (pending.finish)(Err(Error::new(ErrorKind::Overloaded, text)));
        }
        self.backlog_bytes += request.bytes();
        self.backlog.push_back((request, pending));
        self.fill_window(channel);
    }

    fn fill_window(&mut self, channel: &mut Channel) {
        while !(Load { count: self.window.len(), bytes: self.window_bytes }).has_reached(WINDOW)
            && let Some((request, pending)) = self.backlog.pop_front()
        {
            let (bytes, wants_answer) = (request.bytes(), request.wants_answer);
            (self.backlog_bytes, self.window_bytes) =
                (self.backlog_bytes - bytes, self.window_bytes + bytes);
            self.window
                .insert(self.next_number, Sent { bytes, wants_answer, pending: Some(pending) });
            channel.push(Mail::Request(self.next_number, request));
            self.next_number += 1;
        }
    }

    pub fn note_delivery(&mut self, number: u64) {
        if let Some(pending) = self.window.get_mut(&number).and_then(|it| it.pending.take()) {
            (pending.finish)(Ok(Body::default()));
        }
    }

    /// An answer that comes after its timeout is dropped, and frees its place like any other.
    pub fn note_answer(&mut self, number: u64, answer: Result<Body>, channel: &mut Channel) {
        let Some(Sent { bytes, pending, .. }) = self.window.remove(&number) else { return };
        self.window_bytes -= bytes;
        if let Some(pending) = pending {
            (pending.finish)(answer);
        }
        self.fill_window(channel);
    }

    /// Fails the requests whose time is up, and returns the next deadline.
    pub fn expire(&mut self, now: Duration) -> Option<Duration> {
        self.fail_if(|pending| {
            let text = || format!("it did not answer within {}", format_duration(pending.timeout));
            (now >= pending.deadline).then(|| Error::new(ErrorKind::Timeout, text()))
        });
        self.pending().map(|(_, pending)| pending.deadline).min()
    }

    pub fn fail_all(&mut self, error: &Error) {
        self.fail_if(|_| Some(error.clone()));
    }

    /// A request that fails in the backlog is never sent.
    fn fail_if(&mut self, error_for: impl Fn(&Pending) -> Option<Error>) {
        for Sent { pending, .. } in self.window.values_mut() {
            if let Some(error) = pending.as_ref().and_then(&error_for)
                && let Some(pending) = pending.take()
            {
                (pending.finish)(Err(error));
            }
        }
        for (request, pending) in std::mem::take(&mut self.backlog) {
            match error_for(&pending) {
                Some(error) => {
                    self.backlog_bytes -= request.bytes();
                    (pending.finish)(Err(error));
                }
                None => self.backlog.push_back((request, pending)),
            }
        }
    }

    /// Whether every tell has been delivered, and every ask has been answered or given up.
    pub fn are_finished(&self) -> bool {
        self.pending().all(|(wants_answer, pending)| wants_answer && pending.caller.is_gone())
    }

    /// The unfinished requests, each with whether it wants an answer.
    fn pending(&self) -> impl Iterator<Item = (bool, &Pending)> {
        let sent =
            self.window.values().filter_map(|it| Some((it.wants_answer, it.pending.as_ref()?)));
        sent.chain(self.backlog.iter().map(|(request, pending)| (request.wants_answer, pending)))
    }
}
