//! `allhands run`: runs a program as a group of processes on this host.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::cli::Outcome;
use crate::cli::launch::{Elasticity, Launch, Prefix};

#[derive(clap::Args)]
pub struct Args {
    /// The number of processes
    #[arg(short = 'n', long = "ranks", value_name = "N", value_parser = crate::cli::world_size())]
    world_size: usize,

    /// Let the group go on after a failure, as long as this many ranks are left
    #[arg(long, value_name = "M", value_parser = crate::cli::world_size())]
    min_ranks: Option<usize>,

    /// Start failed ranks again, this many times in all; without --min-ranks the others wait for them
    #[arg(long, value_name = "K")]
    restarts: Option<usize>,

    /// The coordinator's host and port, for `allhands status` and for newcomers
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,

    /// Bind each rank to an equal share of the cores (Linux)
    #[arg(long)]
    bind: bool,

    /// Pass the ranks' output on without "[RANK] " in front of each line
    #[arg(long)]
    no_prefix: bool,

    /// Write one timeline of all ranks' calls: a web page if FILE ends in .html, or else Chrome's trace
    /// format, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,

    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Outcome {
    let Args { world_size, min_ranks, restarts, listen, bind, no_prefix, trace, command } = args;
    crate::cli::check_min_ranks(min_ranks, world_size);
    let elasticity = min_ranks.or(restarts).map(|_| Elasticity {
        min_ranks: min_ranks.unwrap_or(world_size),
        restarts: restarts.unwrap_or(0),
    });
    let prefix = if no_prefix { Prefix::None } else { Prefix::All };
    Launch { listen, binds: bind, elasticity, trace, ..Launch::new(world_size, command, prefix) }
        .run()
}
