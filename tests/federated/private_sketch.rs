//! What a party learns from the sketch and from the table reader, and how good the private answers are.

use allhands::aggregate::Split;
use allhands::sketch::{Array, Batch, ColumnKind, Cuts, Quantiles, Sketch};
use allhands::table::{Options, Table};
use allhands::{ErrorKind, Result, blocking};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::learning::{printed, sketch_as_parties};
use crate::{assert_fails, party, run, start_hub};

const MIN_ROWS: usize = 10;

/// The files in which the parties record all that they learn.
struct Transcripts(TempDir);

impl Transcripts {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, rank: usize) -> String {
        format!("{}/{rank}.jsonl", self.0.path().display())
    }

    fn lines(&self, rank: usize) -> Vec<Value> {
        let text = std::fs::read_to_string(self.path(rank)).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn bytes(&self, rank: usize) -> Vec<u8> {
        let decode = |line: &Value| hex::decode(line["hex"].as_str().unwrap()).unwrap();
        self.lines(rank).iter().flat_map(decode).collect()
    }

    /// Runs `work` as one party for each setting of `federated_min_rows`.
    fn run<T: Send>(
        &self,
        min_rows: &[usize],
        work: impl Fn(blocking::Communicator) -> T + Sync,
    ) -> Vec<T> {
        let hub = start_hub(min_rows.len());
        let config = |(rank, &own)| {
            let config = party(hub.address(), min_rows.len(), rank).federated_min_rows(own);
            config.federated_transcript_path(self.path(rank))
        };
        run(min_rows.iter().enumerate().map(config), work)
    }

    fn run_command(
        &self,
        tables: &[String],
        flags: &str,
        min_rows: usize,
    ) -> Vec<std::process::Output> {
        sketch_as_parties(tables, flags, &|rank| {
            let min_rows = ("FEDERATED_MIN_ROWS", min_rows.to_string());
            vec![("FEDERATED_TRANSCRIPT_PATH", self.path(rank)), min_rows]
        })
    }

    /// The quantiles of the parties' sketches, after checking that all parties have the same bits.
    fn quantiles(&self, sketches: &[Sketch], min_rows: usize) -> Quantiles {
        let mut all = self.run(&vec![min_rows; sketches.len()], |comm| {
            quantiles(&comm, &sketches[comm.rank()], Split::Rows).unwrap()
        });
        assert!(all.iter().all(|other| other.to_bytes() == all[0].to_bytes()));
        all.swap_remove(0)
    }
}

fn quantiles(comm: &blocking::Communicator, sketch: &Sketch, split: Split) -> Result<Quantiles> {
    fn sendable<F: Send>(future: F) -> F {
        future
    }
    comm.block_on(async |comm| sendable(sketch.quantiles(&comm, split)).await)
}

fn private(sketches: &[Sketch]) -> Quantiles {
    Transcripts::new().quantiles(sketches, MIN_ROWS)
}

/// Whether `bytes` hold the text, either as it is or as a sum spells out the name of a single row.
fn has_text(bytes: &[u8], text: &str) -> bool {
    let spelled = Vec::from_iter(text.bytes().flat_map(|byte| u64::from(byte).to_le_bytes()));
    [text.as_bytes(), &spelled].iter().any(|form| memchr::memmem::find(bytes, form).is_some())
}

/// How many of the numbers are in `bytes`, in either byte order.
fn count_numbers(bytes: &[u8], numbers: &[f64]) -> usize {
    let is_seen = |form: &[u8; 8]| memchr::memmem::find(bytes, form).is_some();
    numbers.iter().filter(|it| [it.to_le_bytes(), it.to_be_bytes()].iter().any(is_seen)).count()
}

/// A site's patients. Each has a name, a blood value and a weight that nobody else has.
struct Site {
    names: Vec<String>,
    wards: Vec<&'static str>,
    blood: Vec<f64>,
    weights: Vec<f32>,
}

