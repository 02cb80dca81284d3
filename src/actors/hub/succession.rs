//! Decides where the parties go that wait in the forming job without a place.
//!
//! Such a party is an *applicant*, which has called `recover` or `admit`, or a *newcomer*, which has
//! joined while a job was running. An *incumbent* is a party of the latest job that is alive and has not
//! said what it will do next. Nothing is decided while there are incumbents, unless an applicant has
//! waited for its recovery timeout. Then the applicants form a group, with any newcomers that they
//! take. If there are no applicants, the newcomers start a new job.

use std::sync::Arc;
use std::time::Duration;

use super::job::Job;
use super::party::{Party, Standing};
use crate::error::{Error, ErrorKind};
use crate::protocol::grpc::membership::{Placement, Survivor};

/// What the hub knows of the job that the applicants come from.
pub(super) enum Earlier {
    /// The hub has been restarted since, or has served no job yet.
    Unknown,
    Known {
        has_incumbents: bool,
    },
}

/// The newcomers that wait in `forming`.
pub(super) fn newcomers(forming: &Job) -> impl Iterator<Item = &Party> {
    forming.parties().filter(|it| matches!(it.standing, Standing::Newcomer) && it.is_connected())
}

/// Makes the decision if it is due. Returns the members of a new group, placed and in rank order,
/// which it has taken out of `forming`.
pub(super) fn decide(forming: &mut Job, earlier: Earlier, now: Duration) -> Option<Vec<Party>> {
    let has_incumbents = matches!(earlier, Earlier::Known { has_incumbents: true });
    let mut applicants: Vec<_> =
        forming.parties().filter_map(|it| Some((it.caller.rank, it.application()?))).collect();
    applicants.sort_by_key(|(_, application)| application.earlier_rank);
    let applications = || applicants.iter().map(|&(_, application)| application);
    let Some(earlier_parties) = applications().next().map(|it| &it.predecessor.parties) else {
        let founders = forming.seats.iter_mut().flatten().filter(|it| !it.is_placed());
        founders.filter(|_| !has_incumbents).for_each(|party| party.place(Arc::default()));
        return None;
    };

    let is_overdue = applications().any(|it| now >= it.deadline);
    let is_missing = |&party: &u32| forming.seats[party as usize].is_none();
    let expects_more = has_incumbents
        || applications().any(|it| it.was_given_up) && earlier_parties.iter().any(is_missing);
    if expects_more && !is_overdue {
        return None;
    }

    let least = applications().map(|it| it.predecessor.min_ranks as usize).max().unwrap_or(0);
    let wanted = match applications().any(|it| it.predecessor.is_admission) {
        true => usize::MAX,
        false => least.saturating_sub(applicants.len()),
    };
    let taken = newcomers(forming).take(wanted).map(|party| party.caller.rank);
    let seats: Vec<usize> = applicants.iter().map(|&(seat, _)| seat).chain(taken).collect();
    let (survived, had) = (applicants.len(), earlier_parties.len());
    // Before it was restarted, the hub may have let the other half go on.
    let problem = if matches!(earlier, Earlier::Unknown) && 2 * survived <= had {
        format!("only {survived} of {had} ranks came back to a restarted hub, which is no majority")
    } else if seats.len() < least {
        format!("only {} of {had} ranks can go on, and min_ranks is {least}", seats.len())
    } else {
        let survivors = applications().map(|it| Survivor {
            earlier_rank: it.earlier_rank as u32,
            finished: it.predecessor.finished,
        });
        let parties = seats.iter().map(|&seat| seat as u32).collect();
        let placement = Arc::new(Placement { parties, survivors: survivors.collect() });
        let members = seats.iter().filter_map(|&seat| forming.seats[seat].take());
        let place = |(rank, mut party): (usize, Party)| {
            party.rank = rank;
            party.place(placement.clone());
            party
        };
        return Some(members.enumerate().map(place).collect());
    };
    if is_overdue {
        tracing::warn!("no group can take over: {problem}");
        let refusal = Error::new(ErrorKind::Join, problem);
        let applicants = forming.seats.iter_mut().flatten().filter(|it| it.application().is_some());
        applicants.for_each(|party| party.dismiss(Err(refusal.clone())));
    }
    None
}
