//! Parses and formats the hosts and ports in settings.

use std::net::{IpAddr, SocketAddr};

/// The longest host name, in bytes.
pub(crate) const MAX_HOST_BYTES: usize = 255;

/// Parses `host` as an IP address, with or without brackets. Returns `None` if `host` is a name.
pub(crate) fn ip_of(host: &str) -> Option<IpAddr> {
    host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host).parse().ok()
}

pub(crate) fn with_port(host: &str, port: u16) -> String {
    ip_of(host).map_or_else(|| format!("{host}:{port}"), |ip| SocketAddr::new(ip, port).to_string())
}

pub(super) fn is_host(host: &str) -> bool {
    is_name(host) || ip_of(host).is_some()
}

fn is_name(host: &str) -> bool {
    (1..=MAX_HOST_BYTES).contains(&host.len())
        && host.chars().all(|c| c.is_alphanumeric() || "-._".contains(c))
}

pub(super) fn is_host_and_port(address: &str) -> bool {
    address.rsplit_once(':').is_some_and(|(host, port)| {
        port.parse::<u16>().is_ok_and(|port| port != 0)
            && (is_name(host) || address.parse::<SocketAddr>().is_ok())
    })
}
