//! Scenario files.

use allhands::sim::{Outcome, Scenario};

#[test]
fn the_ready_scenarios_end_as_they_say() {
    for (text, finished, faults) in [
        (include_str!("../../examples/scenarios/crash.toml"), 4, 1),
        (include_str!("../../examples/scenarios/partition.toml"), 4, 1),
        (include_str!("../../examples/scenarios/second_failure.toml"), 5, 1),
    ] {
        let as_windows_saves_it = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let report = Scenario::from_toml(&as_windows_saves_it, None).unwrap().check().unwrap();
        assert_eq!(report.violations, [""; 0]);
        let outcomes = &report.run.outcomes;
        assert_eq!(
            (outcomes.iter().filter_map(Outcome::value).count(), report.run.faults.len()),
            (finished, faults),
            "{outcomes:?}"
        );
    }
}

#[test]
fn a_mistake_names_its_line_and_key() {
    let start = "ranks = 2\ncalls = [{ kind = \"barrier\" }]\n";
    for (rest, line, key) in [
        ("sead = 1", 3, "sead"),
        ("format = 2\nnew_key = 1", 3, "only format 1"),
        ("recover = \"yes\"", 3, "recover"),
        ("[network]\noutside = { latency = 25 }", 4, "latency"),
        ("[network]\noutside = { bandwidth = \"1GB\" }", 4, "bandwidth"),
        ("[network]\n\ninside = { loss = 0.9 }", 5, "loss"),
        ("[[network.links]]\nfrom = 0", 3, "`to`"),
        ("[settings]\nchecksum = true\nliveness_timeout = \"soon\"", 5, "liveness_timeout"),
        ("[settings]\ncoordinator = \"a:1\"", 4, "coordinator"),
        ("[[faults]]\nkind = \"melt\"", 4, "kind"),
        ("[[faults]]\nkind = \"crash\"\nrank = 2", 3, "no rank 2"),
        ("[[faults]]\nkind = \"stall\"\nrank = 1", 3, "`rank` and `to`"),
        ("[[misdeeds]]\nkind = \"abort\"\nrank = 1\nat_step = 1", 3, "at_step"),
    ] {
        let error = Scenario::from_toml(&format!("{start}{rest}"), None).unwrap_err().to_string();
        assert!(error.starts_with(&format!("line {line}, ")) && error.contains(key), "{error}");
    }
    for (text, key) in [
        ("", "ranks"),
        ("ranks = 0\ncalls = []", "ranks"),
        ("ranks = 2\ncalls = [{ kind = \"gather\", bytes = \"9G\" }]", "`bytes`"),
    ] {
        assert!(Scenario::from_toml(text, None).unwrap_err().to_string().contains(key), "{text}");
    }
}
