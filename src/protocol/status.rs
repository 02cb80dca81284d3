//! What a coordinator tells those who ask about its group.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::control::{Application, Contact};
use crate::error::printable;

/// A group as its coordinator sees it, up to a quarter of a second ago.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The members in rank order, and then the ranks that wait to become members.
    pub ranks: Vec<RankStatus>,
    /// The group's error, if it has failed.
    pub failure: Option<String>,
}

/// One rank of a [`Status`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankStatus {
    /// Its rank, once it is a member.
    pub rank: Option<usize>,
    /// The rank in its settings, by which its launcher knows it.
    pub asked_for: Option<usize>,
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
}

/// What a rank is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RankState {
    /// It waits for the rest of its group to arrive.
    Joining,
    /// It waits for a running group to admit it.
    Newcomer,
    /// It is alive, and in no call.
    Computing,
    /// It is in a call.
    InCall,
    /// It has left its calls behind, and waits for the others to.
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

impl fmt::Display for RankState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InCall => f.pad("in call"),
            state => f.pad(&format!("{state:?}").to_lowercase()),
        }
    }
}

impl Status {
    /// For one that came over the network.
    pub(crate) fn made_printable(mut self) -> Self {
        let of_ranks = self.ranks.iter_mut().flat_map(|r| r.call.iter_mut().chain([&mut r.host]));
        of_ranks.chain(&mut self.failure).for_each(|text| *text = printable(text));
        self
    }
}

impl RankStatus {
    pub(crate) fn new(application: &Application, state: RankState) -> Self {
        Self { asked_for: application.rank, ..Self::at(&application.contact, state) }
    }

    pub(crate) fn at(contact: &Contact, state: RankState) -> Self {
        Self {
            rank: None,
            asked_for: None,
            host: printable(&contact.host),
            process: contact.process,
            state,
            finished: 0,
            call: None,
            waited_seconds: None,
        }
    }
}
