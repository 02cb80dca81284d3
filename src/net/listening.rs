//! Chooses the address on which a rank listens, and the address that it tells other ranks to dial.
//!
//! By default both are the local address from which the rank reached the coordinator, since that address
//! is known to work. The host's own name often resolves to loopback, or to another network.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Once;

use tracing::warn;

use super::credentials::Credentials;
use super::environment::Environment;
use crate::config::{Config, Transport, ip_of, with_port};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::control::Contact;
use crate::transport::{Listener, Route, explain};

pub(crate) struct Listening {
    pub listeners: Vec<Box<dyn Listener>>,
    pub contact: Contact,
    /// Whether the rank listens on loopback only because it reached the coordinator there. The
    /// coordinator may then ask it to listen on every interface.
    pub may_widen: bool,
}

impl Listening {
    /// `route` leads to the coordinator, which may have asked us to listen on `wildcard`.
    pub async fn start(
        route: Option<Route>,
        wildcard: Option<IpAddr>,
        config: &Config,
        credentials: &Credentials,
        env: &Environment,
    ) -> Result<Self> {
        let local = route.map(|route| route.local.ip().to_canonical());
        let listener = match local {
            Some(local) => {
                listen(&host_to_bind(wildcard.unwrap_or(local), config), config, env).await?
            }
            None => env.network.listen("").await.map_err(|error| failure(explain(&error)))?,
        };
        credentials.check_exposure(&*listener)?;
        let nearby = listen_nearby(config, env).await?;
        let contact = Contact {
            host: env.host.clone(),
            host_id: env.host_id,
            process: env.process,
            address: address_to_advertise(listener.address(), local, config),
            nearby_address: nearby.as_ref().map(|listener| listener.address().to_owned()),
            asked_for: config.in_memory_rank.or(config.rank),
            stay: config.stay,
        };
        let is_chosen = wildcard.is_some() || config.bind.is_some() || config.advertise.is_some();
        let may_widen =
            local.is_some_and(|ip| ip.is_loopback()) && !is_chosen && credentials.may_be_exposed;
        Ok(Self { listeners: [listener].into_iter().chain(nearby).collect(), contact, may_widen })
    }
}

fn failure(text: String) -> Error {
    Error::new(ErrorKind::Join, text)
}

fn host_to_bind(default: IpAddr, config: &Config) -> String {
    let ip = match (&config.bind, config.advertise.as_deref()) {
        (Some(host), _) => return host.clone(),
        (None, None) => default,
        // The advertised address may be a router's, so it says little of where connections arrive.
        (None, Some(host)) => match ip_of(host) {
            Some(ip) if ip.is_loopback() => ip,
            ip if ip.unwrap_or(default).is_ipv6() => Ipv6Addr::UNSPECIFIED.into(),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        },
    };
    ip.to_string()
}

fn address_to_advertise(listening: &str, local: Option<IpAddr>, config: &Config) -> String {
    let Ok(socket) = listening.parse::<SocketAddr>() else { return listening.to_owned() };
    match (&config.advertise, local) {
        (Some(host), _) => with_port(host, socket.port()),
        (None, Some(local)) if socket.ip().is_unspecified() && !local.is_loopback() => {
            SocketAddr::new(local, socket.port()).to_string()
        }
        _ => listening.to_owned(),
    }
}

/// Where to dial `address`. An unspecified IP address, such as `0.0.0.0`, stands for the coordinator's
/// IP address.
pub(crate) fn resolve(address: &str, coordinator_ip: Option<IpAddr>) -> String {
    match (address.parse::<SocketAddr>(), coordinator_ip) {
        (Ok(socket), Some(ip)) if socket.ip().is_unspecified() => {
            SocketAddr::new(ip, socket.port()).to_string()
        }
        _ => address.to_owned(),
    }
}

/// Listens on the first free port in the range that the settings allow.
pub(crate) async fn listen(
    host: &str,
    config: &Config,
    env: &Environment,
) -> Result<Box<dyn Listener>> {
    let ports = config.port_range();
    for port in ports.clone() {
        let address = with_port(host, port);
        match env.network.listen(&address).await {
            Ok(listener) => return Ok(listener),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && port != 0 => {}
            Err(error) => {
                let why = explain(&error);
                return Err(failure(format!(
                    "cannot listen on {address} (see ALLHANDS_BIND): {why}"
                )));
            }
        }
    }
    let (first, last) = ports.into_inner();
    Err(failure(format!("ports {first} to {last} of {host} are all in use; widen ALLHANDS_PORTS")))
}

async fn listen_nearby(config: &Config, env: &Environment) -> Result<Option<Box<dyn Listener>>> {
    let outcome = match &env.nearby {
        Some(nearby) => nearby.listen("").await,
        None => Err(io::Error::other("it needs Linux")),
    };
    match (outcome, config.transport) {
        (Ok(listener), _) => return Ok(Some(listener)),
        (Err(error), Transport::Shm) => {
            return Err(failure(format!("cannot use shared memory: {}", explain(&error))));
        }
        (Err(error), Transport::Auto) => note_fallback(&error),
        (Err(_), Transport::Tcp) => {}
    }
    Ok(None)
}

/// Says, once in the life of the process, that TCP stands in for shared memory.
pub(crate) fn note_fallback(error: &io::Error) {
    static NOTICE: Once = Once::new();
    NOTICE.call_once(|| warn!("using TCP, as shared memory is unavailable: {error}"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_route_to_the_coordinator_decides_unless_a_setting_does() {
        let chosen = |config: Config, local: &str| {
            let local = local.parse().unwrap();
            let bound = with_port(&host_to_bind(local, &config), 7);
            format!("{bound} as {}", address_to_advertise(&bound, Some(local), &config))
        };
        let plain = Config::default;
        assert_eq!(chosen(plain(), "10.0.0.5"), "10.0.0.5:7 as 10.0.0.5:7");
        assert_eq!(chosen(plain(), "fd00::5"), "[fd00::5]:7 as [fd00::5]:7");
        assert_eq!(chosen(plain().bind("10.1.0.5"), "10.0.0.5"), "10.1.0.5:7 as 10.1.0.5:7");
        assert_eq!(chosen(plain().bind("[::]"), "10.0.0.5"), "[::]:7 as 10.0.0.5:7");
        assert_eq!(chosen(plain().advertise("node-5"), "10.0.0.5"), "0.0.0.0:7 as node-5:7");
        assert_eq!(chosen(plain().advertise("fd00::5"), "10.0.0.5"), "[::]:7 as [fd00::5]:7");
        assert_eq!(chosen(plain().advertise("::1"), "127.0.0.1"), "[::1]:7 as [::1]:7");
    }
}
