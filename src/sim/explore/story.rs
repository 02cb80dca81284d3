//! Tells a failed trial in sentences, and writes its timeline.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::recorder::Recorded;
use super::trial::{FailureKind, Symptom, Trial};
use crate::error::{name_ranks, printable};
use crate::sim::halt::Cause;
use crate::sim::{Outcome, name_node};
use crate::timeline::Timeline;

/// A longer story keeps only this many events from its start, and as many from its end.
const KEPT_EVENTS: usize = 15;

pub(super) fn tell(trial: &Trial, symptom: &Symptom) -> String {
    let lines = trial.run().into_iter().flat_map(tell_run);
    let text =
        Vec::from_iter(lines.map(|line| printable(&line)).chain(tell_symptom(trial, symptom)));
    text.iter().map(|line| format!("  {line}\n")).collect()
}

fn tell_run(Recorded { run, halt, .. }: &Recorded) -> Vec<String> {
    let events = run.timeline.iter().flat_map(Timeline::story);
    // A panic is told at the end, where its message may have several lines.
    let events = events.filter(|it| halt.is_none() || !it.text.contains(" panics: "));
    let mut lines =
        Vec::from_iter(events.map(|it| format!("At {:?}, {}.", rounded(it.time), it.text)));
    if let omitted @ 2.. = lines.len().saturating_sub(2 * KEPT_EVENTS) {
        let gap = format!("The timeline shows {omitted} more events here.");
        lines.splice(KEPT_EVENTS..KEPT_EVENTS + omitted, [gap]);
    }
    // The events tell of the ranks that have finished, failed or been stuck.
    let mut others = BTreeMap::<&str, Vec<usize>>::new();
    for (rank, outcome) in run.outcomes.iter().enumerate() {
        let state = match outcome {
            Outcome::Crashed => "down",
            Outcome::Frozen => "frozen",
            Outcome::Stuck if run.deadlock.is_none() => "running",
            _ => continue,
        };
        others.entry(state).or_default().push(rank);
    }
    let states = others.iter().map(|(state, ranks)| format!("{} {state}", name_ranks(ranks)));
    let with = if others.is_empty() { "" } else { ", with " };
    let states = Vec::from_iter(states).join(" and ");
    lines.push(format!("At {:?}, the run ends{with}{states}.", rounded(run.duration)));
    lines
}

fn rounded(time: Duration) -> Duration {
    Duration::from_micros(time.as_micros() as u64)
}

fn tell_symptom(trial: &Trial, symptom: &Symptom) -> Vec<String> {
    let halt = trial.run().and_then(|it| it.halt.as_ref());
    let halt =
        halt.filter(|it| matches!(&it.cause, Cause::Panic(it) if it.message == symptom.message));
    let culprit =
        halt.map_or("The test".to_owned(), |it| format!("The program of {}", name_node(it.node)));
    let place = symptom.place.as_ref().map(|place| format!(" at {place}")).unwrap_or_default();
    let heading = match symptom.kind {
        FailureKind::Panic => format!("{culprit} panicked{place}:"),
        FailureKind::Error => "The test returned an error:".to_owned(),
        FailureKind::Stuck => "The run was stuck:".to_owned(),
    };
    let message = symptom.message.lines().map(|line| format!("  {}", printable(line)));
    [heading].into_iter().chain(message).collect()
}

/// Writes a new file in `folder`. It never opens an existing file, since the folder may be shared.
pub(super) fn write_timeline(
    trial: &Trial,
    symptom: &Symptom,
    folder: &Path,
    seed: u64,
) -> Result<PathBuf, String> {
    let mut run = trial.run().ok_or("the test failed before any run had ended")?.run.clone();
    if run.timeline.is_none() {
        return Err("the test has turned `Sim::traced` off".to_owned());
    }
    run.label_timeline(
        format!("the failure of seed {seed}"),
        tell_symptom(trial, symptom).join("\n"),
    );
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
        run.write_timeline(&mut writer)?;
        writer.flush().map(|()| path)
    };
    write().map_err(|error| format!("cannot write a file in {folder:?}: {error}"))
}
