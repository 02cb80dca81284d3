//! The ring's own code over a tiny region whose every access loom checks.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use loom::sync::Notify;

use super::stores;
use crate::protocol::handshake::Side;
use crate::runtime::loom_sync::check;
use crate::transport::{Interest, Link};

#[allow(clippy::duplicate_mod, reason = "it is compiled against the region below")]
#[path = "link.rs"]
mod link;

mod region {
    use std::sync::Arc;

    use loom::cell::Cell;

    use super::stores::Way;
    use crate::runtime::loom_sync::AtomicU64;

    pub const LINE_BYTES: usize = 4;
    pub const CELLS: usize = 2;
    pub const INLINE_BYTES: usize = 2;
    pub const BULK_BYTES: usize = 4;

    #[derive(Clone, Default)]
    pub struct Region([Side; 2]);

    #[derive(Clone, Default)]
    pub struct Side(Arc<Memory>);

    #[derive(Default)]
    struct Memory {
        receipt: AtomicU64,
        wishes: AtomicU64,
        labels: [AtomicU64; CELLS],
        inline: [[Cell<u8>; INLINE_BYTES]; CELLS],
        bulk: [Cell<u8>; BULK_BYTES],
    }

    // SAFETY: loom runs one thread at a time, and panics at any access that is not synchronised.
    #[allow(unsafe_code)]
    unsafe impl Sync for Memory {}

    fn read(cells: &[Cell<u8>]) -> &'static [u8] {
        Vec::from_iter(cells.iter().map(Cell::get)).leak()
    }

    fn write(cells: &[Cell<u8>], bytes: &[u8]) {
        cells.iter().zip(bytes).for_each(|(cell, &byte)| cell.set(byte));
    }

    impl Region {
        pub fn sides(self) -> [Side; 2] {
            self.0
        }
    }

    impl Side {
        pub fn receipt(&self) -> &AtomicU64 {
            &self.0.receipt
        }

        pub fn wishes(&self) -> &AtomicU64 {
            &self.0.wishes
        }

        pub fn prefetch_for_write(&self, _: u32) {}

        pub fn label(&self, cell: u32) -> &AtomicU64 {
            &self.0.labels[cell as usize % CELLS]
        }

        pub fn inline(&self, cell: u32, offset: usize, len: usize) -> &[u8] {
            read(&self.0.inline[cell as usize % CELLS][offset..][..len])
        }

        pub fn bulk(&self, offset: usize, len: usize) -> &[u8] {
            read(&self.0.bulk[offset..][..len])
        }

        pub fn write_inline(&mut self, cell: u32, offset: usize, bytes: &[u8]) {
            write(&self.0.inline[cell as usize % CELLS][offset..], bytes);
        }

        pub fn write_bulk(&mut self, offset: usize, bytes: &[u8], _: Way) {
            write(&self.0.bulk[offset..], bytes);
        }
    }
}

/// Ours, and the other end's.
struct Bell([Arc<Notify>; 2]);

impl link::Bell for Bell {
    fn ring(&mut self) {
        self.0[1].notify();
    }

    fn poll_rung(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0[0].wait();
        Poll::Ready(Ok(()))
    }
}

fn sleep(link: &mut impl Link, interest: Interest) {
    let _ = link.arm(&mut Context::from_waker(Waker::noop()), interest);
    link.disarm();
}

/// Sends `pieces` of this length, which is more than the ring holds.
fn pass(pieces: u8, len: u8) {
    check(3, move || {
        let (region, [one, other]) =
            (region::Region::default(), [(); 2].map(|()| Arc::new(Notify::new())));
        let mut writer =
            link::RingLink::new(region.clone(), Side::Dialler, Bell([one.clone(), other.clone()]));
        let mut reader = link::RingLink::new(region, Side::Listener, Bell([other, one]));
        let sent = Vec::from_iter(0..pieces * len);
        let (expected, mut received, mut count) = (sent.clone(), vec![0; sent.len()], 0);
        loom::thread::spawn(move || {
            for piece in sent.chunks(len.into()) {
                while writer.send(&[], piece).unwrap() == 0 {
                    sleep(&mut writer, Interest { data: false, room: true });
                }
            }
        });
        while count < expected.len() {
            match reader.read(&mut received[count..]).unwrap() {
                0 => sleep(&mut reader, Interest { data: true, room: false }),
                more => count += more,
            }
        }
        assert_eq!(received, expected);
    });
}

#[test]
fn cells_are_reused_without_a_race_or_a_lost_wake_up() {
    pass(3, 1);
}

#[test]
fn bulk_bytes_are_reused_without_a_race_or_a_lost_wake_up() {
    pass(2, 4);
}
