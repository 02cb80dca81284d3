//! Wraps a handle's real back end, to record its calls on the timeline and to cue faults.

use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Wake};
use std::time::Duration;

use futures::FutureExt;
use futures::channel::mpsc::UnboundedReceiver;
use futures::future::{BoxFuture, maybe_done};

use super::fault::Cue;
use super::tracker::{self, Activity};
use super::world::{Node, World};
use crate::call::{
    Awaiting, Backend, Buffers, Call, Envelope, Occasion, OwnFault, Place, Posting, Reply, Request,
    Site, Stats, Ticket, Withdrawal,
};
use crate::communicator::rank::JoinParams;
use crate::net::recorder::Recorder;
use crate::runtime::Clock;
use crate::{Communicator, Error, Event, Result};

/// Joins a group. With a `pause`, the caller stops for that long while the rank's actor goes on
/// joining.
pub(super) async fn join(
    node: &Node,
    params: JoinParams,
    pause: Option<Duration>,
) -> Result<Communicator> {
    let mut join = pin!(maybe_done(observe_join(node, params.join())));
    if let Some(pause) = pause {
        let _ = futures::poll!(&mut join);
        node.sleep(pause).await;
    }
    (&mut join).await;
    Ok(Communicator::new(join.take_output().expect("it has just been awaited")?, true))
}

/// Records a join, and the calls of the group that it gives.
pub(super) fn observe_join<F: Future<Output = Result<Arc<dyn Backend>>>>(
    node: &Node,
    joining: F,
) -> impl Future<Output = F::Output> + use<F> {
    OpenActivity::begin(node, Activity::Forming("join")).observe(joining)
}

/// An activity that is under way on the timeline. Dropping it before its end records it as
/// unfinished.
struct OpenActivity(Node, tracker::Ticket);

impl OpenActivity {
    fn begin(node: &Node, activity: Activity) -> Self {
        let World { fabric, tracker, .. } = &mut *node.world.lock();
        if matches!(activity, Activity::Call(..) | Activity::Split(_)) {
            fabric.script.cue(node.id, Cue::Call(tracker.calls[node.id]), &mut fabric.agenda);
            tracker.calls[node.id] += 1;
        }
        fabric.agenda.recorder.tell(|| match activity.place() {
            Some(place) => format!("began {activity} at {place}"),
            None => format!("began {activity}"),
        });
        Self(node.clone(), tracker.begin(node.id, activity, fabric.agenda.now))
    }

    fn of_call(node: &Node, call: &Call) -> Self {
        Self::begin(node, Activity::Call(call.request.clone(), call.site))
    }

    fn record(&self, outcome: Option<Result<(), &Error>>) {
        let World { fabric, tracker, .. } = &mut *self.0.world.lock();
        tracker.end(self.1, outcome, fabric.agenda.now);
    }

    fn end<T>(&self, outcome: Result<T>) -> Result<T> {
        self.record(Some(outcome.as_ref().map(drop)));
        outcome
    }

    /// Waits for a new group's back end, and wraps that back end so that its calls are recorded
    /// too.
    async fn observe(
        self,
        backend: impl Future<Output = Result<Arc<dyn Backend>>>,
    ) -> Result<Arc<dyn Backend>> {
        let (real, node) = (self.end(backend.await)?, self.0.clone());
        node.change_group(None, Some(real.place()));
        Ok(Arc::new(Observed { real, node }))
    }
}

impl Drop for OpenActivity {
    fn drop(&mut self) {
        self.record(None);
    }
}

/// Is woken by a ticket as its call ends, and records that end.
struct EndWatcher(OpenActivity, Weak<Ticket>);

impl Wake for EndWatcher {
    fn wake(self: Arc<Self>) {
        if let Some(ticket) = self.1.upgrade() {
            let _ = self.0.end(ticket.read(|_| ()));
        }
    }
}

struct Observed {
    real: Arc<dyn Backend>,
    node: Node,
}

