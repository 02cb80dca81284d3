//! Saves snapshots in a folder, and finds the newest again.
//!
//! A checkpoint is one file, `step-N.allhands`. It has a line with its format, a line of JSON with the
//! sampler and the snapshot's parts, the snapshot's bytes, and a CRC-32 of all that.
//!
//! Each step has its own name, so a dropped rank that wakes up in the middle of a write cannot replace a
//! newer checkpoint.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::sampler::Sampler;
use super::state::{Parts, Snapshot};
use super::tensor::Aligned;
use crate::call::OwnFault;

const TITLE: &str = "allhands checkpoint, format ";
const FORMAT: &str = "1";
const CHECKSUM_BYTES: usize = 4;

pub(super) struct Checkpoints {
    pub folder: PathBuf,
    pub every: u64,
}

#[derive(Serialize, Deserialize)]
struct Header {
    sampler: Sampler,
    parts: Parts,
}

impl Checkpoints {
    /// The step of the newest complete checkpoint. It makes the folder, so that a bad path fails at the start.
    pub fn newest(&self) -> Result<Option<u64>, OwnFault> {
        if self.every == 0 {
            return Err(OwnFault::invalid("checkpoints cannot be 0 steps apart".to_owned()));
        }
        let files = fs::create_dir_all(&self.folder).and_then(|()| self.files());
        let files = files.map_err(|error| fault("use the folder", &self.folder, error))?;
        Ok(files.into_iter().filter(|(step, path)| *path == self.path(*step)).map(|it| it.0).max())
    }

    pub fn has(&self, step: u64) -> bool {
        self.path(step).exists()
    }

    /// Writes a checkpoint, and then removes the older ones. No other writer may have the same `writer`.
    pub fn write(
        &self,
        sampler: &Sampler,
        snapshot: Snapshot,
        writer: u64,
    ) -> Result<(), OwnFault> {
        let (step, Snapshot { parts, data, .. }) = (sampler.step(), snapshot);
        let path = self.path(step);
        let temporary = path.with_added_extension(format!("{writer:x}.tmp"));
        let write = || -> io::Result<()> {
            let header = serde_json::to_string(&Header { sampler: sampler.clone(), parts })?;
            let head = format!("{TITLE}{FORMAT}\n{header}\n");
            let mut file = File::create(&temporary)?;
            file.write_all(head.as_bytes())?;
            file.write_all(data.bytes())?;
            file.write_all(&checksum(head.as_bytes(), data.bytes()))?;
            file.sync_all()?;
            fs::rename(&temporary, &path)?;
            File::open(&self.folder)?.sync_all()
        };
        if let Err(error) = write() {
            let _ = fs::remove_file(&temporary);
            return Err(fault("write the checkpoint", &path, error));
        }
        // A file that stays only takes room.
        let older = self.files().into_iter().flatten().filter(|&(other, _)| other < step);
        older.for_each(|(_, path)| drop(fs::remove_file(path)));
        Ok(())
    }

    pub fn read(&self, step: u64) -> Result<(Sampler, Snapshot), OwnFault> {
        let path = self.path(step);
        read(&path).map_err(|error| fault("read the checkpoint", &path, error))
    }

    pub fn path(&self, step: u64) -> PathBuf {
        self.folder.join(format!("step-{step}.allhands"))
    }

    /// Our files in the folder, complete or not, each with its step.
    fn files(&self) -> io::Result<Vec<(u64, PathBuf)>> {
        let step = |name: &str| {
            let (step, rest) = name.strip_prefix("step-")?.split_once(".allhands")?;
            step.parse().ok().filter(|_| rest.is_empty() || rest.ends_with(".tmp"))
        };
        let entries = fs::read_dir(&self.folder)?.collect::<io::Result<Vec<_>>>()?;
        Ok(entries
            .iter()
            .filter_map(|it| Some((step(it.file_name().to_str()?)?, it.path())))
            .collect())
    }
}

fn read(path: &Path) -> io::Result<(Sampler, Snapshot)> {
    let file = File::open(path)?;
    let (len, mut file, mut head) = (file.metadata()?.len() as usize, BufReader::new(file), vec![]);
    let title_len = file.by_ref().take(2 * TITLE.len() as u64).read_until(b'\n', &mut head)?;
    match String::from_utf8_lossy(&head).trim_end().strip_prefix(TITLE) {
        Some(FORMAT) => {}
        Some(other) => {
            let text = format!("it is in format {other}, but this release reads format {FORMAT}");
            return Err(io::Error::other(text));
        }
        None => return Err(io::Error::other("it is not a checkpoint of allhands")),
    }
    file.read_until(b'\n', &mut head)?;
    let mut data = Aligned::zeroed(len.saturating_sub(head.len() + CHECKSUM_BYTES));
    let mut stored = Vec::new();
    file.read_exact(data.bytes_mut())?;
    file.read_to_end(&mut stored)?;
    if stored != checksum(&head, data.bytes()) {
        return Err(io::Error::other("it is damaged, as its checksum is wrong"));
    }
    let Header { sampler, parts } = serde_json::from_slice(&head[title_len..])?;
    Ok((sampler, Snapshot::new(parts, data)))
}

fn checksum(head: &[u8], data: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(head);
    hasher.update(data);
    hasher.finalize().to_le_bytes()
}

/// The fault is not recoverable. Otherwise the other ranks would go on without this rank, and might start
/// from the beginning or save nothing.
fn fault(deed: &str, path: &Path, error: io::Error) -> OwnFault {
    OwnFault::invalid(format!("it cannot {deed} {}: {error}", path.display()))
}
