//! The back end of a party in a federated group.
//!
//! The handle queues calls for the [`driver`]. The driver has its own thread, so that it answers the
//! hub's pings while the caller computes. It turns each call into requests, which are [`sealed`] unless the
//! party sends in the [`clear`]. The [`session`] numbers the requests and sends them over its [`line`].
//! Each group that `recover` or `admit` makes has a new driver, a new session and new keys.

mod clear;
mod driver;
mod line;
mod parts;
mod placement;
mod sealed;
mod session;
mod stop;
mod transcript;
mod widen;

use std::sync::Arc;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{BoxFuture, Shared, ready};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::timeout;

use super::tls::Pem;
use crate::call::{
    Backend, Buffers, Call, Federation, Occasion, OwnFault, Place, Reply, Site, Stats,
};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::control::Origin;
use crate::protocol::grpc::membership::{Placement, Predecessor, Survivor};
use crate::runtime::{THREADS, Thread, block_until, present_panic, wind_down};
use crate::transport::tls::{Signer, Signers};
use driver::{Driver, DriverCommand, GOODBYE_TIMEOUT, Inputs, Protection, Record, unsupported};
use session::Session;

/// Joins the federated group that `config` describes, which must be valid. This dials only once, so
/// that a refusal shows straight away. If the server is not up yet, the first call waits for it.
pub(crate) async fn join(config: Config) -> Result<Arc<dyn Backend>> {
    start(config, None).await
}

async fn start(config: Config, predecessor: Option<Predecessor>) -> Result<Arc<dyn Backend>> {
    let ((commands, queued), (aborts, urgent)) = (unbounded_channel(), unbounded_channel());
    let ((farewell, gone), (mut report, placed)) = (oneshot::channel(), oneshot::channel());
    let inputs = Inputs { commands: queued, aborts: urgent, farewell: Some(farewell) };
    let record = Arc::<Record>::default();
    let (shared, settings) = (record.clone(), config.clone());
    let drive = async move || {
        let session = Session::new(settings.clone(), predecessor, shared.history.clone());
        let (mut session, protection) =
            match session.and_then(|it| Ok((it, protection(&settings)?))) {
                Ok(both) => both,
                Err(error) => return drop(report.send(Err(error))),
            };
        let found = tokio::select! {
            found = session.find_place() => found,
            () = report.cancellation() => Err(Error::closed(session.rank)),
        };
        match found {
            Ok(()) => {
                let _ = report.send(Ok((session.rank, session.party.token, session.group.clone())));
                Driver::new(session, protection, shared, inputs).run().await;
            }
            Err(error) => {
                if session.has_joined() {
                    let _ = timeout(GOODBYE_TIMEOUT, session.leave()).await;
                }
                drop(report.send(Err(error)));
            }
        }
    };
    let thread = THREADS.start("allhands-party", true, drive)?;
    let (rank, token, group) = placed.await.map_err(Error::unanswered)??;
    let origin = |it: &Survivor| Origin { rank: it.earlier_rank as usize, finished: it.finished };
    let origins = group.survivors.iter().map(origin).collect();
    let federation = Some(Federation { min_rows: config.federated_min_rows, origins });
    let place = Place { rank, size: group.parties.len(), federation, ..Place::default() };
    let (commands, gone) = (Some(commands), gone.shared());
    Ok(Arc::new(Client { place, config, token, group, record, commands, aborts, gone, thread }))
}

fn protection(config: &Config) -> Result<Protection> {
    if config.federated_trust_server {
        return Ok(Protection::Clear);
    }
    if placement::seat(config).1 > sealed::MOST_PARTIES {
        let most = sealed::MOST_PARTIES;
        let text = format!(
            "federated_world_size must be at most {most}, unless federated_trust_server is set"
        );
        return Err(Error::new(ErrorKind::Config, text));
    }
    let pem = |(role, path)| Some(Pem { role, path: Option::as_deref(path)? });
    let [server, key, certificate] = config.federated_tls().map(pem);
    // The file by which we trust the hub may list a CA that the hub's operator holds.
    let listed = pem(("federated_party_ca_path", &config.federated_party_ca_path));
    let signers = listed.map(Signers::Listed).or(server.map(Signers::OfOurCa));
    let signer =
        certificate.zip(key).zip(signers).map(|((it, key), signers)| Signer::new(it, key, signers));
    Ok(Protection::Awaited(signer.transpose()?))
}

struct Client {
    place: Place,
    config: Config,
    /// By these the hub knows which group we come from, when we ask for a place in the next.
    token: u64,
    group: Placement,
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
        let ticket = self.start(call);
        self.wait(&[&ticket], None);
        ticket.take()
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
        let (mut config, record, rank) =
            (self.config.clone(), self.record.clone(), self.place.rank);
        config.min_ranks = record.min_ranks.get().copied().or(config.min_ranks);
        let predecessor = Predecessor {
            token: self.token,
            parties: self.group.parties.clone(),
            epoch: self.group.epoch,
            finished: record.history.finished(),
            is_admission: occasion == Occasion::Admission,
            min_ranks: placement::min_ranks(&config) as u64,
            recovery_timeout_ms: config.recovery_timeout.as_millis() as u64,
        };
        let commands = self.commands.clone().expect("only `drop` takes the sender");
        Box::pin(async move {
            if record.closed.get().is_some() {
                return Err(Error::closed(rank));
            }
            let next = start(config, Some(predecessor)).await?;
            if occasion == Occasion::Recovery {
                record
                    .failure
                    .get_or_init(|| OwnFault::aborted("it called recover").blame(rank, None));
            }
            record.closed.get_or_init(|| ());
            let _ = commands.send(DriverCommand::Retire);
            Ok(next)
        })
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
