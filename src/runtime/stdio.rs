//! Standard output and error, without the standard library's buffer and lock.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};

/// Standard output or standard error. A write waits for a slow reader, even if another process has
/// made the file non-blocking. An error says which stream has failed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stream {
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only the command has results"))]
    Out,
    Err,
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (name, written) = match self {
            Self::Out => ("output", write_when_ready(io::stdout().as_fd(), bytes)),
            Self::Err => ("error", write_when_ready(io::stderr().as_fd(), bytes)),
        };
        written.map_err(|error| {
            io::Error::new(error.kind(), format!("cannot write to standard {name}: {error}"))
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_when_ready(file: BorrowedFd<'_>, bytes: &[u8]) -> Result<usize, Errno> {
    retry_on_intr(|| {
        loop {
            match rustix::io::write(file, bytes) {
                Err(Errno::AGAIN) => poll(&mut [PollFd::new(&file, PollFlags::OUT)], None)?,
                outcome => return outcome,
            };
        }
    })
}

/// Counts a broken pipe as success, since it only means that the reader has seen enough.
pub(crate) fn unless_reader_left(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|it| if it.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(it) })
}
