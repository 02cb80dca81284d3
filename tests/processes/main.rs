//! Groups whose ranks are real processes, and the `allhands` command.

mod commands;
mod deaths;
mod launcher;
mod resources;
mod support;
