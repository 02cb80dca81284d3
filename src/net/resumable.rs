//! A member's conversation with its coordinator, which outlives an outage or a broken connection.
//!
//! The rank dials again when its connection breaks, or when its messages go unacknowledged. Neither
//! end keeps the liveness timeout here: each goes on until its owner closes the outgoing channel. To
//! report a death sooner than that, both give up when nothing listens at the other end any more.

use std::cell::Cell;
use std::future::{pending, ready};
use std::io::{self, ErrorKind};
use std::time::Duration;

use futures::channel::mpsc::UnboundedReceiver;
use futures::stream::LocalBoxStream;
use futures::{FutureExt, StreamExt};
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf, split};
use tracing::{debug, info};

use super::credentials::Credentials;
use super::environment::Environment;
use super::framing::{closed, messages, read_message, write_message};
use super::ledger::{Ending, Ledger};
use super::outage::{Redialer, is_hang_up};
use crate::protocol::control::{Resumption, Sequenced, ToCoordinator, ToRank};
use crate::transport::Stream;

/// How long resuming may take after an orderly close. A proxy may have closed the connection, but
/// usually a process has died, and that must be reported within a second even if its host is gone too.
const CLOSE_ALLOWANCE: Duration = Duration::from_millis(700);
/// How long the coordinator tries the listener of a rank whose connection has broken.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a rank gets to read that its conversation is unknown.
const LINGER: Duration = Duration::from_secs(5);

/// A rank's further connections to the coordinator, each with its [`Resumption::serial`].
pub(crate) type Resumed = UnboundedReceiver<(u64, Box<dyn Stream>)>;

