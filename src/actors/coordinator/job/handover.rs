//! A job's part in a [handover](crate::actors::coordinator::registry): leaving one coordinator, and
//! taking its ranks back at the next.

use super::{ConnectionId, Job, Member, Output, Presence, Terms};
use crate::net::listening::resolve;
use crate::protocol::control::{Relocation, ToRank};

impl Job {
    /// Whether the job can be handed over now. A fault that is being looked into gets its verdict first.
    pub fn is_at_rest(&self) -> bool {
        let is_settled = |it: &Member| it.presence != Presence::Present || it.connection.is_some();
        self.suspicions.is_empty() && self.vote.is_none() && self.members.iter().all(is_settled)
    }

    /// The ranks that could run the next coordinator. The highest ranks come first, since they joined
    /// last, and so are the last to be stopped in a rolling restart.
    pub fn possible_heirs(&self) -> impl Iterator<Item = usize> {
        let stays =
            |&rank: &usize| self.presence(rank) == Presence::Present && self.is_needed(rank);
        (0..self.members.len()).rev().filter(stays)
    }

    /// Tells every rank that `heir` now runs the coordinator at `address`, and returns their connections.
    pub fn relocate(&mut self, heir: usize, address: &str) -> Vec<ConnectionId> {
        let to =
            Relocation { address: address.to_owned(), host: (heir, self.contacts[&heir].clone()) };
        for rank in 0..self.members.len() {
            let (to, handled) = (Box::new(to.clone()), self.members[rank].handled);
            self.send(rank, ToRank::Relocate { to, handled });
        }
        self.members
            .iter()
            .filter(|it| it.presence == Presence::Present)
            .flat_map(|it| it.connection)
            .collect()
    }

    /// Takes a rank's new connection after a handover, and returns whether the job was waiting for it.
    pub fn attach(&mut self, rank: usize, connection: ConnectionId, terms: &Terms) -> bool {
        let group_size = self.members.len();
        let is_awaited =
            |it: &&mut Member| it.presence == Presence::Present && it.connection.is_none();
        let Some(member) = self.members.get_mut(rank).filter(is_awaited) else { return false };
        let contact = &member.application.contact;
        (member.connection, member.shares_our_process) =
            (Some(connection), contact.identity() == terms.process);
        self.outputs.push(Output::Attached {
            connection,
            listener: resolve(&contact.address, terms.first_ip),
            group_size,
        });
        self.outputs.extend(member.backlog.drain(..).map(|it| Output::Send(connection, it)));
        true
    }
}
