//! A rank's conversation with its coordinator, which outlives an outage or a broken connection.
//!
//! The rank dials again when its connection breaks, or when its messages go unacknowledged. This module
//! does not enforce the liveness timeout: each end goes on until its owner closes the outgoing channel.
//! To report a death sooner than that, an end also gives up when nothing listens at the other end any
//! more.

use std::cell::{Cell, RefCell};
use std::future::pending;
use std::io::{self, ErrorKind};
use std::time::Duration;

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::stream::iter;
use futures::{FutureExt, StreamExt};
use serde::Serialize;
use tokio::io::{AsyncWriteExt, copy, sink, split};
use tracing::{debug, info};

use super::credentials::Credentials;
use super::environment::Environment;
use super::framing::{closed, messages, write_message};
use super::ledger::{Ending, Ledger};
use super::outage::{Redialer, is_hang_up};
use crate::protocol::control::{Resumption, Sequenced, ToCoordinator, ToRank};
use crate::runtime::Task;
use crate::transport::{Route, Stream};

/// How long resuming may take after an orderly close. A proxy may have closed the connection, but
/// usually a process has died, and a death must be reported within a second even if its host is gone
/// too.
const CLOSE_ALLOWANCE: Duration = Duration::from_millis(700);
/// How long the coordinator tries the listener of a rank whose connection has broken.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long the other end gets to read a last answer.
const LINGER: Duration = Duration::from_secs(5);

/// A rank's further connections to the coordinator, each with its [`Resumption::serial`].
pub(crate) type Resumed = UnboundedReceiver<(u64, Box<dyn Stream>)>;

/// The rank's end, from its application until it leaves.
pub(crate) struct Conversation {
    pub outgoing: UnboundedSender<ToCoordinator>,
    /// The last item says why the conversation ended, which is [`ErrorKind::UnexpectedEof`] for an
    /// orderly close.
    pub incoming: UnboundedReceiver<io::Result<ToRank>>,
    /// The route of the first connection.
    pub route: Option<Route>,
    /// Dropping this closes the connection without a last message.
    pub task: Task,
}

impl Conversation {
    /// `stream` has just been opened to the coordinator at `address`.
    pub fn start(stream: Box<dyn Stream>, address: String, redialer: Redialer) -> Self {
        let ((outgoing, to_send), (heard, incoming)) = (unbounded(), unbounded());
        let (route, env) = (stream.route(), redialer.env.clone());
        let task = env.spawn(async move {
            let redialer = RefCell::new(redialer);
            let deliver = |message| {
                if let ToRank::Welcome(welcome) = &message {
                    redialer.borrow_mut().size = welcome.size;
                }
                let _ = heard.unbounded_send(Ok(message));
            };
            let error = talk_to_coordinator(stream, &address, &redialer, to_send, deliver).await;
            let _ = heard.unbounded_send(Err(error));
        });
        Self { outgoing, incoming, route, task }
    }

    /// If the conversation has ended, [`incoming`](Self::incoming) says so.
    pub fn send(&self, message: ToCoordinator) {
        let _ = self.outgoing.unbounded_send(message);
    }
}

async fn talk_to_coordinator(
    mut stream: Box<dyn Stream>,
    address: &str,
    redialer: &RefCell<Redialer>,
    outgoing: UnboundedReceiver<ToCoordinator>,
    deliver: impl Fn(ToRank),
) -> io::Error {
    let redialer = || redialer.borrow().clone();
    let (env, ledger) = (&redialer().env, Ledger::new(outgoing));
    let conversation = u64::from_le_bytes(env.random_bytes());
    // Looking a name up again could take longer than the outage.
    let peer = stream.route().map_or(address.to_owned(), |route| route.peer.to_string());
    let dial = async || redialer().dial(&*env.network, &peer, address).await;
    let (mut serial, mut _replaced) = (0, None);
    loop {
        let (reader, mut writer) = split(stream);
        let mut incoming = messages(reader);
        let carry = async {
            let resumption = Resumption { conversation, serial, is_known: ledger.has_received() };
            // If this fails, so does the next read.
            let _ = write_message(&mut writer, &ToCoordinator::Resume(resumption)).await;
            ledger.carry(&mut incoming, &mut writer, &deliver).await
        };
        let outcome = tokio::select! {
            biased;
            ending = carry => Err(ending),
            stream = replace_when_silent(&ledger, &redialer, &dial) => Ok(stream),
        };
        // Keep a silent connection open. If we closed it, the coordinator might see the close before it
        // sees the new connection.
        _replaced = outcome.is_ok().then_some((incoming, writer));
        stream = match outcome {
            Ok(stream) => stream,
            Err(Ending::Final(error)) => return error,
            Err(Ending::Broken(error)) => {
                match resume(&ledger, &error, env, dial().map(Result::ok)).await {
                    Some(stream) => stream,
                    None => return error,
                }
            }
        };
        info!("the connection to the coordinator was interrupted, and this rank has dialled again");
        serial += 1;
    }
}

/// Gives a new connection if one opens while messages on the present connection are overdue for
/// acknowledgement.
async fn replace_when_silent(
    ledger: &Ledger<ToCoordinator>,
    redialer: &impl Fn() -> Redialer,
    dial: &impl AsyncFn() -> io::Result<Box<dyn Stream>>,
) -> Box<dyn Stream> {
    loop {
        let (sent, redialer) = (ledger.sent(), redialer());
        redialer.env.clock.sleep(redialer.patience()).await;
        let caught_up = async {
            while ledger.awaits(sent) {
                redialer.env.clock.sleep(redialer.pace()).await;
            }
        };
        // No failure to dial is final, since the present connection may only be slow.
        tokio::select! {
            biased;
            () = caught_up => {}
            outcome = redialer.despite_refusals(dial) => if let Ok(stream) = outcome && ledger.awaits(sent) {
                return stream;
            }
        }
    }
}

