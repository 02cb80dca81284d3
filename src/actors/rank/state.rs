//! The rank actor's logic. It tracks the rank's groups, whether they have failed, and the steps of leaving.
//!
//! The actor tells the state what happens, and the state answers with [`Output`]s. It does no I/O and
//! reads no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::channel::oneshot::Sender;
use humantime::format_duration;
use tracing::{debug, warn};

use crate::engine::{Input, Members};
use crate::error::{Error, ErrorKind, Result, printable};
use crate::protocol::control::{
    Contact, Contacts, Departure, GroupId, Relocation, Report, Stall, Symptom, ToCoordinator,
    ToRank, WORLD, Welcome, heartbeat_period,
};
use crate::protocol::event::Event;

/// How long a shortage of descriptors counts as the cause of a link that would not open.
const SHORTAGE_MEMORY: Duration = Duration::from_secs(3);
/// How long calls made before a verdict may still finish. Without it, a rank that fails just after
/// a call would fail that same call on ranks that are a moment behind.
const GRACE: Duration = Duration::from_millis(100);
/// How long the calls of dropped futures may delay leaving.
pub(crate) const ABANDON_TIMEOUT: Duration = Duration::from_secs(3);

/// What the state asks of the actor.
pub(super) enum Output {
    Tell(ToCoordinator),
    /// Send the groups' reports, as the answer to this probe.
    Heartbeat(u64),
    Inspection,
    /// `was_reset` is as in [`Loss`](crate::net::search::Loss).
    HangUp {
        was_reset: bool,
    },
    Publish(Event),
    Newcomers(usize),
    Learn(Contacts),
    /// Start a coordinator from this snapshot, and tell the present coordinator its address.
    Inherit {
        offer: u32,
        snapshot: Vec<u8>,
    },
    Relocate(Relocation),
    Post(GroupId, Input),
    /// Have a group's engine leave once its calls are done. `wait` is for the other ranks.
    Close {
        group: GroupId,
        wait: bool,
    },
    /// Like `Close`, but the actor drives the engine, whose driver may share a thread with a waiting `drop`.
    Abandon(GroupId),
    /// After the delay, end the unfinished calls of all groups, or `only` those of one group. Without an
    /// `error`, they end as the calls of a closed rank do.
    CancelAfter {
        delay: Duration,
        only: Option<GroupId>,
        error: Option<Error>,
    },
    Departed(GroupId, Departure),
    Stalled {
        waiter: usize,
        stall: Stall,
    },
    Verdict(Sender<Error>, Error),
    Closed(Sender<Result<()>>, Result<()>),
    Stop,
}

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum Stage {
    #[default]
    Member,
    /// Waiting for our calls, and then for the other ranks.
    Closing,
    /// Waiting only for our calls.
    Leaving,
    SaidGoodbye,
}

#[derive(Default)]
pub(super) struct State {
    own: (usize, Contact),
    size: usize,
    /// The other rank in whose process the coordinator runs, if one does.
    host: Option<(usize, Contact)>,
    stage: Stage,
    /// The groups whose engines have not left yet.
    groups: BTreeSet<GroupId>,
    /// For each group that has not ended, where to send the outcome of closing it.
    closers: BTreeMap<GroupId, Sender<Result<()>>>,
    /// The verdict.
    failure: Option<Error>,
    /// The callers that wait to be told the verdict, each with the group that it has aborted.
    aborters: Vec<(GroupId, Sender<Error>)>,
    /// The first departure that failed a call of ours.
    overrun: Option<Error>,
    /// The world group's `Leave`, which is sent last so that its `close` covers what happened in the
    /// sub-groups.
    held_leave: Option<(Report, bool)>,
    /// How many groups' links are still delivering.
    draining: usize,
    is_connected: bool,
    liveness_timeout: Duration,
    /// Counted in heartbeats sent, so that a pause of our own is not held against the coordinator.
    silence: Duration,
    probe: u64,
    newcomers: usize,
    /// When we last could not accept a connection, and why.
    shortage: Option<(Duration, String)>,
    outputs: Vec<Output>,
}

