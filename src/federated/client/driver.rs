//! The task that makes a party's calls in one group, one at a time, and says goodbye after the last.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures::channel::oneshot;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tracing::{Instrument, debug_span};

use super::clear::Composer;
use super::placement::name_parties;
use super::sealed::{Sealed, agree_on_keys, open_reason, seal_reason};
use super::session::Session;
use super::stop::Stop;
use super::transcript::Source;
use crate::call::{Buffers, Call, OwnFault, Reply, Request};
use crate::engine::SharedHistory;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::federated::privacy::keys::Keys;
use crate::protocol::collective::Kind;
use crate::protocol::signature::Signature;
use crate::reduce::Op;
use crate::transport::tls::Signer;

/// The longest wait for the hub to hear that we leave or abort.
pub(super) const GOODBYE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a party that is going waits for the key agreement. If all parties have arrived, that is
/// enough to seal the reason for an abort, and to leave without failing the agreement.
const LAST_AGREEMENT_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) enum DriverCommand {
    Call(Call, Reply),
    Close(oneshot::Sender<Result<()>>),
    /// The party has its place in the next group, so the hub needs no goodbye.
    Retire,
}

/// The driver's ends of its channels to the handles.
pub(super) struct Inputs {
    pub commands: mpsc::UnboundedReceiver<DriverCommand>,
    /// An abort overtakes the calls that are queued.
    pub aborts: mpsc::UnboundedReceiver<OwnFault>,
    /// Dropped once the hub knows that we have gone, or cannot be told.
    pub farewell: Option<oneshot::Sender<()>>,
}

/// What a driver and its handles share.
#[derive(Default)]
pub(super) struct Record {
    /// The cause of the first failure. Either the driver or a handle may set it.
    pub failure: OnceLock<Error>,
    /// Set once the party has closed this group, or has gone on to the next.
    pub closed: OnceLock<()>,
    /// The highest `min_ranks` of the group's parties, once they have agreed on keys. Later groups keep
    /// to it, since it protects the inputs of a party that has gone too.
    pub min_ranks: OnceLock<usize>,
    pub history: SharedHistory,
}

/// How a party's data travels.
pub(super) enum Protection {
    /// The party trusts the server.
    Clear,
    /// The parties have yet to agree on keys. With TLS, the signer signs our key and checks theirs.
    Awaited(Option<Signer>),
    Sealed(Keys),
}

pub(super) struct Driver {
    /// `None` once we have gone. After another party's failure we stay, since the hub then waits for us
    /// to recover.
    session: Option<Session>,
    has_failed: bool,
    protection: Protection,
    rank: usize,
    /// The `federated_rank` of each rank.
    parties: Vec<u32>,
    record: Arc<Record>,
    inputs: Inputs,
    calls: u64,
    /// Collectives that were refused as unsupported, and so never reached the server.
    skipped: u64,
}

impl Driver {
    pub fn new(
        session: Session,
        protection: Protection,
        record: Arc<Record>,
        inputs: Inputs,
    ) -> Self {
        let (rank, parties, session) = (session.rank, session.group.parties.clone(), Some(session));
        Self {
            session,
            has_failed: false,
            protection,
            rank,
            parties,
            record,
            inputs,
            calls: 0,
            skipped: 0,
        }
    }

    /// Runs until the last handle has been dropped and its calls are done.
    pub async fn run(mut self) {
        let mut first = self.agree_on_keys().await;
        while let Some(command) = self.next_command(first.take()).await {
            match command {
                DriverCommand::Call(mut call, reply) => {
                    move_to_output(&mut call);
                    let result = self.call(&mut call).await;
                    reply(result.map(|()| call.buffers));
                }
                DriverCommand::Close(reply) => drop(reply.send(self.close().await)),
                DriverCommand::Retire => (self.session, self.inputs.farewell) = (None, None),
            }
        }
        self.leave().await;
    }

    async fn leave(&mut self) {
        if let Some(session) = self.session.take() {
            let _ = timeout(GOODBYE_TIMEOUT, session.leave()).await;
        }
        self.inputs.farewell = None;
    }