/// Waits for the `next` connection after one has broken with `error`, unless our end closes first.
async fn resume<Out: Serialize>(
    ledger: &Ledger<Out>,
    error: &io::Error,
    env: &Environment,
    next: impl Future<Output = Option<Box<dyn Stream>>>,
) -> Option<Box<dyn Stream>> {
    debug!(%error, "a control connection has broken");
    let next = async {
        match error.kind() {
            ErrorKind::UnexpectedEof => env.timeout(CLOSE_ALLOWANCE, next).await.flatten(),
            _ => next.await,
        }
    };
    tokio::select! {
        biased;
        () = ledger.hold() => None,
        stream = next => stream,
    }
}

/// What the coordinator must know of a member to find out whether it has died.
#[derive(Clone)]
pub(crate) struct Member {
    pub listener: String,
    pub group_size: usize,
}

/// The coordinator's end of a conversation. `latest` is the [`Resumption::serial`] of its first connection.
/// Returns why the conversation ended, which is [`ErrorKind::UnexpectedEof`] for an orderly close.
///
/// When a connection breaks, `member` says whether the rank has been welcomed. Only then does this wait
/// for the rank's next connection. A rank that has not been welcomed has no place to lose, and applies again.
pub(crate) async fn talk_to_rank(
    (mut latest, mut stream): (u64, Box<dyn Stream>),
    mut resumed: Resumed,
    (credentials, env): (Credentials, Environment),
    outgoing: UnboundedReceiver<ToRank>,
    deliver: impl Fn(ToCoordinator),
    member: impl AsyncFn() -> Option<Member>,
) -> io::Error {
    let ledger = Ledger::new(outgoing);
    let mut next_stream = async || loop {
        let (serial, stream) = resumed.next().await?;
        if serial > latest {
            latest = serial;
            return Some(stream);
        }
    };
    loop {
        let (reader, mut writer) = split(stream);
        let mut incoming = messages(reader);
        let outcome = tokio::select! {
            biased;
            Some(stream) = next_stream() => Ok(stream),
            ending = ledger.carry(&mut incoming, &mut writer, &deliver) => Err(ending),
        };
        drop((incoming, writer));
        stream = match outcome {
            Ok(stream) => stream,
            Err(Ending::Final(error)) => return error,
            Err(Ending::Broken(error)) => {
                let Some(Member { listener, group_size }) = member().await else { return error };
                let redialer =
                    Redialer::new(env.clone(), credentials.clone(), group_size, PROBE_TIMEOUT);
                let is_alive = Cell::new(false);
                let next = async {
                    tokio::select! {
                        biased;
                        stream = next_stream() => stream,
                        // This future is boxed, since the task of every connection would otherwise keep
                        // room for it.
                        () = Box::pin(await_refusal(&redialer, &listener, &is_alive)) => None,
                    }
                };
                match resume(&ledger, &error, &env, next).await {
                    Some(stream) => stream,
                    // The rank is alive, so something between us and the rank closed the connection.
                    None if is_alive.get() => return io::Error::other(error),
                    None => return error,
                }
            }
        };
    }
}

/// Ends only if nothing listens at `address`, or a proxy there has nobody to pass connections to.
/// Meanwhile it notes whether the rank has answered.
async fn await_refusal(redialer: &Redialer, address: &str, is_alive: &Cell<bool>) {
    match redialer.dial(&*redialer.env.network, address, address).await {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused || is_hang_up(&error) => return,
        outcome => is_alive.set(outcome.is_ok()),
    }
    pending().await
}

/// Writes the `answers` to a visitor that holds no conversation, such as `allhands status`, and waits
/// for the visitor to close the connection.
pub(crate) async fn answer(
    stream: Box<dyn Stream>,
    mut answers: impl futures::Stream<Item: Serialize> + Unpin,
) -> io::Error {
    let (mut reader, mut writer) = split(stream);
    let write = async {
        while let Some(answer) = answers.next().await
            && write_message(&mut writer, &answer).await.is_ok()
        {}
        let _ = writer.shutdown().await;
        pending().await
    };
    // Closing with unread input would reset the connection, and might discard the answers.
    let read = async { copy(&mut reader, &mut sink()).await };
    tokio::select! {
        biased;
        never = write => never,
        outcome = read => outcome.err().unwrap_or_else(closed),
    }
}

/// Gives one `message` to a rank or a visitor whose connection began with `first`, and hangs up.
pub(crate) async fn answer_once(
    stream: Box<dyn Stream>,
    first: &ToCoordinator,
    message: ToRank,
    env: &Environment,
) {
    match first {
        ToCoordinator::Resume(Resumption { is_known: true, .. }) => turn_away(stream, env).await,
        ToCoordinator::Resume(_) => {
            let only = Sequenced::Message { number: 0, received: 0, message };
            env.timeout(LINGER, answer(stream, iter([only, Sequenced::End]))).await;
        }
        _ => drop(env.timeout(LINGER, answer(stream, iter([message]))).await),
    }
}

/// Answers a [`Resumption`] of a conversation that the coordinator does not know.
pub(crate) async fn turn_away(stream: Box<dyn Stream>, env: &Environment) {
    env.timeout(LINGER, answer(stream, iter([Sequenced::<ToRank>::Unknown]))).await;
}
