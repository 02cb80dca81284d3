//! The events of a group that a program can subscribe to, such as its forming or its failure.

use super::status::{RankStatus, Status};
use crate::error::{Error, Result};
use crate::member_id::MemberId;

/// Something that has happened to a group, as a [`Coordinator`](crate::Coordinator::events), a
/// [handle](crate::Communicator::events) or a [`Group`](crate::actors::Subscribe) sees it.
#[derive(Clone, Debug, actix::Message)]
#[rtype(result = "()")]
#[non_exhaustive]
pub enum Event {
    /// A group has formed, afresh or from an earlier one, with these members.
    Formed(Status),
    /// The group has failed, or failed to form. Its ranks may yet recover.
    Failed(Error),
    /// A member was given up for its silence, so its process may be frozen and never end. Only
    /// a coordinator tells of this.
    Silent(RankStatus),
    /// This member and others wait for each other in the circle described. Only another thread or task of
    /// one of them can end that.
    Deadlock(String),
    /// This many ranks now wait for admission.
    Newcomers(usize),
    /// Every rank has gone and no group has taken over, or this member has closed.
    Ended(Result<()>),
    /// This member is now in the fleet. Only a `Group` tells of this.
    Joined(MemberId),
    /// This member is leaving the fleet as planned, and takes no more requests. Only a `Group` tells of this.
    Left(MemberId),
    /// This member is no longer in the fleet, and did not say that it would leave. It may join again. Only a
    /// `Group` tells of this.
    Lost(MemberId),
}
