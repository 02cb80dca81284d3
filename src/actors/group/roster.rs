//! Who is in the fleet. The roster keeps a [`Peer`] for each member, and tells subscribers of each change.

use std::collections::BTreeMap;

use actix::Recipient;

use super::meters;
use super::peer::Peer;
use crate::error::{Error, ErrorKind, Result};
use crate::member_id::MemberId;
use crate::protocol::control::{Contacts, Welcome};
use crate::protocol::event::Event;
use crate::protocol::fleet::{Mail, Packet};
use crate::protocol::status::Status;

pub(super) struct Roster {
    pub own: MemberId,
    /// The id of each rank of the latest group.
    pub ids: Vec<MemberId>,
    pub contacts: Contacts,
    /// Our own peer lasts through all our stays, and keeps the first as its `stay`.
    peers: BTreeMap<MemberId, Peer>,
    next_serial: u64,
    subscribers: Vec<Recipient<Event>>,
    /// The latest group, for a subscriber that comes later.
    formed: Option<Status>,
}

impl Roster {
    pub fn new(own: MemberId) -> Self {
        let (ids, contacts, peers, next_serial, subscribers, formed) = Default::default();
        Self { own, ids, contacts, peers, next_serial, subscribers, formed }
    }

    pub fn peer(&mut self, id: MemberId) -> Option<&mut Peer> {
        self.peers.get_mut(&id)
    }

    pub fn at_rank(&mut self, rank: usize) -> Option<&mut Peer> {
        self.peers.get_mut(self.ids.get(rank)?).filter(|peer| peer.rank == rank)
    }

    pub fn peers_mut(&mut self) -> impl Iterator<Item = &mut Peer> {
        self.peers.values_mut()
    }

    fn others(&self) -> impl Iterator<Item = &Peer> {
        self.peers.values().filter(|peer| peer.stay.member != self.own)
    }

    /// The members that have not said that they are leaving, in the order of their ranks.
    fn staying(&self) -> impl Iterator<Item = &Peer> {
        let peer = |(rank, id)| self.peers.get(id).filter(|it| it.rank == rank && !it.is_leaving);
        self.ids.iter().enumerate().filter_map(peer)
    }

    /// The ranks and ids of the members that take requests.
    pub fn serving(&self) -> impl Iterator<Item = (usize, MemberId)> {
        self.staying().filter(|peer| peer.blame.is_none()).map(|peer| (peer.rank, peer.stay.member))
    }

    /// Begins a new group. `is_leaving` says whether this member is leaving, which newcomers must be told.
    pub fn enter(&mut self, welcome: &Welcome, is_leaving: bool) {
        let stays = Vec::from_iter(welcome.contacts.values().filter_map(|contact| contact.stay));
        self.ids = stays.iter().map(|stay| stay.member).collect();
        self.contacts = welcome.contacts.clone();
        // A member that has tried several times to join may appear twice, and we use its newest rank.
        // Such a group soon fails, since nobody answers for the other rank.
        let mut ranks = Vec::from_iter(stays.into_iter().enumerate());
        ranks.sort_by_key(|(_, stay)| stay.serial);
        let latest = BTreeMap::from_iter(ranks.into_iter().map(|it| (it.1.member, it)));

        let lost = Error::new(ErrorKind::RankLost, "it was lost");
        self.remove(|peer| latest.get(&peer.stay.member).is_none_or(|it| it.1 != peer.stay), &lost);
        for id in self.ids.clone() {
            let ((rank, stay), is_new) = (latest[&id], !self.peers.contains_key(&id));
            self.next_serial += 1;
            let peer = self.peers.entry(id).or_insert_with(|| Peer::new(stay, self.next_serial));
            peer.enter(rank);
            if is_new {
                if is_leaving {
                    peer.channel.push(Mail::Leaving);
                }
                self.publish(Event::Joined(id));
            }
        }
        meters::note_members(self.serving().count());
    }

    /// Removes the other members that `is_gone` picks, and fails our requests to them.
    fn remove(&mut self, is_gone: impl Fn(&Peer) -> bool, error: &Error) {
        let own = self.own;
        for (id, mut peer) in
            Vec::from_iter(self.peers.extract_if(.., |&id, it| id != own && is_gone(it)))
        {
            peer.requests.fail_all(error);
            if !peer.is_leaving {
                self.publish(Event::Lost(id));
            }
        }
    }

    /// This member has lost its fleet.
    pub fn lose_others(&mut self, error: &Error) {
        self.publish(Event::Failed(error.clone()));
        self.remove(|_| true, error);
        self.formed = None;
    }

    /// The group has failed. Requests to a member that is lost fail now, since recovering may take long.
    pub fn note_failure(&mut self, error: &Error) {
        let (own, is_loss) = (self.own, error.kind() == ErrorKind::RankLost);
        for id in error.members().iter().filter(|&&id| is_loss && id != own) {
            self.peers.entry(*id).and_modify(|peer| {
                peer.requests.fail_all(error);
                peer.blame = Some(error.clone());
            });
        }
        self.publish(Event::Failed(error.clone()));
    }

    pub fn note_formed(&mut self, status: Status) {
        self.formed = Some(status.clone());
        self.publish(Event::Formed(status));
    }

    /// Takes the mail out of a packet from `rank`.
    pub fn hear(&mut self, rank: usize, packet: &mut Packet) -> Result<(), String> {
        let peer = self.at_rank(rank).ok_or("its sender has given that rank up")?;
        let (id, was_leaving) = (peer.stay.member, peer.is_leaving);
        peer.channel.accept(packet)?;
        packet.mail.drain(..).for_each(|mail| peer.hear(mail));
        if peer.is_leaving != was_leaving {
            self.publish(Event::Left(id));
        }
        Ok(())
    }

    pub fn announce_leaving(&mut self) {
        let others = self.peers.values_mut().filter(|peer| peer.stay.member != self.own);
        others.for_each(|peer| peer.channel.push(Mail::Leaving));
    }

    /// Whether no other member awaits anything more from this leaving member.
    pub fn have_others_finished(&self) -> bool {
        self.others().all(|peer| peer.has_finished || peer.is_out_of_reach())
    }

    /// Whether this leaving member has no more business with any member.
    pub fn is_finished(&self) -> bool {
        // We must still send our decisions. Mail needs no check, because `Finished` shows that it arrived.
        let has_sent = |it: &Peer| it.packet.to_member.is_empty() || it.is_out_of_reach();
        let is_finished =
            |it: &Peer| it.requests.are_finished() && !it.holds_requests() && has_sent(it);
        self.have_others_finished() && self.peers.values().all(is_finished)
    }

    pub fn subscribe(&mut self, subscriber: Recipient<Event>) {
        let so_far = self.staying().map(|peer| Event::Joined(peer.stay.member));
        so_far.chain(self.formed.clone().map(Event::Formed)).for_each(|it| subscriber.do_send(it));
        self.subscribers.push(subscriber);
    }

    pub fn end(&mut self, outcome: Result<()>) {
        self.peers.clear();
        self.publish(Event::Ended(outcome));
    }

    fn publish(&mut self, event: Event) {
        meters::note_members(self.serving().count());
        self.subscribers.retain(Recipient::connected);
        self.subscribers.iter().for_each(|subscriber| subscriber.do_send(event.clone()));
    }
}
