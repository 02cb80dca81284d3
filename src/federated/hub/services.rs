//! The gRPC services of one connection. They check who is calling, and pass each request on to the hub's
//! actor.

use std::sync::Arc;
use std::time::Duration;

use actix::Addr;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};
use tonic::{Code, Request, Response, Status, Streaming};
use tonic_health::server::HealthReporter;

use super::HubConfig;
use crate::actors::hub::{
    self, Caller, Connection, HubActor, HubMessage, Intent, Joined, Outcome, Payload, Timeouts,
    Waiter,
};
use crate::call::OwnFault;
use crate::error::{Error, ErrorKind};
use crate::federated::heartbeat;
use crate::protocol::grpc::membership::membership_server::Membership;
use crate::protocol::grpc::membership::*;
use crate::protocol::grpc::{AnyRequest, Method, status};

type Answer<T> = Result<Response<T>, Status>;

/// What all the connections of a hub share.
pub(super) struct Shared {
    pub config: HubConfig,
    pub actor: Addr<HubActor>,
    /// Has a permit for each byte that the hub may still take in.
    pub memory: Arc<Semaphore>,
    pub health: HealthReporter,
    pub stopping: watch::Receiver<bool>,
}

pub(super) struct Services {
    pub hub: Arc<Shared>,
    pub connection: Arc<Connection>,
    /// The rank that the other end's certificate names.
    pub named_rank: Option<usize>,
}

impl Services {
    fn caller(&self, rank: i32, token: Option<u64>) -> Result<Caller, Status> {
        let size = self.hub.config.rules.world_size;
        let Some(rank) = usize::try_from(rank).ok().filter(|&rank| rank < size) else {
            let text = format!("rank {rank} is out of range: the hub has ranks 0 to {}", size - 1);
            return Err(self.turn_away(Code::InvalidArgument, usize::try_from(rank).ok(), text));
        };
        if self.named_rank.map_or(self.hub.config.tie_ranks, |named| named != rank) {
            let named = self.named_rank.map_or("no rank".to_owned(), |it| format!("rank {it}"));
            let text = format!("a certificate for {named} cannot act as rank {rank}");
            return Err(self.turn_away(Code::PermissionDenied, Some(rank), text));
        }
        Ok(Caller { rank, token, connection: self.connection.clone() })
    }

    fn member(&self, party: Option<Party>) -> Result<Caller, Status> {
        let party = party.ok_or_else(|| Status::invalid_argument("the request names no party"))?;
        self.caller(party.rank, Some(party.token))
    }

    fn turn_away(&self, code: Code, rank: Option<usize>, text: String) -> Status {
        let error = Error::blaming(ErrorKind::Join, rank, text);
        tracing::warn!("turned away {}: {error}", self.connection.peer);
        status::encode_as(code, &error)
    }

    pub async fn ask<T>(&self, message: impl FnOnce(Waiter<T>) -> HubMessage) -> Result<T, Error> {
        let (waiter, answer) = oneshot::channel();
        self.hub.actor.do_send(message(waiter));
        let dropped = |_| Error::new(ErrorKind::CoordinatorLost, "the hub dropped the request");
        answer.await.map_err(dropped)?
    }

    pub async fn take_part(
        &self,
        method: Method,
        request: AnyRequest,
        reservation: Option<OwnedSemaphorePermit>,
    ) -> Result<Outcome, Status> {
        let omits_payload = request.origin.as_ref().is_some_and(|it| it.omits_payload);
        let call = request.origin.as_ref().and_then(|it| it.call);
        let (token, purpose) = request.origin.map(|it| (it.token, it.purpose)).unzip();
        let caller = self.caller(request.rank, token)?;
        let payload = Payload { bytes: request.send_buffer.into(), _reservation: reservation };
        let sequence = request.sequence_number;
        let request = hub::RoundRequest { sequence, method, purpose, call, payload, omits_payload };
        self.ask(|waiter| HubMessage::Call(caller, request, waiter)).await.map_err(status::encode)
    }
}

