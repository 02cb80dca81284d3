//! Delivers the events of a rank's group, and of the groups that follow it, to the program's subscribers.
//!
//! A rank of a large group does not know all the members. It asks the coordinator for them only if a
//! subscriber wants them, and holds back that subscriber's events until the answer has come.

use std::mem::discriminant;

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use parking_lot::Mutex;

use crate::protocol::control::{Contact, Contacts, ToCoordinator, Welcome};
use crate::protocol::event::Event;
use crate::protocol::status::{RankState, RankStatus, Status};

#[derive(Default)]
pub(crate) struct EventBus(Mutex<Subscriptions>);

#[derive(Default)]
struct Subscriptions {
    subscribers: Vec<Subscriber>,
    /// The subscribers that wait for the list of members, and have had no event of the present group yet.
    waiting: Vec<Subscriber>,
    job: u64,
    size: usize,
    contacts: Contacts,
    /// Where to ask for the members' contacts. It is `None` once we have all that we will get.
    coordinator: Option<UnboundedSender<ToCoordinator>>,
    /// What has become of the present group, for a late subscriber.
    recap: Vec<Event>,
}

struct Subscriber {
    events: UnboundedSender<Event>,
    with_members: bool,
}

impl EventBus {
    pub fn subscribe(&self, with_members: bool) -> UnboundedReceiver<Event> {
        let (events, receiver) = unbounded();
        self.0.lock().add(Subscriber { events, with_members });
        receiver
    }

    pub fn enter(&self, welcome: &Welcome, coordinator: &UnboundedSender<ToCoordinator>) {
        let mut bus = self.0.lock();
        bus.release();
        let Welcome { job, size, ref contacts, .. } = *welcome;
        let (contacts, subscribers) = (contacts.clone(), std::mem::take(&mut bus.subscribers));
        let coordinator = (contacts.len() < size).then(|| coordinator.clone());
        *bus = Subscriptions { job, size, contacts, coordinator, ..Subscriptions::default() };
        subscribers.into_iter().for_each(|subscriber| bus.add(subscriber));
    }

    /// Takes the contacts of all members, or `None` if they will never come, and releases the waiting
    /// subscribers.
    pub fn learn(&self, job: u64, everyone: Option<Contacts>) {
        let mut bus = self.0.lock();
        if bus.job == job {
            bus.contacts = everyone.unwrap_or_else(|| bus.contacts.clone());
            bus.release();
        }
    }

    /// An event of a `job` is dropped if the next group has formed already.
    pub fn publish(&self, job: Option<u64>, event: Event) {
        let Subscriptions { job: present, subscribers, recap, .. } = &mut *self.0.lock();
        if job.is_some_and(|job| job != *present) || matches!(recap.last(), Some(Event::Ended(_))) {
            return;
        }
        subscribers.retain(|it| it.events.unbounded_send(event.clone()).is_ok());
        match event {
            Event::Newcomers(_) | Event::Deadlock(_) => {
                recap.retain(|old| discriminant(old) != discriminant(&event))
            }
            Event::Ended(_) => subscribers.clear(),
            _ => {}
        }
        recap.push(event);
    }
}

impl Subscriptions {
    fn add(&mut self, subscriber: Subscriber) {
        if let Some(coordinator) = self.coordinator.as_ref().filter(|_| subscriber.with_members) {
            if self.waiting.is_empty() {
                // If the coordinator is lost, the actor calls `learn` with `None`.
                let _ = coordinator.unbounded_send(ToCoordinator::LookUp(None));
            }
            return self.waiting.push(subscriber);
        }
        let formed = subscriber.with_members.then(|| self.formed());
        let mut so_far = formed.into_iter().chain(self.recap.iter().cloned());
        let is_read = so_far.all(|event| subscriber.events.unbounded_send(event).is_ok());
        if is_read && !matches!(self.recap.last(), Some(Event::Ended(_))) {
            self.subscribers.push(subscriber);
        }
    }

    fn release(&mut self) {
        self.coordinator = None;
        std::mem::take(&mut self.waiting).into_iter().for_each(|subscriber| self.add(subscriber));
    }

    fn formed(&self) -> Event {
        let unknown = Contact::default();
        let member = |rank| RankStatus {
            rank: Some(rank),
            ..self.contacts.get(&rank).unwrap_or(&unknown).status(RankState::Computing)
        };
        Event::Formed(Status::of((0..self.size).map(member).collect()))
    }
}
