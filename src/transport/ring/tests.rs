use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Waker};

use super::record::{Place, Position, Record};
use super::region::{BUFFERS, BULK_BYTES, CELLS, RECORD_BYTES, SLOTS};
use super::segment::SLOT_BYTES;
use super::{Region, RingLink};
use crate::protocol::handshake;
use crate::transport::memory::MemoryBell;
use crate::transport::{Common, Interest, Link, Multicast};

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
fn bytes_arrive_in_order_both_ways_at_any_pace() {
    let (mut rng, (one, other)) = (fastrand::Rng::with_seed(11), pair());
    let mut ends = [one, other].map(|link| (link, Vec::new(), Vec::new()));
    let (mut payload, mut arrived) = (vec![0; 3 * RECORD_BYTES], vec![0; BULK_BYTES]);
    rng.fill(&mut payload);
    for _ in 0..400 {
        let (link, sent, received) = &mut ends[rng.usize(..2)];
        let (scale, sends) = (rng.choice([100, 2 * RECORD_BYTES]).unwrap(), rng.u8(..3) == 0);
        for _ in 0..rng.usize(..40) {
            if sends {
                let bytes = &payload[rng.usize(..RECORD_BYTES)..][..rng.usize(1..scale)];
                let (head, body) = bytes.split_at(rng.usize(..=bytes.len().min(48)));
                sent.extend_from_slice(&bytes[..link.send(head, body).unwrap()]);
            } else {
                let count = link.read(&mut arrived[..rng.usize(1..2 * scale)]).unwrap();
                received.extend_from_slice(&arrived[..count]);
            }
        }
    }
    for (link, _, received) in &mut ends {
        while let count @ 1.. = link.read(&mut arrived).unwrap() {
            received.extend_from_slice(&arrived[..count]);
        }
    }
    let [(_, one_sent, one_received), (_, other_sent, other_received)] = ends;
    assert!(one_sent.len().min(other_sent.len()) > 4 * BULK_BYTES);
    assert!(one_sent == other_received && other_sent == one_received);
}

#[test]
fn a_reply_is_written_where_the_last_record_was_read() {
    let (mut writer, mut reader) = pair();
    let addresses = Vec::from_iter((0..3 * BUFFERS as u8).map(|turn| {
        assert_eq!(writer.send(b"", &[turn; 100]).unwrap(), 100);
        let arrived = reader.peek(100).unwrap();
        assert_eq!(arrived, [turn; 100]);
        let address = arrived.as_ptr();
        reader.consume(100);
        std::mem::swap(&mut writer, &mut reader);
        address
    }));
    assert_eq!(addresses, [addresses[0]; 3 * BUFFERS]);
}

#[test]
fn readers_at_any_pace_get_every_multicast_and_message_whole() {
    let (mut rng, mut common) = (fastrand::Rng::with_seed(5), Common::default());
    let mut links = [(); 3].map(|()| (pair(), Vec::new(), Vec::new()));
    let mut arrived = vec![0; BULK_BYTES];
    for number in 1..1500 {
        let scale = rng.choice([100, 5000, SLOT_BYTES + 9000]).unwrap();
        let mut payload = vec![0; rng.usize(..scale)];
        rng.fill(&mut payload);
        for (index, ((writer, reader), sent, received)) in links.iter_mut().enumerate() {
            let which = Multicast { number, common: &mut common };
            let taken = match rng.u8(..8) {
                0 => Ok(0),
                1 => writer.send(b"head", &payload),
                _ => writer.multicast(b"head", &payload, which),
            };
            sent.extend_from_slice(&[b"head", &payload[..]].concat()[..taken.unwrap()]);
            for _ in 0..if rng.usize(..=index * 2) == 0 { rng.usize(..90) } else { 0 } {
                let count = reader.read(&mut arrived[..rng.usize(1..99_999)]).unwrap();
                received.extend_from_slice(&arrived[..count]);
            }
        }
    }
    for ((_, mut reader), sent, mut received) in links {
        while let count @ 1.. = reader.read(&mut arrived).unwrap() {
            received.extend_from_slice(&arrived[..count]);
        }
        assert!(received == sent);
        assert!(reader.ours.returned().load(SeqCst) > 300, "few went through the segment");
    }
}

#[test]
fn a_multicast_is_written_once_and_a_slow_reader_holds_up_no_other() {
    let (mut links, mut common) = ([pair(), pair()], Common::default());
    for number in 1..=3 * SLOTS as u64 {
        let payload = [number as u8; 100];
        for (writer, _) in &mut links {
            let which = Multicast { number, common: &mut common };
            assert_eq!(writer.multicast(b"", &payload, which).unwrap(), 100);
        }
        let [(_, quick), (_, slow)] = &mut links;
        assert_eq!(quick.peek(100).unwrap(), payload);
        assert_eq!(slow.peek(100).unwrap(), [1; 100]);
        let is_one_copy = std::ptr::eq(quick.peek(100).unwrap(), slow.peek(100).unwrap());
        assert_eq!(is_one_copy, number == 1);
        quick.consume(100);
    }
}

#[test]
fn impossible_indices_are_errors() {
    let (writers, readers) = (Place::Buffer(0), Place::Buffer(BUFFERS - 1));
    for (inline, bulk, place) in [
        (0, 0, Place::Run),
        (57, 0, Place::Run),
        (0, 65, Place::Run),
        (0, SLOT_BYTES + 1, Place::Slot(0)),
        (0, RECORD_BYTES + 1, writers),
        (0, 1, readers),
        (0, 1, Place::Buffer(BUFFERS)),
    ] {
        let (writer, mut reader) = pair();
        reader.read.bulk = BULK_BYTES as u32 - 64;
        let lengths = Record { inline, bulk, place }.to_bits();
        writer.ours.label(0).store(1 << 32 | u64::from(lengths), SeqCst);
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
