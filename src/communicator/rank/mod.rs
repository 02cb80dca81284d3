//! The back end of a rank in any group that is not federated. It starts the rank actor, and lends the
//! actor's data planes to the handles.

mod member;
mod params;
mod regroup;
mod session;
#[cfg(test)]
mod tests;

pub(crate) use params::{JoinParams, Placement};
