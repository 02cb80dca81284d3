//! Groups whose ranks are real processes, and the `allhands` command.

mod async_workers;
mod commands;
mod deaths;
mod elastic;
mod failing_output;
mod freezes;
mod hosting;
mod launcher;
mod launcher_output;
mod links;
mod networks;
mod observing;
mod proxy;
mod recovery;
mod recovery_examples;
mod resources;
mod sandboxes;
mod service;
mod soak;
mod stragglers;
mod strangers;
mod support;
mod watching;
