//! Decides whether the members that wait at a coordinator may start a fleet afresh.
//!
//! No coordinator remembers a fleet that it is not serving, so the fleet may be running elsewhere, behind a
//! partition. A member that was in a fleet before, and has lost touch with it, is a sign of exactly that. So
//! only newly started members count towards a start with fewer than all.

use std::time::Duration;

use crate::error::{Error, ErrorKind};
use crate::protocol::control::Application;

/// How long a fleet waits for the rest before it starts with fewer than all. A fleet that is running
/// elsewhere announces itself to this coordinator several times in that period.
pub(super) const PARTIAL_START_DELAY: Duration = Duration::from_secs(2);

pub(super) struct Quorum {
    present: usize,
    /// How many of those present have never been in a group.
    fresh: usize,
    /// The world size, or a majority of the fleet if that has grown far beyond its world size.
    whole: usize,
    min_ranks: Option<usize>,
}

impl Quorum {
    pub fn of<'a>(
        founders: impl Iterator<Item = &'a Application>,
        world_size: usize,
        min_ranks: Option<usize>,
    ) -> Self {
        let mut quorum = Self { present: 0, fresh: 0, whole: world_size, min_ranks };
        for founder in founders {
            let earlier_size = founder.contact.stay.and_then(|stay| stay.earlier_size);
            quorum.present += 1;
            quorum.fresh += usize::from(earlier_size.is_none());
            let needed = earlier_size.map(majority).max(founder.world_size);
            quorum.whole = quorum.whole.max(needed.unwrap_or(0));
            quorum.min_ranks = quorum.min_ranks.max(founder.min_ranks);
        }
        quorum
    }

    pub fn is_whole(&self) -> bool {
        self.present >= self.whole.max(self.min_ranks.unwrap_or(0))
    }

    pub fn is_enough(&self) -> bool {
        self.fresh >= self.fewest_fresh()
    }

    fn fewest_fresh(&self) -> usize {
        self.min_ranks.unwrap_or(majority(self.whole))
    }

    pub fn error(&self) -> Error {
        let (Self { present, fresh, whole, .. }, fewest) = (self, self.fewest_fresh());
        let text = format!(
            "the fleet starts with {whole} members or with {fewest} newly started members, but \
             only {present} arrived within the join timeout, and {fresh} of those are newly started"
        );
        Error::new(ErrorKind::Join, text)
    }
}

fn majority(size: usize) -> usize {
    size / 2 + 1
}