impl State {
    pub fn new(welcome: &Welcome, liveness_timeout: Duration) -> Self {
        let Welcome { rank, size, ref contact, ref contacts, host, .. } = *welcome;
        let host = host.filter(|&host| host != rank);
        Self {
            own: (rank, Contact::clone(contact)),
            size,
            host: host.and_then(|host| Some((host, contacts.get(&host)?.clone()))),
            is_connected: true,
            liveness_timeout,
            // The first heartbeat tells the coordinator that the welcome has arrived.
            outputs: vec![Output::Heartbeat(0)],
            ..Self::default()
        }
    }

    /// Takes the next step of departing if its time has come, and returns what is to be done.
    pub fn poll(&mut self) -> Vec<Output> {
        if self.stage != Stage::Member && self.groups.is_empty() {
            if let Some((report, wait)) = self.held_leave.take() {
                self.tell(ToCoordinator::Leave { report, wait });
            }
            let is_closed = self.stage == Stage::Closing && self.closers.is_empty();
            if self.stage == Stage::Leaving || is_closed {
                self.stage = Stage::SaidGoodbye;
                self.tell(ToCoordinator::Goodbye);
            }
            if self.stage == Stage::SaidGoodbye && !self.is_connected && self.draining == 0 {
                self.outputs.push(Output::Stop);
            }
        }
        std::mem::take(&mut self.outputs)
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Whether this rank has lost its coordinator and is not leaving.
    pub fn needs_coordinator(&self) -> bool {
        !self.is_connected && self.stage == Stage::Member
    }

    /// Whether the group has failed by losing the rank that ran its coordinator.
    pub fn has_lost_host(&self) -> bool {
        let is_blamed = |(error, &(host, _)): (&Error, &(usize, Contact))| {
            error.kind() == ErrorKind::RankLost && error.ranks() == [host]
        };
        !self.is_connected && self.failure.as_ref().zip(self.host.as_ref()).is_some_and(is_blamed)
    }

    /// How often to call [`tick`](Self::tick).
    pub fn heartbeat_period(&self) -> Duration {
        heartbeat_period(self.size, self.liveness_timeout)
    }

    pub fn tick(&mut self) {
        if self.silence >= self.liveness_timeout {
            let timeout = format_duration(self.liveness_timeout);
            self.lose_coordinator(&format!("it was silent for {timeout}"), false);
        } else if self.is_connected {
            self.silence += self.heartbeat_period();
            self.send_heartbeat();
        }
    }

    pub fn note_sign_of_life(&mut self) {
        self.silence = Duration::ZERO;
    }

    pub fn hear(&mut self, message: ToRank, now: Duration) {
        self.note_sign_of_life();
        match message {
            _ if !self.is_connected => {}
            ToRank::Probe(probe) => {
                self.report_shortage(now);
                self.probe = probe;
                self.send_heartbeat();
            }
            ToRank::Inspect(probe) => {
                self.outputs.push(Output::Inspection);
                self.probe = probe;
                self.send_heartbeat();
            }
            ToRank::Deadlock(text) => self.publish(Event::Deadlock(printable(&text))),
            ToRank::Left { group, departure } => {
                self.outputs.push(Output::Departed(group, departure))
            }
            ToRank::Closing { group, departure } => {
                self.outputs.push(Output::Post(group, Input::Closing(departure)))
            }
            ToRank::Closed { group, error } => {
                self.closed(group, error.map_or(Ok(()), |cause| Err(cause.into())))
            }
            ToRank::Failed(cause) => self.fail(cause.into()),
            ToRank::SubGroupFailed(group, cause) => self.end_calls(Some(group), &cause.into()),
            ToRank::Heartbeat { newcomers, .. } => {
                if std::mem::replace(&mut self.newcomers, newcomers) != newcomers {
                    self.outputs.push(Output::Newcomers(newcomers));
                    self.publish(Event::Newcomers(newcomers));
                }
            }
            ToRank::Warning(text) => warn!("{}", printable(&text)),
            ToRank::Awaited { waiter, stall } => {
                self.outputs.push(Output::Stalled { waiter, stall })
            }
            ToRank::Contacts(contacts) => self.outputs.push(Output::Learn(contacts)),
            ToRank::Inherit { offer, snapshot } if self.stage == Stage::Member => {
                self.outputs.push(Output::Inherit { offer, snapshot })
            }
            ToRank::Inherit { offer, .. } => {
                self.tell(ToCoordinator::Inherited { offer, address: None })
            }
            ToRank::Relocate { to, .. } => {
                self.host = Some(to.host.clone()).filter(|(host, _)| *host != self.own.0);
                self.outputs.push(Output::Relocate(*to));
            }
            ToRank::Welcome(_)
            | ToRank::Refused(_)
            | ToRank::Propose(_)
            | ToRank::Redirect(_)
            | ToRank::ListenOn(_)
            | ToRank::Trace(_)
            | ToRank::Status(_) => {}
        }
    }

    pub fn lose_coordinator(&mut self, why: &str, was_reset: bool) {
        if !std::mem::take(&mut self.is_connected) {
            return;
        }
        // If the coordinator is alive after all, hanging up tells it that we have given up on it.
        self.outputs.push(Output::HangUp { was_reset });
        if self.stage != Stage::SaidGoodbye {
            self.fail(match &self.host {
                Some((rank, contact)) => Error::blaming(
                    ErrorKind::RankLost,
                    [*rank],
                    format!("rank {rank} ({contact}) was lost, and its coordinator too: {why}"),
                ),
                None => Error::new(
                    ErrorKind::CoordinatorLost,
                    format!("the coordinator was lost: {why}"),
                ),
            });
        }
    }

    /// The rank has entered a group. `closer` gets the outcome of closing it.
    pub fn open(&mut self, members: &Members, closer: Sender<Result<()>>) {
        let Members { group, fails_alone, .. } = *members;
        self.groups.insert(group);
        if group != WORLD {
            self.tell(ToCoordinator::Open { group, next: members.next(), fails_alone });
        }
        self.closers.insert(group, closer);
        if let Some(error) = self.failure.clone() {
            self.outputs.push(Output::Post(group, Input::Enforce(error.clone())));
            self.closed(group, Err(error));
        }
        if self.stage != Stage::Member {
            self.outputs.push(Output::Abandon(group));
        }
    }

    /// Asks for a verdict, unless there is one, and tells it to `aborter`.
    pub fn abort(&mut self, group: GroupId, error: &Error, aborter: Sender<Error>) {
        if let Some(verdict) = &self.failure {
            return self.outputs.push(Output::Verdict(aborter, verdict.clone()));
        }
        self.aborters.push((group, aborter));
        self.send_heartbeat();
        self.tell(ToCoordinator::Fail(group, error.into()));
    }

    /// As [`abort`](Self::abort), unless a departure has failed our calls, which is then the cause.
    pub fn recover(&mut self, error: Error, aborter: Sender<Error>) {
        self.abort(WORLD, &self.overrun.clone().unwrap_or(error), aborter);
    }

    /// Notes that a peer's departure has failed a call, so that `recover` can name it as the cause. If the
    /// call's sub-group `fails_alone`, the program may go on, so the departure is not kept.
    pub fn overran(&mut self, departure: Error, fails_alone: bool) {
        self.overrun = self.overrun.take().or((!fails_alone).then_some(departure));
        self.send_heartbeat();
    }

    pub fn suspect(&mut self, symptom: Symptom) {
        // The heartbeat reports our calls, and a mismatch among them may explain the symptom.
        self.send_heartbeat();
        self.tell(ToCoordinator::Symptom(symptom));
    }

    pub fn note_shortage(&mut self, why: String, now: Duration) {
        self.shortage = Some((now, why));
    }

    /// Leaves every group. With `wait`, it also waits for the other ranks to leave.
    pub fn depart(&mut self, wait: bool) {
        let stage = if wait { Stage::Closing } else { Stage::Leaving };
        if self.stage >= stage {
            return;
        }
        self.stage = stage;
        self.outputs.extend(self.groups.iter().map(|&group| match wait {
            true => Output::Close { group, wait: group == WORLD },
            false => Output::Abandon(group),
        }));
        if !wait {
            let delay = ABANDON_TIMEOUT;
            self.outputs.push(Output::CancelAfter { delay, only: None, error: None });
        }
    }

    /// A group's engine has left, and its links are delivering until [`drained`](Self::drained).
    pub fn left(&mut self, report: Report, wait: bool, error: Option<Error>) {
        self.groups.remove(&report.group);
        self.draining += 1;
        let wait = wait && error.is_none();
        if !wait {
            self.closed(report.group, error.map_or(Ok(()), Err));
        }
        match report.group {
            WORLD if self.stage == Stage::Closing => self.held_leave = Some((report, wait)),
            _ => self.tell(ToCoordinator::Leave { report, wait }),
        }
    }

    pub fn drained(&mut self) {
        self.draining -= 1;
    }

    pub fn tell(&mut self, message: ToCoordinator) {
        self.outputs.push(Output::Tell(message));
    }

    fn send_heartbeat(&mut self) {
        self.outputs.push(Output::Heartbeat(self.probe));
    }

    /// Publishes nothing once we are leaving, because another group may have replaced this group by then.
    fn publish(&mut self, event: Event) {
        self.outputs.extend((self.stage == Stage::Member).then_some(Output::Publish(event)));
    }

    fn closed(&mut self, group: GroupId, outcome: Result<()>) {
        self.outputs.extend(self.closers.remove(&group).map(|it| Output::Closed(it, outcome)));
    }

    /// Fails the group if we have just been unable to accept a link. Only we know why, since the rank
    /// that dialled sees only that nobody answers.
    fn report_shortage(&mut self, now: Duration) {
        let recent = self.shortage.take().filter(|(when, _)| now < *when + SHORTAGE_MEMORY);
        if let Some((_, why)) = recent.filter(|_| self.groups.contains(&WORLD)) {
            let (rank, contact) = &self.own;
            let text = format!("rank {rank} ({contact}) cannot accept a link: {why}");
            let error = Error::blaming(ErrorKind::LinkLost, [*rank], text);
            self.tell(ToCoordinator::Fail(WORLD, (&error).into()));
        }
    }

    fn fail(&mut self, error: Error) {
        if self.failure.is_none() {
            debug!(%error, "the group has failed");
            self.publish(Event::Failed(error.clone()));
            self.end_calls(None, &error);
            self.failure = Some(error);
        }
    }

    /// Passes a verdict on to the callers in all groups, or `only` to the callers in one group.
    fn end_calls(&mut self, only: Option<GroupId>, error: &Error) {
        let is_meant = |group: GroupId| only.is_none_or(|it| it == group);
        for &group in self.groups.iter().filter(|&&group| is_meant(group)) {
            self.outputs.push(Output::Post(group, Input::Failed(error.clone())));
        }
        self.outputs.push(Output::CancelAfter { delay: GRACE, only, error: Some(error.clone()) });
        // Last, so that the engines have heard before any caller does.
        for (_, aborter) in self.aborters.extract_if(.., |(group, _)| is_meant(*group)) {
            self.outputs.push(Output::Verdict(aborter, error.clone()));
        }
        for (_, closer) in self.closers.extract_if(.., |&group, _| is_meant(group)) {
            self.outputs.push(Output::Closed(closer, Err(error.clone())));
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::channel::oneshot::channel;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Rank 1 of 2, in the world, with the coordinator in the process of `host`.
    fn member(host: Option<usize>) -> State {
        let (host_name, address) = ("a".to_owned(), String::new());
        let contact = Contact { host: host_name, process: 7, address, ..Contact::default() };
        let contacts = Contacts::new([(0, contact)].into());
        let welcome = Welcome { rank: 1, size: 2, contacts, host, ..Welcome::default() };
        let mut state = State::new(&welcome, SECOND);
        state.open(&Members::of_world(&welcome), channel().0);
        state
    }

    fn words(state: &mut State) -> Vec<String> {
        let word = |output| match output {
            Output::Tell(ToCoordinator::Leave { wait, .. }) => format!("leave, wait {wait}"),
            Output::Tell(ToCoordinator::Fail(_, cause)) => format!("fail: {}", Error::from(cause)),
            Output::Tell(message) => format!("{message:?}"),
            Output::Verdict(_, error) => format!("verdict: {error}"),
            Output::Closed(_, outcome) => format!("closed: {:?}", outcome.map_err(|it| it.kind())),
            Output::Post(_, Input::Failed(_)) => "refuse calls".to_owned(),
            Output::Close { .. } => "close".to_owned(),
            Output::Abandon(_) => "abandon".to_owned(),
            Output::Stop => "stop".to_owned(),
            _ => String::new(),
        };
        state.poll().into_iter().map(word).filter(|word| !word.is_empty()).collect()
    }

    #[test]
    fn closing_waits_for_the_engine_the_other_ranks_the_coordinator_and_the_links() {
        let mut state = member(None);
        state.depart(true);
        assert_eq!(words(&mut state), ["close"]);
        state.left(Report::default(), true, None);
        assert_eq!(words(&mut state), ["leave, wait true"]);
        state.hear(ToRank::Closed { group: WORLD, error: None }, SECOND);
        assert_eq!(words(&mut state), ["closed: Ok(())", "Goodbye"]);
        state.lose_coordinator("the connection closed", false);
        assert!(words(&mut state).is_empty() && state.failure().is_none());
        state.drained();
        assert_eq!(words(&mut state), ["stop"]);
    }

    #[test]
    fn an_abort_is_answered_with_the_verdict_even_if_that_is_another_cause() {
        let mut state = member(None);
        state.abort(WORLD, &Error::new(ErrorKind::Aborted, "ours"), channel().0);
        assert_eq!(words(&mut state), ["fail: ours"]);
        state.hear(ToRank::Failed((&Error::new(ErrorKind::RankLost, "theirs")).into()), SECOND);
        assert_eq!(words(&mut state), ["refuse calls", "verdict: theirs", "closed: Err(RankLost)"]);
        state.lose_coordinator("the connection closed", false);
        state.abort(WORLD, &Error::new(ErrorKind::Aborted, "again"), channel().0);
        assert_eq!(words(&mut state), ["verdict: theirs"]);
    }

    #[test]
    fn a_silent_coordinator_is_given_up_and_its_host_is_blamed() {
        for (host, kind) in [(None, ErrorKind::CoordinatorLost), (Some(0), ErrorKind::RankLost)] {
            let mut state = member(host);
            (0..4).for_each(|_| state.tick());
            state.hear(ToRank::Heartbeat { newcomers: 0, handled: 0 }, SECOND);
            (0..5).for_each(|_| state.tick());
            assert!(state.failure().is_none());
            state.tick();
            let error = state.failure().unwrap();
            assert_eq!((error.kind(), error.ranks()), (kind, host.as_slice()));
        }
    }

    #[test]
    fn only_a_recent_shortage_of_descriptors_is_reported() {
        for (asked, reports) in [(2 * SECOND, 1), (9 * SECOND, 0)] {
            let mut state = member(None);
            state.note_shortage("too many open files".to_owned(), SECOND);
            state.hear(ToRank::Probe(1), asked);
            assert_eq!(words(&mut state).len(), reports);
        }
    }
}
