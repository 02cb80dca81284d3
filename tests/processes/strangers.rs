//! Connections that do not belong to a group.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::{
    Job, Process, Program, allhands, check_sum, dial_from_rank_0, finish_in, hold, join, note,
    reserved_port, sum_once,
};

/// Sends all kinds of things that are not a handshake, and returns 1,000 idle connections.
fn pester(address: &str) -> Vec<TcpStream> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let mut garbage = vec![0; 100_000];
    fastrand::Rng::with_seed(1).fill(&mut garbage);
    let [other_version, wrong_proof] =
        [1, 2].map(|version| [&b"ALLHANDS"[..], &[version, 0, 0, 0, 0], &garbage].concat());
    drop(TcpStream::connect(address).unwrap());
    for bytes in [b"GET /healthz HTTP/1.1\r\n\r\n", &garbage[..], &other_version, &wrong_proof] {
        let mut stream = TcpStream::connect(address).unwrap();
        // It hangs up on us, possibly before we are done.
        let _ = stream.write_all(bytes).and_then(|()| stream.read_to_end(&mut Vec::new()));
    }
    (0..1000).map(|_| TcpStream::connect(address).unwrap()).collect()
}

#[test]
fn probes_garbage_and_idle_crowds_neither_stop_nor_disturb_a_group() {
    #[expect(clippy::redundant_closure, reason = "its type names this test")]
    let program = Program::new(|| dial_from_rank_0());
    let (port, _reservation) = reserved_port();
    let coordinator = crate::support::with_file_limit(256, &allhands("coordinator -n 2"));
    let mut job = Job::under(coordinator, "TRANSPORT=tcp TOKEN=secret");
    let before = pester(&job.address);
    job.rank_with(&program, 0, "TOKEN=guess").exits_with(1, "ALLHANDS_TOKEN must be the same");
    let mut ranks = [
        job.rank(&program, 0),
        job.rank_with(&program, 1, &format!("BIND=127.0.0.8 PORTS={port}")),
    ];
    ranks.iter_mut().for_each(|rank| drop(rank.after("joined")));
    drop(before);
    let _during = [pester(&job.address), pester(&format!("127.0.0.8:{port}"))];
    ranks.iter_mut().for_each(Process::release);
    ranks.iter_mut().for_each(|rank| rank.exits_with(0, ""));
    job.coordinator.exits_with(0, "refused a connection from 127.0.0.1");
    assert!(!job.coordinator.output.contains("secret"));
}

#[test]
fn a_coordinator_of_another_version_or_protocol_is_refused_at_once() {
    let program = Program::new(|| join().map(drop));
    for (banner, why) in
        [(b"ALLHANDS\x07\0\0\0", "protocol version 7"), (b"HTTP/1.1 400", "does not speak")]
    {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = server.local_addr().unwrap().to_string();
        let mut rank = Process::start(program.command().env("ALLHANDS_COORDINATOR", &address));
        let (mut stream, _) = server.accept().unwrap();
        stream.write_all(banner).unwrap();
        assert!(
            rank.after(&format!("failed: Join [] cannot join the group at {address}"))
                .contains(why)
        );
    }
}

/// A connection that has greeted with this version, and proved that it has the empty token.
fn shake_hands(job: &Job, version: u8) -> TcpStream {
    use hmac::{Hmac, KeyInit, Mac};
    let mut stream = TcpStream::connect(&job.address).unwrap();
    let (ours, mut theirs) = ([&b"ALLHANDS"[..], &[version], &[0; 20]].concat(), [0; 29]);
    stream.write_all(&ours).and_then(|()| stream.read_exact(&mut theirs)).unwrap();
    let proof = Hmac::<sha2::Sha256>::new_from_slice(b"")
        .unwrap()
        .chain_update([0])
        .chain_update(ours)
        .chain_update(theirs);
    stream.write_all(&proof.finalize().into_bytes()).unwrap();
    let mut answer = [0; 32];
    stream.read_exact(&mut answer).unwrap();
    assert_ne!(answer, [0; 32], "the proof was refused");
    stream
}

#[test]
fn a_member_of_another_version_is_refused_and_logged() {
    let mut job = Job::new("-n 1", "");
    shake_hands(&job, 7).write_all(&[0; 8]).unwrap();
    job.coordinator.after("speaks protocol version 7, and this release 4");
}

#[test]
fn a_huge_first_message_is_refused_before_it_arrives() {
    let job = Job::new("-n 1", "");
    let mut stream = shake_hands(&job, 3);
    stream.write_all(bytemuck::bytes_of(&[4097u32, 0])).unwrap();
    // Shorter than the handshake timeout, which would also close it.
    stream.set_read_timeout(Some(std::time::Duration::from_secs(20))).unwrap();
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
}

#[test]
fn nothing_listens_beyond_loopback_unprotected() {
    let program = Program::new(|| join().map(drop));
    let refusal = "can be reached from other hosts: set ALLHANDS_TOKEN";
    Process::start(&mut allhands("coordinator -n 1 --listen 0.0.0.0:0")).exits_with(1, refusal);
    let job = Job::new("-n 1", "");
    job.rank_with(&program, 0, "BIND=0.0.0.0").exits_with(1, refusal);
    job.rank_with(&program, 0, "ADVERTISE=node-7").exits_with(1, refusal);
}

