//! Decides when a member that has been told to leave may go.
//!
//! The member tells every other member that it is leaving. Each stops sending it requests, and says when it
//! has all its answers. Once the member's own requests and collectives have ended too, it drops its handle.
//! The others see that departure on their links, and regroup as planned.

use std::time::Duration;

use humantime::format_duration;

use super::membership::Stage;
use super::reply::Reply;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};

/// How long a leaving member waits for its next group. The others may need its vote to form that group.
const REGROUPING_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Departure {
    pub replies: Vec<Reply<()>>,
    began: Duration,
    /// How long to wait for work that may never end: collectives that another member has not called, and
    /// handlers whose answers nobody awaits.
    patience: Duration,
    limit: Duration,
}

/// What still holds a leaving member.
pub(super) struct Unfinished {
    /// Work for which some member's program is waiting.
    pub is_awaited: bool,
    /// The handling of requests for which no program is waiting.
    pub is_handling: bool,
}

impl Departure {
    pub fn new(config: &Config, now: Duration) -> Self {
        let (patience, limit) = (config.liveness_timeout, config.recovery_timeout);
        Self { replies: Vec::new(), began: now, patience, limit }
    }

    pub fn has_lost_patience(&self, now: Duration) -> bool {
        now >= self.began + self.patience
    }

    /// The answer to `Leave`, if the member should go now. It has been in `stage` since `since`.
    pub fn verdict(
        &self,
        unfinished: Unfinished,
        stage: Stage,
        since: Duration,
        now: Duration,
    ) -> Option<Result<()>> {
        let is_done =
            !unfinished.is_awaited && (!unfinished.is_handling || self.has_lost_patience(now));
        let has_waited = now >= self.began.max(since) + REGROUPING_PATIENCE;
        let cut_short = |why: String| {
            Some(Err(Error::new(ErrorKind::Timeout, format!("this member has left, but {why}"))))
        };
        match stage {
            _ if is_done && unfinished.is_handling => {
                cut_short("its actors had not handled all requests".to_owned())
            }
            Stage::Running | Stage::Draining | Stage::Rejoining if is_done => Some(Ok(())),
            _ if is_done => has_waited.then_some(Ok(())),
            Stage::Recovering if has_waited => {
                cut_short("its group had failed, and its work was not finished".to_owned())
            }
            _ if now >= self.began + self.limit => cut_short(format!(
                "its work was not finished after {}",
                format_duration(self.limit)
            )),
            _ => None,
        }
    }
}
