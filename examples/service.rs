//! Replicas of a web service that pool their request statistics, with no database between them.
//!
//! Any replica answers `/fleet` with the figures of all replicas. The replicas keep answering while
//! another replica or the coordinator is down, and take it back when it returns.
//!
//! ```sh
//! cargo build --release --bin allhands --example service
//! export ALLHANDS_COORDINATOR=127.0.0.1:7000 ALLHANDS_RECOVERY_TIMEOUT=10s
//! target/release/allhands coordinator -n 3 --listen $ALLHANDS_COORDINATOR &
//! for port in 8001 8002 8003; do PORT=$port target/release/examples/service & done
//! curl localhost:8001/work/20 localhost:8002/work/5; sleep 1; curl localhost:8003/fleet
//! ```
//!
//! A replica can run the coordinator in place of `allhands coordinator`: start that replica with
//! `COORDINATE=3`.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Actor, AsyncContext, Context, StreamHandler};
use actix_web::{App, HttpResponse, HttpServer, web};
use allhands::aggregate::Split;
use allhands::sketch::{Batch, ColumnKind, Sketch};
use allhands::{Communicator, Config, Coordinator, ErrorKind, Event, Op};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::sleep;

const PERIOD: Duration = Duration::from_millis(200);
const MAX_WORK: Duration = Duration::from_secs(1);

/// What this replica has served since it started.
#[derive(Clone)]
struct Local {
    requests: u64,
    latencies: Sketch,
}

/// The last figures that the replicas agreed on.
#[derive(Clone, Default, Serialize)]
struct Fleet {
    replicas: usize,
    requests: u64,
    p50_ms: Option<f32>,
    p99_ms: Option<f32>,
    /// Why they are not being kept up to date, if so.
    trouble: Option<String>,
}

struct State {
    local: Mutex<Local>,
    fleet: Mutex<Fleet>,
}

/// Serves until it gets TERM or INT, or meets an error that would only happen again.
pub fn main() -> Result<(), Box<dyn Error>> {
    actix::System::new().block_on(serve())
}

async fn serve() -> Result<(), Box<dyn Error>> {
    let (config, variable) = (Config::from_env()?, std::env::var);
    let _coordinator = match variable("COORDINATE") {
        Ok(size) => Some(
            Coordinator::start(
                &variable("ALLHANDS_COORDINATOR")?,
                config.clone().world_size(size.parse()?),
            )
            .await?,
        ),
        Err(_) => None,
    };
    let local = Local { requests: 0, latencies: Sketch::new([ColumnKind::Numeric], 256) };
    let state = Arc::new(State { local: local.into(), fleet: Mutex::default() });
    let data = web::Data::from(state.clone());
    let app = move || {
        App::new()
            .app_data(data.clone())
            .route("/work/{ms}", web::get().to(work))
            .route("/fleet", web::get().to(fleet))
    };
    let port: u16 = variable("PORT").map_or(Ok(0), |port| port.parse())?;
    let server = HttpServer::new(app).workers(1).bind(("127.0.0.1", port))?;
    println!("listening on {}", server.addrs()[0]);
    // When the server stops, the other future is dropped, and with it this rank leaves its group.
    tokio::select! {
        stopped = server.run() => Ok(stopped?),
        error = keep_pooling(config, &state) => Err(error.into()),
    }
}

/// Stands for the service's real job: it takes as many milliseconds as it is asked to.
async fn work(state: web::Data<State>, ms: web::Path<u64>) -> &'static str {
    let start = Instant::now();
    sleep(Duration::from_millis(*ms).min(MAX_WORK)).await;
    let mut local = state.local.lock();
    local.requests += 1;
    local.latencies.push(Batch::dense(&[start.elapsed().as_secs_f32() * 1000.0], 1));
    "done\n"
}

async fn fleet(state: web::Data<State>) -> HttpResponse {
    HttpResponse::Ok().json(&*state.fleet.lock())
}

/// Joins again whenever this replica has been dropped, or could not recover.
async fn keep_pooling(config: Config, state: &Arc<State>) -> allhands::Error {
    loop {
        let Err(error) = pool(config.clone(), state).await;
        if !error.is_recoverable() && error.kind() != ErrorKind::Join {
            return error;
        }
        state.fleet.lock().trouble = Some(error.to_string());
        sleep(PERIOD).await;
    }
}

async fn pool(config: Config, state: &Arc<State>) -> allhands::Result<std::convert::Infallible> {
    let mut comm = Communicator::join(config).await?;
    Monitor::create(|ctx| {
        ctx.add_stream(comm.events());
        Monitor(state.clone())
    });
    loop {
        match pool_once(&comm, state).await {
            Ok(None) => sleep(PERIOD).await,
            Ok(Some(larger)) => comm = larger,
            Err(error) if error.is_recoverable() => comm = comm.recover().await?,
            Err(error) => return Err(error),
        }
    }
}

/// Returns the next group, if a replica was waiting to be let in.
async fn pool_once(comm: &Communicator, state: &State) -> allhands::Result<Option<Communicator>> {
    let local = state.local.lock().clone();
    let [requests] = comm.all_reduce([local.requests], Op::Sum).await?;
    let latencies = local.latencies.quantiles(comm, Split::Rows).await?;
    let [p50_ms, p99_ms] = [0.5, 0.99].map(|fraction| latencies.quantile(0, fraction));
    *state.fleet.lock() =
        Fleet { replicas: comm.world_size(), requests, p50_ms, p99_ms, trouble: None };
    match comm.newcomers().await? {
        0 => Ok(None),
        _ => comm.admit().await.map(Some),
    }
}

/// One of the service's own actors, which hears what happens to the group.
struct Monitor(Arc<State>);

impl Actor for Monitor {
    type Context = Context<Self>;
}

impl StreamHandler<Event> for Monitor {
    fn handle(&mut self, event: Event, _: &mut Context<Self>) {
        match event {
            Event::Formed(group) => println!("in a group of {}", group.ranks.len()),
            Event::Failed(error) => {
                println!("the group has failed: {error}");
                self.0.fleet.lock().trouble = Some(error.to_string());
            }
            _ => {}
        }
    }
}
