//! `allhands run`

use std::ffi::OsString;

use crate::Outcome;
use crate::launch::{Launch, Prefix};

#[derive(clap::Args)]
pub struct Args {
    /// The number of processes
    #[arg(short = 'n', long = "ranks", value_name = "N", value_parser = crate::world_size())]
    world_size: usize,

    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(Args { world_size, command }: Args) -> Outcome {
    Launch { world_size, command, stdout: Prefix::Rank }.run()
}
