//! `allhands coordinator`

use std::io::Write;
use std::process::ExitCode;

use allhands::{Config, Coordinator};
use clap::builder::FalseyValueParser;

use crate::Outcome;

/// It prints its address, serves one group, and exits with 0 if that group ended well. Ranks must
/// know the token in ALLHANDS_TOKEN, if that is set.
#[derive(clap::Args)]
pub struct Args {
    /// The number of ranks
    #[arg(short = 'n', long = "ranks", value_name = "N", value_parser = crate::world_size())]
    world_size: usize,

    /// The host and port to listen on; port 0 takes any that is free
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0")]
    listen: String,

    /// Listen beyond loopback even with no token, so that anyone may join
    #[arg(long, env = "ALLHANDS_INSECURE", value_parser = FalseyValueParser::new())]
    insecure: bool,
}

pub fn run(Args { world_size, listen, insecure }: Args) -> Outcome {
    crate::allow_many_files();
    let mut config = Config::default().world_size(world_size).insecure(insecure);
    if let Some(token) = crate::launch::given_token()? {
        config = config.token(token);
    }
    crate::block_on(async {
        let coordinator = Coordinator::start(&listen, config).await?;
        writeln!(std::io::stdout(), "listening on {}", coordinator.address())?;
        coordinator.finished().await?;
        Ok(ExitCode::SUCCESS)
    })
}