#[tonic::async_trait]
impl Membership for Services {
    async fn join(&self, request: Request<JoinRequest>) -> Answer<JoinReply> {
        let request = request.into_inner();
        let (theirs, ours) = (request.world_size, self.hub.config.rules.world_size);
        if theirs != ours as u64 {
            let rank = request.party.and_then(|party| usize::try_from(party.rank).ok());
            let text = format!("the hub's world size is {ours}, not {theirs}");
            return Err(self.turn_away(Code::FailedPrecondition, rank, text));
        }
        let (caller, sequence) = (self.member(request.party)?, request.sequence_number);
        let timeouts = Timeouts {
            join: Duration::from_millis(request.join_timeout_ms),
            call: Duration::from_millis(request.call_timeout_ms),
        };
        let intent = match (request.standing(), request.predecessor) {
            (_, Some(predecessor)) => Intent::Succeed(predecessor),
            (Standing::Founder, None) => Intent::Found,
            (Standing::Unplaced, None) => Intent::Enter,
            (Standing::Member, None) => Intent::Stay,
        };
        let join = |waiter| HubMessage::Join { caller, sequence, timeouts, intent, waiter };
        let Joined { has_request, is_unplaced } = self.ask(join).await.map_err(status::encode)?;
        let liveness_timeout_ms = self.hub.config.rules.liveness_timeout.as_millis() as u64;
        let reply = JoinReply { liveness_timeout_ms, has_request, has_exchange: true, is_unplaced };
        Ok(Response::new(reply))
    }

    async fn place(&self, request: Request<Party>) -> Answer<Placement> {
        let caller = self.member(Some(request.into_inner()))?;
        let placement = self.ask(|waiter| HubMessage::Place(caller, waiter)).await;
        Ok(Response::new(Arc::unwrap_or_clone(placement.map_err(status::encode)?)))
    }

    async fn newcomers(&self, request: Request<Party>) -> Answer<NewcomersReply> {
        self.member(Some(request.into_inner()))?;
        let count = self.ask(HubMessage::Newcomers).await.map_err(status::encode)?;
        Ok(Response::new(NewcomersReply { count: count as u64 }))
    }

    type HeartbeatStream = BoxStream<'static, Result<Beat, Status>>;

    async fn heartbeat(&self, request: Request<Streaming<Beat>>) -> Answer<Self::HeartbeatStream> {
        let mut stopping = self.hub.stopping.clone();
        // A hub that is stopping waits for its open streams, so this stream must end then.
        let end = async move {
            tokio::select! {
                biased;
                _ = stopping.wait_for(|&stopping| stopping) => {}
                _ = heartbeat::drain(request.into_inner()) => {}
            }
        };
        let beats = heartbeat::beats(self.hub.config.rules.liveness_timeout).take_until(end);
        let stopping = self.hub.stopping.clone();
        let last_word =
            async move { stopping.borrow().then(|| Err(status::encode(hub::stopped()))) };
        let last_word = stream::once(last_word).filter_map(std::future::ready);
        Ok(Response::new(beats.map(Ok).chain(last_word).boxed()))
    }

    async fn close(&self, request: Request<Party>) -> Answer<Done> {
        let caller = self.member(Some(request.into_inner()))?;
        self.ask(|waiter| HubMessage::Close(caller, waiter)).await.map_err(status::encode)?;
        Ok(Response::new(Done {}))
    }

    async fn leave(&self, request: Request<Party>) -> Answer<Done> {
        self.hub.actor.do_send(HubMessage::Leave(self.member(Some(request.into_inner()))?));
        Ok(Response::new(Done {}))
    }

    async fn abort(&self, request: Request<AbortRequest>) -> Answer<Done> {
        let request = request.into_inner();
        let caller = self.member(request.party)?;
        let fault = OwnFault { kind: status::kind_of(request.cause), reason: request.reason };
        let sealed_reason = request.sealed_reason;
        self.hub.actor.do_send(HubMessage::Abort { caller, fault, sealed_reason });
        Ok(Response::new(Done {}))
    }

    async fn reason(&self, request: Request<Party>) -> Answer<ReasonReply> {
        let caller = self.member(Some(request.into_inner()))?;
        let reason = self.ask(|waiter| HubMessage::SealedReason(caller, waiter)).await;
        Ok(Response::new(ReasonReply { sealed_reason: reason.map_err(status::encode)? }))
    }
}
