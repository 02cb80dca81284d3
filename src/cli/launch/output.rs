//! Passes the ranks' output on as it is written, in whole lines where it can.

use std::io;
use std::os::fd::OwnedFd;
use std::process::Child;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::unix::pipe::Receiver;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use super::console::{Writer, is_redrawn};
use crate::cli::say;
use crate::runtime::stdio::Stream;

/// How long the start of a line waits for its end, so that no other rank's line comes between.
const LINE_TIMEOUT: Duration = Duration::from_millis(500);
/// An unfinished line that grows beyond this size is passed on at once.
const MAX_HELD_BYTES: usize = 16 << 20;
/// How long to wait for more output once the ranks have ended.
const LINGER: Duration = Duration::from_secs(1);
/// [`LINGER`] is counted in parts, so that a pause of this process is not taken for an idle pipe.
const LINGER_PARTS: u32 = 4;

/// How often we look whether our reader has paused.
const PAUSE_CHECK_PERIOD: Duration = Duration::from_millis(100);

/// Counts the starts and the ends of writes, to tell a slow reader from an idle pipe.
static WRITES_BEGUN: AtomicUsize = AtomicUsize::new(0);
static WRITES_ENDED: AtomicUsize = AtomicUsize::new(0);
/// Why some output could not be passed on.
static LOSS: OnceLock<String> = OnceLock::new();

/// Which of the ranks' lines get a prefix such as `[2] `.
#[derive(Clone, Copy, PartialEq)]
pub enum Prefix {
    All,
    StderrOnly,
    None,
}

#[derive(Default)]
pub struct Forwarders {
    tasks: JoinSet<()>,
}

/// Keeps calling `notify` whenever a rank's output has been waiting for our reader.
pub async fn while_paused(notify: impl Fn()) {
    loop {
        let begun = WRITES_BEGUN.load(Ordering::Relaxed);
        tokio::time::sleep(PAUSE_CHECK_PERIOD).await;
        if WRITES_ENDED.load(Ordering::Relaxed) < begun {
            notify();
        }
    }
}

impl Forwarders {
    pub fn add(&mut self, child: &mut Child, slot: usize, prefix: Prefix) -> io::Result<()> {
        let pipes = [
            (child.stdout.take().map(OwnedFd::from), Stream::Out, prefix == Prefix::All),
            (child.stderr.take().map(OwnedFd::from), Stream::Err, prefix != Prefix::None),
        ];
        for (pipe, stream, has_prefix) in pipes {
            if let Some(pipe) = pipe.map(Receiver::from_owned_fd).transpose()? {
                let writer = Writer { slot: Some(slot), stream, has_prefix };
                self.tasks.spawn(async move { drop(forward(pipe, writer).await) });
            }
        }
        Ok(())
    }

    /// Waits for all output to be passed on, however slowly it is read, but not for an idle pipe
    /// that some escaped process holds open. Returns why some output was lost, if any was.
    pub async fn finish(mut self) -> Option<&'static str> {
        let mut idle_parts = 0;
        while idle_parts < LINGER_PARTS {
            let ended = WRITES_ENDED.load(Ordering::Relaxed);
            match tokio::time::timeout(LINGER / LINGER_PARTS, self.tasks.join_next()).await {
                Ok(None) => break,
                Err(_) if WRITES_BEGUN.load(Ordering::Relaxed) == ended => idle_parts += 1,
                _ => idle_parts = 0,
            }
        }
        LOSS.get().map(String::as_str)
    }
}

/// Passes one pipe's output on. If our own output is closed, we close the pipe too, so the rank
/// fares just as if it wrote to our output itself.
async fn forward(pipe: Receiver, writer: Writer) -> io::Result<()> {
    let mut reader = BufReader::with_capacity(32 * 1024, pipe);
    let (mut held, mut deadline, mut is_mid_line) = (Vec::new(), Instant::now(), false);
    loop {
        let read = match held.is_empty() {
            true => Ok(reader.fill_buf().await),
            false => timeout_at(deadline, reader.fill_buf()).await,
        };
        let old = held.len();
        let ready = match read {
            Ok(Ok([]) | Err(_)) => break,
            Ok(Ok(new)) => {
                held.extend_from_slice(new);
                let line_start = new.iter().rposition(|&byte| byte == b'\n').map(|end| end + 1);
                let is_due =
                    held.len() > MAX_HELD_BYTES || is_redrawn(&new[line_start.unwrap_or(0)..]);
                if is_due { held.len() } else { line_start.map_or(0, |start| old + start) }
            }
            Err(_) => old,
        };
        reader.consume(held.len() - old);
        if ready > 0 {
            is_mid_line = held[ready - 1] != b'\n';
            let rest = held.split_off(ready);
            write(writer, std::mem::replace(&mut held, rest)).await?;
        }
        if ready > 0 || old == 0 {
            deadline = Instant::now() + LINE_TIMEOUT;
        }
    }
    // Without a prefix, the bytes may not be text, so we leave them as they are.
    if writer.has_prefix && (is_mid_line || !held.is_empty()) {
        held.push(b'\n');
    }
    if held.is_empty() { Ok(()) } else { write(writer, held).await }
}

/// Writes on another thread, so that a reader who stalls cannot stop us from handling signals.
async fn write(writer: Writer, text: Vec<u8>) -> io::Result<()> {
    WRITES_BEGUN.fetch_add(1, Ordering::Relaxed);
    let outcome = tokio::task::spawn_blocking(move || writer.write(&text)).await;
    WRITES_ENDED.fetch_add(1, Ordering::Relaxed);
    match outcome? {
        // A full disk is no reason to end a long job, and the disk may have room again for the next
        // line.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            if LOSS.set(error.to_string()).is_ok() {
                say(format_args!("{error}; the job goes on, but its output is being lost"));
            }
            Ok(())
        }
        outcome => outcome,
    }
}