/// The rank's end. `address` is the coordinator's, and `stream` has just brought the welcome.
/// Returns why the conversation ended, which is [`ErrorKind::UnexpectedEof`] for an orderly close.
pub(crate) async fn talk_to_coordinator(
    mut stream: Box<dyn Stream>,
    address: &str,
    (job, rank): (u64, usize),
    redialer: &Redialer,
    outgoing: UnboundedReceiver<ToCoordinator>,
    deliver: impl Fn(ToRank),
) -> io::Error {
    let (env, ledger) = (&redialer.env, Ledger::new(outgoing));
    // Looking a name up again could take longer than the outage.
    let peer = stream.route().map_or(address.to_owned(), |route| route.peer.to_string());
    let dial = async || redialer.dial(&*env.network, &peer, address).await;
    let (mut serial, mut _replaced) = (0, None);
    loop {
        let (reader, mut writer) = split(stream);
        let mut incoming = messages(reader);
        let carry = async {
            let resumption = ToCoordinator::Resume(Resumption { job, rank, serial });
            // If this fails, so does the next read.
            let _ = write_message(&mut writer, &resumption).await;
            ledger.carry(&mut incoming, &mut writer, &deliver).await
        };
        let outcome = tokio::select! {
            biased;
            ending = carry => Err(ending),
            stream = replace_when_silent(&ledger, redialer, &dial) => Ok(stream),
        };
        // If we closed a silent connection, the coordinator might see that before it sees the new one.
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

/// Gives a new connection if one opens while the present one is behind with its acknowledgements.
async fn replace_when_silent(
    ledger: &Ledger<ToCoordinator>,
    redialer @ Redialer { env, pace, patience, .. }: &Redialer,
    dial: &impl AsyncFn() -> io::Result<Box<dyn Stream>>,
) -> Box<dyn Stream> {
    loop {
        let sent = ledger.sent();
        env.clock.sleep(*patience).await;
        let caught_up = async {
            while ledger.awaits(sent) {
                env.clock.sleep(*pace).await;
            }
        };
        // No failure to dial is final, since the present connection may only be slow.
        tokio::select! {
            biased;
            () = caught_up => {}
            Ok(stream) = redialer.despite_refusals(dial) => if ledger.awaits(sent) {
                return stream;
            }
        }
    }
}

/// Waits for the `next` connection after one has broken with `error`, unless our end closes first.
async fn resume<Out: serde::Serialize>(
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

/// The coordinator's end of any connection. It becomes resumable once it has carried a welcome.
/// Returns why the conversation ended, which is [`ErrorKind::UnexpectedEof`] for an orderly close.
pub(crate) async fn talk_to_rank(
    stream: Box<dyn Stream>,
    mut resumed: Resumed,
    credentials: Credentials,
    env: Environment,
    mut outgoing: UnboundedReceiver<ToRank>,
    deliver: impl Fn(ToCoordinator),
) -> io::Error {
    let (reader, mut writer) = split(stream);
    let mut incoming = read_applicant(reader, &deliver);
    let (listener, size) = tokio::select! {
        biased;
        member = write_until_welcome(&mut writer, &mut outgoing) => member,
        early = incoming.next() => return early.and_then(Result::err).unwrap_or_else(closed),
    };
    let (ledger, mut latest) = (Ledger::new(outgoing), 0);
    let mut next_stream = async || loop {
        let (serial, stream) = resumed.next().await?;
        if serial > latest {
            latest = serial;
            return Some(stream);
        }
    };
    let redialer = Redialer::new(env, credentials, size, PROBE_TIMEOUT);
    loop {
        let outcome = tokio::select! {
            biased;
            Some(stream) = next_stream() => Ok(stream),
            ending = ledger.carry(&mut incoming, &mut writer, &deliver) => Err(ending),
        };
        drop((incoming, writer));
        let stream = match outcome {
            Ok(stream) => stream,
            Err(Ending::Final(error)) => return error,
            Err(Ending::Broken(error)) => {
                let is_alive = Cell::new(false);
                let next = async {
                    tokio::select! {
                        biased;
                        stream = next_stream() => stream,
                        // Boxed, since every connection would otherwise keep room for it.
                        () = Box::pin(await_refusal(&redialer, &listener, &is_alive)) => None,
                    }
                };
                match resume(&ledger, &error, &redialer.env, next).await {
                    Some(stream) => stream,
                    // It was not the rank that closed the connection, but something on the way to it.
                    None if is_alive.get() => return io::Error::other(error),
                    None => return error,
                }
            }
        };
        let (reader, next_writer) = split(stream);
        (incoming, writer) = (messages(reader), next_writer);
    }
}

/// Delivers the plain messages with which a connection begins, and yields the sequenced ones.
fn read_applicant<'a>(
    reader: ReadHalf<Box<dyn Stream>>,
    deliver: &'a impl Fn(ToCoordinator),
) -> LocalBoxStream<'a, io::Result<Sequenced<ToCoordinator>>> {
    let skip_plain = async move {
        let mut reader = reader;
        loop {
            match read_message(&mut reader).await {
                Ok(ToCoordinator::Resume(_)) => return messages(reader),
                Ok(message) => deliver(message),
                Err(error) => return ready(Err(error)).into_stream().boxed_local(),
            }
        }
    };
    skip_plain.flatten_stream().boxed_local()
}

/// Returns the address of the new member's listener and the size of its group, if it is welcomed.
async fn write_until_welcome(
    writer: &mut WriteHalf<Box<dyn Stream>>,
    outgoing: &mut UnboundedReceiver<ToRank>,
) -> (String, usize) {
    while let Some(message) = outgoing.next().await {
        // A failed write is not the end, since the other side's last words may be unread.
        match (write_message(writer, &message).await, message) {
            (Ok(()), ToRank::Welcome(it)) => return (it.contact.address.clone(), it.size),
            (Ok(()), _) => {}
            (Err(_), _) => break,
        }
    }
    let _ = writer.shutdown().await;
    pending().await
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

/// Answers a [`Resumption`] of a conversation that the coordinator does not know.
pub(crate) async fn turn_away(mut stream: Box<dyn Stream>, env: Environment) {
    let answer = async {
        write_message(&mut stream, &Sequenced::<ToRank>::Unknown).await?;
        // Closing with unread input would reset the connection, and might discard the answer.
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    env.timeout(LINGER, answer).await;
}
