//! The events of one rank's group, and of those that take over from it, for whoever subscribes.

use std::sync::Arc;

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use parking_lot::Mutex;

use crate::protocol::control::Contact;
use crate::protocol::event::Event;
use crate::protocol::status::{RankState, RankStatus, Status};

#[derive(Default)]
pub(crate) struct EventBus(Mutex<Subscriptions>);

#[derive(Default)]
struct Subscriptions {
    subscribers: Vec<UnboundedSender<Event>>,
    /// The present group, and what has become of it, for a late subscriber.
    roster: Arc<[Contact]>,
    recap: Vec<Event>,
}

impl EventBus {
    pub fn subscribe(&self) -> UnboundedReceiver<Event> {
        let (mut bus, (subscriber, events)) = (self.0.lock(), unbounded());
        let so_far = [formed(&bus.roster)].into_iter().chain(bus.recap.iter().cloned());
        so_far.for_each(|event| drop(subscriber.unbounded_send(event)));
        if !matches!(bus.recap.last(), Some(Event::Ended(_))) {
            bus.subscribers.push(subscriber);
        }
        events
    }

    pub fn enter(&self, roster: &Arc<[Contact]>) {
        let mut bus = self.0.lock();
        (bus.roster, bus.recap) = (roster.clone(), Vec::new());
        bus.subscribers.retain(|subscriber| subscriber.unbounded_send(formed(roster)).is_ok());
    }

    pub fn publish(&self, event: Event) {
        let Subscriptions { subscribers, recap, .. } = &mut *self.0.lock();
        if matches!(recap.last(), Some(Event::Ended(_))) {
            return;
        }
        subscribers.retain(|subscriber| subscriber.unbounded_send(event.clone()).is_ok());
        match event {
            Event::Newcomers(_) => recap.retain(|old| !matches!(old, Event::Newcomers(_))),
            Event::Ended(_) => subscribers.clear(),
            _ => {}
        }
        recap.push(event);
    }
}

fn formed(roster: &[Contact]) -> Event {
    let member =
        |rank: usize| RankStatus { rank: Some(rank), ..roster[rank].status(RankState::Computing) };
    Event::Formed(Status { ranks: (0..roster.len()).map(member).collect(), failure: None })
}
