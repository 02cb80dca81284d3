//! `allhands coordinator`: runs a coordinator alone, for ranks that the user starts.

use std::io::Write;

use clap::builder::FalseyValueParser;
use futures::StreamExt;

use crate::cli::Outcome;
use crate::{Coordinator, Event};

/// It prints its address, serves one group and any that take over from it, and exits with 0 if the
/// last ended well. It reads ALLHANDS_TOKEN, ALLHANDS_TRACE and the TLS settings, as the ranks do.
#[derive(clap::Args)]
pub struct Args {
    /// The number of ranks
    #[arg(short = 'n', long = "ranks", value_name = "N", value_parser = crate::cli::world_size())]
    world_size: usize,

    /// The fewest ranks with which the group may recover; it also waits for ranks that it has lost touch with
    #[arg(long, value_name = "M", value_parser = crate::cli::world_size())]
    min_ranks: Option<usize>,

    /// The host and port to listen on; port 0 takes any that is free
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0")]
    listen: String,

    /// Keep running when a group has ended, and serve the next group, as a fleet of services needs
    #[arg(long)]
    stay: bool,

    /// Listen beyond loopback even with no token, so that anyone may join
    #[arg(long, env = "ALLHANDS_INSECURE", value_parser = FalseyValueParser::new())]
    insecure: bool,
}

pub fn run(Args { world_size, min_ranks, listen, stay, insecure }: Args) -> Outcome {
    crate::cli::check_min_ranks(min_ranks, world_size);
    crate::net::descriptors::allow_many_files();
    let mut config = crate::cli::ambient_config()?.world_size(world_size).insecure(insecure);
    config.min_ranks = min_ranks.or(config.min_ranks);
    crate::cli::block_on(async {
        let coordinator = Coordinator::start(&listen, config).await?;
        writeln!(crate::cli::stdout(), "listening on {}", coordinator.address())?;
        if stay {
            let log = async |event| {
                if let Event::Ended(Err(error)) = event {
                    tracing::warn!("a group has ended with an error: {error}");
                }
            };
            coordinator.events().for_each(log).await;
        }
        coordinator.finished().await?;
        Ok(0)
    })
}
