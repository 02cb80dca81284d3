//! The service example, over HTTP.

#[path = "../../examples/service.rs"]
mod example;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::Value;

use crate::support::{Job, PATIENCE, Process, Program, reserved_address, variables};

struct Replica {
    process: Process,
    address: String,
}

impl Replica {
    fn start(program: &Program, coordinator: &str, embeds: Option<&str>) -> Self {
        let (mut command, settings) =
            (program.command(), format!("COORDINATOR={coordinator} RECOVERY_TIMEOUT=5s"));
        command.envs(variables(&settings)).envs(embeds.map(|size| ("COORDINATE", size)));
        let mut process = Process::start(&mut command);
        Self { address: process.after("listening on "), process }
    }

    fn get(&self, path: &str) -> String {
        let (mut stream, mut response) =
            (TcpStream::connect(&self.address).unwrap(), String::new());
        write!(stream, "GET {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n").unwrap();
        stream.read_to_string(&mut response).unwrap();
        assert!(response.starts_with("HTTP/1.1 200"), "{response}");
        response.split_once("\r\n\r\n").unwrap().1.to_owned()
    }

    /// Asks until it has fresh figures with these counts. Every request must be answered.
    #[track_caller]
    fn await_fleet(&self, replicas: u64, requests: u64) -> Value {
        let start = Instant::now();
        loop {
            let fleet: Value = serde_json::from_str(&self.get("/fleet")).unwrap();
            if fleet["replicas"] == replicas
                && fleet["requests"] == requests
                && fleet["trouble"].is_null()
            {
                return fleet;
            }
            assert!(start.elapsed() < PATIENCE, "{fleet}");
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

fn serve() -> allhands::Result<()> {
    example::main().unwrap();
    Ok(())
}

#[test]
fn replicas_pool_their_figures_through_the_loss_of_any_process() {
    #[expect(clippy::redundant_closure, reason = "its type names this test")]
    let program = Program::new(|| serve());
    let (address, _reservation) = reserved_address();
    let coordinator = || Job::new(&format!("-n 3 --listen {address}"), "");
    let (job, start) = (coordinator(), || Replica::start(&program, &address, None));
    let mut replicas = [start(), start(), start()];
    for (replica, path) in replicas.iter().zip(["/work/0", "/work/0", "/work/300"]) {
        replica.get(path);
    }
    for replica in &replicas {
        let fleet = replica.await_fleet(3, 3);
        assert!(
            fleet["p99_ms"].as_f64() >= Some(300.0)
                && fleet["p50_ms"].as_f64() <= fleet["p99_ms"].as_f64(),
            "{fleet}"
        );
    }

    for victim in 0..3 {
        replicas[victim].process.signal(Signal::KILL);
        replicas[(victim + 1) % 3].await_fleet(2, 2);
        replicas[victim] = start();
        replicas[victim].get("/work/1");
        replicas.iter().for_each(|replica| drop(replica.await_fleet(3, 3)));
    }

    drop(job);
    for replica in &mut replicas {
        replica.process.after("the group has failed: the coordinator was lost");
        replica.get("/work/1");
    }
    let mut job = coordinator();
    replicas.iter().for_each(|replica| drop(replica.await_fleet(3, 6)));

    for (leaver, left) in [(0, 2), (1, 1), (2, 0)] {
        replicas[leaver].process.signal(Signal::TERM);
        replicas[leaver].process.exits_with(0, "");
        replicas[leaver + 1..].iter().for_each(|replica| drop(replica.await_fleet(left, 2 * left)));
    }
    job.coordinator.exits_with(0, "left the group after");
}

#[test]
fn a_replica_that_embeds_the_coordinator_can_be_restarted_too() {
    #[expect(clippy::redundant_closure, reason = "its type names this test")]
    let program = Program::new(|| serve());
    let (address, _reservation) = reserved_address();
    let [host, mut other] =
        [Some("2"), None].map(|embeds| Replica::start(&program, &address, embeds));
    other.await_fleet(2, 0);
    drop(host);
    other.process.after("the group has failed");
    other.get("/work/1");
    Replica::start(&program, &address, Some("2")).await_fleet(2, 1);
}

#[test]
fn a_wrong_call_ends_the_service() {
    #[expect(clippy::redundant_closure, reason = "its type names this test")]
    let program = Program::new(|| serve());
    let job = Job::new("-n 2 --listen 127.0.0.1:0", "");
    let mut replica = Replica::start(&program, &job.address, None);
    let config = allhands::Config::default().coordinator(&job.address);
    let comm = allhands::blocking::Communicator::join(config).unwrap();
    comm.all_reduce(&mut [0u64; 2], allhands::Op::Sum).unwrap_err();
    replica.process.exits_with(101, "Mismatch");
}
