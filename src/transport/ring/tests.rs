use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Waker};

use super::link::Position;
use super::region::{BULK_BYTES, CELLS};
use super::{Region, RingLink};
use crate::protocol::handshake;
use crate::transport::memory::MemoryBell;
use crate::transport::{Interest, Link};

fn pair() -> (RingLink<MemoryBell>, RingLink<MemoryBell>) {
    let (region, [first, second]) = (Region::private().unwrap(), MemoryBell::pair());
    let dialler = RingLink::new(region.clone(), handshake::Side::Dialler, first);
    (dialler, RingLink::new(region, handshake::Side::Listener, second))
}

#[test]
fn bytes_arrive_in_order_across_many_laps_and_the_wrap_of_the_counts() {
    let (mut writer, mut reader) = pair();
    let near_the_end = Position { cells: u32::MAX - 100, bulk: u32::MAX - 1023 };
    (writer.written, writer.freed, reader.read) = (near_the_end, near_the_end, near_the_end);
    let receipt = u64::from(near_the_end.cells) << 32 | u64::from(near_the_end.bulk);
    reader.ours.receipt().store(receipt, SeqCst);
    // A ring that has run this long has no fresh cell, whose label would match serial number 0.
    writer.ours.label(u32::MAX).store(1 << 32, SeqCst);

    let mut rng = fastrand::Rng::with_seed(7);
    let mut sent = vec![0; 20 * BULK_BYTES];
    rng.fill(&mut sent);
    let (mut written, mut received, mut read) = (0, vec![0; sent.len()], 0);
    while read < sent.len() {
        let scale = rng.choice([10, 100, 100_000]).unwrap();
        for _ in 0..rng.usize(..700) {
            let rest = &sent[written..sent.len().min(written + rng.usize(1..scale))];
            let (head, body) = rest.split_at(rng.usize(..=rest.len().min(70)));
            written += if rest.is_empty() { 0 } else { writer.send(head, body).unwrap() };
        }
        for _ in 0..rng.usize(..700) {
            let end = sent.len().min(read + rng.usize(1..scale));
            read += reader.read(&mut received[read..end]).unwrap();
        }
    }
    assert!(received == sent);
}

#[test]
fn impossible_indices_are_errors() {
    for lengths in [0, 57 << 24, BULK_BYTES as u64 + 1] {
        let (writer, mut reader) = pair();
        writer.ours.label(0).store(1 << 32 | lengths, SeqCst);
        assert_eq!(reader.peek(1).unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
    let (mut writer, reader) = pair();
    while writer.send(b"x", b"").unwrap() > 0 {}
    reader.ours.receipt().store((CELLS as u64 + 1) << 32, SeqCst);
    assert_eq!(writer.send(b"x", b"").unwrap_err().kind(), io::ErrorKind::InvalidData);
}

#[test]
fn what_was_sent_outlives_the_sender() {
    let (mut writer, mut reader) = pair();
    writer.send(b"bye", b"").unwrap();
    drop(writer);
    assert_eq!(reader.read(&mut [0; 8]).unwrap(), 3);
    let interest = Interest { data: true, room: false };
    assert!(reader.arm(&mut Context::from_waker(Waker::noop()), interest).is_ready());
    assert_eq!(reader.peek(1).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
}
