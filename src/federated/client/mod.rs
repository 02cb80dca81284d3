//! The back end of a party in a federated group.
//!
//! The handle queues calls for the [`driver`]. The driver has its own thread, so that it answers the
//! hub's pings while the caller computes. It has [`compose`] turn each call into requests, which the
//! [`session`] numbers and sends over its [`line`].

mod compose;
mod driver;
mod line;
mod session;
mod transcript;
mod widen;

use std::sync::Arc;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{BoxFuture, Shared, ready};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::call::{
    Backend, Buffers, Call, Federation, Occasion, OwnFault, Place, Reply, Site, Stats,
};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::runtime::{THREADS, Thread, block_on, block_until, present_panic, wind_down};
use driver::{Driver, DriverCommand, GOODBYE_TIMEOUT, Record, unsupported};
use session::Session;
use transcript::Transcript;

/// Joins the federated group that `config` describes, which must be valid. This dials only once, so
/// that a refusal shows straight away. If the server is not up yet, the first call waits for it.
pub(crate) async fn join(config: Config) -> Result<Arc<dyn Backend>> {
    let ((commands, queued), (aborts, urgent)) = (unbounded_channel(), unbounded_channel());
    let ((farewell, gone), (report, joined)) = (oneshot::channel(), oneshot::channel());
    let record = Arc::<Record>::default();
    let (shared, meter) = (record.clone(), record.history.meter.clone());
    let transcript = Transcript::open(config.federated_transcript_path.as_deref())?;
    let drive = async move || match Session::open(&config, meter).await {
        Ok(session) => {
            let Session { rank, size, .. } = session;
            let federation =
                Some(Federation { min_rows: config.federated_min_rows, origins: Vec::new() });
            let _ = report.send(Ok(Place { rank, size, federation, ..Place::default() }));
            Driver::new(session, transcript, shared, queued, urgent, farewell).run().await;
        }
        Err(error) => drop(report.send(Err(error))),
    };
    let thread = THREADS.start("allhands-party", true, drive)?;
    let place = joined.await.map_err(Error::unanswered)??;
    let (commands, gone) = (Some(commands), gone.shared());
    Ok(Arc::new(Client { place, record, commands, aborts, gone, thread }))
}

struct Client {
    place: Place,
    record: Arc<Record>,
    /// Dropped to make the driver leave.
    commands: Option<UnboundedSender<DriverCommand>>,
    aborts: UnboundedSender<OwnFault>,
    /// Ends once the hub knows that we have gone, or cannot be told.
    gone: Shared<oneshot::Receiver<()>>,
    thread: Thread,
}

impl Client {
    /// Queues a command for the driver. If the driver has panicked, the command's reply channel is
    /// dropped, and the caller gets an error from that.
    fn send(&self, command: DriverCommand) {
        let _ = self.commands.as_ref().expect("only `drop` takes the sender").send(command);
    }

    /// Waits until the hub knows that we have gone, and calls `then`. Otherwise the process could
    /// exit before its goodbye had been sent. The wait is bounded.
    fn once_gone(&self, then: impl FnOnce() + Send + 'static) {
        let gone = self.gone.clone().map(|_| then());
        wind_down(|| _ = block_until(Some(2 * GOODBYE_TIMEOUT), gone));
    }
}

impl Backend for Client {
    fn place(&self) -> &Place {
        &self.place
    }

    fn submit(&self, call: Call, reply: Reply) {
        self.send(DriverCommand::Call(call, reply));
    }

    fn run(&self, call: Call) -> Result<Box<Buffers>> {
        let (reply, outcome) = oneshot::channel();
        self.submit(call, Box::new(|outcome| drop(reply.send(outcome))));
        block_on(outcome).map_err(Error::unanswered)?
    }

    fn split(
        &self,
        _: Option<(usize, usize)>,
        _: Site,
    ) -> BoxFuture<'static, Result<Arc<dyn Backend>>> {
        ready(Err(unsupported("sub-groups"))).boxed()
    }

    fn fail(&self, fault: OwnFault) -> Error {
        let cause = self.record.failure.get_or_init(|| fault.blame(self.place.rank, None)).clone();
        let _ = self.aborts.send(fault);
        self.once_gone(|| ());
        cause
    }

    fn close(&self) -> BoxFuture<'static, Result<()>> {
        let (reply, outcome) = oneshot::channel();
        self.send(DriverCommand::Close(reply));
        outcome.map(|outcome| outcome.map_err(Error::unanswered)?).boxed()
    }

    fn stats(&self) -> Stats {
        self.record.history.stats()
    }

    fn regroup(&self, occasion: Occasion) -> BoxFuture<'static, Result<Arc<dyn Backend>>> {
        let what = if matches!(occasion, Occasion::Admission) { "admission" } else { "recovery" };
        ready(Err(unsupported(what))).boxed()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if let Some(panic) = present_panic() {
            self.fail(OwnFault::aborted(panic));
        }
        self.commands = None;
        let thread = std::mem::take(&mut self.thread);
        self.once_gone(|| thread.join());
    }
}
