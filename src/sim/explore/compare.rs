//! Runs a simulation again, and finds the first place at which two runs differ.

use std::fmt;
use std::time::Duration;

use super::recorder::{Deed, Entry, Recorded};
use super::source;
use super::threads::on_new_threads;
use super::trial::{Runner, Trial};
use crate::error::printable;
use crate::sim::{Sim, name_node};

/// Long texts are shown from this many characters before their first difference.
const CONTEXT_CHARS: usize = 120;

const USUAL_CAUSES: &str = "\
These are the usual causes:
  - A `select!` picks a ready branch at random. Start a `tokio::select!` with `biased;`.
  - The system seeds `rand`, and `fastrand` outside a process. Use `Process::rng` or `Sim::seed`.
  - A `HashMap` or `HashSet` has another order in each run. Use a `BTreeMap` or `BTreeSet`.
  - `std::time` reads the wall clock. Use `tokio::time`, and show durations instead of instants.
  - Threads and real I/O are outside the simulation. Use local tasks.
  - A static or thread-local variable keeps state between runs. Create all state inside the test.";

/// Two runs of one simulation that differ, although the simulator gave them the same inputs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Divergence {
    /// The simulation that was run twice.
    pub sim: Sim,
    /// The virtual time and the rank of the first difference. It is `None` if the runs differ only
    /// in what the test made of them, or if no history was kept that shows the difference.
    pub at: Option<(Duration, usize)>,
    /// What each of the two runs did there.
    pub deeds: [String; 2],
    /// That rank's last call or log event before the difference.
    before: Option<String>,
    /// The message with which one of the runs failed.
    failure: Option<String>,
}

/// Repeats a trial in detail, and returns the repetition if it is the same.
///
/// A `thorough` check makes two repetitions and compares their histories. The first is made on a thread
/// that has run the test before, and the second on a new thread. So the check finds thread-local state
/// that each run changes, as well as thread-local state that is set only once.
pub(super) fn repeat(
    runner: &Runner,
    trial: &Trial,
    is_thorough: bool,
) -> Result<Trial, Box<Divergence>> {
    let again = runner.run_in_detail(&trial.sim);
    let fresh = on_new_threads(is_thorough.into(), || runner.run_in_detail(&trial.sim)).pop();
    let in_detail = fresh.as_ref().and_then(|fresh| {
        let values = [&again, fresh]
            .map(|it| format!("the test returned {}", it.value.as_deref().unwrap_or("nothing")));
        compare_histories(&again, fresh)
            .or_else(|| compare_ends(&again, fresh, true))
            .or_else(|| (!is_same(&values[0], &values[1])).then(|| Divergence::new(trial, values)))
    });
    let Some(divergence) = in_detail.or_else(|| compare_ends(trial, &again, is_thorough)) else {
        return Ok(again);
    };
    let mut symptoms = [trial, &again].into_iter().chain(&fresh).flat_map(|it| &it.symptom);
    Err(Box::new(Divergence {
        failure: symptoms.next().map(|it| it.message.clone()),
        ..divergence
    }))
}

fn compare_histories(one: &Trial, other: &Trial) -> Option<Divergence> {
    let histories = [one, other].map(|it| it.record.history.as_deref().unwrap_or_default());
    let entries_at = |index| histories.map(|history| history.get(index));
    let index = (0..histories[0].len().max(histories[1].len())).find(|&index| {
        let [Some(one), Some(other)]: [Option<&Entry>; 2] = entries_at(index) else { return true };
        let is_same_deed = match (&one.deed, &other.deed) {
            (Deed::Told(one), Deed::Told(other)) => is_same(one, other),
            (one, other) => one == other,
        };
        (one.time, one.node) != (other.time, other.node) || !is_same_deed
    })?;
    // At equal times, prefer an entry that is not a poll. A poll of another process may only mean that the
    // process which differs has gone back to waiting.
    let entries = entries_at(index);
    let first = entries.into_iter().flatten().min_by_key(|it| (it.time, it.deed == Deed::Ran))?;
    let is_told = |it: &&Entry| it.node == first.node && matches!(it.deed, Deed::Told(_));
    let deeds = entries.map(|it| it.map_or("the run had ended".to_owned(), Entry::to_string));
    Some(Divergence {
        at: Some((first.time, first.node)),
        before: histories[0][..index].iter().rfind(is_told).map(Entry::to_string),
        ..Divergence::new(one, deeds)
    })
}

