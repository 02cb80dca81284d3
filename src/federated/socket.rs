//! A socket that reports signs of life from its other end.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// How much either end may send ahead of its reader: enough to fill a fast link across a
/// continent.
pub(super) const WINDOW_BYTES: u32 = 32 << 20;
/// The largest HTTP/2 frame that either end accepts. A frame of this size still fits in the cache.
pub(super) const FRAME_BYTES: u32 = 256 << 10;

/// TCP, with or without TLS.
pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub(super) struct Socket {
    stream: Box<dyn Stream>,
    /// Grows whenever the other end shows that it is alive.
    pulse: Arc<AtomicU64>,
    /// Why TLS failed. The HTTP/2 layers above would report only "connection error".
    pub tls_failure: Arc<OnceLock<String>>,
    was_full: bool,
}

impl Socket {
    pub fn new(stream: Box<dyn Stream>, pulse: Arc<AtomicU64>) -> Self {
        Self { stream, pulse, tls_failure: Arc::default(), was_full: false }
    }

    /// Counts a full socket that drains as a sign of life, since only the other end can make it
    /// drain. Pings are not enough, because on a slow link a ping waits behind a large message.
    fn note_write(&mut self, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        let was_full = std::mem::replace(&mut self.was_full, written.is_pending());
        if was_full && matches!(written, Poll::Ready(Ok(_))) {
            self.pulse.fetch_add(1, Ordering::Relaxed);
        }
        written
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let read = Pin::new(&mut self.stream).poll_read(context, buffer);
        if buffer.filled().len() > before {
            self.pulse.fetch_add(1, Ordering::Relaxed);
        } else if let Poll::Ready(Err(error)) = &read
            && let Some(cause) = super::tls::failure(error)
        {
            self.tls_failure.get_or_init(|| cause);
        }
        read
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(context, bytes);
        self.note_write(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        self.note_write(written)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
