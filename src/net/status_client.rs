//! Asks a coordinator how its group is doing.

use std::io;

use futures::channel::oneshot;

use super::credentials::Credentials;
use super::environment::Environment;
use super::framing::{invalid, read_message, write_message};
use super::join::MAX_REDIRECTS;
use super::listening::resolve;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::protocol::control::{ToCoordinator, ToRank};
use crate::protocol::status::Status;
use crate::transport::explain;

impl Status {
    /// Asks the coordinator of `config`, with its token and TLS settings. The group is not
    /// disturbed.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`] if `config` names no coordinator, and [`ErrorKind::CoordinatorLost`] if
    /// the coordinator refuses, or does not answer within the liveness timeout.
    pub async fn fetch(config: Config) -> Result<Self> {
        config.validate()?;
        let unnamed =
            || Error::new(ErrorKind::Config, "coordinator must be set to ask for a status");
        let address = config.coordinator.clone().ok_or_else(unnamed)?;
        Self::fetch_in(Environment::of_caller(&config)?, address, config).await
    }

    pub(crate) async fn fetch_in(
        env: Environment,
        address: String,
        config: Config,
    ) -> Result<Self> {
        let credentials = Credentials::load(&config)?;
        let ((reply, answer), spawner) = (oneshot::channel(), env.spawner.clone());
        let inquire = async move || {
            let outcome =
                env.timeout(config.liveness_timeout, ask(&address, &credentials, &env)).await;
            let explain = |error| format!("no status from {address}: {}", explain(&error));
            let outcome = outcome.unwrap_or(Err(io::ErrorKind::TimedOut.into())).map_err(explain);
            let _ =
                reply.send(outcome.map_err(|text| Error::new(ErrorKind::CoordinatorLost, text)));
        };
        spawner.start("allhands-status", true, inquire)?;
        answer.await.map_err(Error::unanswered)?
    }
}

async fn ask(address: &str, credentials: &Credentials, env: &Environment) -> io::Result<Status> {
    let mut address = address.to_owned();
    for _ in 0..=MAX_REDIRECTS {
        let mut stream = credentials.dial(&*env.network, &address, env).await?;
        write_message(&mut stream, &ToCoordinator::Status).await?;
        match read_message(&mut stream).await? {
            ToRank::Status(status) => return Ok(escaped(status)),
            ToRank::Redirect(to) => address = resolve(&to, stream.route().map(|it| it.peer.ip())),
            _ => break,
        }
    }
    Err(invalid("its answer makes no sense".to_owned()))
}

/// Makes the coordinator's texts safe to print on a terminal.
fn escaped(mut status: Status) -> Status {
    let escape = |text: &mut String| *text = printable(text);
    for rank in &mut status.ranks {
        rank.call.iter_mut().chain(&mut rank.last_call).chain([&mut rank.host]).for_each(escape);
    }
    status.failure.iter_mut().chain(&mut status.cause).for_each(escape);
    status
}
