//! What to launch.

use std::ffi::OsString;
use std::path::PathBuf;

use super::output::Prefix;

pub struct Launch {
    pub world_size: usize,
    pub command: Vec<OsString>,
    pub prefix: Prefix,
    pub listen: Option<String>,
    /// Whether each rank is bound to a share of the cores.
    pub binds: bool,
    /// If this is `None`, the first failure ends the group.
    pub elasticity: Option<Elasticity>,
    /// The file for the job's timeline, in place of the file in our environment.
    pub trace: Option<PathBuf>,
}

#[derive(Clone, Copy)]
pub struct Elasticity {
    pub min_ranks: usize,
    /// The most restarts, for all the ranks together.
    pub restarts: usize,
}