impl Site {
    /// Three unlike sites, which together have 10 rows of "burns" and 9 of "leprosy".
    fn three() -> [Self; 3] {
        let mut rng = fastrand::Rng::with_seed(1);
        [(0, 150, 4), (1, 200, 3), (2, 100, 3)].map(|(site, rows, burns)| {
            let ward = |row: usize| match row {
                0..3 => "leprosy",
                _ if row < 3 + burns => "burns",
                _ => "general",
            };
            Self {
                names: (0..rows).map(|row| format!("Patient {site}-{row:03}")).collect(),
                wards: (0..rows).map(ward).collect(),
                blood: (0..rows)
                    .map(|_| 50.0 + 30.0 * f64::from(site) + 60.0 * rng.f64())
                    .collect(),
                weights: (0..rows).map(|_| 0.5 + rng.f32()).collect(),
            }
        })
    }

    fn sketch(&self) -> Sketch {
        let mut sketch = Sketch::new([ColumnKind::Numeric; 3], 256);
        for row in 0..self.names.len() {
            let (name, ward) = ([&*self.names[row]], [self.wards[row]]);
            let blood = Array::f64(&self.blood[row..=row]);
            let frame = [Array::text(&[0], &name), Array::text(&[0], &ward), blood];
            sketch.push(Batch::columns(&frame).weights(&self.weights[row..=row]));
        }
        sketch
    }

    fn csv(&self) -> String {
        let line = |row: usize| {
            let Self { names, wards, blood, weights } = self;
            format!("{},{},{},{}\n", names[row], wards[row], blood[row], weights[row])
        };
        "name,ward,blood,w\n".to_owned() + &String::from_iter((0..self.names.len()).map(line))
    }

    /// How many of the names, blood values and weights are in `bytes`.
    fn found_in(&self, bytes: &[u8]) -> [usize; 3] {
        let weights = Vec::from_iter(self.weights.iter().copied().map(f64::from));
        let names = self.names.iter().filter(|name| has_text(bytes, name)).count();
        let as_text = self.blood.iter().filter(|it| has_text(bytes, &it.to_string())).count();
        [names, count_numbers(bytes, &self.blood) + as_text, count_numbers(bytes, &weights)]
    }
}

/// One sketch for each part of a column.
fn sketches_of(parts: &[&[f64]], bins: usize) -> Vec<Sketch> {
    let sketch_of = |part: &&[f64]| {
        let mut sketch = Sketch::new([ColumnKind::Numeric], bins);
        sketch.push(Batch::dense_f64(part, 1));
        sketch
    };
    parts.iter().map(sketch_of).collect()
}

fn of_two_parties(values: &[f64]) -> Quantiles {
    let (first, second) = values.split_at(values.len() / 3);
    private(&sketches_of(&[first, second], 256))
}

/// How many of the sorted `values` lie between `found` and the value at the index `exact`.
fn rows_between(values: &[f64], found: f64, exact: usize) -> usize {
    let below = values.partition_point(|&value| value < found);
    let at_most = values.partition_point(|&value| value <= found);
    below.saturating_sub(exact).max(exact.saturating_sub(at_most))
}

#[track_caller]
fn assert_bins_have_enough_rows(cuts: &Cuts, column: usize, values: &[f64], min_rows: usize) {
    let mut rows = vec![0; cuts.column(column).len()];
    values.iter().for_each(|&value| rows[cuts.bin_f64(column, value).unwrap()] += 1);
    assert!(rows.len() == 1 || rows.iter().all(|&rows| rows >= min_rows), "{rows:?}");
}