fn compare_ends(one: &Trial, other: &Trial, with_runs: bool) -> Option<Divergence> {
    if !one.ends_like(other) {
        let verdict = |trial: &Trial| match &trial.symptom {
            Some(symptom) => format!("the test failed: {}", symptom.message),
            None => "the test passed".to_owned(),
        };
        return Some(Divergence::new(one, [one, other].map(verdict)));
    }
    let ends = [one, other].map(|trial| {
        let runs = trial.record.runs.iter().map(|Recorded { run, .. }| {
            format!("the outcomes were {:?} and the digest was {:016x}", run.outcomes, run.digest)
        });
        Vec::from_iter(runs).join(", then ")
    });
    (with_runs && !is_same(&ends[0], &ends[1])).then(|| Divergence::new(one, ends))
}

/// Compares two `Debug` texts, but not the order of the items between braces. Two equal hash maps
/// print their items in different orders.
fn is_same(one: &str, other: &str) -> bool {
    one == other || sorted(&mut one.chars(), None) == sorted(&mut other.chars(), None)
}

/// Reads a text up to its `closing` bracket, and sorts the items of each list in braces.
fn sorted(text: &mut std::str::Chars, closing: Option<char>) -> String {
    let (mut items, mut item) = (Vec::new(), String::new());
    while let Some(c) = text.next().filter(|&c| Some(c) != closing) {
        match "([{".find(c) {
            Some(bracket) => item += &format!("{c}{}", sorted(text, ")]}".chars().nth(bracket))),
            None if c == ',' && closing == Some('}') => items.push(std::mem::take(&mut item)),
            None => item.push(c),
        }
    }
    let mut items = Vec::from_iter(items.iter().chain([&item]).map(|it| it.trim()));
    items.sort_unstable();
    items.join(",") + &String::from_iter(closing)
}

impl Divergence {
    fn new(trial: &Trial, deeds: [String; 2]) -> Self {
        let common = deeds[0].chars().zip(deeds[1].chars()).take_while(|(a, b)| a == b).count();
        let skipped = common.saturating_sub(CONTEXT_CHARS);
        let excerpt = |text: String| {
            let shown = String::from_iter(text.chars().skip(skipped).take(3 * CONTEXT_CHARS));
            let dots = |is_cut| if is_cut { "…" } else { "" };
            let is_cut = text.chars().count() > skipped + 3 * CONTEXT_CHARS;
            format!("{}{}{}", dots(skipped > 0), printable(&shown), dots(is_cut))
        };
        Self {
            sim: trial.sim.clone(),
            at: None,
            deeds: deeds.map(excerpt),
            before: None,
            failure: None,
        }
    }
}

/// As in `at 2ms, rank 1 sent 68 bytes to rank 0, whose checksum is 5d1e03b2`.
impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "at {:?}, {} ", self.time, name_node(self.node))?;
        match &self.deed {
            Deed::Ran => f.write_str("resumed a task"),
            Deed::Sent { to, len, checksum } => {
                write!(
                    f,
                    "sent {len} bytes to {}, with the checksum {checksum:08x}",
                    name_node(*to)
                )
            }
            Deed::Told(words) => f.write_str(words),
        }
    }
}

impl fmt::Display for Divergence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "The test is not deterministic: two runs of seed {} ", self.sim.seed)?;
        match self.at {
            Some((time, node)) => writeln!(f, "first differ at {time:?}, on {}.", name_node(node)),
            None => writeln!(f, "ended differently."),
        }?;
        writeln!(f, "\n  In one run, {}\n  In the other, {}", self.deeds[0], self.deeds[1])?;
        if let Some(before) = &self.before {
            writeln!(f, "  Earlier in both, {}", printable(before))?;
        }
        if let Some(failure) = &self.failure {
            writeln!(
                f,
                "\nA run also failed, which cannot be shrunk or replayed until runs repeat:"
            )?;
            failure.lines().try_for_each(|line| writeln!(f, "  {}", printable(line)))?;
        }
        write!(f, "\n{USUAL_CAUSES}\n\nThe simulation was {}", source::expression(&self.sim))
    }
}
