//! Replicas of a web service that pool their request statistics, with no database between them.
//!
//! Any replica answers `/fleet` by asking all replicas for their figures. Replicas may be stopped, killed
//! and started while the others keep answering. `docs/services.md` explains the parts.
//!
//! ```sh
//! cargo build --release --example service
//! export ALLHANDS_COORDINATOR=127.0.0.1:7000 COORDINATE=3
//! for port in 8001 8002 8003; do PORT=$port target/release/examples/service & done; sleep 1
//! curl localhost:8001/work/20 localhost:8002/work/5 localhost:8003/fleet localhost:8003/health
//! ```
//!
//! `COORDINATE=3` lets a replica run the coordinator of a fleet of three. Without it, start
//! `allhands coordinator -n 3 --stay --listen $ALLHANDS_COORDINATOR`. The service listens on `PORT` of
//! `ADDRESS`, which is loopback by default.

use std::collections::BTreeMap;
use std::error::Error;
use std::time::{Duration, Instant};

use actix::{Actor, Addr, Context, Handler, Message, MessageResult};
use actix_web::{App, HttpResponse, HttpServer, web};
use allhands::actors::{AskAll, GetState, Group, Leave, Phase, Register, Subscribe};
use allhands::{Config, Event};
use serde::{Deserialize, Serialize};
use tokio::sync::SetOnce;
use tokio::time::{sleep, timeout};

const MAX_WORK: Duration = Duration::from_secs(1);
/// How long `/fleet` waits for the other replicas before it answers without them.
const FLEET_TIMEOUT: Duration = Duration::from_secs(3);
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
            Event::Formed(group) => println!("in a group of {}", group.ranks.len()),
            Event::Failed(error) => println!("the group has failed: {error}"),
            Event::Joined(member) => println!("member {member} has joined"),
            Event::Left(member) => println!("member {member} has left"),
            Event::Lost(member) => println!("member {member} was lost"),
            _ => {}
        }
    }
}

struct State {
    latencies: Addr<Latencies>,
    /// Empty until this replica has joined. It does its own work even before that.
    group: SetOnce<Addr<Group>>,
}

/// Serves until it gets TERM or INT, or cannot join.
pub fn main() -> Result<(), Box<dyn Error>> {
    actix::System::new().block_on(serve())
}

async fn serve() -> Result<(), Box<dyn Error>> {
    let (mut config, variable) = (Config::from_env()?, std::env::var);
    if let Ok(size) = variable("COORDINATE") {
        config = config.host_coordinator(true).world_size(size.parse()?);
    }
    let state =
        web::Data::new(State { latencies: Latencies::default().start(), group: SetOnce::new() });
    let data = state.clone();
    let app = move || {
        App::new()
            .app_data(data.clone())
            .route("/work/{ms}", web::get().to(work))
            .route("/fleet", web::get().to(fleet))
            .route("/health", web::get().to(health))
    };
    let address = variable("ADDRESS").unwrap_or_else(|_| "127.0.0.1".to_owned());
    let port: u16 = variable("PORT").map_or(Ok(0), |port| port.parse())?;
    let server = HttpServer::new(app)
        .workers(1)
        .shutdown_timeout(MAX_WORK.as_secs())
        .bind((address, port))?;
    println!("listening on {}", server.addrs()[0]);

    let mut server = server.run();
    let group = tokio::select! {
        stopped = &mut server => return Ok(stopped?),
        group = Group::join(config) => group?,
    };
    group.do_send(Register::new("latencies", state.latencies.clone().recipient::<Report>()));
    group.do_send(Subscribe(Monitor.start().recipient()));
    state.group.set(group.clone())?;
    // The server first finishes its requests, which may still need the fleet.
    server.await?;
    Ok(group.send(Leave).await??)
}

/// Stands for the service's real job: it takes as many milliseconds as it is asked to.
async fn work(state: web::Data<State>, ms: web::Path<u64>) -> &'static str {
    let start = Instant::now();
    sleep(Duration::from_millis(*ms).min(MAX_WORK)).await;
    state.latencies.do_send(Record(start.elapsed()));
    "done\n"
}

/// The figures of the replicas that have answered.
#[derive(Serialize)]
struct Fleet {
    replicas: usize,
    requests: u64,
    p50_ms: Option<f32>,
    p99_ms: Option<f32>,
    /// Why some replica has not answered, if so.
    trouble: Option<String>,
}

async fn fleet(state: web::Data<State>) -> HttpResponse {
    let (mut all, mut replicas, mut trouble) = (Latencies::default(), 0, None);
    for answer in ask_all(&state).await.unwrap_or_else(|error| vec![Err(error)]) {
        match answer {
            Ok(latencies) => {
                all.add(latencies);
                replicas += 1;
            }
            Err(error) => trouble = Some(error.to_string()),
        }
    }
    let [p50_ms, p99_ms] = [0.5, 0.99].map(|fraction| all.quantile_ms(fraction));
    HttpResponse::Ok().json(Fleet { replicas, requests: all.count(), p50_ms, p99_ms, trouble })
}

type Outcome<T> = Result<T, Box<dyn Error>>;

async fn ask_all(state: &State) -> Outcome<Vec<Outcome<Latencies>>> {
    let group = timeout(FLEET_TIMEOUT, state.group.wait())
        .await
        .map_err(|_| "this replica has not joined yet")?;
    let answers = group.send(AskAll::new("latencies", Report).timeout(FLEET_TIMEOUT)).await??;
    Ok(answers.into_iter().map(|(_, answer)| Ok(answer?)).collect())
}

/// Says whether this replica is in its fleet, for a load balancer or a readiness probe.
async fn health(state: web::Data<State>) -> HttpResponse {
    let Some(group) = state.group.get() else { return HttpResponse::ServiceUnavailable().finish() };
    match group.send(GetState).await {
        // Every replica recovers at once, and a moment's recovery must not take them all out of service.
        Ok(fleet) if matches!(fleet.phase, Phase::Serving | Phase::Recovering) => {
            HttpResponse::Ok().json(fleet)
        }
        other => HttpResponse::ServiceUnavailable().json(other.ok()),
    }
}
