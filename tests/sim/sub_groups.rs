//! Sub-groups that only their members make, as PyTorch's backend does.

use std::time::Duration;

use allhands::binding::{set_call_timeout, sub_group};
use allhands::sim::Sim;
use allhands::{Communicator, Error, ErrorKind, Op, Result};
use tokio::time::{Instant, sleep};

const SECOND: Duration = Duration::from_secs(1);

/// Each rank's value, for some seeds.
fn runs<T: Clone>(
    size: usize,
    program: impl AsyncFn(Communicator) -> Result<T>,
) -> impl Iterator<Item = Vec<T>> {
    (0..10).map(move |seed| {
        let outcomes = Sim::new(seed, size).run(&program).unwrap().outcomes;
        outcomes.iter().map(|it| it.value().cloned().expect("no rank fails")).collect()
    })
}

fn blame(error: Error) -> (ErrorKind, Vec<usize>) {
    (error.kind(), error.ranks().to_vec())
}

#[test]
fn members_may_come_late_and_make_one_list_many_times() {
    // More than the 16 members that one rank names to the coordinator.
    let members = Vec::from_iter((1..20).rev());
    let program = async |comm: Communicator| {
        let mut gathered = Vec::new();
        for _ in (0..2).filter(|_| comm.rank() > 0) {
            // Longer than the liveness timeout, within which a link must open.
            sleep(if comm.rank().is_multiple_of(7) { 30 * SECOND } else { Duration::ZERO }).await;
            gathered.push(sub_group(&comm, &members)?.all_gather([comm.rank()]).await?);
        }
        comm.close().await.map(|()| gathered)
    };
    for ranks in runs(20, program) {
        assert!(ranks[1..].iter().all(|it| *it == [members.clone(), members.clone()]));
    }
}

#[test]
fn a_timeout_a_mismatch_or_an_abort_fails_only_the_sub_group() {
    let program = async |comm: Communicator| {
        let (rank, start, mut errors) = (comm.rank(), Instant::now(), Vec::new());
        if rank > 0 {
            // Rank 3 enters the first sub-group only after it has failed.
            sleep(if rank == 3 { 5 * SECOND } else { Duration::ZERO }).await;
            let hasty = sub_group(&comm, &[1, 2, 3])?;
            set_call_timeout(&hasty, SECOND)?;
            // Until it has heard the verdict, it could finish the call with what the others have sent.
            sleep(SECOND / 10).await;
            errors.push(blame(hasty.barrier().await.unwrap_err()));

            let mismatched = sub_group(&comm, &[1, 2, 3])?;
            let sum = mismatched.all_reduce(vec![1u8; 1 + rank / 3], Op::Sum);
            errors.push(blame(sum.await.unwrap_err()));

            let aborted = sub_group(&comm, &[1, 2, 3])?;
            if rank == 2 {
                aborted.abort("no more");
            }
            errors.push(blame(aborted.barrier().await.unwrap_err()));
            assert_eq!(sub_group(&comm, &[1, 2, 3])?.all_reduce([rank], Op::Sum).await?, [6]);
        }
        // Rank 0 waits here for longer than the sub-group's timeout.
        assert_eq!(comm.all_reduce([1], Op::Sum).await?, [4]);
        assert!(start.elapsed() < 10 * SECOND);
        comm.close().await.map(|()| errors)
    };
    let expected = [
        (ErrorKind::Timeout, vec![3]),
        (ErrorKind::Mismatch, vec![3]),
        (ErrorKind::Aborted, vec![2]),
    ];
    for ranks in runs(4, program) {
        assert!(ranks[1..].iter().all(|errors| *errors == expected), "{ranks:?}");
    }
}

#[test]
fn a_receive_has_its_sub_groups_timeout_while_the_rank_also_waits_in_another_group() {
    let program = async |comm: Communicator| {
        let pair = sub_group(&comm, &[0, 1])?;
        set_call_timeout(&pair, SECOND)?;
        if comm.rank() == 1 {
            sleep(10 * SECOND).await;
            return comm.barrier().await.map(|()| None);
        }
        let start = Instant::now();
        let receive = async { (pair.receive::<u8>(1, 0).await, start.elapsed()) };
        let ((received, waited), passed) = futures::join!(receive, async { comm.barrier().await });
        assert!(waited < 3 * SECOND);
        passed.map(|()| Some(blame(received.unwrap_err())))
    };
    assert!(runs(2, program).all(|ranks| ranks[0] == Some((ErrorKind::Timeout, vec![1]))));
}

#[test]
fn a_rank_that_has_left_only_a_sub_group_is_not_blamed_for_a_later_recovery() {
    let program = async |comm: Communicator| {
        let pair = sub_group(&comm, &[0, 1])?;
        if comm.rank() == 0 {
            assert_eq!(blame(pair.barrier().await.unwrap_err()), (ErrorKind::RankLeft, vec![1]));
            return comm.recover().await?.close().await.map(|()| None);
        }
        drop(pair);
        let cause = blame(comm.barrier().await.unwrap_err());
        comm.recover().await?.close().await.map(|()| Some(cause))
    };
    assert!(runs(2, program).all(|ranks| ranks[1] == Some((ErrorKind::Aborted, vec![0]))));
}

#[test]
fn a_failure_of_the_whole_group_ends_a_call_in_a_sub_group() {
    let program = async |comm: Communicator| {
        if comm.rank() == 1 {
            return Ok(blame(sub_group(&comm, &[1, 2])?.barrier().await.unwrap_err()));
        }
        if comm.rank() == 0 {
            comm.abort("no more");
        }
        Ok(blame(comm.barrier().await.unwrap_err()))
    };
    assert!(runs(3, program).flatten().all(|it| it == (ErrorKind::Aborted, vec![0])));
}

#[test]
fn a_member_that_leaves_without_entering_is_named() {
    let program = async |comm: Communicator| match comm.rank() {
        0 => Ok(Some(blame(sub_group(&comm, &[0, 1])?.barrier().await.unwrap_err()))),
        _ => Ok(None),
    };
    assert!(runs(2, program).all(|ranks| ranks[0] == Some((ErrorKind::RankLeft, vec![1]))));
}

#[test]
fn a_wrong_list_or_a_closed_group_is_refused() {
    let program = async |comm: Communicator| {
        let rank = comm.rank();
        for ranks in [&[][..], &[1 - rank], &[rank, rank], &[rank, 2]] {
            let error = sub_group(&comm, ranks).map(drop).unwrap_err();
            assert_eq!(blame(error), (ErrorKind::InvalidInput, vec![rank]));
        }
        let sum = comm.all_reduce([1], Op::Sum).await?;
        comm.clone().close().await?;
        assert_eq!(sub_group(&comm, &[rank]).map(drop).unwrap_err().kind(), ErrorKind::RankLeft);
        Ok(sum)
    };
    assert!(runs(2, program).flatten().all(|sum| sum == [2]));
}
