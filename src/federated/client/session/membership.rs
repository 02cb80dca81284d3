//! The requests by which a party finds its group and leaves it. They carry no payload.

use bytes::Bytes;
use tokio::time::timeout;
use tonic::{Response, Status};

use super::{Server, Session};
use crate::error::{Error, ErrorKind, Result, printable};
use crate::federated::client::line::Channel;
use crate::federated::client::placement;
use crate::net::redial::DialError;
use crate::protocol::grpc::membership::membership_client::MembershipClient;
use crate::protocol::grpc::membership::{AbortRequest, Placement, Standing};
use crate::protocol::grpc::status;

impl Session {
    /// Learns this party's group and its rank there. A party that joins dials only once, and if the
    /// server is not up yet, it takes itself for a founder of the next job.
    pub async fn find_place(&mut self) -> Result<()> {
        if self.predecessor.is_some() {
            self.connect().await?;
        } else if let Err(DialError::Final(error)) = self.try_connect().await {
            return Err(error);
        }
        let group = match self.is_unplaced {
            true => self.await_place().await?,
            false => Placement::default(),
        };
        self.standing = Standing::Founder;
        if !group.parties.is_empty() || self.predecessor.is_some() {
            self.rank = placement::rank_in(&group, &self.config, self.predecessor.take().as_ref())?;
            (self.size, self.group, self.standing) = (group.parties.len(), group, Standing::Member);
        }
        Ok(())
    }

    async fn await_place(&mut self) -> Result<Placement> {
        let (party, limit, is_newcomer) =
            (self.party, self.config.join_timeout, self.predecessor.is_none());
        let placed = self.tell("Place", async |mut hub| hub.place(party).await);
        // The hub keeps the time for a party that recovers.
        if !is_newcomer {
            return placed.await;
        }
        tracing::info!("a job is running, so this party waits to be admitted");
        timeout(limit, placed).await.unwrap_or_else(|_| {
            let limit = humantime::format_duration(limit);
            let text =
                format!("the job that is running did not admit this party or end within {limit}");
            Err(Error::new(ErrorKind::Join, text))
        })
    }

    /// Makes a request that only an allhands hub understands. With XGBoost's server there is
    /// nothing to do, and the answer is empty.
    async fn tell<T: Default>(
        &mut self,
        method: &str,
        send: impl AsyncFn(MembershipClient<Channel>) -> Result<Response<T>, Status>,
    ) -> Result<T> {
        if self.server == Some(Server::Stock) || self.connect().await? == Server::Stock {
            return Ok(T::default());
        }
        let answer = self.request(method, async |channel| send(channel.membership()).await).await;
        answer.map(Response::into_inner)
    }

    pub async fn newcomers(&mut self) -> Result<u64> {
        let party = self.party;
        Ok(self.tell("Newcomers", async |mut hub| hub.newcomers(party).await).await?.count)
    }

    pub async fn sealed_reason(&mut self) -> Result<Bytes> {
        let party = self.party;
        Ok(self.tell("Reason", async |mut hub| hub.reason(party).await).await?.sealed_reason)
    }

    pub async fn close(&mut self) -> Result<()> {
        let party = self.party;
        self.tell("Close", async |mut hub| hub.close(party).await).await.map(drop)
    }

    pub async fn leave(mut self) -> Result<()> {
        let party = self.party;
        self.is_parting = true;
        self.tell("Leave", async |mut hub| hub.leave(party).await).await.map(drop)
    }

    /// Fails the job. The hub can read `reason`.
    pub async fn abort(
        mut self,
        kind: ErrorKind,
        reason: &str,
        sealed_reason: Bytes,
    ) -> Result<()> {
        self.is_parting = true;
        let (party, cause) = (Some(self.party), status::cause_of(kind).into());
        let request = &AbortRequest { party, cause, reason: printable(reason), sealed_reason };
        self.tell("Abort", async |mut hub| hub.abort(request.clone()).await).await.map(drop)
    }
}
