//! `allhands hub` as a process.

use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::process::{Child, Command, Output, Stdio};
use std::task::{Context, Poll};

use allhands::{Communicator, ErrorKind};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustix::process::{Pid, Signal, kill_process};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::{assert_fails, party};

pub fn allhands(args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allhands"));
    command.args(args.split_whitespace()).env_remove("RUST_LOG");
    command
}

#[track_caller]
pub fn assert_refused(output: Output, code: i32, text: &str) {
    let errors = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(code), "{errors}");
    assert!(errors.contains(text), "{errors}");
}

pub struct HubProcess {
    pub address: SocketAddr,
    child: Child,
}

impl HubProcess {
    pub fn start(command: &mut Command) -> Self {
        let command = command.args(["--listen", "127.0.0.1:0"]);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let mut hub = Self { address: ([0; 4], 0).into(), child };
        hub.address = line.split_whitespace().last().unwrap().parse().unwrap();
        hub
    }

    /// Sends TERM, expects a clean exit, and returns the log.
    pub fn stop(mut self) -> String {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        let mut log = String::new();
        self.child.stderr.take().unwrap().read_to_string(&mut log).unwrap();
        assert!(self.child.wait().unwrap().success(), "{log}");
        log
    }
}

impl Drop for HubProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[tokio::test]
async fn term_tells_the_parties_and_exits_cleanly() {
    let hub = HubProcess::start(&mut allhands("hub -n 2 --liveness-timeout 1s --max-memory 1G"));
    let comm = Communicator::join(party(hub.address, 2, 1)).await.unwrap();
    let waiting = comm.barrier();
    let log = hub.stop();
    assert!(log.contains("rank 1 arrived from 127.0.0.1"), "{log}");
    // The call is told that the hub stopped or, if it came just too late, finds it gone.
    assert_fails(waiting.await, ErrorKind::CoordinatorLost, &[], "");
}

#[tokio::test]
async fn health_checks_are_answered() {
    let hub = HubProcess::start(&mut allhands("hub -n 2"));
    let stream = TokioIo::new(tokio::net::TcpStream::connect(hub.address).await.unwrap());
    let (sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await.unwrap();
    tokio::spawn(connection);
    let channel = hyper::service::service_fn(move |request| sender.clone().send_request(request));
    let mut health = HealthClient::with_origin(Adapter(channel), "http://hub".parse().unwrap());
    for service in ["", "xgboost.collective.federated.Federated"] {
        let reply = health.check(HealthCheckRequest { service: service.into() }).await.unwrap();
        assert_eq!(reply.get_ref().status(), ServingStatus::Serving);
    }
    let unknown = health.check(HealthCheckRequest { service: "other".into() }).await;
    assert_eq!(unknown.unwrap_err().code(), tonic::Code::NotFound);
}

/// A hyper service as the kind that tonic takes.
struct Adapter<S>(S);

impl<R, S: hyper::service::Service<R>> tonic::codegen::Service<R> for Adapter<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: R) -> S::Future {
        self.0.call(request)
    }
}

#[test]
fn wrong_usage_is_refused() {
    for (args, code, text) in [
        ("hub -n 2 --listen 0.0.0.0:0", 1, "beyond loopback it needs TLS"),
        ("hub -n 2 --cert a --key b --ca c", 1, "cannot be read"),
        ("hub -n 2 --cert server.pem", 2, "--key"),
        ("hub -n 2 --tie-ranks", 2, "--cert"),
        ("hub -n 2 --liveness-timeout soon", 2, "such as 500ms"),
        ("hub -n 0", 2, "--ranks"),
        ("certs -n 2", 2, "--host"),
        ("certs --host hub:9091", 2, "with no port"),
        ("certs --sign request.pem", 2, "--rank"),
    ] {
        assert_refused(allhands(args).output().unwrap(), code, text);
    }
}
