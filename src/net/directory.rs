//! The other ranks' contacts, each fetched from the coordinator when it is first needed.

use std::cell::RefCell;
use std::collections::BTreeMap;

use futures::channel::mpsc::UnboundedSender;
use futures::channel::oneshot;

use crate::protocol::control::{Contact, Contacts, ToCoordinator};

pub(crate) struct Directory {
    /// The contacts that came with the welcome.
    given: Contacts,
    fetched: RefCell<BTreeMap<usize, Contact>>,
    waiting: RefCell<BTreeMap<usize, Vec<oneshot::Sender<Contact>>>>,
    coordinator: UnboundedSender<ToCoordinator>,
}

impl Directory {
    pub fn new(given: Contacts, coordinator: UnboundedSender<ToCoordinator>) -> Self {
        Self { given, fetched: RefCell::default(), waiting: RefCell::default(), coordinator }
    }

    /// The contact of `rank`, or `None` if we would have to ask the coordinator and it is lost.
    pub async fn contact(&self, rank: usize) -> Option<Contact> {
        if let Some(known) = self.given.get(&rank).or(self.fetched.borrow().get(&rank)) {
            return Some(known.clone());
        }
        self.coordinator.unbounded_send(ToCoordinator::LookUp(Some(rank))).ok()?;
        let (waiter, contact) = oneshot::channel();
        self.waiting.borrow_mut().entry(rank).or_default().push(waiter);
        contact.await.ok()
    }

    pub fn learn(&self, contacts: &Contacts) {
        let mut waiting = self.waiting.borrow_mut();
        for (rank, waiters) in waiting.extract_if(.., |rank, _| contacts.contains_key(rank)) {
            waiters.into_iter().for_each(|waiter| drop(waiter.send(contacts[&rank].clone())));
            self.fetched.borrow_mut().insert(rank, contacts[&rank].clone());
        }
    }

    /// Ends every wait for a contact, because the coordinator will not answer.
    pub fn give_up(&self) {
        self.waiting.take();
    }
}
