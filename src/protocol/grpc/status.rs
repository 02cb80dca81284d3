//! Converts an [`Error`] to a gRPC status, and back. Any client can read the code and the text. Our own
//! clients also get the error's kind and the ranks at fault.

use prost::Message;
use tonic::metadata::MetadataValue;
use tonic::{Code, Status};

use super::membership::{Blame, Cause};
use super::{from_wire, to_wire};
use crate::error::{Error, ErrorKind, printable};

const BLAME_KEY: &str = "allhands-blame-bin";

// gRPC's C++ client drops a status of over 8 KiB, and escaping can triple the text.
const MAX_TEXT_BYTES: usize = 2000;
const MAX_BLAMED_RANKS: usize = 256;

const CAUSES: [(Cause, ErrorKind); 9] = [
    (Cause::Aborted, ErrorKind::Aborted),
    (Cause::InvalidInput, ErrorKind::InvalidInput),
    (Cause::Join, ErrorKind::Join),
    (Cause::RankLost, ErrorKind::RankLost),
    (Cause::RankLeft, ErrorKind::RankLeft),
    (Cause::HubLost, ErrorKind::CoordinatorLost),
    (Cause::Mismatch, ErrorKind::Mismatch),
    (Cause::Timeout, ErrorKind::Timeout),
    (Cause::Unsupported, ErrorKind::Unsupported),
];

pub(crate) fn cause_of(kind: ErrorKind) -> Cause {
    to_wire(&CAUSES, kind).unwrap_or(Cause::Aborted)
}

pub(crate) fn kind_of(cause: i32) -> ErrorKind {
    from_wire(&CAUSES, cause).unwrap_or(ErrorKind::Aborted)
}

/// The status for `error`, with the code that fits its kind.
pub(crate) fn encode(error: Error) -> Status {
    let code = match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::Mismatch => Code::InvalidArgument,
        ErrorKind::Join => Code::FailedPrecondition,
        ErrorKind::CoordinatorLost => Code::Unavailable,
        ErrorKind::Timeout => Code::DeadlineExceeded,
        ErrorKind::Unsupported => Code::Unimplemented,
        _ => Code::Aborted,
    };
    encode_as(code, &error)
}

pub(crate) fn encode_as(code: Code, error: &Error) -> Status {
    let mut text = error.to_string();
    if text.len() > MAX_TEXT_BYTES {
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        text.push('…');
    }
    let ranks = error.ranks().iter().take(MAX_BLAMED_RANKS).map(|&rank| rank as u32).collect();
    let blame = Blame { cause: cause_of(error.kind()).into(), ranks };
    let mut status = Status::new(code, text);
    status.metadata_mut().insert_bin(BLAME_KEY, MetadataValue::from_bytes(&blame.encode_to_vec()));
    status
}

fn blame(status: &Status) -> Option<Blame> {
    Blame::decode(status.metadata().get_bin(BLAME_KEY)?.to_bytes().ok()?).ok()
}

/// Whether an allhands hub made this status, rather than a proxy or a broken connection.
pub(crate) fn is_verdict(status: &Status) -> bool {
    blame(status).is_some()
}

/// The error for a call of `method` that ended with `status`.
pub(crate) fn decode(method: &str, status: &Status) -> Error {
    let text = printable(status.message());
    match blame(status) {
        Some(Blame { cause, ranks }) => {
            Error::blaming(kind_of(cause), ranks.into_iter().map(|rank| rank as usize), text)
        }
        None => Error::new(ErrorKind::CoordinatorLost, text)
            .context(format_args!("{method} ended with status {:?}", status.code())),
    }
}
