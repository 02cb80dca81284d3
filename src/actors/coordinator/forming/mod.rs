//! The ranks that wait for a group to form.

pub(super) mod absentees;
pub(super) mod attendance;
mod fleet;
pub(super) mod initial;
pub(super) mod recovery;
