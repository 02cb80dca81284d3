//! The hub's settings.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use tokio_rustls::TlsAcceptor;

use crate::actors::hub::Rules;
use crate::config::{Config, MAX_TIMEOUT};
use crate::error::{Error, ErrorKind, Result};
use crate::federated::tls::{self, Pem};
use crate::protocol::grpc::MAX_MESSAGE_BYTES;

/// The lowest limit on messages or on memory. Under a lower limit, a party could not even join.
const MIN_LIMIT_BYTES: usize = 1024;
const GRPC_IDLE_TIMEOUT: Duration = Duration::from_mins(30);
const DEFAULT_MEMORY_BYTES: usize = 16 << 30;

#[derive(Clone, Debug)]
struct TlsFiles {
    certificate: PathBuf,
    key: PathBuf,
    party_ca: PathBuf,
}

/// How a [`Hub`](super::Hub) listens and whom it serves. The settings are checked when it starts.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use]
pub struct HubConfig {
    pub(super) listen: String,
    pub(super) rules: Rules,
    pub(super) max_memory_bytes: usize,
    pub(super) tie_ranks: bool,
    insecure: bool,
    tls: Option<TlsFiles>,
}

impl HubConfig {
    /// A hub for jobs of `world_size` parties, on a free port of the loopback address.
    pub fn new(world_size: usize) -> Self {
        let Config { liveness_timeout, call_timeout, .. } = Config::default();
        let max_message_bytes = MAX_MESSAGE_BYTES;
        Self {
            listen: "127.0.0.1:0".to_owned(),
            rules: Rules {
                world_size,
                liveness_timeout,
                call_timeout,
                idle_timeout: GRPC_IDLE_TIMEOUT,
                max_message_bytes,
            },
            max_memory_bytes: DEFAULT_MEMORY_BYTES,
            tie_ranks: false,
            insecure: false,
            tls: None,
        }
    }

    /// The `host:port` to listen on. Beyond loopback the hub needs [`tls`](Self::tls) or
    /// [`insecure`](Self::insecure).
    pub fn listen(self, address: impl Into<String>) -> Self {
        Self { listen: address.into(), ..self }
    }

    /// Turns on mutual TLS, from PEM files: the hub's certificate and its key, and the CA that
    /// signed the parties' certificates (or those certificates themselves).
    pub fn tls(
        self,
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
        party_ca: impl Into<PathBuf>,
    ) -> Self {
        let (certificate, key, party_ca) = (certificate.into(), key.into(), party_ca.into());
        Self { tls: Some(TlsFiles { certificate, key, party_ca }), ..self }
    }

    /// Refuses a certificate that [names no rank](crate::federated::RANK_URI_PREFIX). A certificate
    /// that names a rank can always act only as that rank.
    pub fn tie_ranks(self, tie_ranks: bool) -> Self {
        Self { tie_ranks, ..self }
    }

    /// Allows listening beyond loopback without TLS.
    pub fn insecure(self, insecure: bool) -> Self {
        Self { insecure, ..self }
    }

    /// How long a party may be disconnected or silent before its job fails. The default is 10
    /// seconds.
    pub fn liveness_timeout(self, liveness_timeout: Duration) -> Self {
        Self { rules: Rules { liveness_timeout, ..self.rules }, ..self }
    }

    /// How long a call waits for a party that is slow or has not arrived. The default is 30
    /// minutes.
    pub fn call_timeout(self, call_timeout: Duration) -> Self {
        Self { rules: Rules { call_timeout, ..self.rules }, ..self }
    }

    /// How long a stock XGBoost worker can go without a call before its gRPC library closes the
    /// connection. If a connection closes after that long without a call, the hub does not assume
    /// that the worker has died. The default is gRPC's, 30 minutes.
    pub fn idle_timeout(self, idle_timeout: Duration) -> Self {
        Self { rules: Rules { idle_timeout, ..self.rules }, ..self }
    }

    /// The largest request or reply. The default, 2 GiB - 1, is also the most that gRPC allows.
    pub fn max_message_bytes(self, max_message_bytes: usize) -> Self {
        Self { rules: Rules { max_message_bytes, ..self.rules }, ..self }
    }

    /// The most bytes of requests and replies held at once. A round needs room for every party's
    /// request and the previous round's replies. The default is 16 GiB.
    pub fn max_memory_bytes(self, max_memory_bytes: usize) -> Self {
        Self { max_memory_bytes, ..self }
    }

    pub(super) fn validate(&self) -> Result<()> {
        let Rules { world_size, liveness_timeout, call_timeout, idle_timeout, max_message_bytes } =
            self.rules;
        let timeouts = Config { liveness_timeout, call_timeout, ..Config::default() };
        timeouts.world_size(world_size).validate_for_coordinator()?;
        let problem = if !(MIN_LIMIT_BYTES..=MAX_MESSAGE_BYTES).contains(&max_message_bytes) {
            format!("the message limit must be from {MIN_LIMIT_BYTES} to {MAX_MESSAGE_BYTES} bytes")
        } else if self.max_memory_bytes < MIN_LIMIT_BYTES {
            format!("the memory limit must be at least {MIN_LIMIT_BYTES} bytes")
        } else if idle_timeout.is_zero() || idle_timeout > MAX_TIMEOUT {
            format!("the idle timeout must be above 0 and at most {}s", MAX_TIMEOUT.as_secs())
        } else if self.tie_ranks && self.tls.is_none() {
            "tying ranks to certificates needs TLS".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Config, problem))
    }

    pub(super) fn may_listen_on(&self, ip: IpAddr) -> bool {
        ip.to_canonical().is_loopback() || self.tls.is_some() || self.insecure
    }

    pub(super) fn acceptor(&self) -> Result<Option<TlsAcceptor>> {
        let load = |files: &TlsFiles| {
            tls::acceptor(
                Pem { role: "the hub's certificate", path: &files.certificate },
                Pem { role: "the hub's key", path: &files.key },
                Pem { role: "the parties' CA", path: &files.party_ca },
            )
        };
        self.tls.as_ref().map(load).transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tls_or_the_insecure_setting_opens_the_hub_to_other_hosts() {
        let plain = || HubConfig::new(2);
        for (ip, is_local) in
            [("127.0.0.9", true), ("::1", true), ("::ffff:127.0.0.1", true), ("::", false)]
        {
            let ip = ip.parse().unwrap();
            assert_eq!(plain().may_listen_on(ip), is_local, "{ip}");
            assert!(plain().insecure(true).may_listen_on(ip));
            assert!(plain().tls("cert", "key", "ca").may_listen_on(ip));
        }
    }
}
