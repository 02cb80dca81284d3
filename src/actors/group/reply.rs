//! The answer to a message that a program has sent to its [`Group`](crate::actors::Group).

use std::cell::RefCell;
use std::rc::Rc;

use actix::dev::{MessageResponse, OneshotSender};
use actix::{Actor, Message};

use super::meters::Timer;
use crate::error::{Error, ErrorKind, Result};

/// What a handler returns when its answer may come later. Clones share the answer, and the first to be
/// given an answer wins.
pub struct Reply<T>(Rc<Slot<T>>);

struct Slot<T> {
    state: RefCell<State<T>>,
    timer: Option<Timer>,
}

enum State<T> {
    /// The handler is running. actix tells us where the answer goes only when the handler has returned.
    Handling(Option<Result<T>>),
    /// There is no sender if the message came by `do_send`.
    Waiting(Option<OneshotSender<Result<T>>>),
    Answered,
}

impl<T: 'static> Reply<T> {
    pub(super) fn new(timer: Option<Timer>) -> Self {
        Self(Rc::new(Slot { state: RefCell::new(State::Handling(None)), timer }))
    }

    pub(super) fn with(self, outcome: Result<T>) -> Self {
        self.send(outcome);
        self
    }

    pub(super) fn send(&self, outcome: Result<T>) {
        self.0.send(outcome);
    }

    pub(super) fn caller(&self) -> Rc<dyn Caller> {
        self.0.clone()
    }
}

impl<T> Clone for Reply<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Slot<T> {
    fn send(&self, outcome: Result<T>) {
        let state = &mut *self.state.borrow_mut();
        match state {
            State::Handling(early) => drop(early.get_or_insert(outcome)),
            State::Waiting(sender) => {
                if let Some(timer) = &self.timer {
                    timer.stop(outcome.as_ref().err(), sender.is_some());
                }
                sender.take().map(|sender| sender.send(outcome));
                *state = State::Answered;
            }
            State::Answered => {}
        }
    }
}

/// The actor drops its running collectives if it has to leave before they have finished.
impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        if matches!(self.state.get_mut(), State::Waiting(_)) {
            self.send(Err(Error::new(ErrorKind::RankLeft, "this member has left the fleet")));
        }
    }
}

/// A [`Reply`] of any type.
pub(super) trait Caller {
    fn fail(&self, error: Error);

    /// Whether the program has its answer, or has dropped the future of that answer.
    fn is_gone(&self) -> bool;
}

impl<T> Caller for Slot<T> {
    fn fail(&self, error: Error) {
        self.send(Err(error));
    }

    fn is_gone(&self) -> bool {
        match &*self.state.borrow() {
            State::Handling(early) => early.is_some(),
            State::Waiting(sender) => sender.as_ref().is_some_and(OneshotSender::is_closed),
            State::Answered => true,
        }
    }
}

impl<A: Actor, M: Message<Result = Result<T>>, T: 'static> MessageResponse<A, M> for Reply<T> {
    fn handle(self, _: &mut A::Context, sender: Option<OneshotSender<Result<T>>>) {
        if let State::Handling(Some(early)) = self.0.state.replace(State::Waiting(sender)) {
            self.send(early);
        }
    }
}
