//! Runs a group of processes on this host, with a coordinator for them.

mod affinity;
mod children;
mod console;
mod names;
mod options;
mod output;
mod processes;
mod reaper;
mod signals;
mod supervisor;
mod torch;

use std::ffi::OsString;
use std::time::Duration;

use futures::StreamExt;
use rustix::process::Signal;
use tokio::time::timeout;

use children::Children;
use console::Writer;
use names::Names;
pub use options::{Elasticity, Launch};
use output::Forwarders;
pub use output::Prefix;
use processes::RankProcesses;
use reaper::Reaper;
use signals::{Interrupts, signal_code, signal_name};
use supervisor::Supervisor;
use torch::TorchEnvironment;

use crate::Coordinator;
use crate::cli::{Outcome, say};
use crate::net::descriptors::allow_many_files;
use crate::runtime::log;
use crate::trace::TraceFile;

/// How long the other ranks get to report after one has failed.
const REPORT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a rank gets to act on a signal before it is killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// The token in our environment, or else a new random token.
fn token() -> Outcome<String> {
    Ok(match std::env::var("ALLHANDS_TOKEN") {
        Ok(token) if !token.is_empty() => token,
        _ => format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?),
    })
}

impl Launch {
    pub fn new(world_size: usize, command: Vec<OsString>, prefix: Prefix) -> Self {
        Self {
            world_size,
            command,
            prefix,
            listen: None,
            binds: false,
            elasticity: None,
            trace: None,
        }
    }

    pub fn run(self) -> Outcome {
        log::redirect(|text| Writer::LAUNCHER.write(text));
        crate::cli::block_on(self.supervise())
    }

    async fn prepare(&self) -> Outcome<RankProcesses<'_>> {
        let (reaper, token) = (Reaper::start(allow_many_files())?, token()?);
        let mut config = crate::cli::ambient_config()?.world_size(self.world_size).token(&token);
        config.min_ranks = self.elasticity.map(|it| it.min_ranks).or(config.min_ranks);
        config.is_launcher = true;
        let trace = self.trace.clone().or(config.trace).map(std::path::absolute).transpose()?;
        // This replaces the timeline of an earlier job, even if no group forms.
        trace.iter().try_for_each(|path| TraceFile::new(path).write(&[], 0))?;
        config.trace = trace.clone();
        let coordinator =
            Coordinator::start(self.listen.as_deref().unwrap_or("127.0.0.1:0"), config).await?;
        if self.listen.is_some() {
            say(format_args!("listening on {}", coordinator.address()));
        }
        // A rank that waits for a slow reader of our output is healthy, and so are the ranks that
        // wait for that rank. Their calls must not time out.
        tokio::spawn(output::while_paused(coordinator.wait_excuser()));
        Ok(RankProcesses {
            launch: self,
            running: Children::new()?,
            failures: Vec::new(),
            killed: Default::default(),
            names: Names::new(self.world_size),
            events: coordinator.events().boxed(),
            coordinator,
            reaper,
            forwarders: Forwarders::default(),
            token,
            trace,
            torch: TorchEnvironment::new()?,
        })
    }

    async fn supervise(self) -> Outcome {
        let mut interrupts = Interrupts::listen()?;
        let mut processes = self.prepare().await?;
        (0..self.world_size).try_for_each(|slot| processes.start(slot, 0))?;

        let finish = async {
            let why = match self.elasticity {
                Some(elasticity) => Supervisor::new(&mut processes, elasticity).run().await?,
                None => {
                    processes.wait(true).await;
                    Some("a rank has failed, and --min-ranks is not set".to_owned())
                }
            };
            let _ = timeout(REPORT_TIMEOUT, processes.wait(false)).await;
            Outcome::Ok(why)
        };
        let (interrupt, why) = tokio::select! {
            biased;
            signal = interrupts.next() => (Some(signal), None),
            why = finish => (None, why?),
        };
        // We settle the verdict before we signal any rank, so that our own signals are not taken
        // for the cause.
        let verdict = processes.verdict();
        let request = interrupt.unwrap_or(Signal::TERM);
        let (name, seconds) = (signal_name(request.as_raw()), STOP_TIMEOUT.as_secs());
        let ignored = format!("{name} has had no effect for {seconds} s");
        for (signal, verb, why) in
            [(request, "stopping", why), (Signal::KILL, "killing", Some(ignored))]
        {
            let running = processes.running.ranks();
            if let Some(why) = why.filter(|_| !running.is_empty()) {
                say(format_args!("{verb} {}, as {why}", processes.names.list(&running)));
            }
            processes.reaper.signal_all(signal);
            let _ = timeout(STOP_TIMEOUT, processes.wait(false)).await;
        }
        let stop = interrupt.map(Signal::as_raw);
        let stop = stop.map(|it| (signal_code(it), format!("stopped by {}", signal_name(it))));
        tokio::select! {
            biased;
            code = conclude(processes.into_forwarders(), stop.or(verdict)) => code,
            // Whoever reads our output has stalled, and the user has run out of patience.
            signal = interrupts.next() => {
                log::give_up_after(Duration::ZERO);
                std::process::exit(signal_code(signal.as_raw()).into())
            }
        }
    }
}

/// Passes on the rest of the output, and then the last lines of any `failure`. Returns our exit code.
async fn conclude(forwarders: Forwarders, failure: Option<(u8, String)>) -> Outcome {
    let loss = forwarders.finish().await;
    let loss = loss.map(|why| (1, format!("some of the job's output was lost: {why}")));
    let mut code = 0;
    for (its_code, text) in loss.into_iter().chain(failure) {
        text.lines().for_each(say);
        code = its_code;
    }
    tokio::task::spawn_blocking(log::flush).await?;
    Ok(code)
}
