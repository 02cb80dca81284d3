//! Stands between a handle and its real back end, to keep the timeline and to cue faults.

use std::sync::Arc;

use futures::FutureExt;
use futures::channel::mpsc::UnboundedReceiver;
use futures::future::BoxFuture;

use super::fault::Cue;
use super::timeline::{Activity, Ticket};
use super::world::{Node, World};
use crate::call::{Backend, Buffers, Call, Occasion, OwnFault, Reply, Site, Stats};
use crate::communicator::rank::JoinParams;
use crate::protocol::control::Welcome;
use crate::{Communicator, Error, Event, Result};

pub(super) async fn join(node: Node, params: JoinParams) -> Result<Communicator> {
    let activity = OpenActivity::begin(&node, Activity::Forming("join"));
    Ok(Communicator::new(activity.observe(params.join()).await?, true))
}

/// An activity, which ends when this is dropped if not before.
struct OpenActivity(Node, Ticket);

impl OpenActivity {
    fn begin(node: &Node, activity: Activity) -> Self {
        let World { fabric, timeline, .. } = &mut *node.world.lock();
        if matches!(activity, Activity::Call(..) | Activity::Split(_)) {
            fabric.script.cue(node.id, Cue::Call(timeline.calls[node.id]), &mut fabric.agenda);
            timeline.calls[node.id] += 1;
        }
        Self(node.clone(), timeline.begin(node.id, activity, fabric.agenda.now))
    }

    fn record(&self, outcome: Option<Result<(), &Error>>) {
        let World { fabric, timeline, .. } = &mut *self.0.world.lock();
        timeline.end(self.1, outcome, fabric.agenda.now);
    }

    fn end<T>(&self, outcome: Result<T>) -> Result<T> {
        self.record(Some(outcome.as_ref().map(drop)));
        outcome
    }

    /// Waits for a new group's back end, and observes that too.
    async fn observe(
        self,
        backend: impl Future<Output = Result<Arc<dyn Backend>>>,
    ) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Observed { real: self.end(backend.await)?, node: self.0.clone() }))
    }
}

impl Drop for OpenActivity {
    fn drop(&mut self) {
        self.record(None);
    }
}

struct Observed {
    real: Arc<dyn Backend>,
    node: Node,
}

impl Backend for Observed {
    fn rank(&self) -> usize {
        self.real.rank()
    }

    fn size(&self) -> usize {
        self.real.size()
    }

    fn submit(&self, call: Call, reply: Reply) {
        let activity =
            OpenActivity::begin(&self.node, Activity::Call(call.request.clone(), call.site));
        self.real.submit(call, Box::new(move |outcome| reply(activity.end(outcome))));
    }

    fn run(&self, _: Call) -> Result<Box<Buffers>> {
        unreachable!("a simulation has no blocking handle")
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

    fn fail(&self, fault: OwnFault) -> Error {
        self.real.fail(fault)
    }

    fn close(&self) -> BoxFuture<'static, Result<()>> {
        let activity = OpenActivity::begin(&self.node, Activity::Close);
        self.real.close().map(move |outcome| activity.end(outcome)).boxed()
    }

    fn local_rank(&self) -> usize {
        self.real.local_rank()
    }

    fn events(&self) -> UnboundedReceiver<Event> {
        self.real.events()
    }

    fn stats(&self) -> Stats {
        self.real.stats()
    }

    fn check_regrouping(&self) -> Result<()> {
        self.real.check_regrouping()
    }

    fn regroup(&self, occasion: Occasion) -> BoxFuture<'static, Result<Arc<dyn Backend>>> {
        if matches!(occasion, Occasion::Recovery) {
            let fabric = &mut self.node.world.lock().fabric;
            fabric.script.cue(self.node.id, Cue::Recovery, &mut fabric.agenda);
        }
        let name = if matches!(occasion, Occasion::Recovery) { "recover" } else { "admit" };
        OpenActivity::begin(&self.node, Activity::Forming(name))
            .observe(self.real.regroup(occasion))
            .boxed()
    }

    fn newcomers(&self) -> usize {
        self.real.newcomers()
    }

    fn welcome(&self) -> Option<&Welcome> {
        self.real.welcome()
    }
}
