//! Writes a trace to its file, and keeps the file up to date while the job runs.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf, absolute};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::{Either, select};
use parking_lot::Mutex;
use tracing::warn;

use super::assembly::assemble;
use super::collector::Collector;
use crate::error::{Error, ErrorKind, Result};
use crate::net::Environment;
use crate::protocol::trace::{Nanos, Piece};
use crate::timeline::names_a_page;

/// The pause between two writes is a tenth of the job's age, within these limits.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// The pause is also at least this many times as long as the last write took.
const PAUSE_PER_WRITE: u32 = 20;
/// How long a coordinator that stops waits for its last write, since a file system can hang.
const LAST_WRITE_TIMEOUT: Duration = Duration::from_secs(30);

/// The file is replaced as a whole. So it can be read at any time, and after its writer has been killed.
#[derive(Clone)]
pub(crate) struct TraceFile {
    /// As the user gave it, which decides the format.
    pub path: PathBuf,
}

impl TraceFile {
    pub fn new(path: &Path) -> Self {
        Self { path: absolute(path).unwrap_or_else(|_| path.to_owned()) }
    }

    /// The file beside this file for a timeline that may end before the job did, as in `job.partial.html`.
    pub fn partial(&self) -> Self {
        let extension = self.path.extension().unwrap_or_default();
        Self { path: self.path.with_extension("partial").with_added_extension(extension) }
    }

    /// Fails unless the file could be written now. It leaves the file as it is, since the file may hold
    /// the timeline of a running job whose first coordinator is being restarted.
    pub fn check(&self) -> Result<()> {
        let attempt = self.begin().and_then(|(_, draft, _)| fs::remove_file(draft));
        attempt.map_err(|error| self.explain(&error))
    }

    /// Replaces the file with the timeline of these pieces, which lasts at least until `end`.
    pub fn write(&self, pieces: &[Arc<Piece>], end: Nanos) -> Result<()> {
        let timeline = assemble(pieces, end);
        let attempt = self.begin().and_then(|(file, draft, target)| {
            let written = match names_a_page(&self.path) {
                true => timeline.write_html(file),
                false => timeline.write_chrome_trace(file),
            };
            written
                .and_then(|()| fs::rename(&draft, target))
                .inspect_err(|_| drop(fs::remove_file(&draft)))
        });
        attempt.map_err(|error| self.explain(&error))
    }

    /// Creates a draft beside the file. Returns the draft, its path, and the path that it is to replace.
    fn begin(&self) -> io::Result<(File, PathBuf, PathBuf)> {
        // Replacing a symbolic link or a device would destroy it.
        let target = fs::canonicalize(&self.path).unwrap_or_else(|_| self.path.clone());
        let existing = fs::symlink_metadata(&target).ok();
        if existing.as_ref().is_some_and(|it| !it.is_file())
            || self.path.as_os_str().as_encoded_bytes().ends_with(b"/")
        {
            return Err(io::Error::other("it is not a regular file"));
        }
        if existing.is_some() {
            File::options().write(true).open(&target)?;
        }
        let random = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        let draft = target.with_file_name(format!(".allhands-trace-{random:016x}"));
        let file = File::create_new(&draft)?;
        // Not every file system has permissions.
        existing.map(|it| file.set_permissions(it.permissions()));
        Ok((file, draft, target))
    }

    fn explain(&self, error: &io::Error) -> Error {
        Error::new(ErrorKind::Config, format!("cannot write the trace to {:?}: {error}", self.path))
    }

    /// Starts a thread that keeps writing what the `collector` has. The returned function has the
    /// thread write for the last time, and waits for that.
    pub fn follow(
        self,
        collector: Arc<Mutex<Collector>>,
        env: Environment,
    ) -> Result<impl AsyncFnOnce() + Send> {
        let ((running, mut stop), (writing, written)) =
            (oneshot::channel::<()>(), oneshot::channel::<()>());
        let clock = env.clock.clone();
        env.spawner.start("allhands-trace", false, async move || {
            let (_writing, began) = (writing, clock.now());
            let (mut pause, mut is_last, mut has_warned) = (SHORTEST_PAUSE, false, false);
            while !is_last {
                is_last =
                    matches!(select(&mut stop, pin!(clock.sleep(pause))).await, Either::Left(_));
                let (start, snapshot) = (clock.now(), collector.lock().snapshot(is_last));
                if let Some(Err(error)) = snapshot.map(|(pieces, end)| self.write(&pieces, end)) {
                    collector.lock().note_unwritten();
                    if !std::mem::replace(&mut has_warned, true) {
                        warn!("{error}; the job goes on");
                    }
                }
                let usual = ((start - began) / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
                pause = usual.max((clock.now() - start) * PAUSE_PER_WRITE);
            }
        })?;
        Ok(async move || {
            drop(running);
            env.timeout(LAST_WRITE_TIMEOUT, written).await;
        })
    }
}