#[test]
fn a_party_receives_no_value_weight_or_rare_name() {
    let (sites, transcripts) = (Site::three(), Transcripts::new());
    let quantiles = transcripts.quantiles(&sites.each_ref().map(Site::sketch), MIN_ROWS);
    for rank in 0..3 {
        let learned = [transcripts.bytes(rank), quantiles.to_bytes()].concat();
        assert_eq!(sites.each_ref().map(|site| site.found_in(&learned)), [[0; 3]; 3]);
        assert!(!has_text(&learned, "leprosy"));
    }
    let cuts = quantiles.cuts();
    assert!(cuts.categories(0).unwrap().is_empty());
    assert_eq!(cuts.categories(1).unwrap(), ["burns", "general"]);
    assert_eq!([0, 1, 2].map(|it| quantiles.missing(it).unwrap()), [450, 9, 0]);

    // Apart from the settings and the shape, every call is a sum.
    let results = transcripts.lines(0).into_iter().filter(|line| line["kind"] == "result");
    let calls = Vec::from_iter(results.map(|line| line["call"].as_str().unwrap().to_owned()));
    let sums = calls.iter().skip_while(|call| !call.contains("Sum"));
    assert!(sums.clone().all(|call| call.contains("Sum")), "{calls:?}");
    assert!((1..=48).contains(&sums.count()), "{calls:?}");
    println!("{} calls", calls.len());
}

#[test]
fn the_search_for_secrets_finds_them_where_there_is_no_privacy() {
    let (sites, transcripts) = (Site::three(), Transcripts::new());
    // An ordinary group sends summaries like this one.
    let summary = sites[1].sketch().local_quantiles().unwrap().to_bytes();
    assert_eq!(sites[1].found_in(&summary), [200; 3]);

    let quantiles = transcripts.quantiles(&sites.each_ref().map(Site::sketch), 1);
    let [names, _, weights] = sites[1].found_in(&transcripts.bytes(0));
    assert_eq!(names, 200);
    assert!(weights >= 100, "{weights}");
    assert_eq!(sites[1].found_in(&quantiles.to_bytes())[1], 200);

    let transcripts = Transcripts::new();
    transcripts.run_command(&sites.each_ref().map(Site::csv), "", 1).into_iter().for_each(
        |output| {
            assert_eq!(sites[1].found_in(printed(output).as_bytes())[0], 200);
        },
    );
    assert_eq!(sites[1].found_in(&transcripts.bytes(0))[0], 200);
}

#[test]
fn the_sums_do_not_change_when_the_outermost_rows_move() {
    let learned = |lowest: f64, highest: f64| {
        let bulk = Vec::from_iter((0..300).map(|row| 64.0 + f64::from(row) / 7.0));
        let transcripts = Transcripts::new();
        let sketches = sketches_of(&[&bulk, &[lowest, highest]], 256);
        let cuts = transcripts.quantiles(&sketches, MIN_ROWS).cuts();
        // The mean and the deviation depend on every row, and are summed as floats.
        let is_count = |line: &Value| {
            line["kind"] == "result" && line["call"].as_str().unwrap().contains("u64, Sum")
        };
        (cuts, Vec::from_iter(transcripts.lines(0).into_iter().filter(is_count)))
    };
    let (cuts, sums) = learned(33.3, 130.1);
    assert!(sums.len() > 5);
    assert!((cuts, sums) == learned(62.9, 250.7));
}

#[test]
fn the_command_sends_and_prints_no_cell_rare_name_or_file_name() {
    let sites = Site::three();
    let titled = sites.each_ref().map(|site| format!("Secret title\n\n{}", site.csv()));
    let transcripts = Transcripts::new();
    for (rank, output) in
        transcripts.run_command(&titled, "--weight w", MIN_ROWS).into_iter().enumerate()
    {
        let notes = String::from_utf8_lossy(&output.stderr).into_owned();
        assert!(notes.contains("\"ward\", categories with fewer than 10 rows count as"), "{notes}");
        let printed = printed(output);
        let learned = [&transcripts.bytes(rank), printed.as_bytes(), notes.as_bytes()].concat();
        assert_eq!(sites.each_ref().map(|site| site.found_in(&learned)), [[0; 3]; 3]);
        for secret in ["leprosy", "table.csv", "line 3"] {
            assert!(!has_text(&transcripts.bytes(rank), secret), "{secret}");
        }
        let table: Value = serde_json::from_str(&printed).unwrap();
        assert_eq!((&table["rows"], &table["columns"][0]["categories"]), (&json!(450), &json!([])));
        let ward = json!({"name": "ward", "count": 441, "missing": 9, "kind": "categorical",
            "categories": ["burns", "general"]});
        assert_eq!(table["columns"][1], ward);
    }
}

