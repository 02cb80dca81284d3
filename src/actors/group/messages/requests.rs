//! The messages that reach the program's own actors on other members.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::rc::Rc;
use std::time::Duration;

use actix::{Handler, Message, Recipient};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::terms::Terms;
use crate::actors::group::actor::Group;
use crate::actors::group::context::GroupContext;
use crate::actors::group::recipients::Registration;
use crate::actors::group::reply::Reply;
use crate::actors::group::requests::Pending;
use crate::actors::group::values::{check_name, decode, encode_body, merge_all};
use crate::error::{Error, ErrorKind, Result};
use crate::member_id::MemberId;
use crate::protocol::fleet::{Body, Request};
use crate::protocol::value::fingerprint;

/// Lets every member send messages of one type to an actor of this member, under a name.
///
/// A name can take several types of message, with one `Register` for each. Registering a name and type again
/// replaces the actor. Members tell types apart by their names, without the module path.
///
/// Register right after joining. For the first 2 seconds, a request for an unknown name waits for that name.
#[derive(Message)]
#[rtype(result = "Result<()>")]
pub struct Register(String, Registration);

impl Register {
    /// The message and its answer may be of any types that serde can carry.
    pub fn new<M>(name: impl Into<String>, recipient: Recipient<M>) -> Self
    where
        M: Message<Result: Serialize + DeserializeOwned + Send> + DeserializeOwned + Send + 'static,
    {
        Self(name.into(), Registration::of(recipient))
    }
}

impl Handler<Register> for Group {
    type Result = Result<()>;

    fn handle(
        &mut self,
        Register(name, registration): Register,
        _: &mut GroupContext,
    ) -> Result<()> {
        check_name(&name).map(|()| self.recipients.register(name, registration))
    }
}

/// A message that has been encoded on its caller's thread.
struct Encoded {
    terms: Terms,
    request: Result<Request>,
}

impl Encoded {
    fn new<M: Serialize + DeserializeOwned>(
        kind: &'static str,
        name: &str,
        message: &M,
        wants_answer: bool,
    ) -> Self {
        let terms = Terms::new(kind, name);
        let body = check_name(name).and_then(|()| {
            encode_body(message).map_err(|it| it.context("the message cannot be sent"))
        });
        let (name, message_type) = (terms.name.clone(), fingerprint::<M>());
        Self { terms, request: body.map(|body| Request { name, message_type, wants_answer, body }) }
    }

    /// Sends the request to each of the `members`. `finish` gets the answers as `read` reads them, in the
    /// order of the members.
    fn send<A: 'static, T: 'static>(
        self,
        group: &mut Group,
        members: Vec<MemberId>,
        read: fn(&[u8]) -> Result<A>,
        finish: impl FnOnce(Vec<(MemberId, Result<A>)>) -> Result<T> + 'static,
    ) -> Reply<T> {
        let (reply, timeout, deadline) = self.terms.begin(group);
        let request = match self.request.and_then(|request| group.check_open().map(|()| request)) {
            Ok(request) => request,
            Err(error) => return reply.with(Err(error)),
        };
        let (caller, sender) = (reply.caller(), reply.clone());
        let answers = Rc::new(Answers {
            by_index: RefCell::new(members.iter().map(|_| None).collect()),
            finish: Box::new(move |answers| sender.send(finish(answers))),
        });
        // Each request holds a share of the answers, and the last request to end passes them on.
        for (index, (member, answers)) in
            members.iter().copied().zip(std::iter::repeat_n(answers, members.len())).enumerate()
        {
            let name = request.name.clone();
            let finish: Box<dyn FnOnce(_)> = Box::new(move |answer: Result<Body>| {
                let explain = |error: Error| {
                    error
                        .context(format_args!("the request to {name:?} on member {member} failed"))
                        .with_members([member])
                };
                answers.by_index.borrow_mut()[index] =
                    Some((member, answer.and_then(|body| read(&body)).map_err(explain)));
                if let Some(Answers { by_index, finish }) = Rc::into_inner(answers) {
                    finish(by_index.into_inner().into_iter().flatten().collect());
                }
            });
            match group.roster.peer(member) {
                Some(peer) => peer.request(
                    request.clone(),
                    Pending { caller: caller.clone(), finish, deadline, timeout },
                ),
                None => finish(Err(Error::new(ErrorKind::RankLost, "it is not in the fleet"))),
            }
        }
        reply
    }

    fn send_to_all<A: DeserializeOwned + 'static, T: 'static>(
        self,
        group: &mut Group,
        finish: impl FnOnce(Vec<(MemberId, Result<A>)>) -> Result<T> + 'static,
    ) -> Reply<T> {
        let members = group.roster.serving().map(|(_, id)| id).collect();
        self.send(group, members, decode, finish)
    }
}

type Answer<A> = (MemberId, Result<A>);

struct Answers<A> {
    by_index: RefCell<Vec<Option<Answer<A>>>>,
    finish: Box<dyn FnOnce(Vec<Answer<A>>)>,
}

fn only<A>(mut answers: Vec<Answer<A>>) -> Result<A> {
    answers.remove(0).1
}

/// Sends a message to the actor that one member has [registered](Register) under a name, and does not wait
/// for that actor's answer.
///
/// It ends when the message is in the actor's mailbox. A sender that awaits it is therefore slowed down by a
/// slow actor. The order and the errors are those of [`Ask`].
#[derive(Message)]
#[rtype(result = "Result<()>")]
pub struct Tell(MemberId, Encoded);

