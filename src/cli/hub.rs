//! `allhands hub`: runs the server of a federated group.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};

use crate::cli::Outcome;
use crate::federated::{Hub, HubConfig};

/// How long a hub that has been told to stop waits for a stalled reader of its log.
const LOG_TIMEOUT: Duration = Duration::from_secs(5);

/// It prints its address, then serves one job after another until it gets TERM or INT.
#[derive(clap::Args)]
pub struct Args {
    /// The number of parties in each job
    #[arg(short = 'n', long = "ranks", value_name = "N", value_parser = crate::cli::world_size())]
    world_size: usize,

    /// The host and port to listen on; port 0 takes any that is free
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9091")]
    listen: String,

    /// The hub's certificate (PEM), for mutual TLS
    #[arg(long, value_name = "FILE", requires_all = ["key", "ca"])]
    cert: Option<PathBuf>,

    /// The hub's private key (PEM)
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,

    /// The CA that signed the parties' certificates, or those certificates themselves (PEM)
    #[arg(long, value_name = "FILE", requires = "cert")]
    ca: Option<PathBuf>,

    /// Refuse a certificate that names no rank; one that names a rank always acts only as that rank
    #[arg(long, requires = "cert")]
    tie_ranks: bool,

    /// Listen beyond loopback even without TLS, so that anyone may join or listen in
    #[arg(long, conflicts_with_all = ["cert", "key", "ca"])]
    insecure: bool,

    /// How long a party may be disconnected or silent [default: 10s]
    #[arg(long, value_name = "TIME", env = "ALLHANDS_LIVENESS_TIMEOUT", value_parser = parse_time)]
    liveness_timeout: Option<Duration>,

    /// How long a call waits for a party that is slow or has not arrived [default: 30m]
    #[arg(long, value_name = "TIME", env = "ALLHANDS_CALL_TIMEOUT", value_parser = parse_time)]
    call_timeout: Option<Duration>,

    /// How long without a call makes a stock worker close its connection, though it lives [default: 30m]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    idle_timeout: Option<Duration>,

    /// The largest request or reply, such as 64M [default: 2 GiB - 1]
    #[arg(long, value_name = "SIZE", value_parser = crate::cli::parse_bytes)]
    max_message: Option<usize>,

    /// The most bytes of requests and replies held at once [default: 16G]
    #[arg(long, value_name = "SIZE", value_parser = crate::cli::parse_bytes)]
    max_memory: Option<usize>,
}

fn parse_time(text: &str) -> Result<Duration, &'static str> {
    crate::quantity::duration(text).ok_or("expected a duration such as 500ms, 10s or 5m")
}

impl Args {
    fn into_config(self) -> HubConfig {
        let mut config = HubConfig::new(self.world_size)
            .listen(self.listen)
            .tie_ranks(self.tie_ranks)
            .insecure(self.insecure);
        if let (Some(cert), Some(key), Some(ca)) = (self.cert, self.key, self.ca) {
            config = config.tls(cert, key, ca);
        }
        config = self.liveness_timeout.into_iter().fold(config, HubConfig::liveness_timeout);
        config = self.call_timeout.into_iter().fold(config, HubConfig::call_timeout);
        config = self.idle_timeout.into_iter().fold(config, HubConfig::idle_timeout);
        config = self.max_message.into_iter().fold(config, HubConfig::max_message_bytes);
        self.max_memory.into_iter().fold(config, HubConfig::max_memory_bytes)
    }
}

/// Makes glibc keep freed buffers. Every message gets a new buffer, and glibc would hand each
/// buffer back to the system. The next buffer would then pay for its page faults again, which is a
/// third of a large call's work. Freeing one untouched block makes glibc keep up to twice that
/// block's size for reuse (see `M_MMAP_THRESHOLD` in mallopt(3)).
fn keep_freed_buffers() {
    /// Blocks over 32 MiB have no such effect.
    const BLOCK_BYTES: usize = 31 << 20;
    drop(std::hint::black_box(Vec::<u8>::with_capacity(BLOCK_BYTES)));
}

pub fn run(args: Args) -> Outcome {
    keep_freed_buffers();
    crate::net::descriptors::allow_many_files();
    crate::cli::block_on(async {
        // We listen for signals before we print the address, since whoever reads the address may
        // signal at once.
        let (mut term, mut int) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let hub = Hub::start(args.into_config())?;
        writeln!(crate::cli::stdout(), "listening on {}", hub.address())?;
        tokio::select! {
            _ = term.recv() => {}
            _ = int.recv() => {}
        }
        tracing::info!("stopping");
        drop(hub);
        crate::runtime::log::give_up_after(LOG_TIMEOUT);
        Ok(0)
    })
}
