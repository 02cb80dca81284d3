//! Tells a failed trial in sentences, and writes its timeline.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use super::recorder::Recorded;
use super::trial::{FailureKind, Symptom, Trial};
use crate::error::printable;
use crate::sim::Outcome;

pub(super) fn tell(trial: &Trial, symptom: &Symptom) -> String {
    let mut lines = trial.run().map(tell_run).unwrap_or_default();
    let place = symptom.place.as_ref().map(|place| format!(" at {place}")).unwrap_or_default();
    lines.push(match symptom.kind {
        FailureKind::Panic => format!("The test panicked{place}:"),
        FailureKind::Error => "The test returned an error:".to_owned(),
        FailureKind::Stuck => "The run was stuck:".to_owned(),
    });
    lines.extend(symptom.message.lines().map(|line| format!("  {line}")));
    lines.iter().map(|line| format!("  {}\n", printable(line))).collect()
}

fn tell_run(Recorded { run, .. }: &Recorded) -> Vec<String> {
    let mut lines =
        Vec::from_iter(run.faults.iter().map(|(time, fault)| format!("At {time:?}, {fault}.")));
    for (rank, outcome) in run.outcomes.iter().enumerate() {
        lines.push(match outcome {
            Outcome::Finished(()) => format!("Rank {rank} finished."),
            Outcome::Failed(error) => format!("Rank {rank} failed: {error}."),
            Outcome::Crashed => format!("Rank {rank} was down at the end."),
            Outcome::Frozen => format!("Rank {rank} was frozen at the end."),
            Outcome::Stuck => format!("Rank {rank} had not ended."),
        });
    }
    lines
}

/// Writes a new file in `folder`. It never opens an existing file, since the folder may be shared.
pub(super) fn write_timeline(trial: &Trial, folder: &Path, seed: u64) -> Result<PathBuf, String> {
    let recorded = trial.run().ok_or("the test failed before any run had ended")?;
    let write = || {
        fs::create_dir_all(folder)?;
        let mut number = 0;
        let (file, path) = loop {
            number += 1;
            let path = folder.join(format!("allhands-seed-{seed}-{number}.html"));
            match File::create_new(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                file => break (file?, path),
            }
        };
        let mut writer = BufWriter::new(file);
        recorded.run.write_trace(&mut writer)?;
        writer.flush().map(|()| path)
    };
    write().map_err(|error| format!("cannot write a file in {folder:?}: {error}"))
}
