//! Ranks that wait for each other in a circle, and ranks that only seem to.

use std::time::Duration;

use allhands::sim::{Fault, Sim};
use allhands::{Communicator, Config, Error, ErrorKind, Event, Op, Result};
use futures::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep};

const SECOND: Duration = Duration::from_secs(1);

fn sim(size: usize) -> Sim {
    Sim::new(0, size).config(Config::default().call_timeout(20 * SECOND))
}

/// Rank 0's warning, which must come within seconds, and then its error.
fn stuck(size: usize, program: impl AsyncFn(&Communicator) -> Result<()>) -> (String, Error) {
    let run = sim(size).run(async |comm| {
        let (mut events, start) = (comm.events(), Instant::now());
        let warning = async {
            loop {
                match events.next().await {
                    Some(Event::Deadlock(text)) if start.elapsed() < 5 * SECOND => return text,
                    Some(Event::Failed(_)) => return String::new(),
                    _ => {}
                }
            }
        };
        let (warning, outcome) = futures::join!(warning, program(&comm));
        Ok((warning, outcome.unwrap_err()))
    });
    let (warning, error) = run.unwrap().outcomes[0].value().cloned().unwrap();
    assert!(
        warning.starts_with("deadlock") && error.to_string().ends_with(&warning),
        "{warning}\n{error}"
    );
    (warning, error)
}

#[test]
fn a_ring_of_receives_is_shown_without_the_rank_that_only_waits_behind_it() {
    let (warning, error) = stuck(4, async |comm| match comm.rank() {
        3 => comm.barrier().await,
        rank => comm.receive::<u8>((rank + 1) % 3, 7).await.map(drop),
    });
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[0, 1, 2][..]));
    let hop = format!("rank 2 waits for rank 0 in receive from rank 0 with tag 7 at {}:", file!());
    assert!(warning.contains(&hop), "{warning}");
}

#[test]
fn sub_groups_that_are_called_in_opposite_orders_are_told_apart() {
    let (warning, _) = stuck(2, async |comm| {
        let groups = [comm.duplicate().await?, comm.duplicate().await?];
        groups[comm.rank()].all_reduce([1], Op::Sum).await.map(drop)
    });
    assert!(
        warning.contains("in sub-group 1; rank 1 waits") && warning.ends_with("in sub-group 2"),
        "{warning}"
    );
}

#[test]
fn a_wrong_tag_is_pointed_out_whether_its_sender_waits_or_leaves() {
    let program = async |comm: &Communicator| match comm.rank() {
        0 => comm.receive::<u8>(1, 2).await.map(drop),
        _ => comm.send([0u8], 0, 1).await.map(drop),
    };
    let (warning, _) = stuck(2, async |comm| {
        program(comm).await?;
        comm.barrier().await
    });
    assert!(warning.contains("(a message from rank 1 with tag 1 lies unreceived)"), "{warning}");
    let run = sim(2).run(async |comm| program(&comm).await).unwrap();
    assert!(run.outcomes[0].error().unwrap().to_string().contains("with tag 1 lies unreceived"));
}

#[test]
fn receives_from_any_rank_are_stuck_once_everyone_is() {
    stuck(20, async |comm| comm.receive_any::<u8>(None, None).await.map(drop));
}

/// Runs a program that lasts for over `least`, and must meet no error and no claim of a deadlock.
pub fn assert_no_deadlock(
    sim: Sim,
    least: Duration,
    program: impl AsyncFn(&Communicator) -> Result<()>,
) {
    let run = sim.run(async |comm| {
        let events = comm.events();
        program(&comm).await?;
        comm.close().await?;
        Ok(events.any(async |event| matches!(event, Event::Deadlock(_))).await)
    });
    let run = run.unwrap();
    assert!(
        run.duration > least && run.outcomes.iter().all(|it| it.value() == Some(&false)),
        "{run:?}"
    );
}

#[test]
fn receives_in_the_background_are_no_deadlock() {
    assert_no_deadlock(sim(2), 8 * SECOND, async |comm| {
        let receive = comm.receive::<u8>(1 - comm.rank(), 0);
        sleep(9 * SECOND).await;
        comm.send([0u8], 1 - comm.rank(), 0).await?;
        receive.await.map(drop)
    });
}

#[test]
fn a_message_on_its_way_is_no_deadlock() {
    for len in [1, 1 << 20] {
        let stall = Fault::stall(0, 1).at_call(2).lasting(9 * SECOND);
        assert_no_deadlock(sim(2).fault(stall), 8 * SECOND, async |comm| {
            let peer = 1 - comm.rank();
            for send in (0..4).map(|turn| turn % 2 == comm.rank()) {
                match send {
                    true => comm.send(vec![0u8; len], peer, 0).map(|it| it.map(drop)).await?,
                    false => comm.receive::<u8>(peer, 0).await.map(drop)?,
                }
            }
            Ok(())
        });
    }
}

#[test]
fn a_receive_from_any_rank_is_no_deadlock_while_one_computes() {
    assert_no_deadlock(sim(3), 8 * SECOND, async |comm| match comm.rank() {
        0 => {
            comm.receive_any::<u8>(None, None).await?;
            comm.send([0u8], 1, 0).await.map(drop)
        }
        1 => comm.receive::<u8>(0, 0).await.map(drop),
        _ => sleep(9 * SECOND).then(|()| comm.send([0u8], 0, 0)).await.map(drop),
    });
}
