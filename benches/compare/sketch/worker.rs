//! The allhands side of `compare.py`. Each run prints one JSON object.
//!
//! - `cuts COLUMNS BINS RANKS VALUES [WEIGHTS]` sketches files of raw `f32`.
//! - `memory COLUMNS BINS ROWS` streams random rows through a sketch.

use std::error::Error;
use std::hint::black_box;

use allhands::Communicator;
use allhands::aggregate::Split;
use allhands::sketch::{Batch, ColumnKind, Cuts, Sketch};
use futures::executor::block_on;
use futures::future::try_join_all;
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const STREAMED_BATCH_ROWS: usize = 1000;

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [job, columns, bins, count, files @ ..] = &args[..] else {
        return Err("this program is run by compare.py".into());
    };
    let (columns, bins, count) = (columns.parse()?, bins.parse()?, count.parse()?);
    let empty = Sketch::new(vec![ColumnKind::Numeric; columns], bins).threads(1);
    let report = match (job.as_str(), files) {
        ("cuts", [values, weights @ ..]) => {
            let weights = weights.first().map(|path| read_floats(path)).transpose()?;
            time_cuts(&empty, columns, count, &read_floats(values)?, weights.as_deref())?
        }
        ("memory", []) => peak_memory(empty, columns, count)?,
        _ => return Err(format!("unknown job {job}").into()),
    };
    println!("{report}");
    Ok(())
}

fn read_floats(path: &str) -> Result<Vec<f32>> {
    Ok(std::fs::read(path)?.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect())
}

/// From values in memory to finished cuts, then to each value's bin. Each rank has a consecutive
/// run of the rows.
fn time_cuts(
    empty: &Sketch,
    columns: usize,
    ranks: usize,
    values: &[f32],
    weights: Option<&[f32]>,
) -> Result<Value> {
    let group = block_on(Communicator::in_memory(ranks))?;
    let rows = values.len() / columns;
    let start = processor_seconds()?;
    let one_rank = async |comm: &Communicator| {
        let (first, end) = (rows * comm.rank() / ranks, rows * (comm.rank() + 1) / ranks);
        let batch = Batch::dense(&values[first * columns..end * columns], columns);
        let mut sketch = empty.clone();
        sketch.push(weights.map_or(batch, |weights| batch.weights(&weights[first..end])));
        sketch.cuts(comm, Split::Rows).await
    };
    let cuts: Vec<Cuts> = block_on(try_join_all(group.iter().map(one_rank)))?;
    let seconds = processor_seconds()? - start;

    let start = processor_seconds()?;
    for row in values.chunks(columns) {
        for (column, &value) in row.iter().enumerate() {
            black_box(cuts[0].bin(column, value));
        }
    }
    let look_up_seconds = processor_seconds()? - start;
    Ok(json!({"seconds": seconds, "look_up_seconds": look_up_seconds, "cuts": cuts[0]}))
}

/// How far sketching raises the process's peak resident memory.
fn peak_memory(mut sketch: Sketch, columns: usize, rows: usize) -> Result<Value> {
    let group = block_on(Communicator::in_memory(1))?;
    let mut rng = fastrand::Rng::with_seed(0);
    let mut values = vec![1.0; STREAMED_BATCH_ROWS * columns];
    let before = peak_resident_bytes()?;
    for _ in 0..rows / STREAMED_BATCH_ROWS {
        values.fill_with(|| rng.f32());
        sketch.push(Batch::dense(&values, columns));
    }
    block_on(sketch.cuts(&group[0], Split::Rows))?;
    Ok(json!({"bytes": peak_resident_bytes()? - before}))
}

/// The process's user and system time, which other programs on the machine do not add to.
fn processor_seconds() -> Result<f64> {
    const TICKS_PER_SECOND: f64 = 100.0;
    let stat = std::fs::read_to_string("/proc/self/stat")?;
    let (_, after_name) = stat.rsplit_once(')').ok_or("no name in /proc/self/stat")?;
    let times = after_name.split_whitespace().skip(11).take(2).map(str::parse::<f64>);
    Ok(times.sum::<std::result::Result<f64, _>>()? / TICKS_PER_SECOND)
}

fn peak_resident_bytes() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    Ok(peak.ok_or("no VmHWM")?.trim_end_matches("kB").trim().parse::<u64>()? * 1024)
}
