//! A member's sends and receives in one group. It always has a receive open for each other rank.

use std::task::{Context, Poll};

use futures::StreamExt;
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};

use crate::communicator::Communicator;
use crate::error::Result;
use crate::protocol::codec;
use crate::protocol::fleet::Packet;
use crate::runtime::defer;

/// The end of a send to a rank, or of a receive from it.
pub(super) enum Transfer {
    Sent(usize, Result<()>),
    Received(usize, Result<Vec<u8>>),
}

pub(super) struct Links {
    comm: Communicator,
    reporter: UnboundedSender<Transfer>,
    reports: UnboundedReceiver<Transfer>,
    /// The ranks whose receives have ended in the actor's present turn, and in its previous turn.
    ended: [Vec<usize>; 2],
}

impl Links {
    pub fn new(comm: Communicator) -> Self {
        let (reporter, reports) = unbounded();
        let others = (0..comm.world_size()).filter(|&rank| rank != comm.rank()).collect();
        Self { comm, reporter, reports, ended: [Vec::new(), others] }
    }

    pub fn send(&self, rank: usize, packet: &Packet) {
        let (mut bytes, reporter) = (Vec::with_capacity(256), self.reporter.clone());
        codec::encode(packet, &mut bytes).expect("every packet can be encoded");
        self.comm.post_send(bytes, rank, move |it| {
            drop(reporter.unbounded_send(Transfer::Sent(rank, it)))
        });
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Transfer> {
        let Poll::Ready(Some(transfer)) = self.reports.poll_next_unpin(cx) else {
            return Poll::Pending;
        };
        if let Transfer::Received(rank, Ok(_)) = transfer {
            self.ended[0].push(rank);
        }
        Poll::Ready(transfer)
    }

    /// Opens the receives that ended in the previous turn. A packet is usually answered in the turn after
    /// its own, and that answer leaves sooner if the engine has not begun to poll for the next packet.
    pub fn end_turn(&mut self, cx: &mut Context<'_>) {
        for rank in self.ended[1].drain(..) {
            let reporter = self.reporter.clone();
            self.comm.post_receive(rank, move |it| {
                drop(reporter.unbounded_send(Transfer::Received(rank, it)))
            });
        }
        self.ended.swap(0, 1);
        if !self.ended[1].is_empty() {
            defer(cx);
        }
    }
}
