//! What a member keeps for each member of its fleet, itself included, for as long as that member stays.

use std::collections::VecDeque;
use std::time::Duration;

use super::channel::Channel;
use super::recipients::{PeerKey, Recipients};
use super::requests::{Pending, Requests};
use crate::config::Stay;
use crate::error::{Error, ErrorKind};
use crate::protocol::fleet::{Mail, Packet, Request};

pub(super) struct Peer {
    pub stay: Stay,
    pub key: PeerKey,
    /// Its rank in the present group.
    pub rank: usize,
    pub channel: Channel,
    pub requests: Requests,
    /// Its requests that we have not delivered yet, because the first of them has an unknown name.
    held: VecDeque<(u64, Request)>,
    /// The next packet for it, as yet without mail.
    pub packet: Packet,
    /// Only one packet is on its way at a time, so what comes up meanwhile shares the next packet.
    pub is_sending: bool,
    /// The group's error, from when it blames this member until the next group has formed.
    pub blame: Option<Error>,
    pub is_leaving: bool,
    /// Whether it is leaving, and has not yet been sent our [`Mail::Finished`].
    pub awaits_finish: bool,
    /// Whether it has answered our [`Mail::Leaving`].
    pub has_finished: bool,
    /// Whether its rank has left the present group.
    pub has_departed: bool,
}

impl Peer {
    pub fn new(stay: Stay, serial: u64) -> Self {
        Self {
            stay,
            key: PeerKey { member: stay.member, serial },
            rank: 0,
            channel: Channel::default(),
            requests: Requests::default(),
            held: VecDeque::new(),
            packet: Packet::default(),
            is_sending: false,
            blame: None,
            is_leaving: false,
            awaits_finish: false,
            has_finished: false,
            has_departed: false,
        }
    }

    /// Begins a new group, in which this member has `rank`.
    pub fn enter(&mut self, rank: usize) {
        (self.rank, self.packet, self.is_sending, self.blame) =
            (rank, Packet::default(), false, None);
        self.has_departed = false;
        self.channel.rewind();
    }

    pub fn request(&mut self, request: Request, pending: Pending) {
        let left =
            || self.is_leaving.then(|| Error::new(ErrorKind::RankLeft, "it has left the fleet"));
        match self.blame.clone().or_else(left) {
            Some(error) => (pending.finish)(Err(error)),
            None => self.requests.push(request, pending, &mut self.channel),
        }
    }

    pub fn hear(&mut self, mail: Mail) {
        match mail {
            Mail::Request(number, request) => self.held.push_back((number, request)),
            Mail::Delivered(number) => self.requests.note_delivery(number),
            Mail::Answer(number, answer) => {
                self.requests.note_answer(number, answer, &mut self.channel)
            }
            Mail::Leaving => (self.is_leaving, self.awaits_finish) = (true, true),
            Mail::Finished => self.has_finished = true,
        }
    }

    /// Delivers the requests that it has sent, in order.
    pub fn deliver(&mut self, recipients: &mut Recipients, now: Duration) {
        while let Some((number, request)) =
            self.held.pop_front_if(|it| !recipients.is_early_for(&it.1, now))
        {
            if let Some(mail) = recipients.deliver(self.key, number, &request) {
                self.channel.push(mail);
            }
        }
    }

    /// Whether nothing more can pass between us and this member in the present group.
    pub fn is_out_of_reach(&self) -> bool {
        self.has_departed || self.blame.is_some()
    }

    pub fn holds_requests(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn has_unsent(&self) -> bool {
        let Packet { to_sequencer, to_member, .. } = &self.packet;
        self.channel.has_unsent() || !to_sequencer.is_empty() || !to_member.is_empty()
    }

    /// The packet to send now, if there is one.
    pub fn next_packet(&mut self) -> Option<Packet> {
        if self.awaits_finish && self.requests.are_finished() {
            self.awaits_finish = false;
            self.channel.push(Mail::Finished);
        }
        (!self.is_sending && self.has_unsent()).then(|| {
            let mut packet = std::mem::take(&mut self.packet);
            self.channel.fill(&mut packet);
            packet
        })
    }
}
