//! What a rank tells the coordinator of its data planes.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use crate::engine::data_plane::DataPlane;
use crate::protocol::control::{GroupId, Inspection, LastCall, Report};
use crate::protocol::runs::Runs;

/// A separate group that serves as a sub-group of ours, as PyTorch's sub-groups do. It has its own
/// coordinator. Our coordinator only watches it, so that it can show all that a rank waits for.
pub(crate) struct Linked {
    pub plane: Weak<DataPlane>,
    /// Its members in our numbering.
    pub ranks: Runs,
}

/// One group, and how to put its ranks into our numbering.
pub(super) struct View<'a> {
    id: GroupId,
    plane: Arc<DataPlane>,
    ranks: Option<&'a Runs>,
}

pub(super) fn views<'a>(
    planes: &'a BTreeMap<GroupId, Arc<DataPlane>>,
    linked: &'a BTreeMap<GroupId, Linked>,
) -> Vec<View<'a>> {
    let own = planes.iter().map(|(&id, plane)| View { id, plane: plane.clone(), ranks: None });
    let linked = linked.iter().filter_map(|(&id, Linked { plane, ranks })| {
        Some(View { id, plane: plane.upgrade()?, ranks: Some(ranks) })
    });
    own.chain(linked).collect()
}

impl View<'_> {
    /// Translates a rank into our numbering. A value that is not a rank, such as "any", stays as it is.
    fn renumber(&self, rank: usize) -> usize {
        self.ranks.and_then(|ranks| ranks.get(rank)).unwrap_or(rank)
    }

    fn report(&self) -> Report {
        Report { group: self.id, ..self.plane.report() }.renumbered(|rank| self.renumber(rank))
    }
}

/// Also tells the linked groups of this rank's activity, so that their own coordinators do not take a
/// rank that works in another group for stuck.
pub(super) fn report_all(views: &[View<'_>]) -> Vec<Report> {
    let activity = views.iter().map(|view| view.plane.activity()).fold(0, u64::wrapping_add);
    for view in views.iter().filter(|view| view.ranks.is_some()) {
        view.plane.outside_activity.store(activity, Relaxed);
    }
    views.iter().map(View::report).collect()
}

/// `latest` is the generation of the plane that was called last.
pub(super) fn last_call(views: &[View<'_>], latest: u64) -> Option<LastCall> {
    let view = views.iter().find(|view| view.plane.generation == latest)?;
    view.plane.last_call(|rank| view.renumber(rank))
}

pub(super) fn inspect(views: &[View<'_>], is_alone: bool) -> Inspection {
    let mut inspection = Inspection { is_alone, ..Inspection::default() };
    for view in views {
        let Some((calls, exchanges)) = view.plane.inspect() else {
            inspection.is_alone = false;
            continue;
        };
        inspection.calls += calls;
        let exchanges = exchanges.into_iter().map(|(peer, it)| (view.renumber(peer), it));
        inspection.exchanges.insert(view.id, exchanges.collect());
    }
    inspection
}
