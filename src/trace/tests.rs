//! Ranks' senders and a collector together, with clocks that the tests set.

use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

use super::assembly::assemble;
use super::{Collector, Sender};
use crate::call::{CallId, Site, Subject, Venue};
use crate::protocol::collective::Kind;
use crate::protocol::control::Welcome;
use crate::protocol::signature::Signature;
use crate::protocol::trace::{Call, Calls, Content, Label, Nanos, Piece, Seat};
use crate::reduce::ElementType;
use crate::timeline::{Ending, Lane, Timeline};

const MILLI: Duration = Duration::from_millis(1);

/// A rank whose clock is ahead of the collector's.
struct Rank {
    sender: Sender,
    ahead: Duration,
    venue: Arc<Venue>,
}

impl Rank {
    fn new(rank: usize, size: usize, ahead: Duration, collector: &mut Collector) -> Self {
        let (mut sender, welcome) =
            (Sender::default(), Welcome { rank, size, job: 1, ..Welcome::default() });
        sender.note_application("join", ahead);
        sender.enter(&welcome, rank as u64, ahead);
        let venue = Arc::new(Venue { generation: 1, size, suffix: String::new() });
        let mut this = Self { sender, ahead, venue };
        this.deliver(collector, Duration::ZERO);
        this
    }

    /// Makes a barrier that can move no data from its start to its end.
    fn call(&self, number: u64, start: Duration, end: Duration) {
        let subject =
            Subject::Collective(number, Signature::new(Kind::Barrier, ElementType::U8, 0));
        let (site, journal) =
            (Site { location: Location::caller(), foreign: None }, &self.sender.journal);
        journal.begin(&self.venue, subject, site, self.ahead + start, start);
        journal.end(&self.venue, CallId::Collective(number), None, self.ahead + end, end);
    }

    fn deliver(&mut self, collector: &mut Collector, now: Duration) {
        let mut next = self.sender.poll(self.ahead + now);
        while let Some(delivery) = next {
            next = self.sender.hear(collector.take(delivery, now), self.ahead + now);
        }
    }
}

fn timeline_of(collector: &mut Collector) -> Timeline {
    let (pieces, end) = collector.snapshot(true).unwrap();
    assemble(&pieces, end)
}

#[test]
fn calls_lie_on_one_time_axis_although_the_clocks_are_days_apart() {
    let mut collector = Collector::new(None);
    for (rank, days, start) in [(0, 3, 10), (1, 0, 40), (2, 9, 25)] {
        let mut rank = Rank::new(rank, 3, Duration::from_hours(24 * days), &mut collector);
        rank.call(0, start * MILLI, 45 * MILLI);
        rank.deliver(&mut collector, 50 * MILLI);
    }
    let timeline = timeline_of(&mut collector);
    let waits = timeline.calls.iter().filter_map(|call| {
        call.wait.map(|wait| (call.start.as_millis(), wait.duration.as_millis(), wait.late))
    });
    let late = Some(Lane::Rank(1));
    assert_eq!(Vec::from_iter(waits), [(10, 30, late), (40, 0, None), (25, 15, late)]);
}

#[test]
fn a_rank_that_gets_no_receipt_sends_no_more_and_keeps_only_its_latest_calls() {
    let mut collector = Collector::new(None);
    // In a group of this size, a piece has 16 calls and a journal 200.
    let mut rank = Rank::new(0, 1000, Duration::ZERO, &mut collector);
    let mut deliveries = Vec::new();
    for number in 0..1000 {
        rank.call(number.into(), number * MILLI, (number + 1) * MILLI);
        deliveries.extend(rank.sender.poll((number + 1) * MILLI));
    }
    assert_eq!(deliveries.len(), 1);
    for delivery in deliveries.into_iter().chain(rank.sender.leave(1000 * MILLI)) {
        collector.take(delivery, 1000 * MILLI);
    }
    let timeline = timeline_of(&mut collector);
    let gap = timeline.calls.iter().find(|call| matches!(call.ending, Ending::Omitted)).unwrap();
    assert_eq!((&*gap.name, gap.start, gap.end), ("799 not kept", MILLI, 800 * MILLI));
    let kept = timeline.calls.iter().filter(|call| call.wait.is_some()).count();
    assert_eq!((kept, timeline.calls.dropped), (201, 799));
}

#[test]
fn calls_that_a_lost_coordinator_has_acknowledged_go_to_the_next_one_too() {
    let (mut lost, mut next) = (Collector::new(None), Collector::new(None));
    let mut rank = Rank::new(0, 1, Duration::ZERO, &mut lost);
    rank.call(0, MILLI, 2 * MILLI);
    rank.deliver(&mut lost, 3 * MILLI);
    rank.sender.change_coordinator();
    rank.deliver(&mut next, 4 * MILLI);
    assert!(timeline_of(&mut next).calls.iter().map(|call| &*call.name).eq(["join", "barrier()"]));
}

#[test]
fn pieces_with_absurd_numbers_and_markup_are_written_as_they_are() {
    let (extremes, mut pieces) = ([Nanos::MIN, 0, Nanos::MAX], Vec::new());
    for (one, other) in extremes.into_iter().flat_map(|one| extremes.map(|other| (one, other))) {
        let (name, source) = ("</script><b>".to_owned(), "\n".to_owned());
        let labels = vec![Label { name, source, group: Some((0, 0)), error: None }];
        let ended =
            [0, 9].map(|label| Call { label, number: 0, start: one, end: other, idle: one });
        let calls =
            Calls { earlier: other as u64, labels, ended: ended.into(), open: ended.into() };
        let (rank, serial) = (usize::MAX, pieces.len() as u64);
        let seat = Seat {
            job: other as u64,
            rank,
            size: 0,
            host: Some(7),
            entered: other,
            first_rank: rank,
        };
        let content = Content::Calls(calls);
        pieces.push(Arc::new(Piece {
            process: one as u64,
            serial,
            seat,
            time: one,
            shift: other,
            content,
        }));
    }
    let (timeline, mut page, mut trace) = (assemble(&pieces, 0), Vec::new(), Vec::new());
    timeline.write_html(&mut page).and(timeline.write_chrome_trace(&mut trace)).unwrap();
    assert!(!String::from_utf8(page).unwrap().contains("<b>"));
    assert!(
        serde_json::from_slice::<serde_json::Value>(&trace).unwrap().to_string().contains("<b>")
    );
}
