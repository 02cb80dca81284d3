//! The [`Group`](actor::Group) actor. It holds an async handle, and replaces that handle at each regrouping.
//!
//! Members talk through the handle's point-to-point messages. Each pair of members has a [`channel`], which
//! repeats lost mail in the next group. Named collectives are put in order by the [`sequencer`], and then
//! run as ordinary calls on the handle.

pub(super) mod actor;
mod alarm;
mod calls;
mod channel;
mod context;
mod departure;
mod joining;
mod links;
mod membership;
pub(super) mod messages;
mod meters;
mod peer;
mod recipients;
mod reply;
mod requests;
mod roster;
mod sequencer;
pub(super) mod state;
mod values;
