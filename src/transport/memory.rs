//! A network within one process. Its links are the same rings as between processes.

use std::collections::BTreeMap;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use futures::StreamExt;
use futures::channel::mpsc;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf};

use super::ring::{Bell, Region, RingLink};
use super::{Link, Listener, Network, Pending, Stream, closed_by_peer, listener};
use crate::protocol::handshake::Side;

const STREAM_BUFFER_BYTES: usize = 64 * 1024;

/// Each `MemoryNetwork` is separate from all others, so groups cannot reach each other.
#[derive(Default)]
pub(crate) struct MemoryNetwork {
    listeners: Mutex<BTreeMap<String, mpsc::UnboundedSender<MemoryStream>>>,
}

impl Network for MemoryNetwork {
    fn dial(&self, address: &str) -> Pending<Box<dyn Stream>> {
        let (near, far) = tokio::io::duplex(STREAM_BUFFER_BYTES);
        let ([near_bell, far_bell], region) = (MemoryBell::pair(), Arc::default());
        let far = MemoryStream { bytes: far, bell: far_bell, region: Arc::clone(&region) };
        let near = MemoryStream { bytes: near, bell: near_bell, region };
        let outcome = match self.listeners.lock().get(address).map(|it| it.unbounded_send(far)) {
            Some(Ok(())) => Ok(Box::new(near) as _),
            _ => Err(io::ErrorKind::ConnectionRefused.into()),
        };
        Box::pin(std::future::ready(outcome))
    }

    fn listen(&self, _: &str) -> Pending<Box<dyn Listener>> {
        let mut listeners = self.listeners.lock();
        let address = format!("memory:{}", listeners.len());
        let (queue, mut arrivals) = mpsc::unbounded();
        listeners.insert(address.clone(), queue);
        Box::pin(std::future::ready(Ok(listener(address, false, move |cx| {
            arrivals.poll_next_unpin(cx).map(|arrival| arrival.ok_or_else(closed_by_peer))
        }))))
    }
}

struct MemoryStream {
    bytes: DuplexStream,
    bell: MemoryBell,
    /// Made by whichever end first turns into a link.
    region: Arc<Mutex<Option<Region>>>,
}

impl Stream for MemoryStream {
    fn into_link(self: Box<Self>, side: Side) -> Pending<Box<dyn Link>> {
        Box::pin(async move {
            let mut shared = self.region.lock();
            let region = shared.clone().map_or_else(Region::private, Ok)?;
            *shared = Some(region.clone());
            Ok(Box::new(RingLink::new(region, side, self.bell)) as _)
        })
    }
}

impl AsyncRead for MemoryStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        target: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.bytes).poll_read(cx, target)
    }
}

impl AsyncWrite for MemoryStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.bytes).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.bytes).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.bytes).poll_shutdown(cx)
    }
}

pub(super) struct MemoryBell {
    theirs: mpsc::Sender<()>,
    ours: mpsc::Receiver<()>,
    /// The regions that this end and the other have passed.
    passed: [Arc<OnceLock<Region>>; 2],
}

impl MemoryBell {
    pub fn pair() -> [Self; 2] {
        let ((to_first, first), (to_second, second)) = (mpsc::channel(0), mpsc::channel(0));
        let [one, other]: [Arc<OnceLock<Region>>; 2] = Default::default();
        [
            Self { theirs: to_second, ours: first, passed: [one.clone(), other.clone()] },
            Self { theirs: to_first, ours: second, passed: [other, one] },
        ]
    }
}

impl Bell for MemoryBell {
    type Handle = Region;

    fn ring(&mut self) {
        // If the channel is full, the bell has rung already. If it is closed, there is nobody to
        // wake.
        let _ = self.theirs.try_send(());
    }

    fn poll_rung(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.ours.poll_next_unpin(cx).map(|rung| rung.ok_or_else(closed_by_peer))
    }

    fn new_region() -> io::Result<(Region, Region)> {
        Region::private().map(|region| (region.clone(), region))
    }

    fn pass_region(&mut self, region: &Region) -> io::Result<()> {
        self.passed[0].get_or_init(|| region.clone());
        Ok(())
    }

    fn passed_region(&mut self) -> io::Result<Region> {
        self.passed[1].get().cloned().ok_or_else(|| io::Error::other("no memory was passed"))
    }
}
