//! Starts a [`Group`] actor, on a thread of its own or beside its caller.

use std::pin::pin;
use std::sync::Arc;

use actix::Addr;
use actix::dev::channel::channel;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{Either, LocalBoxFuture, select};

use super::actor::Group;
use super::membership::Membership;
use crate::communicator::join::{InMemoryGroup, locate};
use crate::communicator::rank::{JoinParams, Placement};
use crate::communicator::regrouping::join;
use crate::config::{Config, Stay};
use crate::error::{Error, ErrorKind, Result};
use crate::member_id::MemberId;

impl Group {
    /// Joins the fleet that `config` describes, or starts it together with other members. The actor runs on
    /// a thread of its own, so this works on any executor.
    ///
    /// A running fleet admits the member at once. A new fleet starts as soon as the whole
    /// [world size](Config::world_size) has arrived, or after 2 seconds if a majority has. Without a
    /// coordinator in `config`, the member is alone.
    ///
    /// # Errors
    ///
    /// As for [`Communicator::join`](crate::Communicator::join), and [`ErrorKind::Unsupported`] for a
    /// federated group.
    pub async fn join(config: Config) -> Result<Addr<Self>> {
        let (params, name) = find(config).await?;
        let ((mut joined, outcome), spawner) = (oneshot::channel(), params.env.spawner.clone());
        spawner.start("allhands-group", false, async move || {
            let started = match select(pin!(start(params)), joined.cancellation()).await {
                Either::Left((started, _)) => started,
                Either::Right(_) => return,
            };
            match started {
                Ok((address, running)) => {
                    let _ = joined.send(Ok(address));
                    running.await;
                }
                Err(error) => drop(joined.send(Err(error))),
            }
            drop(name);
        })?;
        outcome.await.map_err(Error::unanswered)?
    }

    /// As [`join`](Self::join), but the actor runs on the caller's thread, between its other tasks. That
    /// needs an actix system or a tokio `LocalSet`.
    ///
    /// A request between actors on that thread then needs no thread switch, and takes much less time. But a
    /// task that blocks the thread holds up this member's requests, and the fleet's collectives.
    pub async fn join_local(config: Config) -> Result<Addr<Self>> {
        let (params, name) = find(config).await?;
        let spawner = params.env.spawner.clone();
        let (address, running) = start(params).await?;
        spawner.spawn(running.map(|()| drop(name)).boxed_local());
        Ok(address)
    }
}

async fn find(config: Config) -> Result<(JoinParams, Option<Arc<InMemoryGroup>>)> {
    config.validate()?;
    if config.is_federated() {
        return Err(Error::new(ErrorKind::Unsupported, "a Group cannot join a federated group"));
    }
    // The actor drives its own calls.
    locate(config, Placement::CallersThread).await
}

/// Joins, and returns the actor's address and the future that runs the actor.
async fn start(mut params: JoinParams) -> Result<(Addr<Group>, LocalBoxFuture<'static, ()>)> {
    let member = MemberId::from_random(params.env.random_bytes());
    params.config.stay = Some(Stay { member, serial: 0, earlier_size: None });
    let comm = join(params.afresh()).await?;
    // A mailbox of capacity 0 never puts a message off, so messages keep the order in which they are sent.
    let (sender, mailbox) = channel(0);
    let group = Group::new(params.config.clone(), Membership::new(params, member), comm);
    Ok((Addr::new(sender), group.run(mailbox).boxed_local()))
}
