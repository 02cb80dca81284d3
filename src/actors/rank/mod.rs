//! A rank: one actor, with its [state], its connection to the coordinator and its [links].

mod actor;
mod event_bus;
mod links;
mod stall;
mod state;

pub(crate) use actor::{Command, DRAIN_TIMEOUT, RankActor};
pub(crate) use event_bus::EventBus;
pub(crate) use state::ABANDON_TIMEOUT;
