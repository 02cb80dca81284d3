//! The ranks that wait for a group to form.

pub(super) mod initial;
pub(super) mod recovery;
