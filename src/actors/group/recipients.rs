//! The program's actors that take requests from the fleet, and the requests that they are handling.

use std::any::type_name;
use std::collections::BTreeMap;
use std::task::{Context, Poll};
use std::time::Duration;

use actix::{Message, Recipient};
use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::values::{decode, encode_body};
use crate::error::{Error, ErrorKind, Result};
use crate::member_id::MemberId;
use crate::protocol::fleet::{Body, Mail, Request};
use crate::protocol::value::fingerprint;

/// For this long after joining, a request for an unknown name waits for that name. The other members may
/// send requests before our program has had the chance to register anything.
const REGISTRATION_PERIOD: Duration = Duration::from_secs(2);

type Handling = LocalBoxFuture<'static, Result<Body>>;
type Deliver = dyn Fn(&Request) -> Result<Handling> + Send;

/// Says where an answer must go. Requests are numbered afresh when either of two members joins again, so the
/// member's id is not enough: an old answer could then pass for the answer to a new request.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct PeerKey {
    pub member: MemberId,
    /// No two of this member's peers have the same serial number.
    pub serial: u64,
}

/// An actor's address for one type of message.
pub(super) struct Registration {
    message_type: u64,
    type_name: &'static str,
    deliver: Box<Deliver>,
}

impl Registration {
    pub fn of<M>(recipient: Recipient<M>) -> Self
    where
        M: Message<Result: Serialize + DeserializeOwned + Send> + DeserializeOwned + Send + 'static,
    {
        let stopped = |when| Error::new(ErrorKind::NoRecipient, format!("its actor {when}"));
        let deliver = move |request: &Request| {
            let (message, wants_answer) = (decode(&request.body)?, request.wants_answer);
            if !recipient.connected() {
                return Err(stopped("has stopped"));
            }
            // An address that has filled a mailbox puts its later messages off, and they lose their
            // order. A fresh clone never does that.
            let answer = recipient.clone().send(message);
            let encode = move |answer: Result<M::Result, _>| match answer {
                Ok(_) if !wants_answer => Ok(Body::default()),
                Ok(answer) => {
                    encode_body(&answer).map_err(|it| it.context("its answer cannot be sent"))
                }
                Err(_) => Err(stopped("stopped before it answered")),
            };
            Ok(answer.map(encode).boxed_local())
        };
        Self {
            message_type: fingerprint::<M>(),
            type_name: type_name::<M>(),
            deliver: Box::new(deliver),
        }
    }
}

pub(super) struct Recipients {
    by_name: BTreeMap<String, Vec<Registration>>,
    /// Each gives the answer for the member that has sent the request.
    handling: FuturesUnordered<LocalBoxFuture<'static, (PeerKey, Mail)>>,
    pub registration_end: Duration,
}

impl Recipients {
    pub fn new(now: Duration) -> Self {
        let (by_name, handling) = Default::default();
        Self { by_name, handling, registration_end: now + REGISTRATION_PERIOD }
    }

    pub fn register(&mut self, name: String, new: Registration) {
        let registered = self.by_name.entry(name).or_default();
        registered.retain(|old| old.message_type != new.message_type);
        registered.push(new);
    }

    /// Whether `request` should wait, because its actor may be about to be registered.
    pub fn is_early_for(&self, request: &Request, now: Duration) -> bool {
        now < self.registration_end && self.find(request).is_err()
    }

    /// Puts a request into its actor's mailbox, and returns what its sender must be told at once.
    pub fn deliver(&mut self, sender: PeerKey, number: u64, request: &Request) -> Option<Mail> {
        match self.find(request).and_then(|it| (it.deliver)(request)) {
            Ok(handling) => {
                self.handling
                    .push(handling.map(move |it| (sender, Mail::Answer(number, it))).boxed_local());
                (!request.wants_answer).then_some(Mail::Delivered(number))
            }
            Err(error) => Some(Mail::Answer(number, Err(error))),
        }
    }

    fn find(&self, request: &Request) -> Result<&Registration> {
        let unknown =
            || Error::new(ErrorKind::NoRecipient, "it has registered no actor under that name");
        let registered = self.by_name.get(&*request.name).ok_or_else(unknown)?;
        registered.iter().find(|it| it.message_type == request.message_type).ok_or_else(|| {
            let types = Vec::from_iter(registered.iter().map(|it| it.type_name)).join(" and ");
            Error::new(ErrorKind::Mismatch, format!("its actor of that name takes only {types}"))
        })
    }

    pub fn poll_answer(&mut self, cx: &mut Context<'_>) -> Poll<(PeerKey, Mail)> {
        match self.handling.poll_next_unpin(cx) {
            Poll::Ready(Some(answer)) => Poll::Ready(answer),
            _ => Poll::Pending,
        }
    }

    pub fn are_idle(&self) -> bool {
        self.handling.is_empty()
    }
}
