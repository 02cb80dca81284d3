//! `allhands bench`, `allhands coordinator`, and wrong usage.

use crate::support::{Process, TRANSPORTS, allhands};

#[test]
fn bench_reports_every_size_as_json() {
    for transport in TRANSPORTS {
        let mut bench = allhands("bench -n 2 --sizes 8,64K --json");
        let output = bench.env("ALLHANDS_TRANSPORT", transport).output().unwrap();
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        let rows = report["results"].as_array().unwrap();
        assert_eq!(rows.iter().map(|row| &row["bytes"]).collect::<Vec<_>>(), [8, 65536]);
        for key in ["time_us", "bus_gb_per_s", "bare_tcp_us"] {
            assert!(rows.iter().all(|row| row[key].as_f64() > Some(0.0)), "{report}");
        }
    }
}

#[test]
fn wrong_usage_exits_with_2() {
    for (arguments, reason) in [
        ("run -n 0 -- true", "0 is not in 1..=65536"),
        ("run -n 2", "<PROGRAM>"),
        ("bench --sizes 7", "a multiple of 4 bytes"),
        ("coordinator", "--ranks"),
        ("run -n 2 --min-ranks 3 -- true", "not be more than -n"),
        ("status a:1 b:2", "unexpected argument"),
    ] {
        Process::start(&mut allhands(arguments)).exits_with(2, reason);
    }
}

#[test]
fn a_coordinator_says_why_it_cannot_listen() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    Process::start(allhands("coordinator -n 2 --listen").arg(&address)).exits_with(1, &address);
}
