//! Keeps dialling during an outage of the network, so as to notice at once when the outage ends.
//!
//! TCP doubles its pause after each lost packet, also while it connects. After an outage it may
//! therefore stay silent for as long again, but a fresh attempt gets through as soon as the network is back.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;

use super::credentials::Credentials;
use super::environment::Environment;
use crate::protocol::control::heartbeat_period;
use crate::protocol::handshake::Side;
use crate::transport::{Network, Stream};

/// How long each attempt after the first may take to connect. The first attempt has no such limit, so
/// that it can succeed on a slow network.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// The least time that dialling gets, however short the liveness timeout. A crowd of idle
/// connections at the other end can take a second to clear.
const MIN_LIMIT: Duration = Duration::from_secs(3);
/// How often we dial again after a hang-up. A crowded listener drops connections that are slow to greet it.
const MAX_HANG_UPS: usize = 3;

#[derive(Clone)]
pub(crate) struct Redialer {
    pub env: Environment,
    credentials: Credentials,
    /// The number of ranks in the group.
    pub size: usize,
    liveness_timeout: Duration,
}

impl Redialer {
    pub fn new(
        env: Environment,
        credentials: Credentials,
        size: usize,
        liveness_timeout: Duration,
    ) -> Self {
        Self { env, credentials, size, liveness_timeout }
    }

    fn period(&self) -> Duration {
        heartbeat_period(self.size, self.liveness_timeout)
    }

    /// The time between attempts to connect. Like the time between heartbeats, it grows with the group.
    pub fn pace(&self) -> Duration {
        self.period() * 4 / 5
    }

    /// How long an answer may take before we suspect an outage.
    pub fn patience(&self) -> Duration {
        self.period() + self.liveness_timeout / 10
    }

    /// How long dialling may take in all. A peer whose welcome is delayed cannot answer yet, and it gives
    /// up one heartbeat period after the liveness timeout. Our dial must last longer than that, or we
    /// would mistake such a peer for a lost link.
    pub fn limit(&self) -> Duration {
        self.liveness_timeout.max(MIN_LIMIT) + 2 * self.period()
    }

    /// Connects to `address` and makes the whole handshake, in which TLS may check `name`. It keeps
    /// trying while the other end is silent or unreachable, but not if the other end refuses.
    pub async fn dial(
        &self,
        network: &dyn Network,
        address: &str,
        name: &str,
    ) -> io::Result<Box<dyn Stream>> {
        let Self { env, credentials, .. } = self;
        let next_attempt = Cell::new(Duration::ZERO);
        let attempt = async |is_first: bool| {
            let connect = network.dial(address);
            let mut stream = match is_first {
                true => connect.await?,
                false => {
                    env.timeout(CONNECT_TIMEOUT, connect).await.ok_or(ErrorKind::TimedOut)??
                }
            };
            // The network works, and more connections would only add to a busy listener's load.
            next_attempt.set(env.clock.now() + self.patience());
            let greetings = credentials.greet(&mut stream, Side::Dialler, env).await?;
            credentials.authenticate(stream, Some(name), greetings).await
        };
        let mut last_error = io::Error::from(ErrorKind::TimedOut);
        let keep_trying = async {
            let (mut attempts, mut hang_ups) = (FuturesUnordered::from_iter([attempt(true)]), 0);
            let mut pause = env.clock.sleep(self.pace());
            loop {
                tokio::select! {
                    biased;
                    Some(outcome) = attempts.next() => match outcome {
                        Err(error) if error.kind() == ErrorKind::TimedOut => {}
                        Err(error) if is_outage(&error) => last_error = error,
                        Err(error) if is_hang_up(&error) && hang_ups < MAX_HANG_UPS => {
                            hang_ups += 1;
                            attempts.push(attempt(true));
                        }
                        outcome => return outcome,
                    },
                    () = &mut pause => {
                        pause = env.clock.sleep(self.pace());
                        if env.clock.now() >= next_attempt.get() {
                            attempts.push(attempt(false));
                        }
                    }
                }
            }
        };
        env.timeout(self.limit(), keep_trying).await.unwrap_or(Err(last_error))
    }

    /// Repeats `attempt` for as long as it is refused, since a firewall may reject packets for a while.
    pub async fn despite_refusals<T>(
        &self,
        attempt: impl AsyncFn() -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            match attempt().await {
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    self.env.clock.sleep(self.pace()).await
                }
                outcome => return outcome,
            }
        }
    }

    /// Dials `address`, and says whether the answer came only after a wait or after refusals, as it
    /// does at the end of an outage.
    pub async fn sees_outage_end(&self, address: &str) -> bool {
        let env = &self.env;
        let (start, dial) =
            (env.clock.now(), async || self.dial(&*env.network, address, address).await);
        match dial().await {
            Err(error) if is_outage(&error) => false,
            // A late refusal is an answer too. It shows that the network is back and the peer has left.
            _ if env.clock.now() >= start + self.patience() / 2 => true,
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                matches!(env.timeout(self.limit(), self.despite_refusals(dial)).await, Some(Ok(_)))
            }
            _ => false,
        }
    }
}

/// Whether the network did not reach the other end.
fn is_outage(error: &io::Error) -> bool {
    use ErrorKind::{AddrNotAvailable, HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};
    matches!(
        error.kind(),
        AddrNotAvailable | HostUnreachable | NetworkDown | NetworkUnreachable | TimedOut
    )
}

/// Whether the other end accepted the connection and then dropped it.
pub(super) fn is_hang_up(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}
