//! The actor itself. It passes each input to the part that it concerns, and sends what the parts have to say.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use actix::Actor;
use actix::dev::channel::AddressReceiver;
use actix::dev::{Envelope, EnvelopeProxy};
use futures::StreamExt;
use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;

use super::alarm::Alarm;
use super::calls::{Calls, naming_members};
use super::context::GroupContext;
use super::departure::{Departure, Unfinished};
use super::links::{Links, Transfer};
use super::membership::{Membership, News, Stage};
use super::recipients::{PeerKey, Recipients};
use super::roster::Roster;
use super::sequencer::Sequencer;
use crate::communicator::Communicator;
use crate::communicator::regrouping::Change;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::codec;
use crate::protocol::event::Event;
use crate::protocol::fleet::{MAX_PACKET_BYTES, Mail, Packet, ToMember};
use crate::runtime::Clock;

/// How many inputs the actor takes before it lets the thread's other tasks run.
const INPUTS_PER_TURN: usize = 256;
/// How soon after a packet the counts of bytes are reported.
const REPORTING_DELAY: Duration = Duration::from_secs(1);
/// How often we look for dropped futures while some member is leaving. Nothing tells us of such a drop.
const LEAVING_PERIOD: Duration = Duration::from_millis(100);

/// One member of a *fleet*: a group of a service's replicas, which members join and leave while it runs.
///
/// [`join`](Self::join) starts the actor. Its address stays the same through every change of the fleet.
/// The actor recovers from failures, admits newcomers, and joins again if it is dropped. It takes
/// [these messages](crate::actors), from any thread or task.
///
/// The actor stops after [`Leave`](crate::actors::Leave). It also leaves when its last address is dropped,
/// but a process that exits before that has finished looks as if it had died.
pub struct Group {
    pub(super) config: Config,
    pub(super) clock: Arc<dyn Clock>,
    pub(super) membership: Membership,
    pub(super) roster: Roster,
    pub(super) recipients: Recipients,
    pub(super) calls: Calls,
    /// Only rank 0 has a sequencer.
    sequencer: Option<Sequencer>,
    /// The collectives that the engine is running.
    running: FuturesUnordered<LocalBoxFuture<'static, ()>>,
    /// Each group has new `Links`, so that no news of an old group's links reaches us.
    links: Option<Links>,
    pub(super) alarm: Alarm,
    departure: Option<Departure>,
}

impl Actor for Group {
    type Context = GroupContext;
}

enum Input {
    News(News),
    Transfer(Transfer),
    /// One of our actors has handled a request of this member.
    Answer(PeerKey, Mail),
    CallFinished,
    Alarm,
    Message(Envelope<Group>),
}

impl Group {
    pub(super) fn new(config: Config, membership: Membership, comm: Communicator) -> Self {
        let clock = membership.env().clock.clone();
        let mut group = Self {
            config,
            roster: Roster::new(membership.id),
            membership,
            recipients: Recipients::new(clock.now()),
            calls: Calls::default(),
            sequencer: None,
            running: FuturesUnordered::new(),
            links: None,
            alarm: Alarm::new(clock.clone()),
            departure: None,
            clock,
        };
        group.enter(comm);
        group
    }

    pub(super) async fn run(mut self, mut mailbox: AddressReceiver<Self>) {
        let outcome = poll_fn(|cx| {
            let poll = self.poll(&mut mailbox, cx);
            self.links.iter_mut().for_each(|links| links.end_turn(cx));
            poll
        })
        .await;
        drop(mailbox);
        let left = Error::new(ErrorKind::RankLeft, "this member has left the fleet");
        self.calls.reset(&left);
        self.roster.peers_mut().for_each(|peer| peer.requests.fail_all(&left));
        self.running.clear();
        self.links = None;
        self.membership.leave().await;
        self.roster.end(outcome.clone());
        let replies = self.departure.into_iter().flat_map(|it| it.replies);
        replies.for_each(|reply| reply.send(outcome.clone()));
    }

