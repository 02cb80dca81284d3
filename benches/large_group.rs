//! Takes simulated groups up to the largest through a join, an all-reduce, a kill and a recovery.
//! Give other sizes as arguments.

use std::time::{Duration, Instant};

use allhands::sim::{COORDINATOR, Fault, Network, Run, Sim};
use allhands::{ErrorKind, Op, Result};
use tokio::time::sleep;

const VICTIM: usize = 3;

fn sim(ranks: usize) -> Sim {
    Sim::new(0, ranks).network(Network::datacentre().ranks_per_host(8))
}

fn coordinators_bytes<T>(run: &Run<T>) -> u64 {
    let links = run.bytes.iter().filter(|((from, to), _)| [from, to].contains(&&COORDINATOR));
    links.map(|(_, bytes)| bytes).sum()
}

fn idle(ranks: usize, seconds: u64) -> Result<Run<()>> {
    sim(ranks).run(async |comm| {
        sleep(Duration::from_secs(seconds)).await;
        comm.close().await
    })
}

fn survive_a_kill(ranks: usize) -> Result<()> {
    let run = sim(ranks).fault(Fault::crash(VICTIM).at_call(2)).run(async |comm| {
        assert_eq!(comm.all_reduce([1], Op::Sum).await?, [ranks]);
        let error = comm.barrier().await.and(comm.barrier().await).expect_err("a rank is dead");
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[VICTIM][..]), "{error}");
        let comm = comm.recover().await?;
        assert_eq!(comm.all_reduce([1], Op::Sum).await?, [ranks - 1]);
        comm.close().await
    })?;
    assert_eq!(run.outcomes.iter().filter_map(|outcome| outcome.value()).count(), ranks - 1);
    Ok(())
}

fn peak_gib() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    peak.and_then(|kib| kib.trim().parse().ok()).unwrap_or(f64::NAN) / (1 << 20) as f64
}

fn main() -> Result<()> {
    let given = Vec::from_iter(std::env::args().filter_map(|argument| argument.parse().ok()));
    println!(
        "| Ranks | Join and close | Bytes for that | Heartbeats, bytes a second | With a kill, real time | Peak memory |"
    );
    for ranks in if given.is_empty() { vec![64, 4096, 16_384, 65_536] } else { given } {
        let (joined, idled) = (idle(ranks, 0)?, idle(ranks, 10)?);
        let (bytes, start) = (coordinators_bytes(&joined), Instant::now());
        survive_a_kill(ranks)?;
        println!(
            "| {ranks} | {:.1?} | {bytes} | {} | {:.1?} | {:.2} GiB |",
            joined.duration,
            (coordinators_bytes(&idled) - bytes) / 10,
            start.elapsed(),
            peak_gib()
        );
    }
    Ok(())
}
