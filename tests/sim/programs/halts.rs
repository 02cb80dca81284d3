//! A panic, or something that cannot be simulated, ends the run and names its rank.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use actix::{Actor, Context, Handler, Message};
use allhands::actors::Group;
use allhands::federated::{Hub, HubConfig};
use allhands::sim::Sim;
use allhands::{Communicator, Config, ErrorKind, Result, Transport, blocking};
use tokio::time::sleep;

use super::SECOND;

/// Does `deed` in rank 1 after 1.5 s. The run must end there.
fn run_with(deed: impl AsyncFn()) -> Result<()> {
    let run = Sim::new(7, 3).run_main(async |process| {
        sleep(3 * SECOND / 2).await;
        if process.rank() == 1 {
            deed().await;
        }
        sleep(SECOND).await;
        panic!("the run has gone on") as Result<()>
    });
    run.map(drop)
}

const SUBJECT: &str = "seed 7, virtual time 1.5s: rank 1";
const LINE_OF_PANIC: u32 = line!() + 3;

fn fail() {
    panic!("the count is {}", 3);
}

struct Failing;

impl Actor for Failing {
    type Context = Context<Self>;
}

#[derive(Message)]
#[rtype(result = "()")]
struct Fail;

impl Handler<Fail> for Failing {
    type Result = ();

    fn handle(&mut self, _: Fail, _: &mut Context<Self>) {
        fail();
    }
}

fn text_of_panic<T>(work: impl FnOnce() -> T) -> String {
    *catch_unwind(AssertUnwindSafe(work)).err().unwrap().downcast().unwrap()
}

#[test]
fn a_panic_names_its_seed_time_rank_and_place() {
    let expected = format!("{SUBJECT} panicked at {}:{LINE_OF_PANIC}:5: the count is 3", file!());
    // The second panic only follows from the first.
    let ask = async || Failing.start().send(Fail).await.unwrap();
    for text in [
        text_of_panic(|| run_with(async || fail())),
        text_of_panic(|| run_with(async || Failing.start().do_send(Fail))),
        text_of_panic(|| run_with(async || drop(actix::spawn(ask())))),
        text_of_panic(|| run_with(async || drop(actix::spawn(async { fail() })))),
    ] {
        assert_eq!(text, expected);
    }
    let text = text_of_panic(|| {
        Sim::new(8, 2).run(async |comm| {
            if comm.rank() == 0 {
                Failing.start().do_send(Fail);
            }
            comm.barrier().await
        })
    });
    assert!(text.starts_with("seed 8, ") && text.contains("rank 0 panicked at"), "{text}");
}

#[test]
fn a_panic_that_main_catches_does_not_end_the_run() {
    let run = Sim::new(0, 1).run(async |_| Ok(catch_unwind(fail).is_err()));
    assert_eq!(run.unwrap().outcomes[0].value(), Some(&true));
}

#[track_caller]
fn assert_refused(cause: &str, deed: impl AsyncFn()) {
    let error = run_with(deed).unwrap_err();
    let text = error.to_string();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(text.starts_with(SUBJECT) && text.contains(cause), "{text}");
}

#[test]
fn work_outside_the_process_is_refused() {
    let has_run = Arc::new(AtomicBool::new(false));
    let work = || {
        let has_run = has_run.clone();
        move || has_run.store(true, SeqCst)
    };
    assert_refused("`tokio::spawn`", async || {
        drop(tokio::spawn(futures::future::lazy({
            let work = work();
            move |_| work()
        })))
    });
    assert_refused("`spawn_blocking`", async || drop(tokio::task::spawn_blocking(work())));
    assert_refused("`spawn_blocking`", async || {
        let work = work();
        actix::spawn(async { tokio::task::spawn_blocking(work).await });
    });
    assert!(!has_run.load(SeqCst));
    assert_refused("`Arbiter`", async || drop(actix::Arbiter::new()));
    assert_refused("a runtime of its own", async || actix::System::new().block_on(async {}));
    assert_refused("a real thread", async || {
        let (sender, mut receiver) = futures::channel::oneshot::channel();
        assert!(futures::poll!(&mut receiver).is_pending());
        std::thread::spawn(|| sender.send(())).join().unwrap().unwrap();
    });
    assert_refused("blocks in an actor", async || {
        actix::spawn(async { blocking::Communicator::join(Config::from_env()?) });
    });
}

#[test]
fn the_real_network_is_refused() {
    assert_refused("a real socket", async || {
        drop(tokio::net::TcpListener::bind("127.0.0.1:0").await);
    });
    assert_refused("a federated hub", async || {
        drop(Hub::start(HubConfig::new(2).listen("127.0.0.1:0")))
    });
    assert_refused("in memory", async || drop(Communicator::in_memory(2).await));

    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let real = listener.local_addr().unwrap().to_string();
    let (plain, own) = (Config::default, || Config::from_env().unwrap());
    let federated =
        || plain().federated_server_address(&real).federated_world_size(2).federated_rank(0);
    assert_refused("federated", async || drop(Communicator::join(federated()).await));
    let cases: [(&str, &dyn Fn() -> Config); 5] = [
        ("would be alone", &plain),
        ("in memory", &|| plain().in_memory_world_size(1)),
        ("on the real network", &|| own().coordinator(&real)),
        ("TLS", &|| own().tls_ca("ca.pem").tls_cert("cert.pem").tls_key("key.pem")),
        ("shared memory", &|| own().transport(Transport::Shm)),
    ];
    for (cause, config) in cases {
        assert_refused(cause, async || drop(Communicator::join(config()).await));
        assert_refused(cause, async || drop(Group::join(config()).await));
    }
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}
