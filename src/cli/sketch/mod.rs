//! `allhands sketch`: the quantile cuts of a table.

mod profile;
mod report;

use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::thread;

use clap::ValueEnum;
use clap::error::ErrorKind;

use self::profile::Profile;
use crate::Config;
use crate::aggregate::Split;
use crate::blocking::Communicator;
use crate::cli::{Outcome, say};
use crate::runtime::stdio::unless_reader_left;
use crate::table::{Options, Table};

#[derive(clap::Args)]
pub struct Args {
    /// CSV, TSV or LIBSVM files, plain or gzipped, that together are one table
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,

    /// Run this many ranks, as threads
    #[arg(short = 'n', value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=256))]
    ranks: Option<u16>,

    /// The most bins in a numeric column
    #[arg(long, value_name = "B", default_value_t = 256)]
    #[arg(value_parser = clap::value_parser!(u32).range(2..=65_536))]
    bins: u32,

    /// What the ranks divide among themselves
    #[arg(long, value_enum, default_value_t = Division::Rows)]
    split: Division,

    /// Print the cuts and categories as one JSON object
    #[arg(long)]
    json: bool,

    /// In a federated group, where --own-files is the default: all parties have the same files
    #[arg(long, conflicts_with = "own_files")]
    shared_files: bool,

    #[command(flatten, next_help_heading = "Reading the table")]
    table: Options,
}

#[derive(Clone, Copy, ValueEnum)]
enum Division {
    Rows,
    Columns,
}

pub fn run(mut args: Args) -> Outcome {
    let config = Config::from_env()?;
    let is_federated = config.is_federated();
    // We refuse before joining, or the other parties would see this party arrive and leave.
    if is_federated && args.ranks.is_some() {
        refuse_ranks("a federated party is one rank");
    }
    args.table.own_files |= is_federated && !args.shared_files;
    let (args, joined) = (&args, Communicator::join(config)?);
    let group = match args.ranks {
        None => vec![joined],
        Some(_) if joined.is_distributed() => {
            refuse_ranks("the launcher has already set the number of ranks")
        }
        Some(ranks) => Communicator::in_memory(ranks.into())?,
    };
    // Each party of a federation has a terminal of its own.
    let speaks = is_federated || group[0].rank() == 0;
    let (rows, profiles) = thread::scope(|scope| {
        let mut group = group.into_iter();
        let first = group.next().expect("a group has a rank");
        // Every rank ends with the same result or error, so the first rank can report for all.
        group.for_each(|comm| drop(scope.spawn(move || run_rank(comm, args, false))));
        run_rank(first, args, speaks)
    })?;
    if !speaks {
        return Ok(0);
    }
    let write = if args.json { report::write_json } else { report::write_table };
    let mut out = BufWriter::new(crate::cli::stdout());
    unless_reader_left(write(&mut out, rows, &profiles).and_then(|()| out.flush()))?;
    Ok(0)
}

fn refuse_ranks(why: &str) -> ! {
    clap::Error::raw(ErrorKind::ArgumentConflict, format!("{why}; leave out -n\n")).exit()
}

fn run_rank(comm: Communicator, args: &Args, speaks: bool) -> crate::Result<(u64, Vec<Profile>)> {
    let split = match args.split {
        Division::Rows => Split::Rows,
        Division::Columns => Split::Columns,
    };
    let mut options = args.table.clone();
    // Clones of the options share one record of progress, and each rank needs its own record.
    options.progress = Default::default();
    let progress = options.progress.clone();
    let work = || -> crate::Result<_> {
        let table = Table::open(&comm, &args.files, split, options)?;
        let profiles = profile::profile(&comm, &table, split, args.bins as usize)?;
        Ok((table, profiles))
    };
    let (table, profiles) = if speaks {
        crate::cli::progress::show_during("reading", || Some(progress.fraction()), work)
    } else {
        work()
    }?;
    if speaks {
        table.notes().iter().for_each(|note| say(format_args!("note: {note}")));
        if comm.0.federated_min_rows().is_some() {
            let rule = "ranges leave out the rows at each end, and a column of few rows has none";
            say(format_args!("note: in a federated group, {rule} (see federated_min_rows)"));
        }
    }
    comm.close()?;
    Ok((table.rows(), profiles))
}
