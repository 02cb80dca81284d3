//! Reading tables, through the library and through `allhands sketch`.

mod as_saved;
mod command;
mod groups;
mod refusals;

use std::path::PathBuf;
use std::{fs, thread};

use allhands::aggregate::Split;
use allhands::blocking::Communicator;
use allhands::table::{Column, Options, Table};
use allhands::{Config, Result};
use clap::{Args, Command, FromArgMatches};
use tempfile::TempDir;

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.path().join(name);
        fs::write(&path, contents).unwrap();
        path
    }
}

/// All that one rank reads.
#[derive(Debug, PartialEq)]
struct Contents {
    columns: Vec<Column>,
    rows: Vec<Vec<Option<f32>>>,
}

fn options(flags: &str) -> Options {
    let command = Options::augment_args(Command::new("table").no_binary_name(true));
    Options::from_arg_matches(&command.get_matches_from(flags.split_whitespace())).unwrap()
}

fn contents(comm: &Communicator, table: &Table) -> Result<Contents> {
    let mut rows = Vec::new();
    table.read(comm, |row| {
        let mut cells = vec![None; table.columns().len()];
        row.columns.iter().zip(&row.values).for_each(|(&at, &v)| cells[at as usize] = Some(v));
        rows.push(cells);
    })?;
    Ok(Contents { columns: table.columns().to_vec(), rows })
}

/// Reads `bytes` as the file `t.csv` on one rank, and returns the notes too.
fn read_alone(bytes: impl AsRef<[u8]>, flags: &str) -> Result<(Contents, String)> {
    let folder = Folder::new();
    let comm = Communicator::join(Config::default())?;
    let table = Table::open(&comm, [folder.write("t.csv", bytes)], Split::Rows, options(flags))?;
    Ok((contents(&comm, &table)?, table.notes().join("\n")))
}

fn on_ranks<T: Send>(ranks: usize, scenario: impl Fn(&Communicator) -> T + Sync) -> Vec<T> {
    let group = Communicator::in_memory(ranks).unwrap();
    thread::scope(|scope| {
        let scenario = &scenario;
        let threads: Vec<_> =
            group.into_iter().map(|comm| scope.spawn(move || scenario(&comm))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    let mut encoder = flate2::read::GzEncoder::new(bytes, flate2::Compression::fast());
    std::io::copy(&mut encoder, &mut packed).unwrap();
    packed
}