    /// This does not wait for the first call, so that an abort before that call can be sealed too.
    /// Returns the first command, if it has come meanwhile.
    async fn agree_on_keys(&mut self) -> Option<DriverCommand> {
        let (Protection::Awaited(signer), Some(session)) = (&self.protection, &mut self.session)
        else {
            return None;
        };
        let (mut first, mut fault) = (None, None);
        let agreed = {
            let mut agreement = pin!(agree_on_keys(session, signer.as_ref()));
            loop {
                tokio::select! {
                    biased;
                    agreed = &mut agreement => break Some(agreed),
                    Some(own) = self.inputs.aborts.recv() => fault = Some(own),
                    command = self.inputs.commands.recv(), if first.is_none() => first = command,
                }
                if fault.is_some() || first.is_none() {
                    break timeout(LAST_AGREEMENT_TIMEOUT, agreement).await.ok();
                }
            }
        };
        match agreed {
            Some(Ok((keys, min_ranks))) => {
                self.protection = Protection::Sealed(keys);
                self.record.min_ranks.get_or_init(|| min_ranks);
            }
            Some(Err(stop)) => drop(self.fail(stop).await),
            None => {}
        }
        if let Some(fault) = fault {
            self.fail(Stop::Own(fault)).await;
        }
        first
    }

    async fn next_command(&mut self, taken: Option<DriverCommand>) -> Option<DriverCommand> {
        while let (Some(session), None) = (&mut self.session, &taken) {
            let stop = tokio::select! {
                biased;
                Some(fault) = self.inputs.aborts.recv() => Stop::Own(fault),
                command = self.inputs.commands.recv() => return command,
                error = session.keep_alive() => {
                    (self.session, self.inputs.farewell) = (None, None);
                    Stop::Failed(error)
                }
            };
            self.fail(stop).await;
        }
        match taken {
            None => self.inputs.commands.recv().await,
            taken => taken,
        }
    }

    async fn call(&mut self, call: &mut Call) -> Result<()> {
        let (kind, signature) = match &call.request {
            Request::Collective(signature) => (signature.kind, Ok(*signature)),
            Request::Refused { kind, reason } => (*kind, Err(OwnFault::invalid(reason.clone()))),
            Request::Send(_) | Request::Receive(_) => {
                return Err(unsupported("send and receive"));
            }
        };
        let number = self.calls - self.skipped;
        self.calls += 1;
        let outcome = match (signature, self.session.as_mut().filter(|_| !self.has_failed)) {
            (_, None) => {
                Err(self.record.failure.get().cloned().unwrap_or(Error::closed(self.rank)))
            }
            (Err(fault), _) => Err(self.fail(Stop::Own(fault)).await),
            (Ok(Signature { op: Some(Op::Product), .. }), _) => {
                self.skipped += 1;
                Err(unsupported("Op::Product"))
            }
            (Ok(Signature { compression: Some(_), .. }), _) => {
                self.skipped += 1;
                Err(unsupported("compression"))
            }
            (Ok(signature), Some(session)) => {
                self.record.history.start(signature, call.site);
                (session.call, session.purpose) = (number, purpose(signature, self.skipped));
                let span = debug_span!("call", rank = self.rank, number, algorithm = "federated");
                let work = collective(session, &mut self.protection, signature, &mut call.buffers);
                match unless_aborted(&mut self.inputs.aborts, work.instrument(span)).await {
                    Ok(()) => {
                        self.record.history.finish(true);
                        Ok(())
                    }
                    Err(stop) => {
                        self.record.history.timer.end(self.record.history.finished(), None);
                        Err(self.fail(stop).await)
                    }
                }
            }
        };
        outcome.map_err(|error| error.context(format_args!("{kind} #{number} failed")))
    }

