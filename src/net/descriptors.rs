//! Raises the limit on open files, because a coordinator needs a descriptor for each rank.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The descriptors that we leave for the process's other files, and for handshakes.
const MARGIN: u64 = 32;

/// Raises the limit as far as is allowed, and returns the old limit.
pub(crate) fn allow_many_files() -> Rlimit {
    let limit = getrlimit(Resource::Nofile);
    // If this is refused, the old limit may still be enough.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    limit
}

/// Raises the soft limit if it is too low for a coordinator of `ranks`, and warns if the hard limit is
/// too low as well.
pub(crate) fn make_room_for(ranks: usize) {
    // While a group recovers, each rank has two connections. A rank on this host also has a monitor connection.
    let (to_join, to_recover) = (ranks as u64 + MARGIN, 2 * ranks as u64 + MARGIN);
    let below = |needed| getrlimit(Resource::Nofile).current.filter(|&it| it < needed);
    if below(to_recover + 2 * ranks as u64).is_some() {
        allow_many_files();
    }
    if let Some(current) = below(to_recover) {
        tracing::warn!(
            "this process may open {current} files, but the coordinator of {ranks} ranks needs \
             {to_join}, and {to_recover} for them to recover. Ranks on this host need up to twice \
             as many; raise the limit with `ulimit -n`"
        );
    }
}
