//! Finds out whether a process still listens, and whether it runs.

use std::io::ErrorKind::ConnectionRefused;
use std::time::Duration;

use super::credentials::Credentials;
use super::environment::Environment;
use crate::runtime::Backoff;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reach {
    Answered,
    /// Its host says that nothing listens there.
    Refused,
    /// It may be frozen, cut off or dead.
    Silent,
}

pub(crate) async fn probe(
    address: &str,
    limit: Duration,
    credentials: &Credentials,
    env: &Environment,
) -> Reach {
    let dial = async {
        let mut backoff = Backoff::default();
        loop {
            match credentials.dial(&*env.network, address, env).await {
                Ok(_) => return Reach::Answered,
                Err(error) if error.kind() == ConnectionRefused => return Reach::Refused,
                // A dying process may yet accept a connection, and reset it.
                Err(_) => env.clock.sleep(backoff.next(limit)).await,
            }
        }
    };
    env.timeout(limit, dial).await.unwrap_or(Reach::Silent)
}
