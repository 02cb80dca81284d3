//! The events of one rank's group, and of those that take over from it, for whoever subscribes.

use std::sync::Arc;

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use parking_lot::Mutex;

use super::Event;
use crate::protocol::control::Contact;
use crate::protocol::status::{RankState, RankStatus, Status};

#[derive(Default)]
pub(super) struct News(Mutex<Board>);

#[derive(Default)]
struct Board {
    subscribers: Vec<UnboundedSender<Event>>,
    /// The present group, and what has become of it, for a late subscriber.
    roster: Arc<[Contact]>,
    recap: Vec<Event>,
}

impl News {
    pub fn subscribe(&self) -> UnboundedReceiver<Event> {
        let (mut board, (subscriber, events)) = (self.0.lock(), unbounded());
        let story = [formed(&board.roster)].into_iter().chain(board.recap.iter().cloned());
        story.for_each(|event| drop(subscriber.unbounded_send(event)));
        if !matches!(board.recap.last(), Some(Event::Ended(_))) {
            board.subscribers.push(subscriber);
        }
        events
    }

    pub fn enter(&self, roster: &Arc<[Contact]>) {
        let mut board = self.0.lock();
        (board.roster, board.recap) = (roster.clone(), Vec::new());
        board.subscribers.retain(|subscriber| subscriber.unbounded_send(formed(roster)).is_ok());
    }

    pub fn publish(&self, event: Event) {
        let Board { subscribers, recap, .. } = &mut *self.0.lock();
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
    let member = |(rank, contact)| RankStatus {
        rank: Some(rank),
        ..RankStatus::at(contact, RankState::Computing)
    };
    Event::Formed(Status { ranks: roster.iter().enumerate().map(member).collect(), failure: None })
}
