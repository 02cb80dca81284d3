//! The messages that follow the fleet, and the message that leaves it.

use actix::{Handler, Message, MessageResult, Recipient};

use crate::actors::group::actor::Group;
use crate::actors::group::context::GroupContext;
use crate::actors::group::membership::Stage;
use crate::actors::group::reply::Reply;
use crate::actors::group::state::{GroupState, Member, Phase};
use crate::error::{Result, printable};
use crate::protocol::event::Event;

/// Has the group tell an actor what happens to the fleet, until that actor stops.
///
/// The actor first gets [`Event::Joined`] for each present member, this member included. It then gets
/// `Joined`, [`Left`](Event::Left) and [`Lost`](Event::Lost) for each change. It also gets
/// [`Failed`](Event::Failed) with the cause of each failure, [`Formed`](Event::Formed) for each new group,
/// and [`Ended`](Event::Ended) when this member has left.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Subscribe(pub Recipient<Event>);

impl Handler<Subscribe> for Group {
    type Result = ();

    fn handle(&mut self, Subscribe(subscriber): Subscribe, _: &mut GroupContext) {
        self.roster.subscribe(subscriber);
    }
}

/// Asks for this member's view of the fleet. The answer needs no other member, so it suits a health check.
#[derive(Message)]
#[rtype(result = "GroupState")]
pub struct GetState;

impl Handler<GetState> for Group {
    type Result = MessageResult<GetState>;

    fn handle(&mut self, _: GetState, _: &mut GroupContext) -> Self::Result {
        self.membership.report_traffic();
        let phase = match self.membership.stage {
            _ if self.is_leaving() => Phase::Leaving,
            Stage::Running | Stage::Draining | Stage::Regrouping => Phase::Serving,
            Stage::Recovering => Phase::Recovering,
            Stage::Rejoining => Phase::Rejoining,
        };
        let member = |(rank, id)| {
            let contact = &self.roster.contacts[&rank];
            Member {
                id,
                host: printable(&contact.host),
                process: contact.process,
                asked_for: contact.asked_for,
            }
        };
        MessageResult(GroupState {
            id: self.roster.own,
            phase,
            members: self.roster.serving().map(member).collect(),
            trouble: self.membership.trouble.as_ref().map(ToString::to_string),
            recoveries: self.membership.recoveries,
        })
    }
}

/// Leaves the fleet, and stops the actor. The process may exit once this has been answered.
///
/// The member first finishes the requests and collectives that are under way, its own and those of the
/// others. If it runs the coordinator, it hands that over. So leaving fails nothing on the other members.
///
/// A collective that some member has still not called after the
/// [liveness timeout](crate::Config::liveness_timeout) fails on this member, and goes on without it on the
/// others. If its future has been dropped, it goes on without this member at once.
///
/// # Errors
///
/// [`Timeout`](crate::ErrorKind::Timeout) if the member left with work unfinished. It does so after the
/// [recovery timeout](crate::Config::recovery_timeout), or after a second if its group has failed. For
/// requests whose answers nobody awaits, it gives its actors only the liveness timeout.
#[derive(Message)]
#[rtype(result = "Result<()>")]
pub struct Leave;

impl Handler<Leave> for Group {
    type Result = Reply<()>;

    fn handle(&mut self, _: Leave, _: &mut GroupContext) -> Reply<()> {
        let reply = Reply::new(None);
        self.begin_leaving().replies.push(reply.clone());
        reply
    }
}
