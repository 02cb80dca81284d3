//! `allhands certs`, and who gets in with its files.

use std::os::unix::fs::PermissionsExt;

use allhands::blocking::Communicator;
use allhands::federated::Hub;
use allhands::{Config, Coordinator, ErrorKind, Op};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, KeyPair, SanType};

use crate::certificates::{EXPIRED, Folder, IN_DATE, NOT_YET_VALID};
use crate::command::{HubProcess, allhands, assert_refused};
use crate::{assert_fails, party, run, start_hub};

#[test]
fn parties_with_their_own_certificates_reduce_64_mib() {
    let ca = Folder::with_certs("-n 2 --host localhost,127.0.0.1");
    let hub = Hub::start(ca.hub(2).tie_ranks(true)).unwrap();
    let addresses = [hub.address().to_string(), format!("localhost:{}", hub.address().port())];
    let configs = [0, 1].map(|r| ca.as_holder(&format!("party-{r}"), party(&addresses[r], 2, r)));
    run(configs, |comm| {
        let mut values: Vec<u32> = (comm.rank() as u32..).take(16 << 20).collect();
        comm.all_reduce(&mut values, Op::Sum).unwrap();
        assert!(values.into_iter().eq((1..).step_by(2).take(16 << 20)));
    });
}

#[test]
fn each_stranger_is_refused_and_both_ends_say_why() {
    let [ca, other] = [(); 2].map(|()| Folder::with_certs("-n 2 --host 127.0.0.1"));
    let args = "hub -n 2 --cert server.pem --key server-key.pem --ca ca.pem";
    let hub = HubProcess::start(allhands(args).current_dir(&ca.0));
    let plain = || party(hub.address, 2, 0);
    let by_name = party(format!("localhost:{}", hub.address.port()), 2, 0);
    let of_other_ca = other.as_holder("party-0", plain());
    let cases = [
        (plain(), "the hub needs TLS", "it speaks plaintext"),
        (
            of_other_ca.clone().federated_server_cert_path(ca.path("ca.pem")),
            "it does not trust the CA of our certificate",
            "its certificate is not from a CA that we trust",
        ),
        (of_other_ca, "not from a CA that we trust", "it does not trust the CA of our certificate"),
        (ca.as_holder("party-0", by_name), "not valid for name", "probably over our certificate"),
        (ca.as_holder("server", plain()), "probably over our certificate", "client authentication"),
        (ca.as_holder("party-1", plain()), "for rank 1 cannot act as rank 0", "(party 1)"),
    ];
    for (config, told, _) in &cases {
        let error = Communicator::join(config.clone()).unwrap_err();
        assert!(error.kind() == ErrorKind::Join && error.to_string().contains(told), "{error:?}");
    }
    let log = hub.stop();
    for (_, _, logged) in cases {
        assert!(log.contains(logged), "no {logged:?} in {log}");
    }
}

#[test]
fn a_party_with_tls_never_falls_back_to_plaintext() {
    let (ca, hub) = (Folder::with_certs("-n 1 --host 127.0.0.1"), start_hub(1));
    let joined = Communicator::join(ca.as_holder("party-0", party(hub.address(), 1, 0)));
    assert_fails(joined, ErrorKind::Join, &[], "it does not speak TLS");
}

#[test]
fn an_unusable_file_is_named() {
    let ca = Folder::with_certs("-n 2 --host 127.0.0.1");
    ca.write("cut.pem", &std::fs::read(ca.path("ca.pem")).unwrap()[..100]);
    let hub = start_hub(1);
    let good = || ca.as_holder("party-0", party(hub.address(), 1, 0));
    for (config, key, text) in [
        (good().federated_server_cert_path(ca.path("absent")), "server_cert", "cannot be read"),
        (good().federated_server_cert_path(ca.path("cut.pem")), "server_cert", "is damaged"),
        (
            good().federated_client_cert_path(ca.path("ca-key.pem")),
            "client_cert",
            "holds no PEM cert",
        ),
        (good().federated_client_key_path(ca.path("ca.pem")), "client_key", "holds no unencrypted"),
        (
            good().federated_client_key_path(ca.path("party-1-key.pem")),
            "client_key",
            "cannot be used",
        ),
    ] {
        let error = Communicator::join(config).unwrap_err();
        assert!(error.to_string().starts_with(&format!("federated_{key}_path")), "{error}");
        assert_fails::<()>(Err(error), ErrorKind::Config, &[], text);
    }
}

