//! Carries mail between two members, exactly once and in order, over one group's link after another.
//!
//! Mail is numbered, and the sender keeps it until the receiver has acknowledged it. In each new group the
//! sender starts again with the oldest mail that it has kept, and the receiver skips what it already has.

use std::collections::VecDeque;

use crate::protocol::fleet::{Mail, Packet};

/// A packet is filled up to this size, so that the engine can send it without asking the receiver.
const PACKET_BYTES: usize = 60 << 10;
/// An acknowledgement normally waits for other mail. After this many bytes it goes out alone.
const UNACKNOWLEDGED_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Channel {
    /// The mail from number `acknowledged` on.
    kept: VecDeque<Mail>,
    acknowledged: u64,
    /// The number of the next mail to put on the present link.
    next: u64,
    received: u64,
    unacknowledged_bytes: usize,
}

impl Channel {
    pub fn push(&mut self, mail: Mail) {
        self.kept.push_back(mail);
    }

    /// The members have a new link, and whatever was on the old link may be lost.
    pub fn rewind(&mut self) {
        self.next = self.acknowledged;
    }

    pub fn has_unsent(&self) -> bool {
        self.next < self.acknowledged + self.kept.len() as u64
            || self.unacknowledged_bytes >= UNACKNOWLEDGED_BYTES
    }

    /// Puts the next mail and an acknowledgement into `packet`.
    pub fn fill(&mut self, packet: &mut Packet) {
        (packet.first, packet.received, self.unacknowledged_bytes) = (self.next, self.received, 0);
        let mut bytes = 0;
        for mail in self.kept.range((self.next - self.acknowledged) as usize..) {
            bytes += mail.bytes();
            if bytes > PACKET_BYTES && !packet.mail.is_empty() {
                break;
            }
            packet.mail.push(mail.clone());
        }
        self.next += packet.mail.len() as u64;
    }

    /// Removes the mail from `packet` that we have had before. Fails if the packet's numbers are impossible.
    pub fn accept(&mut self, packet: &mut Packet) -> Result<(), String> {
        let newly_acknowledged = packet.received.saturating_sub(self.acknowledged) as usize;
        if packet.first > self.received || newly_acknowledged > self.kept.len() {
            return Err("its mail is out of order".to_owned());
        }
        self.kept.drain(..newly_acknowledged);
        self.acknowledged += newly_acknowledged as u64;
        self.next = self.next.max(self.acknowledged);
        self.unacknowledged_bytes += packet.mail.iter().map(Mail::bytes).sum::<usize>();
        packet.mail.drain(..packet.mail.len().min((self.received - packet.first) as usize));
        self.received += packet.mail.len() as u64;
        Ok(())
    }
}
