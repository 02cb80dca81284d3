//! The simulator, as a library and as a command.

mod command;
mod faults;
mod files;
mod timing;