#[test]
fn keys_are_private_and_nothing_is_overwritten() {
    let ca = Folder::with_certs("-n 1 --host localhost");
    for key in ["ca-key.pem", "server-key.pem", "party-0-key.pem"] {
        assert_eq!(ca.path(key).metadata().unwrap().permissions().mode() & 0o077, 0);
    }
    let before = std::fs::read(ca.path("ca-key.pem")).unwrap();
    assert_refused(ca.certs("-n 2 --host localhost"), 1, "ca.pem exists");
    assert_eq!(std::fs::read(ca.path("ca-key.pem")).unwrap(), before);
    assert!(!ca.path("party-1.pem").exists());
}

#[test]
fn a_signed_request_gets_the_operators_rank_not_the_one_it_asks_for() {
    let (ca, key) = (Folder::with_certs("--host 127.0.0.1"), KeyPair::generate().unwrap());
    let mut request = CertificateParams::default();
    request.subject_alt_names = vec![SanType::URI("urn:allhands:rank:0".try_into().unwrap())];
    ca.write("request.pem", request.serialize_request(&key).unwrap().pem().unwrap());
    ca.write("party-1-key.pem", key.serialize_pem());
    assert_refused(ca.certs("--sign ca.pem --rank 1"), 1, "not a PEM certificate request");
    assert!(ca.certs("--sign request.pem --rank 1").status.success());

    let hub = Hub::start(ca.hub(2).tie_ranks(true)).unwrap();
    let join = |rank| Communicator::join(ca.as_holder("party-1", party(hub.address(), 2, rank)));
    assert_fails(join(0), ErrorKind::Join, &[0], "a certificate for rank 1");
    join(1).unwrap();
}

/// As `openssl req -x509` makes them: marked as a CA, and naming the host only in the subject.
#[test]
fn a_self_signed_certificate_is_taken_only_if_listed_in_date_and_for_the_host() {
    let folder = Folder::empty();
    let mut listed = String::new();
    for (name, host, last_year) in [
        ("server", "localhost", 4000),
        ("good", "party", 4000),
        ("expired", "old party", 2000),
        ("unlisted", "party", 4000),
    ] {
        let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
        params.distinguished_name.push(DnType::CommonName, host);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        let certificate = params.self_signed(&key).unwrap().pem();
        folder.write(&format!("{name}.pem"), &certificate);
        folder.write(&format!("{name}-key.pem"), key.serialize_pem());
        listed.extend((name != "unlisted").then_some(certificate));
    }
    folder.write("ca.pem", listed);

    let hub = Hub::start(folder.hub(1)).unwrap();
    let join = |name, host| {
        let address = format!("{host}:{}", hub.address().port());
        Communicator::join(folder.as_holder(name, party(address, 1, 0)))
    };
    join("good", "localhost").unwrap().barrier().unwrap();
    assert_fails(join("good", "127.0.0.1"), ErrorKind::Join, &[], "not valid for name");
    assert_fails(join("expired", "localhost"), ErrorKind::Config, &[], "expired on");
    assert_fails(join("unlisted", "localhost"), ErrorKind::Join, &[], "our certificate");
}

