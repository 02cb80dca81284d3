//! Prints the tables of `docs/simulation.md`. The times are virtual, so every run gives the same.

use std::time::Duration;

use allhands::sim::{Network, Sim};
use allhands::{Algorithm, Config, Op, Result};
use tokio::time::Instant;

const KIB: usize = 1024;
/// All the ranks' buffers are in this process.
const MAX_TOTAL_BYTES: usize = 1 << 30;

fn main() -> Result<()> {
    let networks = [("datacentre", Network::datacentre()), ("wide area", Network::wide_area())];
    for (name, network) in &networks {
        println!("\nAll-reduce, {name}\n");
        scaling(network)?;
    }
    for (name, network) in &networks {
        println!("\nAlgorithms, {name}\n");
        thresholds(network)?;
    }
    Ok(())
}

/// The time of an all-reduce of each size, from the last rank's start to the last rank's end. The
/// links are open by then.
fn times(sim: Sim, sizes: &[usize]) -> Result<Vec<Duration>> {
    let run = sim.run(async |comm| {
        let mut ends = Vec::new();
        for &bytes in sizes {
            let buffer = comm.all_reduce(vec![0u32; bytes / 4], Op::Sum).await?;
            comm.barrier().await?;
            let start = Instant::now();
            comm.all_reduce(buffer, Op::Sum).await?;
            ends.push([start, Instant::now()]);
        }
        comm.close().await.map(|()| ends)
    })?;
    let last = |size: usize, which: usize| {
        let ranks = run.outcomes.iter().map(|outcome| outcome.value().expect("nothing fails"));
        ranks.map(|ends| ends[size][which]).max().expect("there is a rank")
    };
    Ok((0..sizes.len()).map(|size| last(size, 1) - last(size, 0)).collect())
}

fn millis(time: &Duration) -> String {
    let millis = time.as_secs_f64() * 1000.0;
    format!("{millis:.*}", 2usize.saturating_sub(millis.log10() as usize))
}

fn scaling(network: &Network) -> Result<()> {
    println!("| Ranks | 8 B | 64 KiB | 1 MiB | 16 MiB |");
    for ranks in [8, 64, 512, 4096] {
        let mut sizes = vec![8, 64 * KIB, KIB * KIB, 16 * KIB * KIB];
        sizes.retain(|bytes| bytes * ranks <= MAX_TOTAL_BYTES);
        let times = times(Sim::new(0, ranks).network(network.clone()), &sizes)?;
        println!("| {ranks} | {} |", times.iter().map(millis).collect::<Vec<_>>().join(" | "));
    }
    Ok(())
}

fn thresholds(network: &Network) -> Result<()> {
    use Algorithm::*;
    println!("| Ranks | Size | auto | recursive_doubling | halving_doubling | ring |");
    let sizes = [8, 32, 64, 128, 512, 2048, 8192].map(|kib| kib * KIB);
    for ranks in [12, 16, 48, 64] {
        let sim = |algorithm| {
            Sim::new(0, ranks)
                .network(network.clone())
                .config(Config::default().algorithm(algorithm))
        };
        let columns = [Auto, RecursiveDoubling, HalvingDoubling, Ring]
            .map(|algorithm| times(sim(algorithm), &sizes));
        let columns = columns.into_iter().collect::<Result<Vec<_>>>()?;
        for (row, bytes) in sizes.iter().enumerate() {
            let cells: Vec<String> = columns.iter().map(|column| millis(&column[row])).collect();
            println!("| {ranks} | {} KiB | {} |", bytes / KIB, cells.join(" | "));
        }
    }
    Ok(())
}
