//! The logic of one replica. It knows nothing of HTTP, so it also runs in the simulator.

use std::collections::BTreeMap;
use std::error::Error;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, Addr, Context, Handler, Message, MessageResult};
use allhands::actors::{AskAll, GetState, Group, GroupState, Leave, Phase, Register, Subscribe};
use allhands::{Config, Event};
use serde::{Deserialize, Serialize};
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{info, warn};

pub const MAX_WORK: Duration = Duration::from_secs(1);
/// How long `/fleet` waits for the other replicas before it answers without them.
pub const FLEET_TIMEOUT: Duration = Duration::from_secs(3);
/// Each bucket of latencies ends at this multiple of the previous bucket's end.
const BUCKET_RATIO: f32 = 1.01;

/// The actor that counts this replica's requests, in buckets by their latency.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Latencies(BTreeMap<i32, u64>);

impl Actor for Latencies {
    type Context = Context<Self>;
}

/// Counts a request that has taken this long.
#[derive(Message)]
#[rtype(result = "()")]
struct Record(Duration);

impl Handler<Record> for Latencies {
    type Result = ();

    fn handle(&mut self, Record(latency): Record, _: &mut Context<Self>) {
        let bucket = (latency.as_secs_f32() * 1000.0).log(BUCKET_RATIO).ceil();
        *self.0.entry(bucket as i32).or_default() += 1;
    }
}

/// Asks for the counts. It travels between replicas, so it and its answer use serde.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Latencies")]
struct Report;

impl Handler<Report> for Latencies {
    type Result = MessageResult<Report>;

    fn handle(&mut self, _: Report, _: &mut Context<Self>) -> Self::Result {
        MessageResult(self.clone())
    }
}

impl Latencies {
    fn add(&mut self, other: Self) {
        other.0.into_iter().for_each(|(bucket, count)| *self.0.entry(bucket).or_default() += count);
    }

    fn count(&self) -> u64 {
        self.0.values().sum()
    }

    fn quantile_ms(&self, fraction: f64) -> Option<f32> {
        let (wanted, mut so_far) = (fraction * self.count() as f64, 0);
        let bucket = self.0.iter().find(|&(_, count)| {
            so_far += count;
            so_far as f64 >= wanted
        });
        bucket.map(|(&bucket, _)| BUCKET_RATIO.powi(bucket))
    }
}

/// The actor that hears what happens to the fleet.
struct Monitor;

impl Actor for Monitor {
    type Context = Context<Self>;
}

impl Handler<Event> for Monitor {
    type Result = ();

    fn handle(&mut self, event: Event, _: &mut Context<Self>) {
        match event {
            Event::Formed(group) => info!("in a group of {}", group.ranks.len()),
            Event::Failed(error) => warn!("the group has failed: {error}"),
            Event::Joined(member) => info!("member {member} has joined"),
            Event::Left(member) => info!("member {member} has left"),
            Event::Lost(member) => warn!("member {member} was lost"),
            _ => {}
        }
    }
}

/// The figures of the replicas that have answered.
#[derive(Debug, Serialize)]
pub struct Fleet {
    pub replicas: usize,
    pub requests: u64,
    pub p50_ms: Option<f32>,
    pub p99_ms: Option<f32>,
    /// Why some replica has not answered, if so.
    pub trouble: Option<String>,
}

pub type Outcome<T> = Result<T, Box<dyn Error>>;

/// One replica. Its clones serve requests, on any thread.
#[derive(Clone)]
pub struct Replica {
    latencies: Addr<Latencies>,
    /// Empty until this replica has joined. It does its own work even before that.
    group: Arc<SetOnce<Addr<Group>>>,
}

impl Replica {
    pub fn start() -> Self {
        Self { latencies: Latencies::default().start(), group: Arc::default() }
    }

    /// Joins the fleet, and stays in it until `server` has finished.
    pub async fn run(
        &self,
        config: Config,
        server: impl Future<Output = Outcome<()>>,
    ) -> Outcome<()> {
        let mut server = pin!(server);
        let group = tokio::select! {
            biased;
            stopped = &mut server => return stopped,
            group = Group::join(config) => group?,
        };
        group.do_send(Register::new("latencies", self.latencies.clone().recipient::<Report>()));
        group.do_send(Subscribe(Monitor.start().recipient()));
        self.group.set(group.clone())?;
        // The server first finishes its requests, which may still need the fleet.
        server.await?;
        Ok(group.send(Leave).await??)
    }

    /// Stands for the service's real job: it takes as long as it is asked to.
    pub async fn work(&self, duration: Duration) {
        let start = Instant::now();
        sleep(duration.min(MAX_WORK)).await;
        self.latencies.do_send(Record(start.elapsed()));
    }

    /// Pools the figures of all replicas that answer in time.
    pub async fn fleet(&self) -> Fleet {
        let (mut all, mut replicas, mut trouble) = (Latencies::default(), 0, None);
        let deadline = Instant::now() + FLEET_TIMEOUT;
        for answer in self.ask_all(deadline).await.unwrap_or_else(|error| vec![Err(error)]) {
            match answer {
                Ok(latencies) => {
                    all.add(latencies);
                    replicas += 1;
                }
                Err(error) => trouble = Some(error.to_string()),
            }
        }
        let [p50_ms, p99_ms] = [0.5, 0.99].map(|fraction| all.quantile_ms(fraction));
        Fleet { replicas, requests: all.count(), p50_ms, p99_ms, trouble }
    }

    async fn ask_all(&self, deadline: Instant) -> Outcome<Vec<Outcome<Latencies>>> {
        let group = timeout_at(deadline, self.group.wait())
            .await
            .map_err(|_| "this replica has not joined yet")?;
        let time_left = deadline - Instant::now();
        let answers = group.send(AskAll::new("latencies", Report).timeout(time_left)).await??;
        Ok(answers.into_iter().map(|(_, answer)| Ok(answer?)).collect())
    }

    /// The state of the fleet, which is an error unless this replica is in it.
    pub async fn health(&self) -> Result<GroupState, Option<GroupState>> {
        let state = self.group.get().ok_or(None)?.send(GetState).await.map_err(|_| None)?;
        // Every replica recovers at once, and a moment's recovery must not take them all out of service.
        match state.phase {
            Phase::Serving | Phase::Recovering => Ok(state),
            _ => Err(Some(state)),
        }
    }
}