#[test]
fn only_the_party_at_fault_sees_the_cell() {
    let good = "x,w\n1,1\n2,1\n3,1\n";
    for (bad, secret, public) in [
        ("x,w\n1,1\n2,1\nSmith,1\n", "Smith", "is not a number, unlike most of column \"x\""),
        ("x,w\n1,-7.25\n", "-7.25", "on rank 1, a row cannot be read"),
        ("x,w\n1,1\n2,1\n3,1,Smith\n", "line 4", "on rank 1, a row cannot be read"),
        ("Smith,7\n", "Smith", "on rank 1, a file or its header cannot be read"),
        ("Smith,flu\nJones,gout\n", "table.csv", "on rank 1, a file or its header cannot be read"),
    ] {
        let transcripts = Transcripts::new();
        let outputs =
            transcripts.run_command(&[good, bad].map(str::to_owned), "--weight w", MIN_ROWS);
        assert!(outputs.iter().all(|output| output.status.code() == Some(1)), "{bad}");
        let [other, own] = [0, 1].map(|rank| String::from_utf8_lossy(&outputs[rank].stderr));
        assert!(own.contains(secret), "{own}");
        assert!(other.contains(public) && !other.contains(secret), "{other}");
        assert!([secret, "Smith"].iter().all(|it| !has_text(&transcripts.bytes(0), it)), "{bad}");
    }
}

#[test]
fn only_the_party_at_fault_sees_the_value() {
    let transcripts = Transcripts::new();
    transcripts.run(&[MIN_ROWS; 2], |comm| {
        let mut sketch = Sketch::new([ColumnKind::Categorical], 16);
        sketch.push(Batch::dense(&[[1.0, 77.125][comm.rank()]], 1));
        let text = ["on rank 1, the sketch has invalid input", "has 77.125 in row 0"][comm.rank()];
        assert_fails(quantiles(&comm, &sketch, Split::Rows), ErrorKind::InvalidInput, &[1], text);
        comm.barrier().unwrap();
    });
    assert!(!has_text(&transcripts.bytes(0), "77.125"));
}

#[test]
fn a_sketch_that_was_stored_without_counts_is_refused() {
    let fields = json!([[[{"Categorical": [2]}, [], []]], 4, null, 50, null]);
    let body = rmp_serde::to_vec(&fields).unwrap();
    let checksum = crc32fast::hash(&body).to_le_bytes();
    let old = Sketch::from_bytes(&[&b"allhands sketch\n\x01\0\0\0"[..], &checksum, &body].concat());
    Transcripts::new().run(&[MIN_ROWS], |comm| {
        let refused = quantiles(&comm, old.as_ref().unwrap(), Split::Rows);
        assert_fails(refused, ErrorKind::InvalidInput, &[0], "push its rows into a new sketch");
    });
}

#[test]
fn the_strictest_party_sets_the_rule_in_every_split() {
    let values = Vec::from_iter((0..400).map(|row| f64::from(row).sqrt()));
    let sketch = &sketches_of(&[&values], 256)[0];
    for (split, copies) in [(Split::Rows, 2), (Split::Columns, 1), (Split::Vertical, 1)] {
        for cuts in Transcripts::new().run(&[1, 40], |comm| {
            let cuts = quantiles(&comm, sketch, split).unwrap().cuts();
            comm.block_on(async |comm| cuts.gather(&comm).await).unwrap()
        }) {
            assert!(cuts.column(0).len() >= 5 * copies, "{cuts:?}");
            assert_bins_have_enough_rows(&cuts, 0, &values.repeat(copies), 40);
        }
    }
}