impl Tell {
    /// The member may be this member.
    pub fn new<M: Message + Serialize + DeserializeOwned>(
        member: MemberId,
        name: impl AsRef<str>,
        message: M,
    ) -> Self {
        Self(member, Encoded::new("tell", name.as_ref(), &message, false))
    }

    /// How long to wait, in place of the [call timeout](crate::Config::call_timeout).
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.1.terms.timeout = Some(timeout);
        self
    }
}

impl Handler<Tell> for Group {
    type Result = Reply<()>;

    fn handle(&mut self, Tell(member, encoded): Tell, _: &mut GroupContext) -> Reply<()> {
        encoded.send(self, vec![member], |_| Ok(()), only)
    }
}

/// Sends a message to the actor that one member has [registered](Register) under a name, and gives that
/// actor's answer.
///
/// Messages from one member to another arrive at most once, and in the order in which they were sent. A
/// change of the fleet or the loss of a third member only delays them.
///
/// # Errors
///
/// An error concerns this request alone. Only `Mismatch` and `Overloaded` show for certain that the
/// message has not been handled.
///
/// | Kind | Cause |
/// |---|---|
/// | [`RankLost`](ErrorKind::RankLost) | The member was lost, or is not in the fleet |
/// | [`Timeout`](ErrorKind::Timeout) | The member did not answer in time |
/// | [`Join`](ErrorKind::Join), [`CoordinatorLost`](ErrorKind::CoordinatorLost) | This member has lost its fleet, and is joining again |
/// | [`RankLeft`](ErrorKind::RankLeft) | That member or this member is leaving |
/// | [`NoRecipient`](ErrorKind::NoRecipient) | The name is unknown, or its actor has stopped |
/// | [`Mismatch`](ErrorKind::Mismatch) | The actor takes other types of message |
/// | [`InvalidInput`](ErrorKind::InvalidInput) | The message or its answer is too long, or cannot be written or read |
/// | [`Overloaded`](ErrorKind::Overloaded) | Too many requests are waiting for that member |
pub struct Ask<M>(MemberId, Encoded, PhantomData<fn(M)>);

impl<M: Message + Serialize + DeserializeOwned> Ask<M> {
    /// The member may be this member.
    pub fn new(member: MemberId, name: impl AsRef<str>, message: M) -> Self {
        Self(member, Encoded::new("ask", name.as_ref(), &message, true), PhantomData)
    }

    /// How long to wait, in place of the [call timeout](crate::Config::call_timeout).
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.1.terms.timeout = Some(timeout);
        self
    }
}

impl<M: Message> Message for Ask<M> {
    type Result = Result<M::Result>;
}

impl<M: Message<Result: DeserializeOwned>> Handler<Ask<M>> for Group {
    type Result = Reply<M::Result>;

    fn handle(&mut self, Ask(member, encoded, _): Ask<M>, _: &mut GroupContext) -> Self::Result {
        encoded.send(self, vec![member], decode, only)
    }
}

/// [Asks](Ask) every member, this member included, and gives each member's answer or error.
///
/// The other members make no matching call, so one request handler can query the whole fleet. A member that
/// is leaving, or is known to be lost, is not asked. The message as a whole fails only if it cannot be sent at all.
pub struct AskAll<M>(Encoded, PhantomData<fn(M)>);

impl<M: Message + Serialize + DeserializeOwned> AskAll<M> {
    /// `name` is the name under which each member has [registered](Register) its actor.
    pub fn new(name: impl AsRef<str>, message: M) -> Self {
        Self(Encoded::new("ask_all", name.as_ref(), &message, true), PhantomData)
    }

    /// How long to wait, in place of the [call timeout](crate::Config::call_timeout).
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.0.terms.timeout = Some(timeout);
        self
    }

    /// Merges the answers into one, in the order of the members' ranks. If any member gives an error, the
    /// result is that error, so a result covers every member that is in the fleet at that moment.
    ///
    /// `merge` runs on the group's thread. If it panics, the result is [`Aborted`](ErrorKind::Aborted).
    pub fn merge(
        self,
        merge: impl FnMut(M::Result, M::Result) -> M::Result + Send + 'static,
    ) -> AskAllMerged<M> {
        AskAllMerged(self.0, Box::new(merge))
    }
}

impl<M: Message> Message for AskAll<M> {
    type Result = Result<Vec<(MemberId, Result<M::Result>)>>;
}

impl<M: Message<Result: DeserializeOwned>> Handler<AskAll<M>> for Group {
    type Result = Reply<Vec<Answer<M::Result>>>;

    fn handle(&mut self, AskAll(encoded, _): AskAll<M>, _: &mut GroupContext) -> Self::Result {
        encoded.send_to_all(self, Ok)
    }
}

/// An [`AskAll`] whose answers are [merged](AskAll::merge).
pub struct AskAllMerged<M: Message>(Encoded, Merge<M::Result>);

type Merge<A> = Box<dyn FnMut(A, A) -> A + Send>;

impl<M: Message> Message for AskAllMerged<M> {
    type Result = Result<M::Result>;
}

impl<M: Message<Result: DeserializeOwned>> Handler<AskAllMerged<M>> for Group {
    type Result = Reply<M::Result>;

    fn handle(
        &mut self,
        AskAllMerged(encoded, merge): AskAllMerged<M>,
        _: &mut GroupContext,
    ) -> Self::Result {
        encoded.send_to_all(self, |answers| {
            merge_all(answers.into_iter().map(|it| it.1).collect::<Result<_>>()?, merge)
        })
    }
}
