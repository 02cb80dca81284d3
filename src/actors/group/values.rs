//! Checks names, and runs the program's own code for one request: its serde code and its merge functions.
//! A fault in that code fails only the request.

use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, ErrorKind, Result, panic_text, printable};
use crate::protocol::fleet::{Body, MAX_BODY_BYTES, MAX_NAME_BYTES};
use crate::protocol::value;

pub(super) fn invalid(reason: String) -> Error {
    Error::new(ErrorKind::InvalidInput, printable(&reason))
}

pub(super) fn check_name(name: &str) -> Result<()> {
    match name.len() {
        ..=MAX_NAME_BYTES => Ok(()),
        len => Err(invalid(format!("a name has {len} bytes, and the limit is {MAX_NAME_BYTES}"))),
    }
}

/// Turns a panic in `work` into an error. `what` names the work.
pub(super) fn guarded<T>(what: &str, work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let text = format!("{what} panicked: {}", panic_text(&*panic));
        Error::new(ErrorKind::Aborted, printable(&text))
    })
}

pub(super) fn encode<V: Serialize + DeserializeOwned>(value: &V) -> Result<Vec<u8>> {
    guarded("serialising a value", || value::encode(value))?.map_err(invalid)
}

/// Encodes a message or an answer.
pub(super) fn encode_body<V: Serialize + DeserializeOwned>(value: &V) -> Result<Body> {
    let bytes = encode(value)?;
    match bytes.len() {
        ..=MAX_BODY_BYTES => Ok(bytes.into()),
        len => Err(invalid(format!("it takes {len} bytes, and the limit is {MAX_BODY_BYTES}"))),
    }
}

pub(super) fn decode<V: DeserializeOwned>(bytes: &[u8]) -> Result<V> {
    guarded("deserialising a value", || value::decode(bytes))?.map_err(invalid)
}

/// Merges the members' values from left to right.
pub(super) fn merge_all<V>(values: Vec<V>, merge: impl FnMut(V, V) -> V) -> Result<V> {
    let merged = guarded("the merge function", || values.into_iter().reduce(merge))?;
    Ok(merged.expect("a member always counts itself"))
}
