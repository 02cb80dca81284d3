//! `allhands sketch`, as a user runs it.

use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::{Folder, gzipped};

const ALLHANDS: &str = env!("CARGO_BIN_EXE_allhands");
const PENGUINS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/data/penguins.csv");

fn allhands(folder: &Folder, args: &[&str]) -> Output {
    Command::new(ALLHANDS).args(args).current_dir(folder.0.path()).output().unwrap()
}

#[track_caller]
fn stdout(folder: &Folder, args: &[&str]) -> String {
    let output = allhands(folder, args);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn parsed(folder: &Folder, args: &[&str]) -> Value {
    serde_json::from_str(stdout(folder, args).trim_start_matches("[0] ")).unwrap()
}

#[test]
fn json_has_the_documented_form() {
    let folder = Folder::new();
    let text = "x,w,town\n100,3,Bern\n200,1,\n300,1,Aarau\n400,1,Bern\nNA,1,Bern\n";
    folder.write("t.csv.gz", gzipped(text.as_bytes()));
    let expected = json!({"format": 1, "rows": 5, "columns": [
        {"name": "x", "count": 4, "missing": 1, "mean": 200.0, "deviation": 115.4700538,
         "kind": "numeric", "min": -1e-5, "cuts": [200.0, 800.0]},
        {"name": "town", "count": 4, "missing": 1, "kind": "categorical",
         "categories": ["Aarau", "Bern"]},
    ]});
    let args = ["sketch", "t.csv.gz", "--bins", "2", "--weight", "w", "--json"];
    assert_eq!(parsed(&folder, &args), expected);
}

#[test]
fn every_way_of_running_gives_the_same_result() {
    let folder = Folder::new();
    let sketch = ["sketch", PENGUINS, "--bins", "16", "--json"];
    let alone = parsed(&folder, &sketch);
    assert_eq!((&alone["rows"], &alone["columns"][6]["missing"]), (&json!(344), &json!(11)));

    let launcher = ["run", "-n", "3", "--", ALLHANDS];
    for split in [["--split", "rows"], ["--split", "columns"]] {
        assert_eq!(parsed(&folder, &[&sketch[..], &split, &["-n", "11"]].concat()), alone);
        assert_eq!(parsed(&folder, &[&launcher[..], &sketch, &split].concat()), alone);
    }

    let penguins = std::fs::read_to_string(PENGUINS).unwrap();
    let lines: Vec<&str> = penguins.lines().collect();
    for (rank, rows) in lines[1..].chunks(120).enumerate() {
        folder.write(&format!("part-{rank}.csv"), [&lines[..1], rows].concat().join("\n"));
    }
    let own = ["sketch", "part-{rank}.csv", "--own-files", "--bins", "16", "--json"];
    assert_eq!(parsed(&folder, &[&own[..], &["-n", "3"]].concat()), alone);
    assert_eq!(parsed(&folder, &[&launcher[..], &own].concat()), alone);
}

#[test]
fn the_table_lines_up_and_shows_a_files_text_as_text() {
    let folder = Folder::new();
    folder.write("t.csv", "長さ,say,gap\n0,\x1b[2J,\n0,hi,\n16,hi,\n");
    let expected = "\
rows: 3

column  kind         count  missing  mean  deviation  bins  histogram         values
長さ    numeric          3        0  5.33       7.54     2  █              ▄  0 to 16, median 0
say     categorical      3        0                      2  █▄                hi 67%, \\u{1b}[2J 33%
gap     numeric          0        3                      1                    none
";
    assert_eq!(stdout(&folder, &["sketch", "t.csv", "-n", "2"]), expected);
}

#[test]
fn times_in_milliseconds_each_get_a_bin() {
    let folder = Folder::new();
    let times = Vec::from_iter((0..60).map(|step| 1_700_000_000_000.0 + f64::from(step)));
    folder.write("t.csv", times.iter().fold("at".to_owned(), |text, it| format!("{text}\n{it}")));
    let printed = parsed(&folder, &["sketch", "t.csv", "--json", "-n", "2"]);
    let cuts: allhands::sketch::Cuts = serde_json::from_value(printed).unwrap();
    assert_eq!(cuts.column_f64(0)[..59], times[1..]);
    assert!(stdout(&folder, &["sketch", "t.csv"]).contains("1700000000000 to 1700000000059"));
}

#[test]
fn notes_go_to_standard_error_once() {
    let folder = Folder::new();
    folder.write("t.csv", "Title\na,b\n1,2\n");
    let output = allhands(&folder, &["sketch", "t.csv", "-n", "3"]);
    let note = "note: t.csv, line 2: this is the header; lines above it are skipped\n";
    assert_eq!(String::from_utf8_lossy(&output.stderr).matches(note).count(), 1);
}

#[test]
fn the_advice_to_take_a_column_as_text_works_in_a_shell_for_any_name() {
    let (folder, long) = (Folder::new(), "How much more would you pay? ".repeat(4));
    for name in ["Change, 2004", &long, "x", "$5 or \"\"less\"\", it's `ok`", "two\nlines", "-x"] {
        folder.write("t.csv", format!("x,\"{name}\"\n1,5%\n2,7%\n"));
        let said = String::from_utf8(allhands(&folder, &["sketch", "t.csv"]).stderr).unwrap();
        let advice = &said[said.find("--categorical").unwrap()..said.find(" to take").unwrap()];
        let line = format!("exec \"$0\" sketch t.csv --json {advice}");
        let mut shell = Command::new("sh");
        let output = shell.args(["-c", &line, ALLHANDS]).current_dir(&folder.0).output().unwrap();
        assert!(output.status.success(), "{advice}: {}", String::from_utf8_lossy(&output.stderr));
        let table: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(table["columns"][1]["categories"], json!(["5%", "7%"]));
    }
}

#[test]
fn the_advice_to_take_a_word_as_missing_is_quoted_for_a_shell() {
    let folder = Folder::new();
    folder.write("t.csv", "x\n1\n2\n$null\n");
    let said = String::from_utf8(allhands(&folder, &["sketch", "t.csv"]).stderr).unwrap();
    assert!(said.contains("--missing '$null'"), "{said}");
}

#[test]
fn failures_exit_with_1_and_wrong_usage_with_2() {
    let folder = Folder::new();
    folder.write("t.csv", "a\n1\n2\nthree\n");
    for (args, status, cause) in [
        (&["sketch", "t.csv", "-n", "2"][..], 1, "t.csv, line 4: \"three\" is not a number"),
        (&["sketch", "absent.csv"], 1, "absent.csv: No such file"),
        (&["sketch", "."], 1, "this is a directory"),
        (&["sketch"], 2, "<FILE>"),
        (&["sketch", "t.csv", "--bins", "1"], 2, "--bins"),
        (&["sketch", "t.csv", "-n", "0"], 2, "-n"),
        (&["run", "-n", "2", "--", ALLHANDS, "sketch", "t.csv", "-n", "2"], 2, "leave out -n"),
    ] {
        let output = allhands(&folder, args);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{args:?}: {stderr}");
        assert!(stderr.contains(cause) && output.stdout.is_empty(), "{args:?}: {stderr}");
    }
}
