//! Tracks which of a rank's links are open or opening, and hands each link to its group's data plane.
//!
//! A pair of ranks has one link for each traffic class of each group. If both dial at once, the
//! lower rank's connection is kept.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::channel::mpsc::{UnboundedSender, unbounded};

use crate::config::MAX_STREAMS;
use crate::engine::Input;
use crate::engine::data_plane::DataPlane;
use crate::net::dialer::{Arriving, LinkId};
use crate::protocol::control::{Departure, GroupId};
use crate::protocol::handshake::{Answer, Role, Side, TrafficClass};
use crate::transport::{Link, Stream};

/// The outcome of our side's attempt to open a link. It is `Ok(None)` if the peer's attempt wins.
pub(super) type Attempt = Result<Option<Box<dyn Link>>, String>;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Opening(Side),
    Settled,
}

/// What becomes of a peer's connection.
pub(super) enum Reception {
    /// It is the first of a new link. All that link's connections come through the channel.
    First(Arriving),
    Further,
    Ended(Box<dyn Stream>, Answer),
}

#[derive(Default)]
pub(super) struct LinkTable {
    pub planes: BTreeMap<GroupId, Arc<DataPlane>>,
    links: BTreeMap<LinkId, Stage>,
    /// Where the further connections of each link go.
    gathering: BTreeMap<LinkId, UnboundedSender<Box<dyn Stream>>>,
    /// Links and departures in groups that a faster peer has entered before us.
    early: BTreeMap<GroupId, Vec<Input>>,
    held_departures: Vec<(GroupId, Departure)>,
    forgotten: BTreeSet<GroupId>,
}

impl LinkTable {
    pub fn add(&mut self, plane: Arc<DataPlane>) {
        let id = plane.members.group;
        self.early.remove(&id).into_iter().flatten().for_each(|input| plane.post(input));
        self.planes.insert(id, plane);
    }

    pub fn forget(&mut self, id: GroupId) -> Option<Arc<DataPlane>> {
        self.links.retain(|link, _| link.group != id);
        self.gathering.retain(|link, _| link.group != id);
        self.forgotten.insert(id);
        self.planes.remove(&id).inspect(|plane| plane.drop_late_links())
    }

    /// `None` if there is no need to dial. Otherwise the attempt must be [settled](Self::settle).
    pub fn begin_dial(&mut self, link: LinkId) -> Option<Arriving> {
        (!self.links.contains_key(&link)).then(|| self.begin(link, Side::Dialler))
    }

    fn begin(&mut self, link: LinkId, side: Side) -> Arriving {
        let (gatherer, arriving) = unbounded();
        self.links.insert(link, Stage::Opening(side));
        self.gathering.insert(link, gatherer);
        arriving
    }

    /// The attempt to open a new link must be [settled](Self::settle). `rank` is ours.
    pub fn receive(
        &mut self,
        stream: Box<dyn Stream>,
        link: LinkId,
        role: Role,
        rank: usize,
    ) -> Reception {
        if let Err(answer) = self.check(link, role, rank) {
            return Reception::Ended(stream, answer);
        }
        let reception = match role {
            Role::Further => Reception::Further,
            _ => Reception::First(self.begin(link, Side::Listener)),
        };
        let _ = self.gathering[&link].unbounded_send(stream);
        reception
    }

    fn check(&self, link: LinkId, role: Role, rank: usize) -> Result<(), Answer> {
        let is_sane = (1..=MAX_STREAMS).contains(&role.count());
        match self.links.get(&link) {
            _ if self.forgotten.contains(&link.group) || !is_sane => Err(Answer::WrongPeer),
            _ if role == Role::Further => {
                self.gathering.get(&link).map(drop).ok_or(Answer::Crossed)
            }
            Some(Stage::Opening(Side::Dialler)) if link.peer <= rank => Ok(()),
            Some(_) => Err(Answer::Crossed),
            None => Ok(()),
        }
    }

    pub fn settle(&mut self, id: LinkId, side: Side, outcome: Attempt) {
        if self.links.get(&id) != Some(&Stage::Opening(side)) {
            return;
        }
        self.links.remove(&id);
        if let Some(link) = outcome.transpose() {
            self.links.insert(id, Stage::Settled);
            let link = link.map_err(|error| format!("it could not be opened: {error}"));
            self.post(id.group, Input::Link { class: id.class, peer: id.peer, link });
        }
        for (group, departure) in std::mem::take(&mut self.held_departures) {
            self.announce(group, departure);
        }
    }

    /// Tells a group's engine of a departure. A receive from a departed rank fails if there is no link
    /// from that rank, so a link that is still opening must reach the engine first. Later departures are
    /// then held back too, or the engine would blame the wrong rank.
    pub fn announce(&mut self, group: GroupId, departure: Departure) {
        let link = LinkId { group, peer: departure.rank, class: TrafficClass::Messages };
        let is_behind = self.held_departures.iter().any(|held| held.0 == group);
        if is_behind || matches!(self.links.get(&link), Some(Stage::Opening(_))) {
            self.held_departures.push((group, departure));
        } else {
            self.post(group, Input::Departed(departure));
        }
    }

    /// Has the driver task look at the point-to-point links of these groups.
    pub fn read_ahead(&self, is_chosen: impl Fn(GroupId) -> bool) {
        let links = self.links.keys().filter(|link| link.class == TrafficClass::Messages);
        let groups: BTreeSet<GroupId> = links.map(|link| link.group).collect();
        let planes =
            groups.iter().filter(|&&it| is_chosen(it)).filter_map(|it| self.planes.get(it));
        planes.for_each(|plane| plane.request(Input::ReadAhead));
    }

    pub fn post(&mut self, id: GroupId, input: Input) {
        match self.planes.get(&id) {
            Some(plane) => plane.post(input),
            None if self.forgotten.contains(&id) => {}
            None => self.early.entry(id).or_default().push(input),
        }
    }
}
