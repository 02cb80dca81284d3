//! Fleets of `Group` actors, in virtual time.

mod changes;
mod drawn;
mod requests;
mod support;
