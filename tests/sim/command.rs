//! `allhands sim`

use std::process::Command;

use serde_json::Value;

/// The exit code, and all that it printed.
fn sim(arguments: &[&str], threads: &str) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allhands"));
    let output =
        command.arg("sim").args(arguments).env("RAYON_NUM_THREADS", threads).output().unwrap();
    let text = if output.stdout.is_empty() { output.stderr } else { output.stdout };
    (output.status.code().unwrap(), String::from_utf8(text).unwrap())
}

#[test]
fn seeds_pass_with_the_same_digest_in_any_process() {
    let summary = |seeds, threads| {
        let (code, text) = sim(&["--json", "--seeds", seeds], threads);
        assert_eq!(code, 0, "{text}");
        serde_json::from_str::<Value>(&text).unwrap()
    };
    let first = summary("0..300", "1");
    assert_eq!((&first["runs"], &first["violations"]), (&300.into(), &0.into()));
    assert_eq!(summary("0..300", "3"), first);
    assert_ne!(summary("1", "1")["digest"], summary("2", "1")["digest"]);
}

#[test]
fn a_violation_exits_with_1_and_says_how_to_replay_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = "ranks = 2\ntime_limit = \"1s\"\ncalls = [{ kind = \"barrier\", compute = \"1m\" }]";
    std::fs::write(&file, text).unwrap();
    let path = file.path().to_str().unwrap();
    let (code, text) = sim(&[path, "-n", "3", "--seeds", "5..7"], "1");
    assert_eq!(code, 1);
    assert!(
        text.contains(&format!(
            "rank 2 is in no call\n  replay: allhands sim '{path}' -n 3 --seeds 6\n"
        )),
        "{text}"
    );
}

#[test]
fn a_trace_has_the_calls_and_the_faults() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let (code, text) =
        sim(&["examples/scenarios/crash.toml", "--trace", file.path().to_str().unwrap()], "1");
    assert!(code == 0 && text.contains("rank 2 is down for 500ms"), "{text}");
    let trace: Value = serde_json::from_reader(file).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let count = |phase: &str, name: &str| {
        events.iter().filter(|event| event["ph"] == phase && event["name"] == name).count()
    };
    assert_eq!(
        [
            count("X", "join"),
            count("X", "recover"),
            count("X", "admit"),
            count("i", "rank 2 is down for 500ms")
        ],
        [5, 3, 3, 1]
    );
}

#[test]
fn wrong_usage_and_a_missing_file_are_told_apart() {
    for (arguments, code, why) in [
        (&["--seeds", "5..5"][..], 2, "seeds look like"),
        (&["--trace", "unwritten.json"], 2, "a single run"),
        (&["missing.toml"], 1, "missing.toml"),
    ] {
        let (actual, text) = sim(arguments, "1");
        assert!(actual == code && text.contains(why), "{text}");
    }
}