#[test]
fn a_common_value_is_exact_and_a_rare_one_is_not_shown() {
    let values = [&[-3.7; 2][..], &[0.1; 300], &[7.3; 10], &[1e9; 3]].concat();
    let quantiles = of_two_parties(&values);
    assert_eq!([0.0, 0.5, 1.0].map(|it| quantiles.quantile_f64(0, it).unwrap()), [0.1, 0.1, 7.3]);
    assert_eq!(quantiles.cuts().column_f64(0), [7.3, 14.60001]);
    // The two moments would give away the two values that are not known.
    assert_eq!((quantiles.count(0), quantiles.mean(0)), (Some(315), None));

    let constant = of_two_parties(&[0.1; 10]);
    assert_eq!((constant.mean(0), constant.deviation(0)), (Some(0.1), Some(0.0)));
    for values in [&[][..], &[0.1; 9]] {
        let few = of_two_parties(values);
        assert_eq!((few.quantile(0, 0.5), few.mean(0), few.deviation(0)), (None, None, None));
        assert_eq!((few.count(0), few.cuts().column(0).len()), (Some(values.len() as u64), 1));
    }
}

#[test]
fn a_row_that_outweighs_the_others_shows_in_no_quantile_or_mean() {
    let values = Vec::from_iter((0..100).map(|row| 1.1 * f64::from(row)));
    let mut weights = [1.0; 100];
    weights[57] = 1e9;
    let mut sketch = Sketch::new([ColumnKind::Numeric], 256);
    sketch.push(Batch::dense_f64(&values, 1).weights(&weights));
    let quantiles = private(&[sketch]);
    assert_eq!((quantiles.mean(0), count_numbers(&quantiles.to_bytes(), &[values[57]])), (None, 0));
    assert_bins_have_enough_rows(&quantiles.cuts(), 0, &values, MIN_ROWS);
}

#[test]
fn a_far_outlier_shows_in_no_mean() {
    let bulk = Vec::from_iter((0..400).map(|row| 100.0 + f64::from(row) / 7.0));
    for (outlier, has_mean) in [(500.0, true), (987_654.3, false), (-987_654.3, false)] {
        let quantiles = private(&sketches_of(&[&bulk, &[outlier]], 256));
        assert_eq!(
            [quantiles.mean(0), quantiles.deviation(0)].map(|it| it.is_some()),
            [has_mean; 2]
        );
    }
}

#[test]
fn any_mix_of_values_keeps_the_rule_and_the_bound() {
    const COLUMNS: usize = 40;
    for seed in 0..12 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        // The larger tables make each party's summary drop values.
        let (rows, min_rows) = (rng.usize(1..[60, 600, 9000][seed as usize % 3]), rng.usize(1..30));
        let columns = [(); COLUMNS].map(|()| {
            let centers = [(); 4].map(|()| {
                let center = f64::from(rng.i8(-2..=2)) * 10.0_f64.powi(rng.i32(-30..30));
                (center, [0.0, 1e-14, 1e-3, 5.0][rng.usize(..4)] * center.abs())
            });
            let mut values = Vec::from_iter((0..rows).map(|_| {
                let (center, spread) = centers[(rng.f64().powi(6) * 4.0) as usize];
                center + spread * (rng.f64() - 0.5)
            }));
            values[..rng.usize(..rows)].sort_by(f64::total_cmp);
            values
        });
        let (bins, first_rows) = (rng.usize(2..64), rng.usize(..rows));
        let sketches = [0..first_rows, first_rows..rows].map(|part| {
            let arrays = columns.each_ref().map(|values| Array::f64(&values[part.clone()]));
            let mut sketch = Sketch::new([ColumnKind::Numeric; COLUMNS], bins);
            sketch.push(Batch::columns(&arrays));
            sketch
        });
        let quantiles = Transcripts::new().quantiles(&sketches, min_rows);
        let cuts = quantiles.cuts();
        for (column, mut values) in columns.into_iter().enumerate() {
            let context = format!("seed {seed}, column {column}");
            assert!(cuts.column(column).len() <= bins, "{context}");
            assert_bins_have_enough_rows(&cuts, column, &values, min_rows);
            values.sort_by(f64::total_cmp);
            for step in 0..=100 {
                let Some(found) = quantiles.quantile_f64(column, step as f64 / 100.0) else {
                    assert!(rows < 3 * min_rows, "{context}");
                    continue;
                };
                let error = rows_between(&values, found, step * rows / 100);
                assert!(error <= 3 * min_rows + rows / (2 * bins), "{context}: {error}");
                let range = values[min_rows - 1]..=values[rows - min_rows];
                assert!(range.contains(&found), "{context}");
            }
        }
    }
}

