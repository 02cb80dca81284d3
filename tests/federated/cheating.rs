//! A hub that cheats. It is a relay with the hub's certificate, in front of an honest hub without TLS.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use allhands::blocking::Communicator;
use allhands::federated::Hub;
use allhands::{Config, ErrorKind, Op, Result};
use bytes::{Buf, BufMut, Bytes};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};
use tonic::body::Body;

use crate::certificates::{Folder, IN_DATE};
use crate::{assert_fails, party, run, start_hub};

/// The reply of one round. It has a shared part and a part for this party from each rank, in that order.
type Reply = Vec<Vec<u8>>;
/// Changes the last of the replies that a party has had so far. The first reply has the parties' keys.
type Cheat = Arc<dyn Fn(&mut [Reply]) + Send + Sync>;

const SIZE: usize = 3;

struct CheatingHub {
    runtime: Runtime,
    honest: Hub,
    tls: TlsAcceptor,
}

impl CheatingHub {
    fn new(folder: &Folder) -> Self {
        let certificate = CertificateDer::from_pem_file(folder.path("server.pem")).unwrap();
        let key = PrivateKeyDer::from_pem_file(folder.path("server-key.pem")).unwrap();
        #[allow(deprecated, reason = "ring is the one provider that is built")]
        let config =
            ServerConfig::builder_with_provider(Arc::new(crypto::ring::default_provider()));
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let tls = Arc::new(config.with_single_cert(vec![certificate], key).unwrap()).into();
        Self { runtime: Runtime::new().unwrap(), honest: start_hub(SIZE), tls }
    }

    /// An address for one party. It lets anyone in, and has `cheat` change that party's replies.
    fn address(&self, cheat: Cheat) -> SocketAddr {
        let listener = self.runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let (address, honest, tls) =
            (listener.local_addr().unwrap(), self.honest.address(), self.tls.clone());
        self.runtime.spawn(async move {
            let replies = Arc::new(Mutex::new(Vec::new()));
            while let Ok((party, _)) = listener.accept().await {
                let hub = TcpStream::connect(honest).await.unwrap();
                [&party, &hub].iter().for_each(|it| it.set_nodelay(true).unwrap());
                let handshake =
                    hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(hub));
                let (hub, connection) = handshake.await.unwrap();
                tokio::spawn(connection);
                let (cheat, replies) = (cheat.clone(), replies.clone());
                let relay = service_fn(move |request: Request<Incoming>| {
                    let (is_round, cheat, replies) = (
                        request.uri().path().ends_with("/Exchange"),
                        cheat.clone(),
                        replies.clone(),
                    );
                    let response = hub.clone().send_request(request);
                    async move {
                        match response.await? {
                            response if is_round => falsify(response, &cheat, &replies).await,
                            response => Ok(response.map(Body::new)),
                        }
                    }
                });
                let party = TokioIo::new(tls.accept(party).await.unwrap());
                tokio::spawn(
                    hyper::server::conn::http2::Builder::new(TokioExecutor::new())
                        .serve_connection(party, relay),
                );
            }
        });
        address
    }
}

async fn falsify(
    response: Response<Incoming>,
    cheat: &Cheat,
    replies: &Mutex<Vec<Reply>>,
) -> hyper::Result<Response<Body>> {
    let (head, body) = response.into_parts();
    let body = body.collect().await?;
    let (trailers, mut message) = (body.trailers().cloned(), body.to_bytes());
    if !message.is_empty() {
        // The prefix of gRPC, and the tag and the length of the message's only field.
        message.advance(6);
        prost::decode_length_delimiter(&mut message).unwrap();
        let lengths = [(); 2 * SIZE].map(|()| message.get_u32_le() as usize);
        let mut replies = replies.lock();
        replies.push(lengths.map(|len| message.split_to(len).to_vec()).to_vec());
        cheat(&mut replies);
        let reply = replies.last().unwrap();
        let lengths = reply.iter().flat_map(|part| (part.len() as u32).to_le_bytes());
        let (payload, mut field, mut framed) =
            (Vec::from_iter(lengths.chain(reply.concat())), Vec::new(), vec![0]);
        prost::encoding::bytes::encode(1, &payload, &mut field);
        framed.put_u32(field.len() as u32);
        message = Bytes::from([framed, field].concat());
    }
    let trailers = async { trailers.map(Ok::<_, Infallible>) };
    Ok(Response::from_parts(head, Body::new(Full::new(message).with_trailers(trailers))))
}

