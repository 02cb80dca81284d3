//! The service example, over HTTP.

#[path = "../../examples/service.rs"]
mod example;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::Value;

use crate::support::{Job, PATIENCE, Process, Program, reserved_address, variables};

fn get(address: &str, path: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    assert!(response.starts_with("HTTP/1.1 200"), "{response}");
    response.split_once("\r\n\r\n").unwrap().1.to_owned()
}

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
        get(&self.address, path)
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
    let coordinator = || Job::new(&format!("-n 3 --stay --listen {address}"), "");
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
    // The coordinator has stayed, and two of three are enough for a new fleet.
    [start(), start()].iter().for_each(|replica| drop(replica.await_fleet(2, 0)));
    assert!(job.coordinator.is_running());
}

#[test]
fn a_replica_that_runs_the_coordinator_can_be_killed_and_restarted() {
    #[expect(clippy::redundant_closure, reason = "its type names this test")]
    let program = Program::new(|| serve());
    let (address, _reservation) = reserved_address();
    let [host, mut other, _third] =
        [Some("3"), None, None].map(|it| Replica::start(&program, &address, it));
    other.await_fleet(3, 0);
    drop(host);
    other.process.after("the group has failed");
    other.process.after("was lost");
    other.get("/work/1");
    let restarted = Replica::start(&program, &address, Some("3"));
    restarted.await_fleet(3, 1);
    let health: Value = serde_json::from_str(&other.get("/health")).unwrap();
    assert_eq!(
        (&health["phase"], &health["recoveries"]),
        (&"serving".into(), &1.into()),
        "{health}"
    );
    assert_eq!(health["members"][2]["process"], restarted.process.id());
}

/// Sets a flag when it is dropped, so that a failed assertion ends the threads of its scope.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

#[test]
fn two_rolling_restarts_fail_no_request() {
    #[expect(clippy::redundant_closure, reason = "its type names this test")]
    let program = Program::new(|| serve());
    let (address, _reservation) = reserved_address();
    let start = || Replica::start(&program, &address, Some("3"));
    let mut replicas = [start(), start(), start()];
    replicas.iter().for_each(|replica| drop(replica.await_fleet(3, 0)));
    // As a load balancer does, the clients use a replica only while it is running.
    let running = replicas.each_ref().map(|replica| RwLock::new(Some(replica.address.clone())));
    let (is_over, answered) = (AtomicBool::new(false), AtomicUsize::new(0));
    let ask_steadily = |address: &RwLock<Option<String>>| {
        while !is_over.load(SeqCst) {
            if let Some(address) = &*address.read().unwrap() {
                let fleet: Value = serde_json::from_str(&get(address, "/fleet")).unwrap();
                assert!(
                    fleet["trouble"].is_null() && fleet["replicas"].as_u64() >= Some(2),
                    "{fleet}"
                );
                answered.fetch_add(1, SeqCst);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    };
    std::thread::scope(|scope| {
        let _stop = Stop(&is_over);
        running.iter().for_each(|address| drop(scope.spawn(|| ask_steadily(address))));
        for turn in [0, 1, 2, 2, 1, 0] {
            *running[turn].write().unwrap() = None;
            replicas[turn].process.signal(Signal::TERM);
            replicas[turn].process.exits_with(0, "");
            assert!(
                !replicas[turn].process.output.contains("failed"),
                "{}",
                replicas[turn].process.output
            );
            replicas[turn] = start();
            replicas.iter().for_each(|replica| drop(replica.await_fleet(3, 0)));
            *running[turn].write().unwrap() = Some(replicas[turn].address.clone());
        }
    });
    assert!(answered.into_inner() > 0);
}

#[test]
fn a_plain_handle_cannot_join_a_fleet() {
    #[expect(clippy::redundant_closure, reason = "its type names this test")]
    let program = Program::new(|| serve());
    let job = Job::new("-n 1 --listen 127.0.0.1:0", "");
    let replica = Replica::start(&program, &job.address, None);
    replica.await_fleet(1, 0);
    let config = allhands::Config::default().coordinator(&job.address);
    let error = allhands::blocking::Communicator::join(config).unwrap_err().to_string();
    assert!(
        error.contains("is a plain handle, but another") && error.ends_with("is a Group actor"),
        "{error}"
    );
    replica.await_fleet(1, 0);
}
