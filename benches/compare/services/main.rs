//! Times a small ask between two processes over loopback TCP, with allhands, ractor_cluster and tonic.
//!
//! ```sh
//! cargo run --release --manifest-path benches/compare/services/Cargo.toml
//! ```
//!
//! The request is a number, and the answer is the next number. Each round runs every contender once, in a
//! fresh pair of processes. The table has the medians over the rounds.

mod fleet;
mod grpc;
mod ractor_node;

use std::env::{args, current_exe};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use tokio::runtime::Builder;
use tokio::task::JoinHandle;

const ROUNDS: usize = 7;
const WARM_UP: Duration = Duration::from_millis(200);
const DURATION: Duration = Duration::from_millis(700);
const AT_ONCE: usize = 64;

/// Each peer runs on both of tokio's schedulers, and the better figure counts.
const CONTENDERS: [&str; 6] = [
    "allhands, join_local",
    "allhands, join",
    "ractor_cluster, one thread",
    "ractor_cluster, thread pool",
    "tonic, one thread",
    "tonic, thread pool",
];
const OURS: usize = 2;

/// Prints the mean round trip in microseconds, and then the asks per second with many at once.
/// `spawn_asker` starts a task that asks until the given time, in the way that the contender's users would.
async fn measure(spawn_asker: impl Fn(Instant) -> JoinHandle<u64>) {
    let rate = async |tasks, duration| {
        let began = Instant::now();
        let counts = try_join_all((0..tasks).map(|_| spawn_asker(began + duration))).await.unwrap();
        counts.iter().sum::<u64>() as f64 / began.elapsed().as_secs_f64()
    };
    rate(AT_ONCE, WARM_UP).await;
    rate(1, WARM_UP).await;
    println!("{} {}", 1e6 / rate(1, DURATION).await, rate(AT_ONCE, DURATION).await);
}

/// Asks until `end`, checks each answer, and returns the number of answers.
async fn ask_until<F: Future<Output = u64>>(end: Instant, ask: impl Fn(u64) -> F) -> u64 {
    let mut number = 0;
    while Instant::now() < end {
        assert_eq!(ask(number).await, number + 1);
        number += 1;
    }
    number
}

/// A server runs until it is killed.
fn play(contender: &str, is_server: bool, port: u16) {
    if contender.starts_with("allhands") {
        return actix::System::new().block_on(fleet::play(
            contender.ends_with("local"),
            is_server,
            port,
        ));
    }
    let mut runtime = if contender.ends_with("pool") {
        Builder::new_multi_thread()
    } else {
        Builder::new_current_thread()
    };
    let runtime = runtime.enable_all().build().unwrap();
    match contender.starts_with("tonic") {
        true => runtime.block_on(grpc::play(is_server, port)),
        false => runtime.block_on(ractor_node::play(is_server, port)),
    }
}

/// The round trip and the rate of one contender.
fn run_pair(contender: &str) -> [f64; 2] {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let start = |role| {
        Command::new(current_exe().unwrap())
            .args([contender, role, &port])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let mut server = start("server");
    let output = start("client").wait_with_output().unwrap();
    server.kill().and_then(|()| server.wait()).unwrap();
    let figures = String::from_utf8(output.stdout).unwrap();
    let figures = figures.split_whitespace().map(|figure| figure.parse().unwrap());
    Vec::from_iter(figures).try_into().unwrap_or_else(|_| panic!("{contender} has failed"))
}

/// The lowest, the median and the highest.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    [0, values.len() / 2, values.len() - 1].map(|index| values[index])
}

fn main() {
    if let [_, contender, role, port] = &Vec::from_iter(args())[..] {
        return play(contender, role == "server", port.parse().unwrap());
    }
    let rounds = Vec::from_iter((0..ROUNDS).map(|_| CONTENDERS.map(run_pair)));
    println!(
        "| | Round trip, µs | Over the best peer | {AT_ONCE} at once, asks a second | Over the best peer |"
    );
    println!("|---|--:|--:|--:|--:|");
    for (index, contender) in CONTENDERS.iter().enumerate() {
        let cells = |figure: usize, best: fn(f64, f64) -> f64, digits: usize| {
            let [_, median, _] = spread(rounds.iter().map(|round| round[index][figure]));
            let best_peer = |round: &[[f64; 2]]| {
                round[OURS..].iter().map(|it| it[figure]).reduce(best).unwrap()
            };
            let [low, ratio, high] =
                spread(rounds.iter().map(|round| round[index][figure] / best_peer(round)));
            let ratio = if index < OURS {
                format!("{ratio:.2} ({low:.2} to {high:.2})")
            } else {
                String::new()
            };
            format!("{median:.digits$} | {ratio}")
        };
        println!("| {contender} | {} | {} |", cells(0, f64::min, 1), cells(1, f64::max, 0));
    }
}
