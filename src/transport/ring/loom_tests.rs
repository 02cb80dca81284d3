//! The ring's own code over a tiny region whose every access loom checks.

use std::io;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};

use loom::sync::Notify;

use super::stores;
use crate::protocol::handshake::Side;
use crate::runtime::loom_sync::check;
use crate::transport::{Common, Interest, Link, Multicast};

#[allow(clippy::duplicate_mod, reason = "it is compiled against the region below")]
#[path = "bell.rs"]
mod bell;
#[allow(clippy::duplicate_mod, reason = "as above")]
#[path = "link.rs"]
mod link;
#[allow(clippy::duplicate_mod, reason = "as above")]
#[path = "record.rs"]
mod record;
#[allow(clippy::duplicate_mod, reason = "as above")]
#[allow(clippy::modulo_one, reason = "that region has one slot, so that every payload reuses it")]
#[path = "segment.rs"]
mod segment;

mod region {
    use std::sync::Arc;

    use loom::cell::Cell;

    use super::stores::Way;
    use crate::runtime::loom_sync::AtomicU64;

    pub const LINE_BYTES: usize = 4;
    pub const CELLS: usize = 2;
    pub const INLINE_BYTES: usize = 2;
    pub const BULK_BYTES: usize = 4;
    pub const RECORD_BYTES: usize = 4;
    pub const BUFFERS: usize = 1;
    pub const SLOTS: usize = 1;

    #[derive(Clone, Default)]
    pub struct Region([Arc<Memory>; 2]);

    /// Its own memory, and that which has the buffers.
    #[derive(Clone)]
    pub struct Side(Arc<Memory>, Arc<Memory>);

    #[derive(Default)]
    struct Memory {
        receipt: AtomicU64,
        returned: AtomicU64,
        wishes: AtomicU64,
        labels: [AtomicU64; CELLS],
        inline: [[Cell<u8>; INLINE_BYTES]; CELLS],
        bulk: [Cell<u8>; BULK_BYTES],
        buffers: [[Cell<u8>; RECORD_BYTES]; BUFFERS],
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
            self.0.clone().map(|memory| Side(memory, self.0[0].clone()))
        }
    }

    impl Side {
        pub fn receipt(&self) -> &AtomicU64 {
            &self.0.receipt
        }

        pub fn returned(&self) -> &AtomicU64 {
            &self.0.returned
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

        pub fn buffer(&self, buffer: usize, offset: usize, len: usize) -> &[u8] {
            read(&self.1.buffers[buffer][offset..][..len])
        }

        pub fn write_buffer(&mut self, buffer: usize, bytes: &[u8], _: Way) {
            write(&self.1.buffers[buffer], bytes);
        }

        pub fn write_inline(&mut self, cell: u32, offset: usize, bytes: &[u8]) {
            write(&self.0.inline[cell as usize % CELLS][offset..], bytes);
        }

        pub fn write_bulk(&mut self, offset: usize, bytes: &[u8], _: Way) {
            write(&self.0.bulk[offset..], bytes);
        }
    }
}

/// Ours and the other end's, and the writer's segment.
struct Bell([Arc<Notify>; 2], Arc<OnceLock<region::Region>>);

impl bell::Bell for Bell {
    type Handle = region::Region;

    fn ring(&mut self) {
        self.0[1].notify();
    }

    fn poll_rung(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0[0].wait();
        Poll::Ready(Ok(()))
    }

    fn new_region() -> io::Result<(region::Region, Self::Handle)> {
        let region = region::Region::default();
        Ok((region.clone(), region))
    }

    fn pass_region(&mut self, region: &Self::Handle) -> io::Result<()> {
        self.1.get_or_init(|| region.clone());
        Ok(())
    }

    fn passed_region(&mut self) -> io::Result<region::Region> {
        Ok(self.1.get().unwrap().clone())
    }
}

fn sleep(link: &mut impl Link, interest: Interest) {
    let _ = link.arm(&mut Context::from_waker(Waker::noop()), interest);
    link.disarm();
}

/// The second end starts with the only buffer.
fn pair() -> (impl Link, impl Link) {
    let (region, [one, other]) =
        (region::Region::default(), [(); 2].map(|()| Arc::new(Notify::new())));
    let bell = Bell([one.clone(), other.clone()], Arc::default());
    let others_bell = Bell([other, one], bell.1.clone());
    let dialler = link::RingLink::new(region.clone(), Side::Dialler, bell);
    (dialler, link::RingLink::new(region, Side::Listener, others_bell))
}

fn send<L: Link>(link: &mut L, mut attempt: impl FnMut(&mut L) -> io::Result<usize>) {
    while attempt(link).unwrap() == 0 {
        sleep(link, Interest { data: false, room: true });
    }
}

fn expect(link: &mut impl Link, expected: &[u8]) {
    let (mut received, mut count) = (vec![0; expected.len()], 0);
    while count < expected.len() {
        match link.read(&mut received[count..]).unwrap() {
            0 => sleep(link, Interest { data: true, room: false }),
            more => count += more,
        }
    }
    assert_eq!(received, expected);
}

/// Sends `pieces` of this length, which is more than the ring holds.
fn pass(pieces: u8, len: u8, multicasts: bool) {
    check(3, move || {
        let (mut writer, mut reader) = pair();
        let sent = Vec::from_iter(0..pieces * len);
        let expected = sent.clone();
        loom::thread::spawn(move || {
            let mut common = Common::default();
            for (number, piece) in (1..).zip(sent.chunks(len.into())) {
                send(&mut writer, |writer| match multicasts {
                    true => writer.multicast(&[], piece, Multicast { number, common: &mut common }),
                    false => writer.send(&[], piece),
                });
            }
        });
        expect(&mut reader, &expected);
    });
}

#[test]
fn cells_are_reused_without_a_race_or_a_lost_wake_up() {
    pass(3, 1, false);
}

#[test]
fn bulk_bytes_are_reused_without_a_race_or_a_lost_wake_up() {
    pass(2, 4, false);
}

#[test]
fn a_slot_is_reused_or_passed_over_without_a_race_or_a_lost_wake_up() {
    pass(2, 4, true);
}

#[test]
fn a_buffer_changes_hands_without_a_race() {
    check(2, || {
        let (mut dialler, mut listener) = pair();
        loom::thread::spawn(move || {
            expect(&mut dialler, b"ping");
            send(&mut dialler, |link| link.send(&[], b"pong"));
        });
        send(&mut listener, |link| link.send(&[], b"ping"));
        expect(&mut listener, b"pong");
        send(&mut listener, |link| link.send(&[], b"last"));
    });
}
