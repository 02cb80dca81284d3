//! What a [`Group`](crate::actors::Group) reports of itself.

use serde::Serialize;

use crate::member_id::MemberId;

/// A member's view of its fleet, from [`GetState`](crate::actors::GetState). It can be serialised as the
/// body of a health check.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GroupState {
    /// This member's id.
    pub id: MemberId,
    /// What this member is doing.
    pub phase: Phase,
    /// The members that take requests, this member included, in the order of their ranks.
    pub members: Vec<Member>,
    /// Why this member is recovering or rejoining, if it is.
    pub trouble: Option<String>,
    /// How many failures this member has come through.
    pub recoveries: u64,
}

/// One member of a [`GroupState`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Member {
    /// Its id.
    pub id: MemberId,
    /// Its host's name.
    pub host: String,
    /// Its process id.
    pub process: u32,
    /// The rank in its settings, if it has one.
    pub asked_for: Option<usize>,
}

/// What a member is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Phase {
    /// It is in a working group. That includes the moments in which another member joins or leaves.
    Serving,
    /// Its group has failed, and the survivors are forming the next group. Collectives wait meanwhile,
    /// but requests between members that can reach each other go on.
    Recovering,
    /// It was dropped from its fleet or is cut off, and is trying to join again. Its requests and
    /// collectives fail meanwhile.
    Rejoining,
    /// It has been told to [`Leave`](crate::actors::Leave), and is finishing what is under way.
    Leaving,
}
