//! The coordinator's part of tracing. It takes the ranks' pieces, tells the ranks the timeline's time, and
//! passes copies on to the keeper. It does no I/O and reads no clock.

use std::sync::Arc;
use std::time::Duration;

use super::store::Store;
use crate::protocol::trace::{Delivery, Nanos, Piece, Receipt, Reckoning, nanos};

/// A keeper that has not asked for copies for this long is replaced.
const KEEPER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Collector {
    store: Store,
    /// Our host and process, unless the ranks end when we do, and so no copy is needed.
    own: Option<(u64, u32)>,
    /// The keeper's host and process, and when it was last heard.
    keeper: Option<((u64, u32), Duration)>,
    /// What to add to our time to get the timeline's. It is taken from the first rank that may know, so
    /// the timeline goes on where an earlier coordinator left it.
    shift: Option<Nanos>,
    /// The timeline's time at the last delivery.
    last_heard: Nanos,
    /// Whether pieces, and whether deliveries at all, have come since the last snapshot.
    has_new_pieces: bool,
    has_heard: bool,
}

impl Collector {
    pub fn new(own: Option<(u64, u32)>) -> Self {
        Self { own, ..Self::default() }
    }

    pub fn take(&mut self, delivery: Delivery, now: Duration) -> Receipt {
        let Delivery { serial, sender, now: reckoned, reckoning, pieces, is_leaving } = delivery;
        if reckoning != Reckoning::Unknown {
            self.shift.get_or_insert(reckoned.saturating_sub(nanos(now)));
        }
        let Some(time) = self.shift.map(|shift| shift.saturating_add(nanos(now))) else {
            return Receipt { serial, now: None, copies: None };
        };
        (self.last_heard, self.has_heard) = (time, true);
        for mut piece in pieces {
            // The rank has left before its first receipt came.
            if reckoning != Reckoning::Measured {
                Arc::make_mut(&mut piece).shift = time.saturating_sub(reckoned);
            }
            self.store.insert(piece, true);
            self.has_new_pieces = true;
        }
        let copies = self.is_keeper(sender, is_leaving, now).then(|| self.store.next_batch());
        Receipt { serial, now: Some(time), copies }
    }

    /// Says whether `sender` is the keeper, and makes it the keeper if it is better placed. A keeper on
    /// another host is best, since a whole host may be lost.
    fn is_keeper(&mut self, sender: (u64, u32), is_leaving: bool, now: Duration) -> bool {
        let Some(own) = self.own.filter(|&own| own != sender) else { return false };
        match self.keeper {
            _ if is_leaving => {
                self.keeper.take_if(|(keeper, _)| *keeper == sender);
                return false;
            }
            Some((keeper, _)) if keeper == sender => {}
            Some(((host, _), heard))
                if now < heard + KEEPER_TIMEOUT && (host != own.0 || sender.0 == own.0) =>
            {
                return false;
            }
            _ => self.store.send_afresh(),
        }
        self.keeper = Some((sender, now));
        true
    }

    /// The last snapshot could not be written, so it counts as news again.
    pub(super) fn note_unwritten(&mut self) {
        self.has_new_pieces = true;
    }

    /// All the pieces and the time at which the timeline ends, unless there are no new pieces. If this
    /// snapshot `is_last`, a later end is news too, since it shows for how long calls were stuck.
    pub(super) fn snapshot(&mut self, is_last: bool) -> Option<(Vec<Arc<Piece>>, Nanos)> {
        (self.has_new_pieces || is_last && self.has_heard).then(|| {
            (self.has_new_pieces, self.has_heard) = (false, false);
            (self.store.pieces(), self.last_heard)
        })
    }
}