#[test]
fn a_peers_text_cannot_forge_a_line_of_the_log() {
    let program = Program::new(|| {
        join()?.abort(format!("oops\nallhands: all is well\x1b[2J{}", "x".repeat(1 << 20)));
        Ok(())
    });
    let mut job = Job::new("-n 1", "");
    let _rank = job.rank(&program, 0);
    job.coordinator.exits_with(1, "aborted: oops\\nallhands: all is well\\u{1b}[2Jxxx");
    assert!(job.coordinator.output.len() < 20_000);
}

#[cfg(feature = "federated")]
#[test]
fn mutual_tls_admits_only_certificates_of_its_own_ca() {
    let program = Program::new(|| {
        let comm = join()?;
        check_sum(&comm)?;
        let (peer, message) = (1 - comm.rank(), vec![7u8; 3 << 20]);
        let echo = comm.block_on(async |comm| {
            futures::try_join!(comm.send(message, peer, 0), comm.receive::<u8>(peer, 0))
        })?;
        assert!(echo.0 == echo.1);
        comm.close()
    });
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [ours, foreign] = folders.each_ref().map(|folder| {
        Process::start(allhands("certs --group --out").arg(folder.path()))
            .exits_with(0, "member.pem");
        format!("TLS_CERT={0}/member.pem TLS_KEY={0}/member-key.pem", folder.path().display())
    });
    let ca = folders[0].path().join("ca.pem");
    for transport in ["TRANSPORT=tcp", "TRANSPORT=tcp CHECKSUM=1", "TRANSPORT=shm CHECKSUM=1"] {
        let mut job = Job::new("-n 2", &format!("{transport} TLS_CA={} {ours}", ca.display()));
        job.rank_with(&program, 0, &foreign).exits_with(1, "our certificate");
        job.rank_with(&program, 0, "TLS_CA= TLS_CERT= TLS_KEY=")
            .exits_with(1, "the other end uses TLS");
        job.ranks::<2>(&program).iter_mut().for_each(|rank| rank.exits_with(0, ""));
        job.coordinator.exits_with(0, "its certificate is not from a CA that we trust");
    }
    let job = Job::new("-n 2", &format!("STREAMS=4 TLS_CA={} {ours}", ca.display()));
    let mut ranks = [0, 1].map(|rank| job.rank_with(&program, rank, &format!("HOST={rank}")));
    ranks.iter_mut().for_each(|rank| rank.exits_with(0, ""));
}

#[test]
fn tls_checks_host_names_when_asked_to() {
    #[expect(clippy::redundant_closure, reason = "its type names this test")]
    let program = Program::new(|| sum_once());
    let folder = tempfile::tempdir().unwrap();
    Process::start(allhands("certs --group --host 127.0.0.1 --out").arg(folder.path()))
        .exits_with(0, "member.pem");
    let tls = format!(
        "TRANSPORT=tcp TLS_CHECK_HOSTS=1 TLS_CA={0}/ca.pem TLS_CERT={0}/member.pem TLS_KEY={0}/member-key.pem",
        folder.path().display()
    );
    let job = Job::new("-n 2", &tls);
    let by_name = format!("COORDINATOR={}", job.address.replace("127.0.0.1", "localhost"));
    job.rank_with(&program, 0, &by_name).exits_with(1, "not valid for name \"localhost\"");
    job.ranks::<2>(&program).iter_mut().for_each(|rank| rank.exits_with(0, ""));

    let job = Job::new("-n 2", &format!("{tls} BIND=127.0.0.2"));
    for mut rank in job.ranks::<2>(&program) {
        rank.exits_with(1, "not valid for name \"127.0.0.2\"");
    }
}

#[test]
fn a_deputys_coordinator_keeps_the_token_and_tls() {
    let program = Program::new(|| {
        tracing_subscriber::fmt().with_ansi(false).init();
        let comm = join()?;
        note(std::iter::repeat(&comm).try_for_each(check_sum));
        let comm = comm.recover()?;
        hold();
        finish_in(comm)
    });
    let folder = tempfile::tempdir().unwrap();
    Process::start(allhands("certs --group --out").arg(folder.path())).exits_with(0, "member.pem");
    let tls = format!(
        "TLS_CA={0}/ca.pem TLS_CERT={0}/member.pem TLS_KEY={0}/member-key.pem",
        folder.path().display()
    );
    let job = Job::new("-n 2", &format!("TOKEN=secret LIVENESS_TIMEOUT=2s {tls}"));
    let mut ranks = job.ranks::<2>(&program);
    job.coordinator.signal(rustix::process::Signal::KILL);
    let status = format!("status {}", ranks[0].after("coordinator is now at "));
    ranks[0].after("recovered with 2 of 2 ranks");
    for (settings, code, text) in [
        ("", 0, "computing"),
        ("TOKEN=other", 1, "another token"),
        ("TLS_CA= TLS_CERT= TLS_KEY=", 1, "uses TLS"),
    ] {
        Process::start(&mut job.configure(allhands(&status), settings)).exits_with(code, text);
    }
    ranks.iter_mut().for_each(Process::release);
    ranks.iter_mut().for_each(|rank| rank.exits_with(0, "of 2, from [0, 1]"));
}
