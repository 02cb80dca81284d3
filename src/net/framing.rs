//! Reads and writes control messages on a stream.

use std::io;

use futures::StreamExt;
use futures::stream::{LocalBoxStream, unfold};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::protocol::control::{MAX_FIRST_MESSAGE_BYTES, MAX_MESSAGE_BYTES};
use crate::protocol::envelope::{self, Prefix};

/// The messages that arrive. Unlike a single read, a wait for the next message can be cancelled without
/// loss.
pub(super) fn messages<'a, T: DeserializeOwned + 'a>(
    reader: impl AsyncRead + Unpin + 'a,
) -> LocalBoxStream<'a, io::Result<T>> {
    unfold(reader, async |mut reader| Some((read_message(&mut reader).await, reader))).boxed_local()
}

pub(crate) async fn write_message(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> io::Result<()> {
    write_bytes(stream, &envelope::seal(message).map_err(invalid)?).await
}

pub(crate) async fn write_bytes(
    stream: &mut (impl AsyncWrite + Unpin),
    bytes: &[u8],
) -> io::Result<()> {
    stream.write_all(bytes).await?;
    // TLS holds bytes back until it is flushed.
    stream.flush().await
}

pub(crate) async fn read_message<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<T> {
    read_up_to::<T, MAX_MESSAGE_BYTES>(stream).await
}

pub(crate) async fn read_first_message<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<T> {
    read_up_to::<T, MAX_FIRST_MESSAGE_BYTES>(stream).await
}

/// Reads one message and not a byte more, as the stream may go on to become a link.
async fn read_up_to<T: DeserializeOwned, const LIMIT: usize>(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<T> {
    let prefix: Prefix = bytemuck::cast(read_array::<{ size_of::<Prefix>() }>(stream).await?);
    let len = envelope::body_len(prefix, LIMIT).map_err(invalid)?;
    // The buffer grows with the bytes that arrive, so a false length in the prefix costs no memory.
    let mut body = Vec::with_capacity(len.min(4096));
    if stream.take(len as u64).read_to_end(&mut body).await? < len {
        return Err(closed());
    }
    envelope::open::<T, LIMIT>(prefix, &body).map_err(invalid)
}

pub(crate) async fn read_array<const N: usize>(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    match stream.read_exact(&mut bytes).await {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(closed()),
        outcome => outcome.map(|_| bytes),
    }
}

/// Whether the other end closed the connection, as its kernel does when a process ends.
pub(crate) fn is_orderly(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe)
}

pub(super) fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the connection closed")
}

pub(crate) fn invalid(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}
