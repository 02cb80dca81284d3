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
//!
//! This file is the HTTP server. The logic is in `service/replica.rs`, which `tests/sim/service.rs` runs in the
//! simulator.

#[path = "service/replica.rs"]
mod replica;

use std::time::Duration;

use actix_web::{App, HttpResponse, HttpServer, web};
use allhands::Config;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use replica::{MAX_WORK, Outcome, Replica};

/// Serves until it gets TERM or INT, or cannot join.
pub fn main() -> Outcome<()> {
    let filter = Targets::new().with_target(module_path!(), LevelFilter::INFO);
    let _ = tracing_subscriber::registry()
        .with(tracing_subscriber::fmt::layer())
        .with(filter)
        .try_init();
    actix::System::new().block_on(serve())
}

async fn serve() -> Outcome<()> {
    let (mut config, variable) = (Config::from_env()?, std::env::var);
    if let Ok(size) = variable("COORDINATE") {
        config = config.host_coordinator(true).world_size(size.parse()?);
    }
    let replica = Replica::start();
    let data = web::Data::new(replica.clone());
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
    let server = server.run();
    replica.run(config, async { Ok(server.await?) }).await
}

async fn work(replica: web::Data<Replica>, ms: web::Path<u64>) -> &'static str {
    replica.work(Duration::from_millis(*ms)).await;
    "done\n"
}

async fn fleet(replica: web::Data<Replica>) -> HttpResponse {
    HttpResponse::Ok().json(replica.fleet().await)
}

/// Says whether this replica is in its fleet, for a load balancer or a readiness probe.
async fn health(replica: web::Data<Replica>) -> HttpResponse {
    match replica.health().await {
        Ok(state) => HttpResponse::Ok().json(state),
        Err(state) => HttpResponse::ServiceUnavailable().json(state),
    }
}
