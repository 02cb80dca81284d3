//! Turns a failure into a result code. Each thread also keeps the message and the ranks of its last
//! failure, for the caller to ask for.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use allhands::binding::RECOVERABLE_KINDS;
use allhands::{Error, ErrorKind};

/// What a function returns. Later releases may add errors.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum allhands_result_t {
    ALLHANDS_SUCCESS = 0,
    /// A setting is malformed, out of range or at odds with another.
    ALLHANDS_ERROR_CONFIG = 1,
    /// A rank passed an argument that no call could honour.
    ALLHANDS_ERROR_INVALID_INPUT = 2,
    /// The group did not form, or it refused this rank.
    ALLHANDS_ERROR_JOIN = 3,
    /// A rank died or fell silent.
    ALLHANDS_ERROR_RANK_LOST = 4,
    /// A rank left the group without making this call.
    ALLHANDS_ERROR_RANK_LEFT = 5,
    /// The link between two live ranks broke.
    ALLHANDS_ERROR_LINK_LOST = 6,
    /// The coordinator died or fell silent.
    ALLHANDS_ERROR_COORDINATOR_LOST = 7,
    /// A rank aborted.
    ALLHANDS_ERROR_ABORTED = 8,
    /// Ranks made different calls at the same point.
    ALLHANDS_ERROR_MISMATCH = 9,
    /// A live rank did not make its call within the call timeout.
    ALLHANDS_ERROR_TIMEOUT = 10,
    /// This communicator cannot make such a call.
    ALLHANDS_ERROR_UNSUPPORTED = 11,
    /// A bug in allhands.
    ALLHANDS_ERROR_INTERNAL = 12,
}
use allhands_result_t::*;

pub enum Failure {
    /// Why an argument cannot be passed on to the Rust crate.
    Invalid(String),
    Forked,
    Other(Error),
}

impl From<String> for Failure {
    fn from(reason: String) -> Self {
        Self::Invalid(reason)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

thread_local! {
    static LAST_ERROR: RefCell<(CString, Vec<usize>)> = RefCell::default();
}

/// Runs `work` as the body of the exported function `name`. An error or a panic becomes a result code,
/// and is kept as this thread's last error.
#[inline(always)]
pub fn report(name: &str, work: impl FnOnce() -> Result<(), Failure>) -> allhands_result_t {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => ALLHANDS_SUCCESS,
        Ok(Err(failure)) => keep(name, Ok(failure)),
        Err(panic) => keep(name, Err(panic)),
    }
}

#[cold]
fn keep(name: &str, failure_or_panic: std::thread::Result<Failure>) -> allhands_result_t {
    let (code, text, ranks) = match failure_or_panic {
        Ok(Failure::Other(error)) => {
            (code(error.kind()), error.to_string(), error.ranks().to_vec())
        }
        Ok(Failure::Invalid(reason)) => {
            (ALLHANDS_ERROR_INVALID_INPUT, format!("{name}: {reason}"), Vec::new())
        }
        Ok(Failure::Forked) => {
            let text = format!("{name}: a forked child cannot use its parent's handles");
            (ALLHANDS_ERROR_UNSUPPORTED, text, Vec::new())
        }
        Err(panic) => {
            let owned = panic.downcast_ref::<String>().map(String::as_str);
            let text = owned.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            (ALLHANDS_ERROR_INTERNAL, format!("{name} panicked: {text}"), Vec::new())
        }
    };
    let text = CString::new(text.replace('\0', "\\0")).unwrap_or_default();
    // This fails only in the destructors of a thread that is ending.
    let _ = LAST_ERROR.try_with(|last| last.replace((text, ranks)));
    code
}

fn code(kind: ErrorKind) -> allhands_result_t {
    match kind {
        ErrorKind::Config => ALLHANDS_ERROR_CONFIG,
        ErrorKind::InvalidInput => ALLHANDS_ERROR_INVALID_INPUT,
        ErrorKind::Join => ALLHANDS_ERROR_JOIN,
        ErrorKind::RankLost => ALLHANDS_ERROR_RANK_LOST,
        ErrorKind::RankLeft => ALLHANDS_ERROR_RANK_LEFT,
        ErrorKind::LinkLost => ALLHANDS_ERROR_LINK_LOST,
        ErrorKind::CoordinatorLost => ALLHANDS_ERROR_COORDINATOR_LOST,
        ErrorKind::Aborted => ALLHANDS_ERROR_ABORTED,
        ErrorKind::Mismatch => ALLHANDS_ERROR_MISMATCH,
        ErrorKind::Timeout => ALLHANDS_ERROR_TIMEOUT,
        ErrorKind::Unsupported => ALLHANDS_ERROR_UNSUPPORTED,
        _ => ALLHANDS_ERROR_INTERNAL,
    }
}

/// The text of this thread's last error, or "" if there has been none. It is valid until this
/// thread's next error.
#[unsafe(no_mangle)]
pub extern "C" fn allhands_last_error_message() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().0.as_ptr()).unwrap_or(c"".as_ptr())
}

/// A rank at fault in this thread's last error, or -1 if there are no more than `index`. The ranks are in
/// ascending order, and in the numbering of the group that was joined.
#[unsafe(no_mangle)]
pub extern "C" fn allhands_last_error_rank(index: usize) -> c_int {
    let rank = LAST_ERROR.try_with(|last| last.borrow().1.get(index).copied());
    rank.ok().flatten().map_or(-1, |rank| rank as c_int)
}

/// 1 if `allhands_comm_recover` can help after this result, and otherwise 0. It cannot help with a bug,
/// such as a mismatch, which the next group would meet again.
#[unsafe(no_mangle)]
pub extern "C" fn allhands_is_recoverable(result: c_int) -> c_int {
    RECOVERABLE_KINDS.iter().any(|&kind| code(kind) as c_int == result).into()
}
