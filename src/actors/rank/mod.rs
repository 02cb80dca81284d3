//! A rank: one actor, with its [state], its connection to the coordinator and its [links].

mod actor;
mod deputy;
mod event_bus;
mod links;
mod stall;
mod state;
mod tracer;

pub(crate) use actor::{DRAIN_TIMEOUT, Observers, RankActor, RankCommand, Survey};
pub(crate) use deputy::{Hosted, Standby};
pub(crate) use event_bus::EventBus;
pub(crate) use state::ABANDON_TIMEOUT;
