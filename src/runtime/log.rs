//! Writes the log of the command, the Python package and the C library to standard error.
//!
//! The threads that send heartbeats also log. If they wrote to standard error themselves, a paused reader
//! such as `less` would stop them, and their process would be taken for dead. So lines wait in memory,
//! and a separate thread writes them out. That thread runs only while there are lines to write.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, Once, OnceLock, PoisonError};
use std::time::Instant;

use super::stdio::{Stream, unless_reader_left};

/// The most bytes that may wait to be written. Further lines are dropped, and the log later says
/// how many.
const MAX_BACKLOG_BYTES: usize = 16 << 20;

type Sink = fn(&[u8]) -> io::Result<()>;

static SINK: OnceLock<Sink> = OnceLock::new();
static DEADLINE: OnceLock<Instant> = OnceLock::new();

/// A writer to standard error that never blocks. Each write must be whole lines. The process's exit
/// waits until they have been written.
pub struct Log;

impl Write for Log {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        extern "C" fn flush_at_exit() {
            flush();
        }
        static AT_EXIT: Once = Once::new();
        AT_EXIT.call_once(|| super::wind_down::at_exit(flush_at_exit));
        Queue::of_this_process().add(lines);
        Ok(lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Sends the log to `sink` in place of standard error.
#[cfg(feature = "cli")]
pub(crate) fn redirect(sink: Sink) {
    let _ = SINK.set(sink);
}

/// Keeps later calls of [`flush`], and the process's exit, from waiting longer than `patience`.
#[cfg(feature = "cli")]
pub(crate) fn give_up_after(patience: std::time::Duration) {
    let _ = DEADLINE.set(Instant::now() + patience);
}

/// Waits until the log has been written. Returns false if some lines are lost and the log could not
/// say so.
pub(crate) fn flush() -> bool {
    let queue = Queue::of_this_process();
    let mut backlog = queue.lock();
    backlog.report_loss();
    queue.start_writer(&mut backlog);
    while backlog.has_writer {
        backlog = match DEADLINE.get().map(|it| it.checked_duration_since(Instant::now())) {
            None => queue.idle.wait(backlog).unwrap_or_else(PoisonError::into_inner),
            Some(Some(left)) => {
                queue.idle.wait_timeout(backlog, left).unwrap_or_else(PoisonError::into_inner).0
            }
            Some(None) => return false,
        };
    }
    backlog.chunks.is_empty() && backlog.lost_lines == 0
}

/// The lines of one process that wait to be written. It uses the standard library's locks, since
/// `parking_lot`'s locks share a table that a fork can leave locked.
#[derive(Default)]
struct Queue {
    process: u32,
    backlog: Mutex<Backlog>,
    idle: Condvar,
    /// A forked child has a copy of this queue, but not its writer, so it makes a queue of its own.
    after_fork: OnceLock<Box<Queue>>,
}

impl Queue {
    fn of_this_process() -> &'static Self {
        static FIRST: OnceLock<Box<Queue>> = OnceLock::new();
        let (process, mut slot) = (std::process::id(), &FIRST);
        loop {
            let queue = slot.get_or_init(|| Box::new(Self { process, ..Self::default() }));
            if queue.process == process {
                return queue;
            }
            slot = &queue.after_fork;
        }
    }

    fn lock(&self) -> MutexGuard<'_, Backlog> {
        self.backlog.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add(&'static self, lines: &[u8]) {
        let mut backlog = self.lock();
        backlog.push(lines);
        self.start_writer(&mut backlog);
    }

    /// Starts the writer's thread if it is needed. If the system cannot start a thread, we try
    /// again at the next line or at exit.
    fn start_writer(&'static self, backlog: &mut Backlog) {
        if !backlog.has_writer && !backlog.chunks.is_empty() {
            let thread = std::thread::Builder::new().name("allhands-log".to_owned());
            backlog.has_writer = thread.spawn(|| self.write_all()).is_ok();
        }
    }

    fn write_all(&self) {
        let mut backlog = self.lock();
        while let Some(chunk) = backlog.chunks.pop_front() {
            drop(backlog);
            let outcome = match SINK.get() {
                Some(sink) => sink(&chunk.text),
                None => Stream::Err.write_all(&chunk.text),
            };
            backlog = self.lock();
            backlog.settle(&chunk, unless_reader_left(outcome).is_ok());
        }
        backlog.has_writer = false;
        self.idle.notify_all();
    }
}

#[derive(Default)]
struct Backlog {
    chunks: VecDeque<Chunk>,
    /// The bytes in `chunks`, plus the bytes of the chunk that is being written.
    bytes: usize,
    /// The lines that were dropped or could not be written, and that no notice has counted yet.
    lost_lines: usize,
    has_writer: bool,
}

/// The text of one write. A pipe keeps up to `PIPE_BUF` bytes together, so the lines of several
/// processes that share it do not mix.
struct Chunk {
    text: Vec<u8>,
    /// How many lines are lost if the write fails. A notice stands for the lines that it counts.
    lines: usize,
}

impl Backlog {
    fn push(&mut self, line: &[u8]) {
        if self.bytes + line.len() > MAX_BACKLOG_BYTES {
            self.lost_lines += 1;
        } else {
            self.report_loss();
            self.append(line, 1);
        }
    }

    fn append(&mut self, text: &[u8], lines: usize) {
        self.bytes += text.len();
        match self.chunks.back_mut() {
            Some(last) if last.text.len() + text.len() <= libc::PIPE_BUF => {
                last.text.extend_from_slice(text);
                last.lines += lines;
            }
            _ => self.chunks.push_back(Chunk { text: text.to_vec(), lines }),
        }
    }

    fn report_loss(&mut self) {
        if let lines @ 1.. = std::mem::take(&mut self.lost_lines) {
            let why = "standard error could not take them";
            let notice = format!("allhands: {lines} line(s) of the log were lost, as {why}\n");
            self.append(notice.as_bytes(), lines);
        }
    }

    /// Notes how the write of a chunk has ended.
    fn settle(&mut self, chunk: &Chunk, is_written: bool) {
        self.bytes -= chunk.text.len();
        if !is_written {
            self.lost_lines += chunk.lines;
        } else if self.chunks.is_empty() {
            self.report_loss();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain(backlog: &mut Backlog, is_written: bool) -> String {
        let mut text = Vec::new();
        while let Some(chunk) = backlog.chunks.pop_front() {
            backlog.settle(&chunk, is_written);
            text.extend(chunk.text);
        }
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn the_backlog_is_bounded_and_the_log_counts_what_did_not_fit() {
        let (mut backlog, line) = (Backlog::default(), "x".repeat(MAX_BACKLOG_BYTES / 4));
        (0..7).for_each(|_| backlog.push(line.as_bytes()));
        let text = drain(&mut backlog, true);
        assert!(text[MAX_BACKLOG_BYTES..].starts_with("allhands: 3 line(s) of the log were lost"));
        assert_eq!((backlog.bytes, backlog.lost_lines), (0, 0));
    }

    #[test]
    fn lines_that_a_full_disk_refused_are_counted_once_it_has_room() {
        let mut backlog = Backlog::default();
        for _ in 0..2 {
            backlog.push(b"lost\n");
            drain(&mut backlog, false);
        }
        backlog.push(b"kept\n");
        let text = drain(&mut backlog, true);
        assert!(
            text.starts_with("allhands: 2 line(s)") && text.ends_with("them\nkept\n"),
            "{text}"
        );
    }
}
