//! Shares the launcher's standard output and error among the ranks and its own log. Two writers never
//! share a line: if one writer's line is unfinished, we end it before another writer's text.

use std::io::{self, Write};
use std::sync::LazyLock;

use parking_lot::Mutex;

use crate::runtime::stdio::Stream;

/// One output stream of a rank, or the launcher's own log if `slot` is `None`.
#[derive(Clone, Copy, PartialEq)]
pub struct Writer {
    pub slot: Option<usize>,
    pub stream: Stream,
    pub has_prefix: bool,
}

impl Writer {
    pub const LAUNCHER: Self = Self { slot: None, stream: Stream::Err, has_prefix: false };

    /// Blocks for as long as our reader stalls.
    pub fn write(mut self, text: &[u8]) -> io::Result<()> {
        static CURSORS: [Mutex<Cursor>; 2] = [const { Mutex::new(Cursor::new()) }; 2];
        static IS_ONE_FILE: LazyLock<bool> = LazyLock::new(|| {
            let files = [rustix::fs::fstat(io::stdout()), rustix::fs::fstat(io::stderr())];
            let [out, err] = files.map(|file| file.map(|file| (file.st_dev, file.st_ino)));
            out == err
        });
        let mut cursor = CURSORS[if *IS_ONE_FILE { 0 } else { self.stream as usize }].lock();
        let bytes = cursor.lay_out(self, text);
        self.stream.write_all(&bytes)
    }

    fn prefix(self) -> String {
        self.slot.filter(|_| self.has_prefix).map(|slot| format!("[{slot}] ")).unwrap_or_default()
    }
}

/// Whether the first line of `text` returns to its start, as a progress bar does.
pub fn is_redrawn(text: &[u8]) -> bool {
    let line = text.split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default();
    line.strip_suffix(b"\r\n").unwrap_or(line).contains(&b'\r')
}

/// Where the next text goes in a file.
struct Cursor {
    /// The last line, if it is unfinished.
    line: Option<OpenLine>,
    /// The writers whose unfinished line we have ended for them. If such a writer's next byte is a
    /// newline, we drop it, since it would make an empty line.
    interrupted: Vec<Writer>,
}

struct OpenLine {
    writer: Writer,
    is_redrawn: bool,
    is_at_start: bool,
}

impl Cursor {
    const fn new() -> Self {
        Self { line: None, interrupted: Vec::new() }
    }

    /// The bytes that add `text` to the file.
    fn lay_out(&mut self, writer: Writer, mut text: &[u8]) -> Vec<u8> {
        if let Some(index) = self.interrupted.iter().position(|&other| other == writer) {
            self.interrupted.swap_remove(index);
            text = text.strip_prefix(b"\n").unwrap_or(text);
        }
        let (prefix, mut bytes) = (writer.prefix(), Vec::with_capacity(text.len()));
        if let Some(other) = self.line.take_if(|line| line.writer != writer && !text.is_empty()) {
            self.interrupted.push(other.writer);
            // Progress bars take turns on one line, or each step would scroll the screen.
            if !(other.is_redrawn && is_redrawn(text)) {
                bytes.push(b'\n');
            } else if !(other.is_at_start || text.starts_with(b"\r")) {
                bytes.push(b'\r');
            }
        }
        for piece in text.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            let needs_prefix = match (&self.line, piece) {
                (_, b"\r") | (Some(_), b"\n") => false,
                (line, _) => line.as_ref().is_none_or(|line| line.is_at_start),
            };
            if needs_prefix {
                bytes.extend_from_slice(prefix.as_bytes());
            }
            bytes.extend_from_slice(piece);
            let is_at_start = piece.ends_with(b"\r");
            let is_redrawn = is_at_start || self.line.as_ref().is_some_and(|line| line.is_redrawn);
            self.line =
                (!piece.ends_with(b"\n")).then_some(OpenLine { writer, is_redrawn, is_at_start });
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn laid_out(has_prefix: bool, writes: &[(usize, &str)]) -> String {
        let mut cursor = Cursor::new();
        let bytes = writes.iter().flat_map(|&(slot, text)| {
            let writer = Writer { slot: Some(slot), stream: Stream::Out, has_prefix };
            cursor.lay_out(writer, text.as_bytes())
        });
        String::from_utf8(bytes.collect()).unwrap()
    }

    #[test]
    fn a_line_has_one_prefix_and_one_writer() {
        assert_eq!(laid_out(true, &[(0, "a"), (0, "b\n\nc\r\n")]), "[0] ab\n[0] \n[0] c\r\n");
        let interrupted = [(0, "a"), (1, "b\n"), (0, "c\n")];
        assert_eq!(laid_out(true, &interrupted), "[0] a\n[1] b\n[0] c\n");
        assert_eq!(laid_out(true, &[(0, "a"), (1, "b"), (0, "\n"), (1, "c\n")]), "[0] a\n[1] bc\n");
        assert_eq!(laid_out(false, &interrupted), "a\nb\nc\n");
    }

    #[test]
    fn a_progress_bar_overwrites_only_another() {
        assert_eq!(laid_out(true, &[(0, "\r1%"), (0, "\r2%"), (0, "\n")]), "\r[0] 1%\r[0] 2%\n");
        assert_eq!(laid_out(true, &[(0, "1%\r"), (1, "2%\r")]), "[0] 1%\r[1] 2%\r");
        assert_eq!(laid_out(true, &[(0, "\r1%"), (1, "a\r\n")]), "\r[0] 1%\n[1] a\r\n");
        assert_eq!(laid_out(true, &[(0, "a"), (1, "\r1%")]), "[0] a\n\r[1] 1%");
    }
}
