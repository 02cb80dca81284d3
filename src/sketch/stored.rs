//! The stored forms of a sketch and of its quantiles.
//!
//! Each is a label, the format and a CRC-32 of the rest as little-endian `u32`s, and MessagePack.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::column::{Column, Digest};
use super::{BIN_RANGE, Quantiles, Sketch};
use crate::error::printable;
use crate::{Error, ErrorKind, Result};

/// It must rise with any change to the serde form of a column, a digest or a summary.
const FORMAT: u32 = 1;

impl Sketch {
    /// The stored form, which has a version. A sketch read from it goes on as this one would.
    pub fn to_bytes(&self) -> Vec<u8> {
        let Self { columns, bins, threads, rows, fault } = self;
        encode("sketch", (columns, bins, threads, rows, fault))
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the bytes are no sketch, are damaged, or have a later format.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        decode("sketch", bytes, |(columns, bins, threads, rows, fault)| {
            let sketch = Self { columns, bins, threads, rows, fault };
            // One with a fault may hold the very thing that was wrong, and is never used again.
            let is_valid = sketch.fault.is_some()
                || BIN_RANGE.contains(&bins) && sketch.columns.iter().all(Column::is_valid);
            is_valid.then(|| Self { fault: sketch.fault.as_deref().map(printable), ..sketch })
        })
    }
}

impl Quantiles {
    /// The stored form, which has a version.
    pub fn to_bytes(&self) -> Vec<u8> {
        encode("quantiles", (&self.digests, self.bins))
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the bytes are no quantiles, are damaged, or have a later format.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        decode("quantiles", bytes, |(digests, bins): (Vec<Digest>, usize)| {
            let is_valid = BIN_RANGE.contains(&bins) && digests.iter().all(Digest::is_valid);
            is_valid.then_some(Self { digests, bins })
        })
    }
}

fn label(what: &str) -> Vec<u8> {
    format!("allhands {what}\n").into_bytes()
}

fn encode(what: &str, fields: impl Serialize) -> Vec<u8> {
    let body = rmp_serde::to_vec(&fields).expect("numbers and lists of them can be encoded");
    let [format, checksum] = [FORMAT, crc32fast::hash(&body)].map(u32::to_le_bytes);
    [&label(what)[..], &format, &checksum, &body].concat()
}

/// `build` returns `None` for fields that no release has written.
fn decode<Fields: DeserializeOwned, T>(
    what: &str,
    bytes: &[u8],
    build: impl FnOnce(Fields) -> Option<T>,
) -> Result<T> {
    let refuse =
        |why: &str| Error::new(ErrorKind::InvalidInput, format!("cannot read the {what}: {why}"));
    let damaged = || refuse("the bytes are damaged or cut short");
    let rest = bytes.strip_prefix(&label(what)[..]);
    let rest = rest.ok_or_else(|| refuse("the bytes are of something else"))?;
    let (format, rest) = rest.split_first_chunk().ok_or_else(damaged)?;
    let format = u32::from_le_bytes(*format);
    if format != FORMAT {
        return Err(refuse(&format!("the format is {format}, but this release reads {FORMAT}")));
    }
    let (checksum, body) = rest.split_first_chunk().ok_or_else(damaged)?;
    if u32::from_le_bytes(*checksum) != crc32fast::hash(body) {
        return Err(damaged());
    }
    rmp_serde::from_slice(body).ok().and_then(build).ok_or_else(damaged)
}