fn honest() -> Cheat {
    Arc::new(|_| ())
}

/// Cheats in one round, which is counted from the round of the keys.
fn in_round(
    round: usize,
    cheat: impl Fn(&mut [Reply], &mut Reply) + Send + Sync + 'static,
) -> Cheat {
    Arc::new(move |replies| {
        if let Some((last, earlier)) = replies.split_last_mut().filter(|it| it.1.len() == round) {
            cheat(earlier, last);
        }
    })
}

/// Runs a job in which the hub cheats rank 0.
fn cheat_on<T: Send>(
    folder: &Folder,
    cheat: Cheat,
    work: impl Fn(Communicator) -> T + Sync,
) -> Vec<T> {
    let hub = CheatingHub::new(folder);
    let config = |(rank, cheat)| {
        folder.as_holder(&format!("party-{rank}"), party(hub.address(cheat), SIZE, rank))
    };
    run([cheat, honest(), honest()].into_iter().enumerate().map(config), work)
}

/// The rounds that `program` takes.
const ROUNDS: usize = 8;

/// Checks each result as it comes, so any wrong data panics.
fn program(comm: Communicator) -> Result<()> {
    for _ in 0..2 {
        let mut counts = [1u64 << comm.rank()];
        comm.all_reduce(&mut counts, Op::Sum)?;
        assert_eq!(counts, [7]);
    }
    let mut values = vec![0.5f32; 50_000];
    comm.all_reduce(&mut values, Op::Sum)?;
    assert!(values.iter().all(|&sum| sum == 1.5));
    assert_eq!(comm.broadcast_value((comm.rank() == 1).then_some(4711), 1)?, 4711);
    assert_eq!(comm.all_to_all(&[comm.rank(); SIZE])?, [0, 1, 2]);
    comm.barrier()?;
    comm.close()
}

fn certificates() -> Folder {
    Folder::with_certs("-n 3 --host 127.0.0.1")
}

#[track_caller]
fn assert_caught(outcomes: Vec<Result<()>>, kind: ErrorKind, text: &str) {
    let errors = Vec::from_iter(outcomes.into_iter().map(Result::unwrap_err));
    assert_eq!(errors[0].kind(), kind, "{}", errors[0]);
    assert!(errors.iter().all(|error| error.to_string().contains(text)), "{errors:?}");
}

#[test]
fn a_relay_that_changes_nothing_is_not_noticed() {
    let rounds = Arc::new(Mutex::new(0));
    let counter = rounds.clone();
    let count: Cheat = Arc::new(move |replies| *counter.lock() = replies.len() - 1);
    cheat_on(&certificates(), count, |comm| program(comm).unwrap());
    assert_eq!(*rounds.lock(), ROUNDS);
}

#[test]
fn a_message_that_is_altered_replayed_dropped_or_misdelivered_is_an_error_in_every_round() {
    let cheats: [fn(&mut [Reply], &mut Reply); 5] = [
        |_, reply| *reply[2..4].iter_mut().flatten().next().unwrap() ^= 0x80,
        |earlier, reply| reply.clone_from(earlier.last().unwrap()),
        |_, reply| reply[2..4].fill(Vec::new()),
        |_, reply| _ = reply[5].pop(),
        |_, reply| reply[2..].rotate_left(2),
    ];
    let folder = certificates();
    for (round, cheat) in (1..=ROUNDS).flat_map(|round| cheats.map(|cheat| (round, cheat))) {
        assert_caught(
            cheat_on(&folder, in_round(round, cheat), program),
            ErrorKind::Mismatch,
            "is not authentic",
        );
    }
    let outcomes = cheat_on(&folder, in_round(1, |_, reply| reply.truncate(4)), program);
    assert_caught(outcomes, ErrorKind::Mismatch, "does not have a message from each rank");
}

