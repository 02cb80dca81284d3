//! The sketch, the aggregates and the training example, over the hub.

#[path = "../../examples/train.rs"]
#[expect(dead_code, reason = "`main` is run by the tests of processes")]
mod example;

use std::path::Path;
use std::process::{Output, Stdio};

use allhands::ErrorKind;
use allhands::aggregate::{self, Split};
use tempfile::TempDir;

use crate::command::{allhands, assert_refused};
use crate::{assert_fails, run_job, start_hub};

const PENGUINS: &str = include_str!("../../examples/data/penguins.csv");
const SKETCH: &str = "sketch table.csv --bins 16 --json";

fn folder_with(table: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("table.csv"), table).unwrap();
    folder
}

/// The further environment variables of each rank.
type Settings<'a> = &'a dyn Fn(usize) -> Vec<(&'static str, String)>;

/// Runs `allhands sketch` as one party for each table, each in a folder of its own.
pub fn sketch_as_parties(tables: &[String], flags: &str, settings: Settings) -> Vec<Output> {
    let hub = start_hub(tables.len());
    let folders: Vec<_> = tables.iter().map(|table| folder_with(table)).collect();
    let start = |(rank, folder): (usize, &Path)| {
        allhands(&format!("{SKETCH} {flags}"))
            .env("FEDERATED_SERVER_ADDRESS", hub.address().to_string())
            .env("FEDERATED_WORLD_SIZE", tables.len().to_string())
            .env("FEDERATED_RANK", rank.to_string())
            .envs(settings(rank))
            .current_dir(folder)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let parties: Vec<_> = folders.iter().map(TempDir::path).enumerate().map(start).collect();
    parties.into_iter().map(|party| party.wait_with_output().unwrap()).collect()
}

#[track_caller]
pub fn printed(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn every_party_gets_the_sketch_of_the_whole_table_from_its_own_file() {
    let expected = printed(sketch_as_parties(&[PENGUINS.to_owned()], "", &|_| vec![]).remove(0));
    assert!(expected.contains("\"rows\":344"), "{expected}");
    // Only the cuts differ from those of an ordinary group.
    let whole = folder_with(PENGUINS);
    let ordinary = printed(allhands(SKETCH).current_dir(&whole).output().unwrap());
    let without_cuts = |printed: &str| {
        let mut table: serde_json::Value = serde_json::from_str(printed).unwrap();
        for column in table["columns"].as_array_mut().unwrap() {
            column.as_object_mut().unwrap().retain(|key, _| key != "cuts" && key != "min");
        }
        table
    };
    assert_eq!(without_cuts(&expected), without_cuts(&ordinary));

    let lines: Vec<&str> = PENGUINS.lines().collect();
    let by_rows: Vec<_> =
        lines[1..].chunks(120).map(|rows| [&lines[..1], rows].concat().join("\n")).collect();
    let by_columns = [0..3, 3..8].map(|columns| {
        let cut = |line: &&str| line.split(',').collect::<Vec<_>>()[columns.clone()].join(",");
        lines.iter().map(cut).collect::<Vec<_>>().join("\n")
    });
    let copies = [PENGUINS; 2].map(str::to_owned);
    for (tables, flags) in
        [(&by_rows[..], ""), (&by_columns, "--split columns"), (&copies, "--shared-files")]
    {
        for output in sketch_as_parties(tables, flags, &|_| vec![]) {
            assert_eq!(printed(output), expected, "{flags}");
        }
    }
}

#[test]
fn a_party_cannot_ask_for_ranks_of_its_own() {
    let output = sketch_as_parties(&[PENGUINS.to_owned()], "-n 2", &|_| vec![]).remove(0);
    assert_refused(output, 2, "a federated party is one rank");
}

#[test]
fn a_fault_in_one_partys_file_is_told_to_all() {
    let tables = ["x,y\n1,2\n", "x,z\n1,2\n"].map(str::to_owned);
    sketch_as_parties(&tables, "", &|_| vec![])
        .into_iter()
        .for_each(|it| assert_refused(it, 1, "\"z\""));
}

#[test]
fn aggregates_reduce_rows_and_hand_out_the_label_holders_work() {
    run_job(&start_hub(3), 3, |comm| {
        comm.block_on(async |comm| {
            let (rank, rows, vertical) = (comm.rank(), Split::Rows, Split::Vertical);
            assert_eq!(aggregate::max(&comm, rows, rank).await.unwrap(), 2);
            assert_eq!(aggregate::sum(&comm, rows, [rank, 1]).await.unwrap(), [3, 3]);
            assert_eq!(aggregate::ratio(&comm, rows, 2.0, rank as f64).await.unwrap(), 2.0);

            let refuse = || Err::<u8, _>("label 3 is negative");
            let refused = aggregate::apply_with_labels(&comm, vertical, refuse).await;
            assert_fails(refused, ErrorKind::InvalidInput, &[0], "label 3 is negative");
            let fill = |gradients: &mut [f32]| {
                gradients.fill(rank as f32 + 0.5);
                Ok::<_, String>(())
            };
            let filled = aggregate::apply_with_labels_into(&comm, vertical, [0.0; 4], fill).await;
            assert_eq!(filled.unwrap(), [0.5; 4]);
        });
    });
}

#[test]
fn the_training_example_learns_the_digits() {
    let parties = run_job(&start_hub(2), 2, |comm| example::train(comm, example::report).unwrap());
    let accuracy = parties[0].accuracy;
    assert!(accuracy >= 0.96, "{accuracy}");
    assert!(parties[0].weights == parties[1].weights);
}
