//! The stored forms of a sketch and of its quantiles.
//!
//! Each form is a label, then the format's version and a CRC-32 of the rest as little-endian `u32`s, and
//! then the contents as MessagePack.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::column::{Column, Pending};
use super::digest::{Content, Digest};
use super::statistics::Statistics;
use super::summary::Summary;
use super::{BIN_RANGE, Quantiles, Sketch};
use crate::error::printable;
use crate::{Error, ErrorKind, Result};

/// This version must rise with any change to the serde form of a column, a digest or a summary.
/// Format 3 added the columns' census and statistics.
const FORMAT: u32 = 3;

impl Sketch {
    /// The stored form, which has a version. A sketch that is read from these bytes behaves like this sketch.
    pub fn to_bytes(&self) -> Vec<u8> {
        let Self { columns, names, bins, threads, rows, fault } = self;
        encode("sketch", (columns, names, bins, threads, rows, fault))
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the bytes are not a sketch, are damaged, or have a later format.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        decode("sketch", bytes, |format, body| {
            let (columns, names, bins, threads, rows, fault) = if format == 1 {
                let (columns, bins, threads, rows, fault): (Vec<FirstColumn>, _, _, _, _) =
                    parse(body)?;
                let columns = columns.into_iter().map(FirstColumn::migrate);
                (columns.collect::<Option<_>>()?, None, bins, threads, rows, fault)
            } else {
                parse(body)?
            };
            let sketch = Self { columns, names, bins, threads, rows, fault };
            // A sketch with a fault is not checked. It may hold the invalid input that caused the fault,
            // and its columns are never used again.
            let is_valid = sketch.fault.is_some()
                || fits(bins, sketch.names.as_deref(), sketch.columns.len())
                    && sketch.columns.iter().all(Column::is_valid);
            is_valid.then(|| Self { fault: sketch.fault.as_deref().map(printable), ..sketch })
        })
    }
}

impl Quantiles {
    /// The stored form, which has a version.
    pub fn to_bytes(&self) -> Vec<u8> {
        let Self { digests, names, bins, fills_bins, statistics } = self;
        encode("quantiles", (digests, names, bins, fills_bins, statistics))
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the bytes are not quantiles, are damaged, or have a later format.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        decode("quantiles", bytes, |format, body| {
            let (digests, names, bins, fills_bins, statistics): StoredQuantiles = match format {
                1 => {
                    let (digests, bins): (Vec<FirstDigest>, _) = parse(body)?;
                    let digests = digests.into_iter().map(FirstDigest::migrate);
                    (digests.collect::<Option<_>>()?, None, bins, false, Vec::new())
                }
                2 => {
                    let (digests, names, bins, fills_bins) = parse(body)?;
                    (digests, names, bins, fills_bins, Vec::new())
                }
                _ => parse(body)?,
            };
            let is_valid = fits(bins, names.as_deref(), digests.len())
                && digests.iter().all(Digest::is_valid)
                && [0, digests.len()].contains(&statistics.len())
                && statistics.iter().flatten().all(|it| it.moments.is_valid());
            is_valid.then_some(Self { digests, statistics, names, bins, fills_bins })
        })
    }
}

type StoredQuantiles = (Vec<Digest>, Option<Vec<String>>, usize, bool, Vec<Option<Statistics>>);

/// A column in format 1: its digest, its pending values of weight 1, and its other pending values.
#[derive(Deserialize)]
struct FirstColumn(FirstDigest, Vec<f32>, Vec<(f32, f64)>);

impl FirstColumn {
    fn migrate(self) -> Option<Column> {
        let Self(digest, plain, weighted) = self;
        Some(Column::from_parts(digest.migrate()?, Pending { plain, weighted }))
    }
}

/// A digest in format 1, where a summary's entry is an `f32` value and three `f64` weights.
#[derive(Deserialize)]
enum FirstDigest {
    Numeric(ByteBuf),
    Categorical { largest_code: u32 },
}

impl FirstDigest {
    fn migrate(self) -> Option<Digest> {
        match self {
            Self::Numeric(bytes) => {
                let (entries, []) = bytes.as_chunks::<28>() else { return None };
                let summary = Summary::from_rows(entries.iter().map(|entry| {
                    let value: f32 = bytemuck::pod_read_unaligned(&entry[..4]);
                    let [weight, least, most] = bytemuck::pod_read_unaligned(&entry[4..]);
                    [value.into(), weight, least, most]
                }));
                Some(Digest::Numbers { content: Content::Numbers, summary, is_wide: false })
            }
            Self::Categorical { largest_code } => {
                Some(Digest::Codes { count: largest_code.saturating_add(1) })
            }
        }
    }
}

fn fits(bins: usize, names: Option<&[String]>, columns: usize) -> bool {
    BIN_RANGE.contains(&bins) && names.is_none_or(|names| names.len() == columns)
}

fn parse<Fields: DeserializeOwned>(body: &[u8]) -> Option<Fields> {
    rmp_serde::from_slice(body).ok()
}

fn label(what: &str) -> Vec<u8> {
    format!("allhands {what}\n").into_bytes()
}

fn encode(what: &str, fields: impl Serialize) -> Vec<u8> {
    let body = rmp_serde::to_vec(&fields).expect("numbers and lists of them can be encoded");
    let [format, checksum] = [FORMAT, crc32fast::hash(&body)].map(u32::to_le_bytes);
    [&label(what)[..], &format, &checksum, &body].concat()
}

/// Checks the label, the version and the checksum, and then calls `build` with the version and the
/// MessagePack. `build` returns `None` for contents that no release could have written.
fn decode<T>(what: &str, bytes: &[u8], build: impl FnOnce(u32, &[u8]) -> Option<T>) -> Result<T> {
    let refuse =
        |why: &str| Error::new(ErrorKind::InvalidInput, format!("cannot read the {what}: {why}"));
    let damaged = || refuse("the bytes are damaged or cut short");
    let rest = bytes.strip_prefix(&label(what)[..]);
    let rest = rest.ok_or_else(|| refuse("the bytes are of something else"))?;
    let (format, rest) = rest.split_first_chunk().ok_or_else(damaged)?;
    let format = u32::from_le_bytes(*format);
    if !(1..=FORMAT).contains(&format) {
        let why = format!("the format is {format}, but this release reads 1 to {FORMAT}");
        return Err(refuse(&why));
    }
    let (checksum, body) = rest.split_first_chunk().ok_or_else(damaged)?;
    if u32::from_le_bytes(*checksum) != crc32fast::hash(body) {
        return Err(damaged());
    }
    build(format, body).ok_or_else(damaged)
}