#[test]
fn codes_end_at_the_last_code_that_has_enough_rows() {
    let sketch_of = |codes: &[f32]| {
        let mut sketch = Sketch::new([ColumnKind::Categorical], 16);
        sketch.push(Batch::dense(codes, 1));
        sketch
    };
    let quantiles = private(&[sketch_of(&[2.0; 5]), sketch_of(&[[2.0; 5], [900.0; 5]].concat())]);
    assert_eq!(quantiles.cuts().column(0), [0.0, 1.0, 2.0]);
    assert_eq!((quantiles.count(0), quantiles.missing(0)), (Some(10), Some(5)));
}

#[test]
fn a_table_reads_rare_categories_and_rare_indices_as_missing() {
    let folder = TempDir::new().unwrap();
    let mixed = String::from_iter((0..12).map(|word| format!("w{word}\n")));
    let files = [
        ("0.csv", "code\n".to_owned() + &"7\nw0\nw0\n".repeat(5)),
        ("1.csv", "code\n".to_owned() + &"7\n".repeat(5) + &mixed),
        ("0.svm", "1 2:5 3:1\n".repeat(5) + "0 1:4\n"),
        ("1.svm", "1 3:2\n".repeat(5) + "0 5000:1\n"),
    ];
    files.iter().for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
    let values = Transcripts::new().run(&[MIN_ROWS; 2], |comm| {
        ["csv", "svm"].map(|format| {
            let mut options = Options::default();
            options.own_files = true;
            let path = folder.path().join(format!("{{rank}}.{format}"));
            let table = Table::open(&comm, [path], Split::Rows, options).unwrap();
            let missing = Vec::from_iter(table.columns().iter().map(|column| column.missing()));
            if format == "csv" {
                assert_eq!(table.columns()[0].categories().unwrap(), ["7", "w0"]);
                assert_eq!(missing, [11]);
            } else {
                assert_eq!(missing, [0, 12, 12, 2]);
            }
            let mut values = 0;
            table.read(&comm, |row| values += row.values.len()).unwrap();
            values
        })
    });
    assert_eq!(values, [[15, 11], [6, 11]]);
}