#[test]
fn nothing_starts_with_a_certificate_or_a_ca_that_is_out_of_date() {
    for (own_years, ca_years, has_other_ca, text) in [
        (EXPIRED, IN_DATE, false, "server.pem\" expired on Jan  1 00:00:00 2001"),
        (NOT_YET_VALID, IN_DATE, false, "server.pem\" is not valid before Jan  1 00:00:00 3999"),
        (IN_DATE, EXPIRED, false, "ca.pem\" holds no certificate that is in date: one expired"),
        (IN_DATE, NOT_YET_VALID, false, "ca.pem\" holds no certificate that is in date"),
        (IN_DATE, EXPIRED, true, "server.pem\" is signed by a CA whose own certificate expired"),
    ] {
        let folder = Folder::empty();
        folder.issue("server", own_years, Some(&folder.issue("ca", ca_years, None)));
        if has_other_ca {
            folder.issue("other", IN_DATE, None);
            folder.also_trust("other");
        }
        let hub = start_hub(1);
        let party = folder.as_holder("server", party(hub.address(), 1, 0));
        let member = Config::default()
            .world_size(1)
            .tls_ca(folder.path("ca.pem"))
            .tls_cert(folder.path("server.pem"))
            .tls_key(folder.path("server-key.pem"));
        let coordinator = Coordinator::start("127.0.0.1:0", member.clone());
        for outcome in [
            Hub::start(folder.hub(1)).map(drop),
            Communicator::join(party).map(drop),
            futures::executor::block_on(coordinator).map(drop),
            Communicator::join(member.coordinator(hub.address().to_string())).map(drop),
        ] {
            assert_fails(outcome, ErrorKind::Config, &[], text);
        }
    }
}

#[test]
fn what_has_expired_among_the_trusted_lets_nobody_in_and_keeps_nobody_else_out() {
    let folder = Folder::empty();
    let (ca, old_ca) = (folder.issue("ca", IN_DATE, None), folder.issue("old-ca", EXPIRED, None));
    folder.also_trust("old-ca");
    folder.issue("server", IN_DATE, Some(&ca));
    folder.issue("good", IN_DATE, Some(&ca));
    folder.issue("expired", EXPIRED, Some(&ca));
    folder.issue("of-old-ca", IN_DATE, Some(&old_ca));

    let hub = Hub::start(folder.hub(1)).unwrap();
    let good = Communicator::join(folder.as_holder("good", party(hub.address(), 1, 0))).unwrap();
    good.barrier().unwrap();
    for (name, alert) in [
        ("expired", "CertificateExpired"),
        ("old-ca", "CertificateExpired"),
        ("of-old-ca", "UnknownCA"),
    ] {
        let refusal = folder.refusal_of(name, &hub);
        assert!(refusal.contains(alert), "{name}: {refusal}");
    }
}

#[test]
fn parties_trust_each_other_by_their_own_setting_if_the_hub_has_signed_its_own_certificate() {
    let folder = Folder::empty();
    let names = ["server", "north", "south"];
    names.iter().for_each(|name| drop(folder.issue(name, IN_DATE, None)));
    folder.write("ca.pem", "");
    names[1..].iter().for_each(|name| folder.also_trust(name));
    let hub = Hub::start(folder.hub(2)).unwrap();
    let configs = [0, 1].map(|rank| {
        let config = folder.as_holder(names[1 + rank], party(hub.address(), 2, rank));
        config.federated_server_cert_path(folder.path("server.pem"))
    });
    run(configs.clone(), |comm| {
        assert_fails(
            comm.barrier(),
            ErrorKind::Join,
            &[1 - comm.rank()],
            "federated_party_ca_path",
        );
    });
    let configs = configs.map(|config| config.federated_party_ca_path(folder.path("ca.pem")));
    run(configs.clone(), |comm| assert_eq!(comm.all_gather(&[comm.rank()]).unwrap(), [0, 1]));

    let strict = Hub::start(folder.hub(2).tie_ranks(true)).unwrap();
    let config = configs[0].clone().federated_server_address(strict.address().to_string());
    assert_fails(Communicator::join(config), ErrorKind::Join, &[0], "a certificate for no rank");
}