#[test]
fn a_key_that_is_swapped_or_unsigned_is_refused() {
    /// A hello begins with its version and with the tag and the length of its key.
    const KEY: std::ops::Range<usize> = 4..36;
    let cheats: [(fn(&mut [Reply], &mut Reply), &str); 4] = [
        (
            |_, hellos| {
                hellos[2][KEY].copy_from_slice(&x25519_dalek::x25519(
                    [7; 32],
                    x25519_dalek::X25519_BASEPOINT_BYTES,
                ))
            },
            "signature does not fit",
        ),
        (|_, hellos| hellos.swap(2, 4), "signature does not fit"),
        (|_, hellos| hellos[2].truncate(KEY.end), "it has no certificate"),
        (|_, hellos| hellos[2].clear(), "version 0 of the protocol"),
    ];
    let folder = certificates();
    for (cheat, text) in cheats {
        assert_caught(cheat_on(&folder, in_round(0, cheat), program), ErrorKind::Join, text);
    }
}

#[test]
fn an_earlier_job_cannot_be_replayed() {
    let (folder, recorded) = (certificates(), Arc::new(Mutex::new(Vec::new())));
    let recorder = recorded.clone();
    cheat_on(&folder, Arc::new(move |replies| *recorder.lock() = replies.to_vec()), |comm| {
        program(comm).unwrap()
    });
    let replay: Cheat =
        Arc::new(move |replies| replies.clone_from_slice(&recorded.lock()[..replies.len()]));
    assert_caught(cheat_on(&folder, replay, program), ErrorKind::Mismatch, "is not authentic");
}

/// Has an impostor with these settings take rank 2, and checks that the real parties refuse it.
#[track_caller]
fn assert_impostor_is_refused(folder: &Folder, impostor: impl Fn(Config) -> Config, text: &str) {
    let hub = CheatingHub::new(folder);
    let at = |rank| party(hub.address(honest()), SIZE, rank);
    let configs =
        [folder.as_holder("party-0", at(0)), folder.as_holder("party-1", at(1)), impostor(at(2))];
    for outcome in run(configs, |comm| comm.all_gather(&[comm.rank()])).drain(..2) {
        assert_fails(outcome, ErrorKind::Join, &[2], text);
    }
}

#[test]
fn a_hub_cannot_give_a_rank_to_anyone_without_that_ranks_certificate() {
    let (folder, other) = (certificates(), certificates());
    let folder = &folder;
    let holder = |name| move |config| folder.as_holder(name, config);
    assert_impostor_is_refused(
        folder,
        holder("party-1"),
        "a certificate for rank 1 cannot act as rank 2",
    );
    assert_impostor_is_refused(folder, holder("server"), "its certificate is not acceptable");
    let of_other_ca = |config| {
        other.as_holder("party-2", config).federated_server_cert_path(folder.path("ca.pem"))
    };
    assert_impostor_is_refused(folder, of_other_ca, "not from a CA that we trust");

    let read = |name| std::fs::read_to_string(folder.path(name)).unwrap();
    let ca = rcgen::Issuer::from_ca_cert_pem(
        &read("ca.pem"),
        rcgen::KeyPair::from_pem(&read("ca-key.pem")).unwrap(),
    );
    folder.issue("unnamed", IN_DATE, Some(&ca.unwrap()));
    assert_impostor_is_refused(folder, holder("unnamed"), "names no rank");
}

#[test]
fn a_hub_cannot_pose_as_a_party_among_certificates_that_name_no_rank() {
    for hub_has_own_ca in [false, true] {
        let folder = Folder::empty();
        let (ca, hubs_ca) =
            (folder.issue("ca", IN_DATE, None), folder.issue("hubs-ca", IN_DATE, None));
        folder.also_trust("hubs-ca");
        for name in ["party-0", "party-1"] {
            folder.issue(name, IN_DATE, Some(&ca));
        }
        folder.issue("server", IN_DATE, Some(if hub_has_own_ca { &hubs_ca } else { &ca }));
        folder.issue("minted", IN_DATE, Some(&hubs_ca));
        let (name, text) = match hub_has_own_ca {
            true => ("minted", "not from a CA that we trust"),
            false => ("server", "its certificate is the hub's"),
        };
        assert_impostor_is_refused(&folder, |config| folder.as_holder(name, config), text);
    }
}
