//! Connections that have proved themselves: framing, authentication, accepting and dialling.

pub(crate) mod acceptor;
mod cores;
pub(crate) mod credentials;
pub(crate) mod dialer;
mod environment;
pub(crate) mod framing;
pub(crate) mod join;
pub(crate) mod listening;
pub(crate) mod redial;
mod status_client;

pub(crate) use environment::Environment;
