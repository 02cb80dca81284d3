//! Moves a rank's conversation to the coordinator that its job is handed over to.
//!
//! The rank keeps each message until the coordinator says that it has handled that message. After a
//! handover the rank sends the kept messages again, so the job handles every message exactly once.

use std::collections::VecDeque;
use std::io;

use futures::StreamExt;
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};

use super::framing::closed;
use super::listening::resolve;
use super::outage::Redialer;
use super::resumable::Conversation;
use crate::protocol::control::{ToCoordinator, ToRank, Welcome};

impl Conversation {
    /// Wraps the conversation of a rank that has just got this `welcome`, so that it outlives handovers.
    pub fn following_handovers(self, welcome: &Welcome, redialer: Redialer) -> Self {
        let ((outgoing, to_send), (heard, incoming)) = (unbounded(), unbounded());
        let (route, env) = (self.route, redialer.env.clone());
        let attach = ToCoordinator::Attach { job: welcome.job, rank: welcome.rank };
        let task = env.spawn(async move {
            let error = relay(self, attach, redialer, to_send, &heard).await;
            let _ = heard.unbounded_send(Err(error));
        });
        Self { outgoing, incoming, route, task }
    }
}

/// Passes messages on in both directions, and returns why the last conversation ended.
async fn relay(
    mut conversation: Conversation,
    attach: ToCoordinator,
    redialer: Redialer,
    mut to_send: UnboundedReceiver<ToCoordinator>,
    heard: &UnboundedSender<io::Result<ToRank>>,
) -> io::Error {
    // The ranks' addresses, and so the address of a coordinator in a rank, may be relative to this.
    let first_ip = conversation.route.map(|route| route.peer.ip());
    let (mut unhandled, mut sent, mut is_open) = (VecDeque::new(), 0u64, true);
    let mut _ending = None;
    loop {
        let mut message = tokio::select! {
            biased;
            message = to_send.next(), if is_open => {
                match message {
                    Some(message) => {
                        sent += u64::from(message.is_counted());
                        unhandled.extend(message.is_counted().then(|| (sent, message.clone())));
                        conversation.send(message);
                    }
                    None => {
                        is_open = false;
                        conversation.outgoing.close_channel();
                    }
                }
                continue;
            }
            message = conversation.incoming.next() => match message {
                Some(Ok(message)) => message,
                Some(Err(error)) => return error,
                None => return closed(),
            }
        };
        if let ToRank::Heartbeat { handled, .. } | ToRank::Relocate { handled, .. } = message {
            unhandled.retain(|&(number, _)| number > handled);
        }
        let mut new_address = None;
        if let ToRank::Relocate { to, .. } = &mut message {
            to.address = resolve(&to.address, first_ip);
            new_address = is_open.then(|| to.address.clone());
        }
        let _ = heard.unbounded_send(Ok(message));
        let Some(address) = new_address else { continue };
        // The old coordinator stays until it has had our last message, or for the liveness timeout.
        conversation.outgoing.close_channel();
        _ending = Some(conversation);
        // This future is boxed, since every rank's task would otherwise keep room for it.
        let dial = Box::pin(redialer.dial(&*redialer.env.network, &address, &address));
        conversation = match dial.await {
            Ok(stream) => Conversation::start(stream, address, redialer.clone()),
            Err(error) => return error,
        };
        conversation.send(attach.clone());
        unhandled.iter().for_each(|(_, message)| conversation.send(message.clone()));
    }
}
