//! Virtual time and the model of the links.

use std::time::Duration;

use allhands::sim::{Link, Network, Outcome, Sim};
use allhands::{Algorithm, Config, ErrorKind, Op};
use tokio::time::{Instant, sleep};

const LATENCY: Duration = Duration::from_micros(25);
const GIGABIT: u64 = 1_000_000_000;

/// How long the last rank takes over the second of two all-reduces, and rank 0's bytes to rank 1.
fn all_reduce(sim: Sim, bytes: usize) -> (f64, u64) {
    let run = sim.run(async |comm| {
        let buffer = comm.all_reduce(vec![1u8; bytes], Op::Max).await?;
        let (before, start) = (comm.stats().bytes_sent, Instant::now());
        comm.all_reduce(buffer, Op::Max).await?;
        Ok((start.elapsed(), comm.stats().bytes_sent - before))
    });
    let run = run.unwrap();
    let (time, _) = run.outcomes.iter().map(|outcome| outcome.value().unwrap()).max().unwrap();
    (time.as_secs_f64(), run.bytes[&(0, 1)])
}

#[test]
fn a_ring_sends_its_share_in_the_time_that_the_formula_gives() {
    for (size, bytes, latency) in [
        (4, 4 << 20, LATENCY),
        (8, 8 << 10, LATENCY),
        (6, 6 << 18, 10 * LATENCY),
        (16, 1 << 20, 1000 * LATENCY),
    ] {
        let sim = Sim::new(0, size).network(Network::new(Link::new(latency, 10 * GIGABIT)));
        let (time, sent) =
            all_reduce(sim.config(Config::default().algorithm(Algorithm::Ring)), bytes);
        let (rounds, part) = (2 * (size - 1), bytes / size);
        let formula = rounds as f64 * (latency.as_secs_f64() + part as f64 * 8.0 / 1e10);
        assert!((time / formula - 1.0).abs() < 0.1, "{size} ranks: {time} for {formula}");
        // Two calls and one handshake. Each block has 12 bytes of chunk header and 24 of frame header,
        // and from 2 KiB another 24 of padding.
        let headers = if part < 2048 { 36 } else { 60 };
        let framed = 2 * rounds * (part + headers * part.div_ceil(256 << 10));
        assert!((0..200).contains(&(sent - framed as u64)), "{size} ranks: {sent} for {framed}");
    }
}

#[test]
fn a_ring_with_several_blocks_in_a_part_beats_the_formula() {
    let sim = Sim::new(0, 6).network(Network::new(Link::new(100 * LATENCY, 10 * GIGABIT)));
    let (time, _) = all_reduce(sim.config(Config::default().algorithm(Algorithm::Ring)), 6 << 20);
    // The first of a part's four blocks makes ten hops, and the others follow it.
    let block = f64::from(256 << 10) * 8.0 / 1e10;
    let pipelined = 10.0 * (0.0025 + block) + 3.0 * block;
    assert!((time / pipelined - 1.0).abs() < 0.1, "{time} for {pipelined}");
}

#[test]
fn the_ranks_of_a_host_share_its_link() {
    let time = |algorithm| {
        let network = Network::new(Link::new(LATENCY, GIGABIT)).ranks_per_host(4);
        all_reduce(
            Sim::new(0, 8).network(network).config(Config::default().algorithm(algorithm)),
            1 << 20,
        )
        .0
    };
    let one_buffer = f64::from(8 << 20) / 1e9;
    // In the last round all four ranks of a host send their whole buffer to the other.
    assert!((4.0..4.4).contains(&(time(Algorithm::RecursiveDoubling) / one_buffer)));
    assert!((1.0..1.1).contains(&(time(Algorithm::Auto) / one_buffer)));
}

#[test]
fn jitter_loss_and_a_slow_direction_each_cost_time() {
    let link = Link::new(LATENCY, GIGABIT);
    let time = |network| all_reduce(Sim::new(0, 2).network(network), 100_000).0;
    let flawless = time(Network::new(link));
    for worse in [
        Network::new(link.jitter(100 * LATENCY)),
        Network::new(link.loss(0.1)),
        Network::new(link).link(1, 0, Link::new(LATENCY, GIGABIT / 10)),
    ] {
        assert!(time(worse.clone()) > 2.0 * flawless, "{worse:?}");
    }
}

#[test]
fn a_users_sleep_is_virtual_and_never_early() {
    let run = Sim::new(0, 2).run(async |comm| {
        for nap in [Duration::from_millis(1), Duration::from_secs(600)] {
            comm.barrier().await?;
            let start = Instant::now();
            sleep(nap).await;
            assert!((nap..=nap + Duration::from_millis(1)).contains(&start.elapsed()));
        }
        comm.close().await
    });
    assert_eq!(run.unwrap().duration.as_secs(), 600);
}

#[test]
fn a_deadlock_says_what_each_rank_waits_for() {
    let line = line!() + 2;
    let run = Sim::new(0, 2).run(async |comm| match comm.rank() {
        0 => comm.barrier().await,
        _ => comm.receive::<u8>(0, 7).await.map(drop),
    });
    let run = run.unwrap();
    let (first, second) = (format!("{}:{line}", file!()), format!("{}:{}", file!(), line + 1));
    let expected = format!(
        "deadlock: rank 0 waits in barrier() at {first}; rank 1 waits in receive from rank 0 with tag 7 at {second}"
    );
    assert_eq!(run.deadlock, Some(expected));
    assert!(matches!(run.outcomes[..], [Outcome::Stuck, Outcome::Stuck]));
}

#[test]
fn a_rank_that_spins_or_waits_for_nothing_meets_the_time_limit() {
    let run = Sim::new(0, 1).time_limit(Duration::from_millis(50)).run::<()>(async |comm| {
        loop {
            comm.barrier().await?;
        }
    });
    assert!(run.unwrap().deadlock.unwrap().starts_with("the time limit has passed"));
    let run = Sim::new(0, 1)
        .time_limit(Duration::from_secs(60))
        .run::<()>(async |_comm| std::future::pending().await);
    assert_eq!(run.unwrap().deadlock.unwrap(), "the time limit has passed: rank 0 is in no call");
}

#[tokio::test]
async fn a_simulation_inside_a_runtime_is_an_error() {
    assert_eq!(Sim::new(0, 1).run(async |_| Ok(())).unwrap_err().kind(), ErrorKind::Config);
}

#[test]
fn a_short_link_gains_connections_only_if_it_loses_packets() {
    const BYTES: usize = 16 << 20;
    let headers = |loss| {
        let network = Network::new(Link::new(LATENCY, GIGABIT).loss(loss));
        all_reduce(Sim::new(0, 2).network(network), BYTES).1 as usize - 2 * BYTES
    };
    // Over several connections a chunk has 32 KiB, and over one a whole block.
    assert!(headers(0.0) < 2 * BYTES / (256 << 10) * 60 + 1000);
    assert!(headers(0.01) > BYTES / (32 << 10) * 12);
}

#[test]
fn a_rank_may_leave_while_its_link_is_gaining_connections() {
    for seed in 0..150 {
        let network = Network::new(Link::new(LATENCY * (1 + seed as u32 % 7), GIGABIT).loss(0.01));
        let message = Vec::from_iter(0..66_000 + 1500 * seed as u32);
        let run = Sim::new(seed, 2).network(network).run(async |comm| match comm.rank() {
            0 => comm.broadcast(message.clone(), 0).await,
            _ => comm.broadcast(vec![0; message.len()], 0).await,
        });
        assert!(run.unwrap().outcomes.iter().all(|it| it.value() == Some(&message)), "seed {seed}");
    }
}
