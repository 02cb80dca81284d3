//! Dials a rank to find out whether it is running, has ended, or cannot be reached.

use std::io::ErrorKind::ConnectionRefused;
use std::time::Duration;

use super::credentials::Credentials;
use super::environment::Environment;
use crate::runtime::Backoff;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reach {
    Answered,
    /// The rank is on our own host, and nothing listens there.
    Ended,
    /// The rank may be frozen, cut off or dead. A refusal from another host counts as this, because it
    /// may come from a firewall.
    Unreachable,
}

/// Where a rank listens.
#[derive(Clone)]
pub(crate) struct Target {
    pub address: String,
    pub is_on_our_host: bool,
}

pub(crate) async fn probe(
    Target { address, is_on_our_host }: &Target,
    limit: Duration,
    credentials: &Credentials,
    env: &Environment,
) -> Reach {
    let dial = async {
        let mut backoff = Backoff::default();
        loop {
            match credentials.dial(&*env.network, address, env).await {
                Ok(_) => return Reach::Answered,
                Err(error) if error.kind() == ConnectionRefused => {
                    return if *is_on_our_host { Reach::Ended } else { Reach::Unreachable };
                }
                // A dying process may yet accept a connection, and reset it.
                Err(_) => env.clock.sleep(backoff.next(limit)).await,
            }
        }
    };
    env.timeout(limit, dial).await.unwrap_or(Reach::Unreachable)
}
