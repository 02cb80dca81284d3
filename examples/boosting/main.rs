//! Gradient-boosted trees on a table that is split by rows, by columns or vertically.
//!
//! ```text
//! cargo run --release --example boosting
//! allhands run -n 4 -- target/release/examples/boosting --split vertical
//! ```
//!
//! Every fifth row that has a label is held out. The model classifies a text label. It fits a numeric
//! label by least squares, unless `--above` turns that label into a yes or no.

mod data;
mod objective;
mod tree;

use std::collections::BTreeMap;
use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use allhands::aggregate::{self, Split};
use allhands::table::{self, Table};
use allhands::{Communicator, Config, blocking};
use clap::Parser;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::data::{Binned, Data};
use crate::objective::Objective;
use crate::tree::Grower;

const PENGUINS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/data/penguins.csv");

/// Trains gradient-boosted trees, alone or under `allhands run`
#[derive(Parser)]
struct Args {
    /// CSV, TSV or LIBSVM files
    #[arg(default_value = PENGUINS)]
    files: Vec<PathBuf>,
    /// The column to predict
    #[arg(long = "label", id = "target", value_name = "COLUMN", default_value = "species")]
    label: String,
    /// Predict whether the label is greater than this
    #[arg(long, value_name = "NUMBER", allow_negative_numbers = true)]
    above: Option<f32>,
    /// How the ranks divide the table
    #[arg(long, default_value = "rows", value_parser = split_parser())]
    split: Split,
    /// Rounds of boosting, each adding a tree (a tree a class, if there are several)
    #[arg(long, default_value_t = 50)]
    rounds: usize,
    /// The most levels of splits in a tree
    #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u8).range(1..=12))]
    depth: u8,
    /// The most bins in a numeric column
    #[arg(long, default_value_t = 256)]
    bins: usize,
    #[command(flatten, next_help_heading = "Reading the table")]
    table: table::Options,
}

fn split_parser() -> impl TypedValueParser<Value = Split> {
    PossibleValuesParser::new(["rows", "columns", "vertical"]).map(|name| match name.as_str() {
        "rows" => Split::Rows,
        "columns" => Split::Columns,
        _ => Split::Vertical,
    })
}

#[derive(Debug, PartialEq)]
struct Outcome {
    metric: &'static str,
    held_out: f64,
    /// How far the splits on each column lowered the loss.
    gains: BTreeMap<String, f64>,
}

fn main() -> ExitCode {
    let Err(error) = run(&Args::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

fn run(args: &Args) -> Result<(), Box<dyn Error>> {
    let comm = blocking::Communicator::join(Config::from_env()?)?;
    let Outcome { metric, held_out, gains } = learn(&comm, args)?;
    if comm.rank() == 0 {
        let total: f64 = gains.values().sum();
        let mut gains = Vec::from_iter(gains);
        gains.sort_by(|a, b| b.1.total_cmp(&a.1));
        for (column, gain) in gains.iter().take(10) {
            println!("{:5.1}% of the gain from {}", 100.0 * gain / total, column.escape_debug());
        }
        println!("held-out {metric} {held_out:.4}");
    }
    Ok(comm.close()?)
}

fn learn(comm: &blocking::Communicator, args: &Args) -> allhands::Result<Outcome> {
    let mut options = args.table.clone();
    options.label = Some(args.label.clone());
    let table = Table::open(comm, &args.files, args.split, options)?;
    if comm.rank() == 0 {
        table.notes().iter().for_each(|note| eprintln!("note: {note}"));
    }
    let data = Data::read(comm, &table, args.split, args.table.own_files)?;
    comm.block_on(async |comm| boost(&comm, &table, data, args).await)
}

async fn boost(
    comm: &Communicator,
    table: &Table,
    data: Data,
    args: &Args,
) -> allhands::Result<Outcome> {
    let split = args.split;
    let choose = || Objective::choose(table.label(), args.above);
    let objective = aggregate::apply_with_labels(comm, split, choose).await?;
    let binned = Binned::new(comm, split, table, &data, args.bins).await?;
    let grower = Grower { comm, split, binned: &binned, depth: args.depth };

    let (rows, outputs) = (data.rows(), objective.outputs());
    let mut scores = vec![vec![0.0; rows]; outputs];
    let mut gradients = vec![0.0f32; 2 * rows * outputs];
    let mut gains = BTreeMap::new();
    for round in 0..=args.rounds {
        let differentiate = |into: &mut [f32]| objective.gradients(&data, &scores, into);
        gradients =
            aggregate::apply_with_labels_into(comm, split, gradients, differentiate).await?;
        for (output, scores) in scores.iter_mut().enumerate() {
            let gradients = &gradients.as_chunks().0[output * rows..][..rows];
            if round == 0 {
                scores.fill(grower.base_score(gradients).await?);
                continue;
            }
            for (column, gain) in grower.grow(gradients, scores).await? {
                *gains.entry(table.columns()[column].name().to_owned()).or_default() += gain;
            }
        }
    }
    if split != Split::Rows {
        gains = comm.all_gather_value(gains).await?.into_iter().flatten().collect();
    }
    let (metric, held_out) = objective.evaluate(comm, split, &data, &scores).await?;
    Ok(Outcome { metric, held_out, gains })
}

#[cfg(test)]
mod tests;