    async fn close(&mut self) -> Result<()> {
        if self.has_failed {
            // The party will not recover, so the others need not wait for it.
            self.leave().await;
        } else if let Some(session) = &mut self.session {
            let closed = async { Ok(session.close().await?) };
            match unless_aborted(&mut self.inputs.aborts, closed).await {
                Ok(()) => {
                    (self.session, self.inputs.farewell) = (None, None);
                    self.record.closed.get_or_init(|| ());
                }
                Err(stop) => drop(self.fail(stop).await),
            }
        }
        self.record.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Fails the group, and returns the cause of the first failure.
    async fn fail(&mut self, stop: Stop) -> Error {
        self.has_failed = true;
        // What the hub is told, in the clear and sealed.
        let (cause, told) = match stop {
            Stop::Failed(error) => (self.explain(error).await, None),
            Stop::Rejected(error) => {
                (error.clone(), Some((error.kind(), error.to_string(), Bytes::new())))
            }
            Stop::Own(fault) => {
                let (reason, sealed) = match &self.protection {
                    Protection::Clear => (&*fault.reason, Bytes::new()),
                    Protection::Awaited(_) => {
                        ("its reason is withheld, as the parties have no keys yet", Bytes::new())
                    }
                    Protection::Sealed(keys) => (
                        "its reason is sealed for the parties",
                        seal_reason(keys, &printable(&fault.reason)),
                    ),
                };
                (fault.blame(self.rank, None), Some((fault.kind, reason.to_owned(), sealed)))
            }
        };
        let cause = name_parties(cause, &self.parties);
        let has_gone = told.is_some() || cause.kind() == ErrorKind::CoordinatorLost;
        let cause = self.record.failure.get_or_init(|| cause).clone();
        if has_gone {
            if let (Some(session), Some((kind, reason, sealed))) = (self.session.take(), told) {
                let _ = timeout(GOODBYE_TIMEOUT, session.abort(kind, &reason, sealed)).await;
            }
            self.inputs.farewell = None;
        }
        cause
    }

    /// If the hub's `error` says that a party has aborted, this adds that party's sealed reason.
    async fn explain(&mut self, error: Error) -> Error {
        use ErrorKind::{Aborted, InvalidInput, Mismatch};
        if let (Protection::Sealed(keys), Some(session)) = (&self.protection, &mut self.session)
            && let (kind @ (Aborted | InvalidInput | Mismatch), &[rank]) =
                (error.kind(), error.ranks())
            && let Ok(Ok(sealed)) = timeout(GOODBYE_TIMEOUT, session.sealed_reason()).await
            && let Some(reason) = open_reason(keys, rank, &sealed)
        {
            // The group has failed already, so a transcript that cannot be written changes nothing.
            let _ = session.transcript.record("abort", Source::Rank(rank), || &reason);
            return OwnFault { kind, reason }.blame(rank, None);
        }
        error
    }
}

async fn collective(
    session: &mut Session,
    protection: &mut Protection,
    signature: Signature,
    buffers: &mut Buffers,
) -> Result<(), Stop> {
    if signature.kind == Kind::Newcomers {
        buffers.output.write_at(0, &session.newcomers().await?.to_ne_bytes());
    }
    match protection {
        Protection::Clear => Composer { session, signature }.run(buffers).await?,
        Protection::Sealed(keys) => Sealed { session, keys }.run(signature, buffers).await?,
        Protection::Awaited(_) => {
            unreachable!("a party without keys has failed, or has no more calls")
        }
    }
    session.end_call();
    buffers.finish_reduction(&signature, session.rank, session.size);
    let is_written = signature.kind.describe().writes(signature.root as usize == session.rank);
    let result = || buffers.output.joined(0..if is_written { buffers.output.len() } else { 0 });
    Ok(session.transcript.record(&session.purpose, Source::Result, result)?)
}

async fn unless_aborted(
    aborts: &mut mpsc::UnboundedReceiver<OwnFault>,
    work: impl Future<Output = Result<(), Stop>>,
) -> Result<(), Stop> {
    tokio::select! {
        biased;
        Some(fault) = aborts.recv() => Err(Stop::Own(fault)),
        outcome = work => outcome,
    }
}

/// The text by which the hub compares calls. A party that has skipped a call that the others made
/// is out of step, even if its next call looks like theirs.
fn purpose(signature: Signature, skipped: u64) -> String {
    match skipped {
        0 => signature.to_string(),
        _ => format!("{signature} after {skipped} unsupported"),
    }
}

pub(super) fn unsupported(what: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("a federated group does not support {what}"))
}

/// Copies the input of an out-of-place reduction to its output, since the rounds with the hub work only in
/// place.
fn move_to_output(Call { request, buffers, .. }: &mut Call) {
    if matches!(request, Request::Collective(signature) if buffers.is_out_of_place(signature)) {
        let input = std::mem::take(&mut buffers.input);
        buffers.output.write_at(0, &input.joined(0..input.len()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reduce::ElementType;

    /// Parties upgrade at different times, so this text is part of the wire format.
    #[test]
    fn purposes_keep_their_wording() {
        let reduce = Signature::new(Kind::Reduce, ElementType::F32, 4);
        let reduce = Signature { op: Some(Op::Sum), root: 1, ..reduce };
        assert_eq!(purpose(reduce, 0), "reduce(4 x f32, Sum, root 1)");
        let value = Signature::new(Kind::AllGatherValue, ElementType::U8, 0xabc);
        assert_eq!(purpose(value, 2), "all_gather_value(type abc) after 2 unsupported");
    }
}
