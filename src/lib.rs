//! Collective communication for threads and processes.

mod call;
mod config;
mod error;
mod protocol;
mod reduce;

pub use config::{Algorithm, Config, Transport};
pub use error::{Error, ErrorKind, Result};
pub use reduce::{Element, Op};
