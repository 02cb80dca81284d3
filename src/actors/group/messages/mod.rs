//! The messages that programs send to a [`Group`](crate::actors::Group), with their handlers.

pub(in crate::actors) mod collectives;
pub(in crate::actors) mod membership;
mod named;
pub(in crate::actors) mod requests;
mod terms;
