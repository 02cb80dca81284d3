//! Picks the sends and receives that the program is waiting for, for the heartbeat to report.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::Messages;
use super::pending::Pending;
use crate::call::{Callers, Stub};
use crate::engine::outbox::Waiter;
use crate::protocol::control::{Attention, AwaitedMessage, MAX_AWAITED, MessageWait};

impl Messages {
    /// Picks at most one call for each peer. That is the call with the highest [`Attention`], and among
    /// equals the oldest call.
    pub fn awaited(&self, callers: &Callers) -> Vec<AwaitedMessage> {
        let attended = self.calls().map(|call| (self.attention(call, callers), call));
        let mut awaited = Vec::from_iter(attended.filter(|it| it.0 > Attention::Background));
        awaited.sort_unstable_by_key(|&(attention, call)| (Reverse(attention), call.wait.serial));
        let mut peers = BTreeSet::new();
        let chosen = awaited.into_iter().filter(|(_, call)| peers.insert(call.wait.peer));
        let describe = |(attention, call): (_, &Pending)| AwaitedMessage {
            wait: call.wait,
            site: call.site.to_string(),
            unreceived: self.unreceived(call.wait),
            attention,
        };
        chosen.take(MAX_AWAITED).map(describe).collect()
    }

    /// Whether the program can do nothing but wait for one of the calls.
    pub fn holds_up(&self, callers: &Callers) -> bool {
        self.calls().any(|call| self.attention(call, callers) > Attention::Overtaken)
    }

    fn calls(&self) -> impl Iterator<Item = &Pending> {
        self.wildcards.calls().chain(self.busy().flat_map(|it| it.calls()))
    }

    fn attention(&self, call: &Pending, callers: &Callers) -> Attention {
        let wait = match &call.waiter {
            Waiter::Ticket(Stub(ticket)) => {
                let attention =
                    if ticket.is_blocking { Attention::Blocked } else { Attention::Awaited };
                ticket.awaited_since().map(|began| (attention, began))
            }
            Waiter::Reply(_) => None,
        };
        match wait {
            Some((attention, began)) if !callers.is_overtaken(began, call.site) => attention,
            _ if self.is_closing => Attention::Closing,
            Some(_) => Attention::Overtaken,
            None => Attention::Background,
        }
    }

    /// The sender and tag of a stashed message that this receive would take if their tags were the
    /// same.
    fn unreceived(&self, wait: MessageWait) -> Option<(usize, u64)> {
        let senders = self.members.member(wait.peer).map_or(0..=usize::MAX, |peer| peer..=peer);
        self.exchanges.range(senders).take_while(|_| !wait.is_send).find_map(|(&peer, exchange)| {
            let tag =
                exchange.stash.peek(None).map(|label| label.tag).filter(|&it| it != wait.tag)?;
            Some((self.members.world_ranks.at(peer), tag))
        })
    }
}
