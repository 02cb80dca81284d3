//! Searches over seeds, as a user would write them.

mod nondeterminism;
mod search;
mod shrinking;

use std::fmt::Debug;
use std::time::Duration;

use allhands::sim::{Checked, Explore, Failure, Finding, Sim};
use allhands::{Communicator, Op, Result};
use tokio::time::sleep;

const SECOND: Duration = Duration::from_secs(1);

/// Counts the ranks once a second, and recovers when it must. Returns each count and the number of recoveries.
async fn count_ranks(mut comm: Communicator) -> Result<(Vec<usize>, usize)> {
    let (mut counts, mut recoveries) = (Vec::new(), 0);
    while counts.len() < 4 {
        sleep(SECOND).await;
        match comm.all_reduce([1], Op::Sum).await {
            Ok([count]) => counts.push(count),
            Err(error) if error.is_recoverable() => {
                comm = comm.recover().await?;
                recoveries += 1;
            }
            Err(error) => return Err(error),
        }
    }
    Ok((counts, recoveries))
}

/// The most recoveries that any rank has made.
fn recoveries(sim: &Sim) -> Checked<usize> {
    let run = sim.run(count_ranks)?;
    Ok(run.outcomes.iter().filter_map(|it| Some(it.value()?.1)).max().unwrap_or(0))
}

#[track_caller]
fn failure<T: Debug>(explore: Explore, test: impl Fn(Sim) -> Checked<T> + Sync) -> Failure {
    let folder = tempfile::tempdir().unwrap();
    match explore.timeline_folder(folder.path()).try_run(test) {
        Err(Finding::Failure(failure)) => *failure,
        other => panic!("expected a failure, but got {other:?}"),
    }
}
