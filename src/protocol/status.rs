//! The status of a group, as its coordinator reports it to `allhands status` and to programs.

use serde::{Deserialize, Serialize};

use crate::member_id::MemberId;

/// A group as its coordinator sees it, up to a quarter of a second ago.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The members in rank order, and then the ranks that wait to become members.
    pub ranks: Vec<RankStatus>,
    /// The group's error, if it has failed.
    pub failure: Option<String>,
    /// What holds the group up, if a call has waited for a second: a late rank, or a circle of waits.
    pub cause: Option<String>,
    /// The rank that the others have waited for most, if it has clearly and steadily kept them waiting.
    pub straggler: Option<usize>,
    /// How far back the [`straggler`](Self::straggler) and each rank's
    /// [`waiting_share`](RankStatus::waiting_share) look. It is `None` in a group's first second, and after
    /// a failure.
    pub recent_seconds: Option<f64>,
}

impl Status {
    /// The status of ranks of which nothing else is known.
    pub(crate) fn of(ranks: Vec<RankStatus>) -> Self {
        Self { ranks, failure: None, cause: None, straggler: None, recent_seconds: None }
    }
}

/// One rank of a [`Status`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankStatus {
    /// Its rank, once it is a member.
    pub rank: Option<usize>,
    /// The rank in its settings, by which its launcher knows it.
    pub asked_for: Option<usize>,
    /// Its id, if it is a [`Group`](crate::actors::Group) actor.
    pub member: Option<MemberId>,
    /// Its host's name.
    pub host: String,
    /// Its process id.
    pub process: u32,
    /// What it is doing.
    pub state: RankState,
    /// The collectives that it has finished, not counting those in sub-groups.
    pub finished: u64,
    /// The call that it is in, with its source line.
    pub call: Option<String>,
    /// How long that call has made no progress.
    pub waited_seconds: Option<f64>,
    /// While it computes: its last call, with its source line.
    pub last_call: Option<String>,
    /// How long ago that call ended.
    pub idle_seconds: Option<f64>,
    /// The share of the [recent time](Status::recent_seconds) for which its calls have
    /// [waited](crate::Stats::waited), from 0 to 1. Its sub-groups count too.
    pub waiting_share: Option<f64>,
}

/// What a rank is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum RankState {
    /// It waits for the rest of its group to arrive.
    Joining,
    /// It waits for a running group to admit it.
    Newcomer,
    /// It is alive, and in no call.
    Computing,
    /// It is in a call.
    #[strum(to_string = "in call")]
    InCall,
    /// It has called `close`, and waits for the other ranks to leave.
    Closing,
    /// Its group has failed, and it has neither left nor begun to recover.
    Failed,
    /// It waits for the other survivors.
    Recovering,
    /// It has left.
    Left,
    /// It died or fell silent.
    Lost,
}
