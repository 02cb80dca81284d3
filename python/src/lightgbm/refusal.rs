//! Fails the group when LightGBM makes an exchange that cannot be carried out.

use allhands::{Error, binding, blocking};

pub const UNKNOWN_EXCHANGE: &str = "this LightGBM makes an exchange that we do not know";

pub fn refuse(comm: &blocking::Communicator, reason: &str) -> Error {
    binding::refuse(binding::asynchronous(comm), reason.to_owned())
}
