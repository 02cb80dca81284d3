//! The back end of a rank in an ordinary group: it starts the rank's actor, and lends the actor's
//! data planes to the handles.

mod member;
mod params;
mod regroup;
mod session;
#[cfg(test)]
mod tests;

pub(crate) use member::link;
pub(crate) use params::{JoinParams, Placement};
