//! The file in which a party records everything that it learns from the other parties.

use std::fs::{File, OpenOptions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde_json::json;

use crate::call::OwnFault;
use crate::error::{Error, ErrorKind, Result, printable};

const FORMAT: u32 = 1;

/// Where the bytes of a transcript's line came from.
#[derive(Clone, Copy)]
pub(super) enum Source {
    /// The output of a call.
    Result,
    /// A message from this rank, after it was decrypted.
    Rank(usize),
    /// A reply of the server, in the clear.
    Server,
}

/// Does nothing unless the party has asked for a transcript.
pub(super) struct Transcript(Option<BufWriter<File>>);

impl Transcript {
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let open = |path| {
            OpenOptions::new().append(true).create(true).mode(0o600).open(path).map_err(|error| {
                let text = format!("federated_transcript_path {path:?} cannot be written: {error}");
                Error::new(ErrorKind::Config, printable(&text))
            })
        };
        Ok(Self(path.map(open).transpose()?.map(BufWriter::new)))
    }

    /// Adds a line for the bytes that `read` gives, unless there are none. A party that cannot record them must stop, since
    /// an incomplete transcript would mislead its reader.
    pub fn record<B: AsRef<[u8]>>(
        &mut self,
        call: &str,
        source: Source,
        read: impl FnOnce() -> B,
    ) -> Result<(), OwnFault> {
        let Some(file) = &mut self.0 else { return Ok(()) };
        let (kind, from) = match source {
            Source::Result => ("result", None),
            Source::Rank(rank) => ("message", Some(rank)),
            Source::Server => ("message", None),
        };
        let hex = hex::encode(read());
        if hex.is_empty() {
            return Ok(());
        }
        let line = json!({"format": FORMAT, "call": call, "kind": kind, "from": from, "hex": hex});
        let written: io::Result<()> = writeln!(file, "{line}").and_then(|()| file.flush());
        written
            .map_err(|error| OwnFault::aborted(format!("it cannot write its transcript: {error}")))
    }
}
