//! Handshakes and control messages over a stream.

use std::io;
use std::time::Duration;

use futures::channel::mpsc::UnboundedReceiver;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tracing::{debug, warn};

use super::Environment;
use crate::config::{Config, Token};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::codec;
use crate::protocol::control::MAX_MESSAGE_BYTES;
use crate::protocol::handshake::{self, Challenge, Greeting, Proof, REFUSAL, Side};
use crate::transport::{Listener, Stream};

/// How long a connection may take to prove itself.
pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Proves that both ends speak this protocol and know the token. An end that does not is
/// [`io::ErrorKind::InvalidData`] or [`io::ErrorKind::PermissionDenied`].
pub(super) async fn shake_hands(
    stream: &mut Box<dyn Stream>,
    side: Side,
    token: &Token,
    env: &Environment,
) -> io::Result<()> {
    let ours = handshake::greeting(env.random_bytes());
    stream.write_all(&ours).await?;
    let theirs: Greeting = read_array(stream).await?;
    handshake::check_greeting(&theirs).map_err(invalid)?;
    let (dialler, listener) = if side == Side::Dialler { (ours, theirs) } else { (theirs, ours) };
    let challenge = Challenge { token, dialler, listener };
    let is_proven = if side == Side::Dialler {
        stream.write_all(&challenge.prove(side)).await?;
        challenge.verify(Side::Listener, &read_array(stream).await?)
    } else {
        let is_proven = challenge.verify(Side::Dialler, &read_array(stream).await?);
        let answer: Proof = if is_proven { challenge.prove(side) } else { REFUSAL };
        stream.write_all(&answer).await?;
        is_proven
    };
    let differs = "the other end has another token; ALLHANDS_TOKEN must be the same on both";
    is_proven.then_some(()).ok_or_else(|| io::Error::new(io::ErrorKind::PermissionDenied, differs))
}

/// Refuses a listener that strangers could reach and join through.
pub(super) fn check_exposure(listener: &dyn Listener, config: &Config) -> Result<()> {
    if !listener.is_exposed() || config.token.is_some() || config.insecure {
        return Ok(());
    }
    let text = format!(
        "{} can be reached from other hosts: set ALLHANDS_TOKEN to a shared secret, or \
         ALLHANDS_INSECURE=1 to let anyone join",
        listener.address(),
    );
    Err(Error::new(ErrorKind::Config, text))
}

/// Accepts connections for ever. Each that completes the handshake and sends a first message goes
/// to `deliver`; the others are dropped without holding anyone up.
pub(super) async fn serve<First: DeserializeOwned>(
    mut listener: Box<dyn Listener>,
    token: Token,
    env: Environment,
    deliver: impl Fn(Box<dyn Stream>, First),
) {
    let greet = async |mut stream: Box<dyn Stream>| {
        let opening = async {
            shake_hands(&mut stream, Side::Listener, &token, &env).await?;
            read_message(&mut stream).await
        };
        match env.timeout(HANDSHAKE_TIMEOUT, opening).await {
            Some(Ok(first)) => deliver(stream, first),
            Some(Err(error)) => debug!(%error, "dropped a connection"),
            None => debug!("dropped a silent connection"),
        }
    };
    let mut greetings = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            Some(()) = greetings.next() => {}
            arrival = std::future::poll_fn(|cx| listener.poll_accept(cx)) => match arrival {
                Ok(stream) => greetings.push(greet(stream)),
                Err(error) => {
                    warn!(%error, address = listener.address(), "cannot accept a connection");
                    env.clock.sleep(ACCEPT_RETRY).await;
                }
            },
        }
    }
}

/// Carries messages both ways until the stream ends, and returns why it did. Closing `outgoing`
/// ends our direction once its messages are written.
pub(super) async fn converse<In: DeserializeOwned, Out: Serialize>(
    stream: Box<dyn Stream>,
    mut outgoing: UnboundedReceiver<Out>,
    deliver: impl Fn(In),
) -> io::Error {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let write = async {
        while let Some(message) = outgoing.next().await {
            write_message(&mut writer, &message).await?;
        }
        writer.shutdown().await
    };
    let read = async {
        loop {
            match read_message(&mut reader).await {
                Ok(message) => deliver(message),
                Err(error) => return error,
            }
        }
    };
    // A failed write is not the end, since the other side's last words may be unread.
    tokio::select! {
        biased;
        never = write.then(|_| std::future::pending()) => never,
        error = read => error,
    }
}

/// Writes a message behind its length as 32 bits.
pub(super) async fn write_message(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> io::Result<()> {
    let mut bytes = vec![0; size_of::<u32>()];
    codec::encode(message, &mut bytes).map_err(invalid)?;
    let len = (bytes.len() - size_of::<u32>()) as u32;
    bytes[..size_of::<u32>()].copy_from_slice(&len.to_le_bytes());
    stream.write_all(&bytes).await
}

/// Reads one message and not a byte more, as the stream may go on to become a link.
pub(super) async fn read_message<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<T> {
    let len = u32::from_le_bytes(read_array(stream).await?) as usize;
    if len > MAX_MESSAGE_BYTES {
        return Err(invalid(format!(
            "a message of {len} bytes passes the limit of {MAX_MESSAGE_BYTES}"
        )));
    }
    // Memory grows with what arrives, not with what is claimed.
    let mut bytes = Vec::with_capacity(len.min(4096));
    if stream.take(len as u64).read_to_end(&mut bytes).await? < len {
        return Err(closed());
    }
    codec::decode::<T, MAX_MESSAGE_BYTES>(&bytes)
        .map_err(|why| invalid(format!("a message is malformed: {why}")))
}

async fn read_array<const N: usize>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    match stream.read_exact(&mut bytes).await {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(closed()),
        outcome => outcome.map(|_| bytes),
    }
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the connection closed")
}

fn invalid(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}
