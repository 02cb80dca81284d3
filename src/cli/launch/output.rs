//! Passes the ranks' output on, a whole line at a time so that lines never mix.

use std::io::{self, Write};
use std::process::Child;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe::Receiver;
use tokio::task::JoinSet;

/// A longer line is passed on in pieces, each as a line of its own.
const MAX_LINE_BYTES: u64 = 16 << 20;
/// How long to wait for more output once the ranks have ended.
const LINGER: Duration = Duration::from_secs(1);

/// Counts the starts and the ends of writes, to tell a slow reader from an idle pipe.
static WRITES_BEGUN: AtomicUsize = AtomicUsize::new(0);
static WRITES_ENDED: AtomicUsize = AtomicUsize::new(0);

/// What goes in front of each line of the ranks' standard output.
#[derive(Clone, Copy, PartialEq)]
pub enum Prefix {
    /// As in `[2] `.
    Rank,
    None,
}

#[derive(Default)]
pub struct Forwarders(JoinSet<()>);

impl Forwarders {
    pub fn add(&mut self, child: &mut Child, rank: usize, stdout_prefix: Prefix) -> io::Result<()> {
        let prefix = format!("[{rank}] ");
        if let Some(pipe) = child.stdout.take() {
            let pipe = Receiver::from_owned_fd(pipe.into())?;
            let prefix = if stdout_prefix == Prefix::Rank { prefix.clone() } else { String::new() };
            self.0.spawn(forward(pipe, prefix, |lines| io::stdout().write_all(lines)));
        }
        if let Some(pipe) = child.stderr.take() {
            let pipe = Receiver::from_owned_fd(pipe.into())?;
            self.0.spawn(forward(pipe, prefix, |lines| io::stderr().write_all(lines)));
        }
        Ok(())
    }

    /// Waits for all output to be passed on, however slowly it is read, but not for an idle pipe
    /// that some escaped process holds open.
    pub async fn finish(mut self) {
        loop {
            let ended = WRITES_ENDED.load(Ordering::Relaxed);
            match tokio::time::timeout(LINGER, self.0.join_next()).await {
                Ok(None) => return,
                Err(_) if WRITES_BEGUN.load(Ordering::Relaxed) == ended => return,
                _ => {}
            }
        }
    }
}

/// If our own output is closed, so is the rank's, just as if it wrote there itself.
async fn forward(pipe: Receiver, prefix: String, write: fn(&[u8]) -> io::Result<()>) {
    let mut reader = BufReader::with_capacity(32 * 1024, pipe);
    let mut lines = Vec::new();
    loop {
        lines.extend_from_slice(prefix.as_bytes());
        if !matches!(
            (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut lines).await,
            Ok(1..)
        ) {
            return;
        }
        if !lines.ends_with(b"\n") {
            lines.push(b'\n');
        }
        if !reader.buffer().contains(&b'\n') {
            // On another thread, so that a reader who stalls cannot stop us from handling signals.
            let batch = std::mem::take(&mut lines);
            WRITES_BEGUN.fetch_add(1, Ordering::Relaxed);
            let outcome = tokio::task::spawn_blocking(move || write(&batch)).await;
            WRITES_ENDED.fetch_add(1, Ordering::Relaxed);
            if !matches!(outcome, Ok(Ok(()))) {
                return;
            }
        }
    }
}