    /// Ready when the member may leave. Outputs are sent only when no input is left, so that many requests
    /// share one packet.
    fn poll(
        &mut self,
        mailbox: &mut AddressReceiver<Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<()>> {
        let mut is_flushed = false;
        for _ in 0..INPUTS_PER_TURN {
            match self.poll_input(mailbox, cx) {
                Poll::Ready(input) => {
                    self.handle(input);
                    is_flushed = false;
                }
                Poll::Pending if is_flushed => return Poll::Pending,
                Poll::Pending => {
                    if !mailbox.connected() && mailbox.is_empty() {
                        self.begin_leaving();
                    }
                    if let Some(outcome) = self.flush() {
                        return Poll::Ready(outcome);
                    }
                    is_flushed = true;
                }
            }
        }
        cx.waker().wake_by_ref();
        self.flush().map_or(Poll::Pending, Poll::Ready)
    }

    /// New work comes last, so that a flood of messages cannot keep the work under way from finishing.
    fn poll_input(
        &mut self,
        mailbox: &mut AddressReceiver<Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Input> {
        Poll::Ready(
            if let Some(Poll::Ready(transfer)) = self.links.as_mut().map(|links| links.poll(cx)) {
                Input::Transfer(transfer)
            } else if let Poll::Ready((key, answer)) = self.recipients.poll_answer(cx) {
                Input::Answer(key, answer)
            } else if let Poll::Ready(Some(())) = self.running.poll_next_unpin(cx) {
                Input::CallFinished
            } else if let Poll::Ready(news) = self.membership.poll(cx) {
                Input::News(news)
            } else if self.alarm.poll(cx).is_ready() {
                Input::Alarm
            } else if let Poll::Ready(Some(message)) = mailbox.poll_next_unpin(cx) {
                Input::Message(message)
            } else {
                return Poll::Pending;
            },
        )
    }

    fn handle(&mut self, input: Input) {
        match input {
            Input::Message(mut message) => message.handle(self, &mut GroupContext),
            Input::Transfer(Transfer::Received(rank, Ok(bytes))) => {
                self.alarm.ring_by(self.clock.now() + REPORTING_DELAY);
                let packet = codec::decode::<_, MAX_PACKET_BYTES>(&bytes);
                if let Err(why) = packet.and_then(|packet| self.hear(rank, packet)) {
                    let text = format!("a packet from rank {rank} makes no sense: {why}");
                    self.recover(Error::blaming(ErrorKind::LinkLost, [rank], text));
                }
            }
            Input::Transfer(Transfer::Sent(rank, Ok(()))) => {
                self.roster.at_rank(rank).into_iter().for_each(|peer| peer.is_sending = false)
            }
            Input::Transfer(Transfer::Received(rank, Err(error)))
                if error.kind() == ErrorKind::RankLeft =>
            {
                self.note_departure(rank)
            }
            // The receive from that rank fails too, once we have had all that the rank has sent.
            Input::Transfer(Transfer::Sent(_, Err(error)))
                if error.kind() == ErrorKind::RankLeft => {}
            Input::Transfer(Transfer::Sent(_, Err(error)) | Transfer::Received(_, Err(error))) => {
                self.recover(error)
            }
            Input::Answer(key, answer) => {
                if let Some(peer) = self.roster.peer(key.member).filter(|peer| peer.key == key) {
                    peer.channel.push(answer);
                }
            }
            Input::CallFinished => {}
            Input::Alarm => self.expire(),
            Input::News(News::Change(Change::Formed(comm))) => self.enter(comm),
            Input::News(News::Change(Change::Rejoining(error))) => self.note_rejoining(error),
            Input::News(News::Change(Change::Failed(_))) => unreachable!("a member never gives up"),
            Input::News(News::Event(Event::Failed(error))) => self.recover(error),
            Input::News(News::Event(Event::Newcomers(1..))) => {
                self.sequencer.iter_mut().for_each(Sequencer::close)
            }
            Input::News(News::Event(Event::Formed(status))) => self.roster.note_formed(status),
            Input::News(News::Event(_)) => {}
        }
    }

    fn hear(&mut self, rank: usize, mut packet: Packet) -> Result<(), String> {
        self.roster.hear(rank, &mut packet)?;
        if let Some(sequencer) = &mut self.sequencer {
            packet.to_sequencer.into_iter().for_each(|message| sequencer.hear(rank, message));
        }
        for message in packet.to_member {
            let Membership { stage: Stage::Running, comm: Some(comm), .. } = &self.membership
            else {
                break;
            };
            let ends_group = matches!(message, ToMember::Regroup);
            self.running.extend(self.calls.hear(message, comm, &self.roster.ids)?);
            if ends_group {
                self.membership.advance(Stage::Draining);
            }
        }
        Ok(())
    }

    fn note_departure(&mut self, rank: usize) {
        // While we regroup, a rank also leaves the old group when it enters the new group.
        if matches!(self.membership.stage, Stage::Running | Stage::Draining) {
            self.roster.at_rank(rank).into_iter().for_each(|peer| peer.has_departed = true);
            self.sequencer.iter_mut().for_each(Sequencer::close);
            // We have heard the sequencer's last decision.
            if rank == 0 {
                self.calls.close(None);
                self.membership.advance(Stage::Draining);
            }
        }
    }

    fn enter(&mut self, comm: Communicator) {
        let rank = comm.rank();
        self.links = Some(Links::new(comm.clone()));
        self.membership.enter(comm);
        let welcome = self.membership.welcome().expect("a joined group has a welcome");
        self.roster.enter(welcome, self.departure.is_some());
        self.sequencer = (rank == 0).then(|| Sequencer::new(self.roster.ids.clone()));
        self.calls.enter();
    }

    /// Does nothing if the next group is forming already. That group leaves out the members that are lost.
    fn recover(&mut self, error: Error) {
        if matches!(self.membership.stage, Stage::Running | Stage::Draining) {
            let error = naming_members(error, &self.roster.ids);
            self.sequencer = None;
            self.calls.close(Some(error.clone()));
            self.roster.note_failure(&error);
            self.membership.regroup(Some(error));
        }
    }

    fn note_rejoining(&mut self, error: Error) {
        if self.membership.stage != Stage::Rejoining {
            (self.sequencer, self.links) = (None, None);
            self.calls.reset(&error);
            self.roster.lose_others(&error);
        }
        self.membership.note_rejoining(error);
    }

    fn expire(&mut self) {
        let now = self.clock.now();
        self.membership.report_traffic();
        let deadlines = self.roster.peers_mut().filter_map(|peer| peer.requests.expire(now)).min();
        let next = deadlines.into_iter().chain(self.calls.expire(now, &self.roster.ids)).min();
        // Looking through long queues must not take much of the thread's time.
        let earliest = now + (self.clock.now() - now) * 20;
        next.into_iter().for_each(|time| self.alarm.ring_by(time.max(earliest)));
    }

    /// Does what the inputs so far call for. Returns the answer to `Leave` if the member should now go.
    fn flush(&mut self) -> Option<Result<()>> {
        let now = self.clock.now();
        if let Some(departure) = &self.departure {
            let left =
                || Error::new(ErrorKind::RankLeft, "this member left before all had called it");
            self.calls.retract(departure.has_lost_patience(now).then(left).as_ref());
            if self.roster.have_others_finished() {
                self.calls.retire();
            }
        }
        while self.send_packets(now) {}
        if let Some(departure) = &self.departure {
            self.alarm.ring_by(now + LEAVING_PERIOD);
            let is_awaited =
                !(self.roster.is_finished() && self.calls.is_empty() && self.running.is_empty());
            let unfinished = Unfinished { is_awaited, is_handling: !self.recipients.are_idle() };
            let Membership { stage, since, .. } = self.membership;
            if let Some(outcome) = departure.verdict(unfinished, stage, since, now) {
                return Some(outcome);
            }
        }
        if self.membership.stage == Stage::Draining && self.running.is_empty() {
            self.membership.regroup(None);
        }
        None
    }

    /// Returns whether this member has sent itself a packet, which may have given it more to send.
    fn send_packets(&mut self, now: Duration) -> bool {
        if let Some(sequencer) = self.roster.at_rank(0) {
            sequencer.packet.to_sequencer.append(&mut self.calls.outputs);
        }
        for (rank, message) in self.sequencer.iter_mut().flat_map(|it| it.outputs.drain(..)) {
            self.roster
                .at_rank(rank)
                .into_iter()
                .for_each(|it| it.packet.to_member.push(message.clone()));
        }
        let (own_id, mut own_packet) = (self.roster.own, None);
        for peer in self.roster.peers_mut() {
            peer.deliver(&mut self.recipients, now);
            if peer.holds_requests() {
                self.alarm.ring_by(self.recipients.registration_end);
            }
            if peer.awaits_finish {
                self.alarm.ring_by(now + LEAVING_PERIOD);
            }
            let (Some(packet), rank) = (peer.next_packet(), peer.rank) else { continue };
            if peer.stay.member == own_id {
                own_packet = Some((rank, packet));
            } else if let Some(links) = &self.links {
                links.send(rank, &packet);
                peer.is_sending = true;
                self.alarm.ring_by(now + REPORTING_DELAY);
            }
        }
        let Some((rank, packet)) = own_packet else { return false };
        self.hear(rank, packet).expect("a member is in step with itself");
        true
    }

    pub(super) fn begin_leaving(&mut self) -> &mut Departure {
        self.departure.get_or_insert_with(|| {
            self.roster.announce_leaving();
            Departure::new(&self.config, self.clock.now())
        })
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.departure.is_some()
    }

    /// Fails if this member can begin no request or collective now. A leaving member takes them only for
    /// as long as its handlers may need them to answer other members.
    pub(super) fn check_open(&self) -> Result<()> {
        match &self.membership {
            _ if self.calls.is_retired => {
                Err(Error::new(ErrorKind::RankLeft, "this member is leaving the fleet"))
            }
            Membership { stage: Stage::Rejoining, trouble: Some(error), .. } => {
                Err(error.context("this member is not in its fleet"))
            }
            _ => Ok(()),
        }
    }
}
