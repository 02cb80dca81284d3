//! Our client on a server that is not our hub, and that misbehaves.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use allhands::{Communicator, Config, ErrorKind, Op};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpListener;
use tonic::Status;
use tonic::body::Body;

use crate::{assert_fails, party};

#[derive(Clone, Copy)]
enum Behaviour {
    ReplyWithThreeBytes,
    Fail,
    Hang,
}

async fn respond(behaviour: Behaviour) -> Response<Body> {
    match behaviour {
        Behaviour::ReplyWithThreeBytes => {
            let message = Full::new(Bytes::from_static(&[0, 0, 0, 0, 5, 0x0a, 3, 1, 2, 3]));
            let ok = HeaderMap::from_iter([(Status::GRPC_STATUS, 0.into())]);
            Response::new(Body::new(message.with_trailers(async { Some(Ok(ok)) })))
        }
        Behaviour::Fail => Status::unavailable("out of\ncheese").into_http(),
        Behaviour::Hang => std::future::pending().await,
    }
}

/// A party on such a server, and the count of the collective requests that it gets.
async fn join(behaviour: Behaviour) -> (Communicator, Arc<AtomicUsize>) {
    let (config, requests) = serve(behaviour).await;
    (Communicator::join(config.federated_trust_server(true)).await.unwrap(), requests)
}

async fn serve(behaviour: Behaviour) -> (Config, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let config = party(listener.local_addr().unwrap(), 2, 1);
    let requests = Arc::new(AtomicUsize::new(0));
    let counter = requests.clone();
    let service = service_fn(move |request: Request<_>| {
        let is_known = request.uri().path().starts_with("/xgboost.collective.federated.Federated/");
        counter.fetch_add(is_known.into(), Ordering::Relaxed);
        async move {
            let unknown = || Status::unimplemented("").into_http();
            Ok::<_, Infallible>(if is_known { respond(behaviour).await } else { unknown() })
        }
    });
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let http = http2::Builder::new(TokioExecutor::new());
            tokio::spawn(http.serve_connection(TokioIo::new(stream), service.clone()));
        }
    });
    let config = match behaviour {
        Behaviour::Hang => config.call_timeout(Duration::from_millis(100)),
        _ => config,
    };
    (config, requests)
}

#[tokio::test]
async fn a_server_that_needs_the_clear_text_gets_nothing_by_default() {
    let (config, requests) = serve(Behaviour::ReplyWithThreeBytes).await;
    assert_fails(
        Communicator::join(config).await,
        ErrorKind::Config,
        &[],
        "federated_trust_server",
    );
    assert_eq!(requests.load(Ordering::Relaxed), 0);
}

#[tokio::test]
async fn recovery_is_refused() {
    let (comm, _) = join(Behaviour::Fail).await;
    assert_fails(comm.recover().await, ErrorKind::Unsupported, &[], "XGBoost's server");
}

#[tokio::test]
async fn a_reply_of_the_wrong_length_is_an_error() {
    let (comm, _) = join(Behaviour::ReplyWithThreeBytes).await;
    assert_eq!(comm.all_reduce([0u8; 3], Op::Sum).await.unwrap(), [1, 2, 3]);
    let text = "Broadcast returned 3 bytes where 4 were expected";
    assert_fails(comm.broadcast([0u32], 0).await, ErrorKind::Mismatch, &[1], text);
}

#[tokio::test]
async fn a_failed_request_shows_its_method_code_and_message_and_is_not_repeated() {
    let (comm, requests) = join(Behaviour::Fail).await;
    let text = "Allreduce ended with status Unavailable: out of\\ncheese";
    assert_fails(comm.all_reduce([0u8], Op::Sum).await, ErrorKind::CoordinatorLost, &[], text);
    assert_eq!(requests.load(Ordering::Relaxed), 1);
}

#[tokio::test]
async fn a_server_that_hangs_is_a_timeout() {
    let (comm, _) = join(Behaviour::Hang).await;
    assert_fails(comm.barrier().await, ErrorKind::Timeout, &[], "no answer within 100ms");
}
