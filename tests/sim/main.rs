//! The simulator, as a library and as a command.

mod command;
mod deadlocks;
mod explore;
mod faults;
mod files;
mod fleet;
mod handover;
mod large_groups;
mod outages;
mod programs;
mod service;
mod stragglers;
mod sub_groups;
mod takeover;
mod timeline;
mod timing;
mod traces;
mod training;
mod waits;