#[test]
fn quantiles_are_within_the_bound_and_moments_are_precise_on_unlike_sites() {
    type Draw = fn(f64, &mut fastrand::Rng) -> f64;
    let columns: [(&str, Draw); 8] = [
        ("uniform", |site, rng| site + rng.f64()),
        ("narrow", |site, rng| f64::from(rng.f32() - 0.3 * site as f32)),
        ("heavy tails", |_, rng| (std::f64::consts::PI * (rng.f64() - 0.5)).tan()),
        ("whole numbers", |site, rng| (20.0 * site + 60.0 * rng.f64()).floor()),
        ("mostly zero", |_, rng| if rng.u8(..10) == 0 { rng.f64() } else { 0.0 }),
        ("timestamps", |site, rng| 1.7e12 + (1e3 * (site + rng.f64())).floor()),
        ("tiny", |site, rng| 1e-200 * (site - 3.0 * rng.f64())),
        ("any magnitude", |_, rng| (100.0 * (rng.f64() - 0.5)).exp()),
    ];
    for (rows, bins, is_weighted) in
        [(600, 256, false), (600, 8, true), (120_000, 256, false), (120_000, 64, true)]
    {
        let rng = &mut fastrand::Rng::with_seed(rows as u64);
        let (mut table, mut weights) = (Vec::new(), Vec::new());
        let sketches =
            [(0.0, rows / 12), (1.0, rows / 4), (2.0, rows * 2 / 3)].map(|(site, rows)| {
                let (first_value, first_row) = (table.len(), weights.len());
                for _ in 0..rows {
                    table.extend(columns.map(|(_, draw)| draw(site, rng)));
                    weights.push(if is_weighted { 0.1 + site as f32 * rng.f32() } else { 1.0 });
                }
                let mut sketch = Sketch::new([ColumnKind::Numeric; 8], bins);
                sketch.push(
                    Batch::dense_f64(&table[first_value..], 8).weights(&weights[first_row..]),
                );
                sketch
            });
        let transcripts = Transcripts::new();
        let quantiles = transcripts.quantiles(&sketches, MIN_ROWS);
        let calls = transcripts.lines(0).iter().filter(|line| line["kind"] == "result").count();
        let mut whole = Sketch::new([ColumnKind::Numeric; 8], bins);
        whole.push(Batch::dense_f64(&table, 8).weights(&weights));
        let (whole, cuts) = (whole.local_quantiles().unwrap(), quantiles.cuts());

        let mut errors = Vec::new();
        for (column, (name, _)) in columns.iter().enumerate() {
            let values = table.iter().copied().skip(column).step_by(8);
            let mut sorted = Vec::from_iter(values.zip(weights.iter().copied().map(f64::from)));
            sorted.sort_by(|a, b| a.0.total_cmp(&b.0));
            let (values, mut through): (Vec<f64>, Vec<f64>) = sorted.into_iter().unzip();
            (1..rows).for_each(|row| through[row] += through[row - 1]);
            let error = (0..=1000).map(|step| {
                let fraction = f64::from(step) / 1000.0;
                let exact = through.partition_point(|&it| it < fraction * through[rows - 1]);
                rows_between(&values, quantiles.quantile_f64(column, fraction).unwrap(), exact)
            });
            errors.push(error.max().unwrap());
            assert!(errors[column] <= 3 * MIN_ROWS + rows / (2 * bins), "{name}: {errors:?}");

            assert!(cuts.column(column).len() <= bins, "{name}");
            assert!(rows < 1000 || 2 * cuts.column(column).len() > bins.min(100), "{name}");
            assert_bins_have_enough_rows(&cuts, column, &values, MIN_ROWS);
            let [least, most] = [0.0, 1.0].map(|end| quantiles.quantile_f64(column, end).unwrap());
            assert!(values[MIN_ROWS - 1] <= least && most <= values[rows - MIN_ROWS], "{name}");

            let margin = (most - least) * (rows as f64).sqrt();
            if values[0] < least - margin || values[rows - 1] > most + margin {
                assert_eq!((*name, quantiles.mean(column)), ("heavy tails", None));
                continue;
            }
            let [(mean, deviation), (pooled_mean, pooled_deviation)] = [&quantiles, &whole]
                .map(|it| (it.mean(column).unwrap(), it.deviation(column).unwrap()));
            let allowed = 1e-10 * pooled_deviation + f64::EPSILON * pooled_mean.abs();
            assert!((mean - pooled_mean).abs() <= allowed, "{name}: {mean} {pooled_mean}");
            assert!((deviation / pooled_deviation - 1.0).abs() <= 1e-10, "{name}: {deviation}");
        }
        println!("{rows} rows, {bins} bins, {calls} calls: off by {errors:?} rows");
    }
}

#[test]
fn the_extremes_of_the_floats_are_cut_like_other_numbers() {
    for largest in [f64::MAX, f32::MAX.into()] {
        let values = [-largest, -1.0, 0.0, largest].map(|value| [value; 10]).concat();
        let quantiles = of_two_parties(&values);
        let ends = [0.0, 1.0].map(|end| quantiles.quantile_f64(0, end).unwrap());
        assert_eq!((ends, quantiles.cuts().column(0).len()), ([-largest, largest], 4));
        assert_bins_have_enough_rows(&quantiles.cuts(), 0, &values, MIN_ROWS);
    }
}
