//! The task that makes a party's calls, one at a time, and says goodbye after the last.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::BytesMut;
use futures::channel::oneshot;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tracing::{Instrument, debug_span};

use super::compose::{Composer, Stop};
use super::session::Session;
use super::transcript::{Source, Transcript};
use crate::call::{Call, OwnFault, Reply, Request};
use crate::engine::CallHistory;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::signature::Signature;
use crate::reduce::Op;

/// The longest wait for the hub to hear that we leave or abort.
pub(super) const GOODBYE_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) enum DriverCommand {
    Call(Call, Reply),
    Close(oneshot::Sender<Result<()>>),
}

/// Dropped once the hub knows that we have gone, or cannot be told.
type Farewell = oneshot::Sender<()>;

/// What a driver and its handles share.
#[derive(Default)]
pub(super) struct Record {
    /// The cause of the first failure. Either the driver or a handle may set it.
    pub failure: OnceLock<Error>,
    pub history: CallHistory,
}

pub(super) struct Driver {
    /// `None` once we have closed or failed.
    session: Option<Session>,
    farewell: Option<Farewell>,
    transcript: Transcript,
    rank: usize,
    record: Arc<Record>,
    commands: mpsc::UnboundedReceiver<DriverCommand>,
    /// An abort overtakes the calls that are queued.
    aborts: mpsc::UnboundedReceiver<OwnFault>,
    spare: [BytesMut; 2],
    calls: u64,
    /// Collectives that were refused as unsupported, and so never reached the server.
    skipped: u64,
}

impl Driver {
    pub fn new(
        session: Session,
        transcript: Transcript,
        record: Arc<Record>,
        commands: mpsc::UnboundedReceiver<DriverCommand>,
        aborts: mpsc::UnboundedReceiver<OwnFault>,
        farewell: Farewell,
    ) -> Self {
        let (rank, session, farewell) = (session.rank, Some(session), Some(farewell));
        let (spare, calls, skipped) = Default::default();
        Self {
            session,
            farewell,
            transcript,
            rank,
            record,
            commands,
            aborts,
            spare,
            calls,
            skipped,
        }
    }

    /// Runs until the last handle has been dropped and its calls are done.
    pub async fn run(mut self) {
        while let Some(command) = self.next_command().await {
            match command {
                DriverCommand::Call(mut call, reply) => {
                    let result = self.call(&mut call).await;
                    reply(result.map(|()| call.buffers));
                }
                DriverCommand::Close(reply) => drop(reply.send(self.close().await)),
            }
        }
        if let Some(session) = self.session.take() {
            let _ = timeout(GOODBYE_TIMEOUT, session.leave()).await;
        }
    }

    async fn next_command(&mut self) -> Option<DriverCommand> {
        while let Some(session) = &mut self.session {
            let stop = tokio::select! {
                biased;
                Some(fault) = self.aborts.recv() => Stop::Own(fault),
                command = self.commands.recv() => return command,
                error = session.keep_alive() => Stop::Failed(error),
            };
            self.fail(stop).await;
        }
        self.commands.recv().await
    }

    async fn call(&mut self, call: &mut Call) -> Result<()> {
        let (kind, signature) = match &call.request {
            Request::Collective(signature) => (signature.kind, Ok(*signature)),
            Request::Refused { kind, reason } => (*kind, Err(OwnFault::invalid(reason.clone()))),
            Request::Send(_) | Request::Receive(_) | Request::ReceiveAny(_) => {
                return Err(unsupported("send and receive"));
            }
        };
        let number = self.calls - self.skipped;
        self.calls += 1;
        let outcome = match (signature, &mut self.session) {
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
                let purpose = purpose(signature, self.skipped);
                let mut composer = Composer { session, signature, purpose, spare: &mut self.spare };
                let span = debug_span!("call", rank = self.rank, number, algorithm = "federated");
                let composed = async {
                    composer.run(&mut call.buffers).instrument(span).await?;
                    let output = || call.buffers.output.to_vec();
                    Ok(self.transcript.record(&composer.purpose, Source::Result, output)?)
                };
                match unless_aborted(&mut self.aborts, composed).await {
                    Ok(()) => {
                        self.record.history.finish(true);
                        Ok(())
                    }
                    Err(stop) => Err(self.fail(stop).await),
                }
            }
        };
        outcome.map_err(|error| error.context(format_args!("{kind} #{number} failed")))
    }

    async fn close(&mut self) -> Result<()> {
        if let Some(session) = &mut self.session {
            match unless_aborted(&mut self.aborts, async { Ok(session.close().await?) }).await {
                Ok(()) => (self.session, self.farewell) = (None, None),
                Err(stop) => drop(self.fail(stop).await),
            }
        }
        self.record.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Ends the session, and returns the cause of the first failure.
    async fn fail(&mut self, stop: Stop) -> Error {
        let (cause, fault) = match stop {
            Stop::Failed(error) => (error, None),
            Stop::Own(fault) => (fault.blame(self.rank, None), Some(fault)),
        };
        let cause = self.record.failure.get_or_init(|| cause).clone();
        if let (Some(session), Some(fault)) = (self.session.take(), fault) {
            let _ = timeout(GOODBYE_TIMEOUT, session.abort(&fault)).await;
        }
        self.farewell = None;
        cause
    }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::collective::Kind;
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
