//! The back end of a party in a federated group.
//!
//! The handle queues calls for the [`driver`], which has a thread of its own so that it answers the
//! hub's pings while the caller computes. The driver has each call [`compose`]d from requests, which
//! the [`session`] numbers and sends over its [`line`].

mod compose;
mod driver;
mod line;
mod session;
mod widen;

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{BoxFuture, Shared, ready};
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::{blame, spawn_thread};
use crate::call::{Backend, Buffers, Call, Occasion, OwnFault, Reply, Site, Stats};
use crate::config::Config;
use crate::engine::CallHistory;
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::{Thread, block_on, block_until, wind_down};
use driver::{Command, Driver, GOODBYE_TIMEOUT, unsupported};
use session::Session;

/// Joins the federated group of these valid settings. It dials once, so that a refusal shows at
/// once, and leaves it to the calls to wait for a server that is not up.
pub(crate) async fn join(config: Config) -> Result<Arc<dyn Backend>> {
    let failure = Arc::<OnceLock<Error>>::default();
    let ((commands, queued), (aborts, urgent)) = (unbounded_channel(), unbounded_channel());
    let ((farewell, gone), (report, joined)) = (oneshot::channel(), oneshot::channel());
    let history = Arc::<Mutex<CallHistory>>::default();
    let (drivers_failure, drivers_history) = (failure.clone(), history.clone());
    let meter = history.lock().meter.clone();
    let drive = async move || match Session::open(&config, meter).await {
        Ok(session) => {
            let _ = report.send(Ok((session.rank, session.size)));
            Driver::new(session, drivers_failure, drivers_history, queued, urgent, farewell)
                .run()
                .await;
        }
        Err(error) => drop(report.send(Err(error))),
    };
    let thread = spawn_thread("allhands-party", drive)?;
    let (rank, size) = joined.await.map_err(Error::unanswered)??;
    let (commands, gone) = (Some(commands), gone.shared());
    Ok(Arc::new(Client { rank, size, failure, history, commands, aborts, gone, thread }))
}

struct Client {
    rank: usize,
    size: usize,
    failure: Arc<OnceLock<Error>>,
    history: Arc<Mutex<CallHistory>>,
    /// Dropped to make the driver leave.
    commands: Option<UnboundedSender<Command>>,
    aborts: UnboundedSender<OwnFault>,
    /// Ends once the hub knows that we have gone, or cannot be told.
    gone: Shared<oneshot::Receiver<()>>,
    thread: Thread,
}

impl Client {
    /// If the driver has panicked, the command's reply is dropped, which its caller sees.
    fn send(&self, command: Command) {
        let _ = self.commands.as_ref().expect("only `drop` takes the sender").send(command);
    }

    /// Waits for a bounded time, because the process may exit next and outrun the goodbye.
    fn once_gone(&self, then: impl FnOnce() + Send + 'static) {
        let (deadline, gone) = (Instant::now() + 2 * GOODBYE_TIMEOUT, self.gone.clone());
        wind_down(move || _ = block_until(Some(deadline), gone.map(|_| then())));
    }
}

impl Backend for Client {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn submit(&self, call: Call, reply: Reply) {
        self.send(Command::Call(call, reply));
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
        let cause = self.failure.get_or_init(|| blame(self.rank, &fault)).clone();
        let _ = self.aborts.send(fault);
        self.once_gone(|| ());
        cause
    }

    fn close(&self) -> BoxFuture<'static, Result<()>> {
        let (reply, outcome) = oneshot::channel();
        self.send(Command::Close(reply));
        outcome.map(|outcome| outcome.map_err(Error::unanswered)?).boxed()
    }

    fn stats(&self) -> Stats {
        self.history.lock().stats()
    }

    fn check_regrouping(&self) -> Result<()> {
        Err(unsupported("admission"))
    }

    fn regroup(&self, _: Occasion) -> BoxFuture<'static, Result<Arc<dyn Backend>>> {
        ready(Err(unsupported("recovery"))).boxed()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.fail(OwnFault { kind: ErrorKind::Aborted, reason: "it panicked".to_owned() });
        }
        self.commands = None;
        let thread = std::mem::take(&mut self.thread);
        self.once_gone(|| thread.join());
    }
}
