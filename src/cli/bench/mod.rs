//! `allhands bench`: measures a collective's time and bus bandwidth.

mod baseline;
mod report;
mod work;

use std::ffi::OsString;
use std::time::{Duration, Instant};

use baseline::BareExchange;
use report::{Report, Row};
use work::{Collective, Work};

use crate::blocking::Communicator;
use crate::cli::Outcome;
use crate::cli::launch::{Launch, Prefix};
use crate::{Config, Op};

/// The median of this many rounds is reported.
const ROUNDS: usize = 9;
const ROUND_TIME: Duration = Duration::from_millis(40);
const MAX_SIZE_BYTES: usize = 1 << 40;

/// It calls the blocking handle on f32, and checks the results. Settings such as
/// ALLHANDS_TRANSPORT apply. With two ranks on one host it also times a bare exchange of the same
/// bytes over a TCP socket.
#[derive(clap::Args)]
pub struct Args {
    /// The number of processes to start [default: 2, or be one rank of ALLHANDS_COORDINATOR's group]
    #[arg(short = 'n', long = "ranks", value_name = "N", value_parser = crate::cli::world_size())]
    world_size: Option<usize>,

    /// Each rank's buffer sizes in bytes; K, M and G are powers of 1024
    #[arg(long, value_delimiter = ',', value_parser = parse_size, default_value = "8,4K,64K,1M,16M")]
    sizes: Vec<usize>,

    /// What to measure
    #[arg(long, value_enum, default_value_t = Collective::AllReduce)]
    collective: Collective,

    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args, own_command: Option<Vec<OsString>>) -> Outcome {
    let is_rank =
        std::env::var_os("ALLHANDS_COORDINATOR").is_some_and(|address| !address.is_empty());
    if args.world_size.is_none() && is_rank {
        return measure(&args);
    }
    let sizes: Vec<String> = args.sizes.iter().map(usize::to_string).collect();
    let mut command = match own_command {
        Some(command) => command,
        None => vec![std::env::current_exe()?.into()],
    };
    command.push("bench".into());
    command.push(format!("--sizes={}", sizes.join(",")).into());
    command.push(format!("--collective={}", args.collective).into());
    command.extend(args.json.then(|| "--json".into()));
    Launch::new(args.world_size.unwrap_or(2), command, Prefix::StderrOnly).run()
}

fn measure(args: &Args) -> Outcome {
    let comm = Communicator::join(Config::from_env()?)?;
    let mut bare = match args.collective {
        Collective::AllReduce => BareExchange::connect(&comm)?,
        _ => None,
    };
    let report =
        (comm.rank() == 0).then(|| Report::start(args.collective, comm.world_size(), args.json));
    let mut report = report.transpose()?;
    for &bytes in &args.sizes {
        let row = measure_size(&comm, Work::new(args.collective, &comm, bytes)?, bare.as_mut())?;
        report.as_mut().map(|report| report.add(row)).transpose()?;
    }
    report.map(Report::finish).transpose()?;
    comm.close()?;
    Ok(0)
}

fn measure_size(
    comm: &Communicator,
    mut work: Work,
    mut bare: Option<&mut BareExchange>,
) -> Outcome<Row> {
    work.check(comm)?;
    let mut calls = 1;
    while time(comm, calls, || work.call(comm))? * (calls as f64) < ROUND_TIME.as_secs_f64() / 2.0 {
        calls *= 2;
    }
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        ours.push(time(comm, calls, || work.call(comm))?);
        if let Some(bare) = &mut bare {
            // For small sizes, a bare exchange is much slower than shared memory.
            let calls = calls.min(2048);
            bare.prepare(work.bytes());
            theirs.push(time(comm, calls, || Ok(bare.exchange()?))?);
        }
        work.check(comm)?;
    }
    let seconds = median(ours).unwrap_or_default();
    Ok(Row::new(work.bytes(), seconds, work.bus_bytes(comm.world_size()), median(theirs)))
}

/// Makes `calls` calls, and returns the mean seconds per call on the slowest rank.
fn time(comm: &Communicator, calls: usize, mut call: impl FnMut() -> Outcome<()>) -> Outcome<f64> {
    comm.barrier()?;
    let start = Instant::now();
    for _ in 0..calls {
        call()?;
    }
    let mut seconds = [start.elapsed().as_secs_f64() / calls as f64];
    comm.all_reduce(&mut seconds, Op::Max)?;
    Ok(seconds[0])
}

fn median(mut samples: Vec<f64>) -> Option<f64> {
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() / 2).copied()
}

fn parse_size(text: &str) -> Result<usize, String> {
    match crate::cli::parse_bytes(text)? {
        bytes if bytes > MAX_SIZE_BYTES => Err("the limit is 1024G".to_owned()),
        bytes if bytes % size_of::<f32>() != 0 => {
            Err("a size must be a multiple of 4 bytes, one f32".to_owned())
        }
        bytes => Ok(bytes),
    }
}
