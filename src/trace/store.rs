//! Keeps the latest pieces of a trace, within fixed limits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::protocol::codec;
use crate::protocol::trace::{Nanos, Piece};

/// The most calls that a trace keeps, of all its ranks together.
pub(super) const MAX_CALLS: usize = 200_000;
/// The most bytes of ordinary pieces, and of lasting pieces.
const MAX_BYTES: [usize; 2] = [32 << 20, 8 << 20];
/// About what a piece takes in memory beyond its encoded bytes.
const OVERHEAD_BYTES: usize = 256;
/// A batch ends once it has this many bytes.
const BATCH_BYTES: usize = 64 << 10;

/// Orders the pieces as they are dropped.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    /// Whether further calls cannot push the piece out. That holds for what happens to groups, and for the
    /// last calls of each process, which show what a lost rank was doing.
    is_lasting: bool,
    time: Nanos,
    process: u64,
    serial: u64,
}

#[derive(Default)]
pub(super) struct Store {
    /// The pieces, each with its size in bytes.
    pieces: BTreeMap<Key, (Arc<Piece>, usize)>,
    /// The pieces that have yet to be passed on.
    unsent: BTreeSet<Key>,
    bytes: [usize; 2],
    /// The calls in ordinary pieces, and how many such pieces each process has.
    calls: usize,
    counts: BTreeMap<u64, usize>,
}

impl Store {
    /// Adds a piece, unless the store has it already.
    pub fn insert(&mut self, piece: Arc<Piece>, is_unsent: bool) {
        let (time, Piece { process, serial, .. }) = (piece.shifted(piece.time), &*piece);
        let key =
            Key { is_lasting: piece.calls().is_none(), time, process: *process, serial: *serial };
        if [key, Key { is_lasting: true, ..key }].iter().any(|it| self.pieces.contains_key(it)) {
            return;
        }
        let bytes = OVERHEAD_BYTES + codec::tally(&piece).map_or(0, |(count, _)| count);
        self.add(key, (piece, bytes), is_unsent);
        while self.calls > MAX_CALLS || self.bytes[0] > MAX_BYTES[0] {
            self.drop_oldest(false);
        }
        while self.bytes[1] > MAX_BYTES[1] {
            self.drop_oldest(true);
        }
    }

    fn add(&mut self, key: Key, (piece, bytes): (Arc<Piece>, usize), is_unsent: bool) {
        self.bytes[usize::from(key.is_lasting)] += bytes;
        if !key.is_lasting {
            self.calls += count_calls(&piece);
            *self.counts.entry(key.process).or_default() += 1;
        }
        self.unsent.extend(is_unsent.then_some(key));
        self.pieces.insert(key, (piece, bytes));
    }

    fn drop_oldest(&mut self, is_lasting: bool) {
        let first = Key { is_lasting, time: Nanos::MIN, ..Key::default() };
        let oldest = self.pieces.extract_if(first.., |_, _| true).next();
        let (key, (piece, bytes)) = oldest.expect("a limit has been passed");
        let was_unsent = self.unsent.remove(&key);
        self.bytes[usize::from(is_lasting)] -= bytes;
        if is_lasting {
            return;
        }
        self.calls -= count_calls(&piece);
        let count = self.counts.remove(&key.process).expect("each piece is counted") - 1;
        if count == 0 {
            self.add(Key { is_lasting: true, ..key }, (piece, bytes), was_unsent);
        } else {
            self.counts.insert(key.process, count);
        }
    }

    pub fn pieces(&self) -> Vec<Arc<Piece>> {
        self.pieces.values().map(|(piece, _)| piece.clone()).collect()
    }

    /// Counts every piece as unsent, because they go to someone else from now on.
    pub fn send_afresh(&mut self) {
        self.unsent = self.pieces.keys().copied().collect();
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Takes some unsent pieces. The lasting ones come first, and then the latest.
    pub fn next_batch(&mut self) -> Vec<Arc<Piece>> {
        let (mut batch, mut total) = (Vec::new(), 0);
        while total < BATCH_BYTES
            && let Some(key) = self.unsent.pop_last()
        {
            let (piece, bytes) = &self.pieces[&key];
            total += bytes;
            batch.push(piece.clone());
        }
        batch
    }
}

fn count_calls(piece: &Piece) -> usize {
    piece.calls().map_or(0, |calls| calls.ended.len())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::trace::{Call, Calls, Content, Seat};

    fn piece(process: u64, serial: u64, content: Content) -> Arc<Piece> {
        Arc::new(Piece {
            process,
            serial,
            seat: Seat::default(),
            time: serial as Nanos,
            shift: 0,
            content,
        })
    }

    fn calls(count: usize) -> Content {
        let call = Call { label: 0, number: 0, start: 0, end: 0, idle: 0 };
        Content::Calls(Calls { ended: vec![call; count], ..Calls::default() })
    }

    #[test]
    fn the_oldest_calls_make_room_but_events_and_the_last_calls_of_a_process_stay() {
        let mut store = Store::default();
        let early = [piece(1, 0, calls(5)), piece(1, 1, calls(5)), piece(1, 2, Content::Left)];
        let later = (10..40).map(|serial| piece(2, serial, calls(MAX_CALLS / 10)));
        // The early pieces come once more, as they do from a keeper.
        for piece in early.iter().cloned().chain(later).chain(early[1..].iter().cloned()) {
            store.insert(piece, true);
        }
        let mut sent = Vec::new();
        while store.has_unsent() {
            sent.extend(store.next_batch().iter().map(|piece| piece.serial));
        }
        assert_eq!(sent, Vec::from_iter([2, 1].into_iter().chain((30..40).rev())));
        assert_eq!(store.pieces().len(), sent.len());
    }

    #[test]
    fn ever_more_processes_take_no_more_room() {
        let mut store = Store::default();
        let name = "x".repeat(1 << 20);
        (0..20).for_each(|it| store.insert(piece(it, it, Content::Entered(name.clone(), 0)), true));
        assert!(store.pieces().iter().map(|piece| piece.serial).eq(13..20));
    }
}
