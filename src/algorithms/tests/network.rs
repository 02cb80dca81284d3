//! Runs a group's machines against each other, delivering their messages in a seeded order.

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;

use crate::algorithms::{
    Action, Direction, Landing, Machine, Planner, StepDone, Ticket, Transfer, Workspace,
};
use crate::call::Buffers;
use crate::protocol::signature::Signature;
use crate::reduce::{self, Kernel};

/// The sender and the receiver.
pub type Route = (usize, usize);

pub struct Outcome {
    pub buffers: Vec<Buffers>,
    pub bytes: BTreeMap<Route, usize>,
    pub algorithm: &'static str,
}

#[derive(Default)]
struct Link {
    sends: VecDeque<(Ticket, Transfer)>,
    frames: VecDeque<Vec<u8>>,
    receives: VecDeque<(Ticket, Transfer)>,
}

struct Network {
    ranks: Vec<(Machine, Workspace)>,
    links: BTreeMap<Route, Link>,
    /// Without buffering, a frame leaves only when its receiver is waiting for it.
    is_buffered: bool,
    kernel: Option<Kernel>,
    bytes: BTreeMap<Route, usize>,
}

/// Makes one call on every rank. One rank begins only once the others can go no further.
pub fn run(
    planners: &[Planner],
    signature: Signature,
    buffers: Vec<Buffers>,
    rng: &mut Rng,
) -> Outcome {
    let plans: Vec<_> =
        planners.iter().zip(&buffers).map(|(planner, b)| planner.plan(&signature, b)).collect();
    let algorithm = plans[0].name;
    let mut network = Network {
        ranks: buffers
            .into_iter()
            .map(|b| (Machine::default(), Workspace::new(b.into())))
            .collect(),
        links: BTreeMap::new(),
        is_buffered: rng.bool(),
        kernel: signature.op.and_then(|op| reduce::kernel(signature.element, op)),
        bytes: BTreeMap::new(),
    };
    for (rank, plan) in plans.into_iter().enumerate() {
        network.ranks[rank].0.start(plan.algorithm);
        network.ranks[rank].1.sizes = plan.sizes;
    }

    let late = rng.usize(..planners.len());
    (0..planners.len()).filter(|&rank| rank != late).for_each(|rank| network.issue(rank));
    network.settle(rng);
    let finished = |network: &Network| network.ranks.iter().filter(|r| r.0.is_finished()).count();
    assert!(signature.kind.is_rooted() || finished(&network) == 0, "a rank did not wait");
    network.issue(late);
    network.settle(rng);
    assert_eq!(finished(&network), planners.len(), "deadlock");
    assert!(network.links.is_empty(), "a frame was never received");

    let finish = |(_, workspace): (_, Workspace)| *workspace.finish(signature.kind, planners.len());
    let buffers = network.ranks.into_iter().map(finish).collect();
    Outcome { buffers, bytes: network.bytes, algorithm }
}

impl Network {
    fn issue(&mut self, rank: usize) {
        let (machine, workspace) = &mut self.ranks[rank];
        while let Some(action) = machine.poll_step(&workspace.sizes) {
            match action {
                Action::Perform(local) => drop(workspace.perform(local).unwrap()),
                Action::Start(ticket, transfer) => {
                    assert_ne!(transfer.peer, rank);
                    let queue = match transfer.direction {
                        Direction::Send => {
                            &mut self.links.entry((rank, transfer.peer)).or_default().sends
                        }
                        _ => &mut self.links.entry((transfer.peer, rank)).or_default().receives,
                    };
                    queue.push_back((ticket, transfer));
                }
            }
        }
    }

    /// Moves frames, in a random order, until none can move.
    fn settle(&mut self, rng: &mut Rng) {
        loop {
            let mut routes: Vec<Route> = self.links.keys().copied().collect();
            rng.shuffle(&mut routes);
            let mut has_moved = false;
            for route in routes {
                // Passing over some links once others have moved lets those get far ahead.
                if !has_moved || rng.bool() {
                    let mut moves = [Self::send, Self::land];
                    rng.shuffle(&mut moves);
                    has_moved |= moves.iter().any(|attempt| attempt(self, route));
                }
            }
            self.links.retain(|_, link| {
                !(link.sends.is_empty() && link.frames.is_empty() && link.receives.is_empty())
            });
            if !has_moved {
                return;
            }
        }
    }

    fn send(&mut self, route @ (from, _): Route) -> bool {
        let link = self.links.get_mut(&route).unwrap();
        let is_awaited = link.frames.is_empty() && !link.receives.is_empty();
        let next = link.sends.pop_front_if(|_| self.is_buffered || is_awaited);
        let Some((ticket, Transfer { span, .. })) = next else { return false };
        link.frames.push_back(self.ranks[from].1.piece(span).to_vec());
        *self.bytes.entry(route).or_default() += span.len;
        self.finish(from, ticket)
    }

    fn land(&mut self, route @ (from, to): Route) -> bool {
        let oldest_send = self.links.get(&(to, from)).and_then(|back| back.sends.front().copied());
        let link = self.links.get_mut(&route).unwrap();
        let next = link.receives.pop_front_if(|(ticket, transfer)| {
            let is_held = transfer.direction == Direction::Receive(Landing::ReduceBehindSend)
                && oldest_send.is_some_and(|(send, _)| send < *ticket);
            !is_held && !link.frames.is_empty()
        });
        let Some((ticket, Transfer { span, direction, .. })) = next else { return false };
        let (frame, target) = (link.frames.pop_front().unwrap(), self.ranks[to].1.piece_mut(span));
        assert_eq!(frame.len(), target.len(), "the two ends disagree on a frame");
        match self.kernel.filter(|_| direction != Direction::Receive(Landing::Copy)) {
            Some(kernel) => kernel(target, &frame),
            None => target.copy_from_slice(&frame),
        }
        self.finish(to, ticket)
    }

    fn finish(&mut self, rank: usize, ticket: Ticket) -> bool {
        self.ranks[rank].0.handle(StepDone(ticket));
        self.issue(rank);
        true
    }
}
