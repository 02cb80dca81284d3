//! Picks a timeline's notable events, and puts each into a sentence.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::record::{Call, Condition, Ending, FaultSpan, Group, Lane, Milestone, Timeline};
use crate::error::name_ranks;

/// One line of a timeline's story.
#[derive(Clone, Debug)]
pub(crate) struct Event {
    pub time: Duration,
    /// The end of what the event tells of, such as a fault or a series of failed calls.
    pub until: Duration,
    pub topic: Topic,
    pub lanes: BTreeSet<Lane>,
    pub text: String,
}

/// Events at the same instant are told in this order, which puts causes before their effects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Topic {
    Fault,
    /// A fault ends.
    Repair,
    /// A process starts late or again.
    Start,
    Group,
    /// Calls fail.
    Error,
    /// A process finishes.
    Finish,
    /// A process ends in any other way.
    Failure,
}

impl Timeline {
    /// The faults, the groups, the failed calls and the starts and ends of processes, in order of time.
    ///
    /// Faults and new groups divide the story into chapters. Within a chapter, calls that fail with
    /// the same kind of error share one event, and so do processes that start or end in the same way.
    pub fn story(&self) -> Vec<Event> {
        let faults = self.faults.iter().flat_map(|fault| self.tell_fault(fault));
        let mut events: Vec<Event> = faults.chain(self.tell_groups()).collect();
        let mut turns: Vec<Duration> = events.iter().map(|event| event.time).collect();
        turns.sort();
        let chapter = |time| turns.partition_point(|&turn| turn <= time);
        events.extend(self.tell_errors(chapter));
        events.extend(self.tell_marks(chapter));
        events.sort_by_key(|event| (event.time, event.topic));
        events
    }

    fn tell_fault(&self, fault: &FaultSpan) -> impl Iterator<Item = Event> + use<> {
        let lanes = BTreeSet::from_iter(fault.lanes.iter().copied());
        let until = fault.end.unwrap_or(Duration::MAX).min(self.duration);
        let noun = match fault.condition {
            // The story tells of the restart.
            Condition::Down | Condition::Failed => None,
            Condition::Frozen => Some("the freeze of"),
            Condition::Slow => Some("the lag of"),
            Condition::CutOff => Some("the partition of"),
            Condition::BadLink => Some("the stall between"),
        };
        let has_ended = fault.end == Some(until) && until > fault.start;
        let repair = noun.filter(|_| has_ended).map(|noun| {
            let text = format!("{noun} {} ends", name_lanes(&lanes));
            Event { time: until, until, topic: Topic::Repair, lanes: lanes.clone(), text }
        });
        let text = fault.text.clone();
        [Event { time: fault.start, until, topic: Topic::Fault, lanes, text }]
            .into_iter()
            .chain(repair)
    }

    fn tell_groups(&self) -> impl Iterator<Item = Event> {
        let members = self.memberships.iter().filter(|it| it.rank.is_some());
        gather(members, |it| it.group.number).map(|members| {
            let mut event = Event::of(Topic::Group, members.iter().map(|it| (it.lane, it.start)));
            let Group { number, size, coordinator } = members[0].group;
            event.text = format!("group {number} forms with {}", name_lanes(&event.lanes));
            if let missing @ 1.. = size.saturating_sub(members.len()) {
                event.text += &format!(", and {missing} more that did not enter it");
            }
            if let Some(host @ Lane::Rank(_)) = coordinator {
                event.text += &format!("; {host} runs its coordinator");
            }
            event
        })
    }

    fn tell_errors(&self, chapter: impl Fn(Duration) -> usize) -> impl Iterator<Item = Event> {
        let failures = self.calls.iter().filter_map(|call| match &call.ending {
            Ending::Failed(error) => Some((call, error)),
            _ => None,
        });
        gather(failures, |(call, error)| (chapter(call.end), error.kind() as u8)).map(|failures| {
            let event = Event::of(Topic::Error, failures.iter().map(|(it, _)| (it.lane, it.end)));
            let (Call { name, lane, .. }, error) = failures[0];
            let text = match (failures.len(), name_lanes(&event.lanes)) {
                (1, _) => format!("{name} fails on {lane}: {error}"),
                (count, lanes) => {
                    format!("{count} calls fail on {lanes}, first {name} on {lane}: {error}")
                }
            };
            Event { text, ..event }
        })
    }

    fn tell_marks(&self, chapter: impl Fn(Duration) -> usize) -> impl Iterator<Item = Event> {
        let is_notable =
            |time: Duration, it: &Milestone| !time.is_zero() || *it != Milestone::Started;
        let marks = self.marks.iter().filter(move |it| is_notable(it.time, &it.milestone));
        gather(marks, |it| (chapter(it.time), &it.milestone)).map(|marks| {
            let (topic, [singular, plural], reason) = match &marks[0].milestone {
                Milestone::Started => (Topic::Start, ["starts", "start"], ""),
                Milestone::Finished => (Topic::Finish, ["finishes", "finish"], ""),
                Milestone::Failed(text) => (Topic::Failure, ["fails: ", "fail: "], text.as_str()),
                Milestone::Panicked(text) => {
                    (Topic::Failure, ["panics: ", "panic: "], text.as_str())
                }
                Milestone::Stuck => (Topic::Failure, ["is stuck", "are stuck"], ""),
            };
            let event = Event::of(topic, marks.iter().map(|it| (it.lane, it.time)));
            let verb = if event.lanes.len() == 1 { singular } else { plural };
            Event { text: format!("{} {verb}{reason}", name_lanes(&event.lanes)), ..event }
        })
    }
}

impl Event {
    /// An event that covers these moments, and has no text yet.
    fn of(topic: Topic, moments: impl Iterator<Item = (Lane, Duration)>) -> Self {
        let (lanes, times): (_, BTreeSet<_>) = moments.unzip();
        let [time, until] = [times.first(), times.last()].map(|it| it.copied().unwrap_or_default());
        Self { time, until, topic, lanes, text: String::new() }
    }
}

/// Collects the entries that have the same key. No collection is empty.
fn gather<T, K: Ord>(
    entries: impl Iterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> std::collections::btree_map::IntoValues<K, Vec<T>> {
    let mut gathered = BTreeMap::<K, Vec<T>>::new();
    entries.for_each(|entry| gathered.entry(key(&entry)).or_default().push(entry));
    gathered.into_values()
}

/// As in `ranks 0, 2` or `the coordinator and rank 1`.
fn name_lanes(lanes: &BTreeSet<Lane>) -> String {
    let rank_of = |lane: &Lane| if let Lane::Rank(rank) = lane { Some(*rank) } else { None };
    let ranks: Vec<usize> = lanes.iter().filter_map(rank_of).collect();
    let coordinator = lanes.get(&Lane::Coordinator).map(Lane::to_string);
    let ranks = (!ranks.is_empty()).then(|| name_ranks(&ranks));
    Vec::from_iter(coordinator.into_iter().chain(ranks)).join(" and ")
}