impl Drop for Observed {
    fn drop(&mut self) {
        self.node.change_group(Some(self.real.place()), None);
    }
}

impl Backend for Observed {
    fn place(&self) -> &Place {
        self.real.place()
    }

    fn submit(&self, call: Call, reply: Reply) {
        let activity = OpenActivity::of_call(&self.node, &call);
        self.real.submit(call, Box::new(move |outcome| reply(activity.end(outcome))));
    }

    fn start(&self, call: Call) -> Arc<Ticket> {
        let (activity, ticket) = (OpenActivity::of_call(&self.node, &call), self.real.start(call));
        let watcher = Arc::new(EndWatcher(activity, Arc::downgrade(&ticket)));
        if ticket.poll(&mut Context::from_waker(&watcher.clone().into())).is_ready() {
            watcher.wake();
        }
        ticket
    }

    fn send(&self, envelope: &Envelope, bytes: &[u8], site: Site) -> Result<()> {
        let activity =
            OpenActivity::begin(&self.node, Activity::Call(Request::Send(*envelope), site));
        activity.end(self.real.send(envelope, bytes, site))
    }

    fn receive(&self, posting: &Posting, bytes: &mut [u8], site: Site) -> Result<usize> {
        let call = Activity::Call(Request::Receive(posting.selector()), site);
        OpenActivity::begin(&self.node, call).end(self.real.receive(posting, bytes, site))
    }

    fn wait(&self, tickets: &[&Arc<Ticket>], limit: Option<Duration>) {
        self.real.wait(tickets, limit);
    }

    fn advance(&self) {
        self.real.advance();
    }

    fn assist(&self, ticket: &Ticket) {
        self.real.assist(ticket);
    }

    fn hand_over(&self, ticket: &Ticket) {
        self.real.hand_over(ticket);
    }

    fn run(&self, call: Call) -> Result<Box<Buffers>> {
        OpenActivity::of_call(&self.node, &call).end(self.real.run(call))
    }

    fn awaiting(&self, ticket: Option<&Arc<Ticket>>) -> Option<Awaiting> {
        self.real.awaiting(ticket)
    }

    fn withdraw(&self, which: Withdrawal) {
        self.real.withdraw(which);
    }

    fn split(
        &self,
        choice: Option<(usize, usize)>,
        site: Site,
    ) -> BoxFuture<'static, Result<Arc<dyn Backend>>> {
        OpenActivity::begin(&self.node, Activity::Split(site))
            .observe(self.real.split(choice, site))
            .boxed()
    }

    fn sub_group(&self, ranks: &[usize]) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Self { real: self.real.sub_group(ranks)?, node: self.node.clone() }))
    }

    fn set_call_timeout(&self, timeout: Duration) {
        self.real.set_call_timeout(timeout);
    }

    fn fail(&self, fault: OwnFault) -> Error {
        self.real.fail(fault)
    }

    fn close(&self) -> BoxFuture<'static, Result<()>> {
        let activity = OpenActivity::begin(&self.node, Activity::Close);
        self.node.change_group(Some(self.real.place()), None);
        self.real.close().map(move |outcome| activity.end(outcome)).boxed()
    }

    fn events(&self, with_members: bool) -> UnboundedReceiver<Event> {
        self.real.events(with_members)
    }

    fn stats(&self) -> Stats {
        self.real.stats()
    }

    fn regroup(&self, occasion: Occasion) -> BoxFuture<'static, Result<Arc<dyn Backend>>> {
        if matches!(occasion, Occasion::Recovery) {
            let fabric = &mut self.node.world.lock().fabric;
            fabric.script.cue(self.node.id, Cue::Recovery, &mut fabric.agenda);
        }
        let name = if matches!(occasion, Occasion::Recovery) { "recover" } else { "admit" };
        self.node.change_group(Some(self.real.place()), None);
        OpenActivity::begin(&self.node, Activity::Forming(name))
            .observe(self.real.regroup(occasion))
            .boxed()
    }

    fn newcomers(&self) -> usize {
        self.real.newcomers()
    }
}
