//! A listener's node and port, as text.

use super::COORDINATOR;
use crate::config::ip_of;

/// The port of the first coordinator. Every other listener gets a higher port.
pub(super) const FIRST_PORT: usize = 1;

pub(super) fn address_of(node: usize, port: usize) -> String {
    if node == COORDINATOR { format!("coordinator:{port}") } else { format!("{node}:{port}") }
}

/// Returns the node and the port, or `None` if the address is not one of the simulator's.
pub(super) fn parse_address(address: &str) -> Option<(usize, usize)> {
    let (node, port) = address.split_once(':')?;
    let node = if node == "coordinator" { COORDINATOR } else { node.parse().ok()? };
    Some((node, port.parse().ok()?))
}

/// The port on which `node` listens if it binds `address`, or `None` if that is another host's address.
/// Port 0 stands for any free port.
pub(super) fn port_to_bind(address: &str, node: usize) -> Option<usize> {
    let Some((host, port)) = address.rsplit_once(':') else {
        return address.is_empty().then_some(0);
    };
    let is_own = host == "localhost"
        || ip_of(host).is_some_and(|ip| ip.is_loopback() || ip.is_unspecified())
        || parse_address(address).is_some_and(|(named, _)| named == node);
    port.parse().ok().filter(|_| is_own)
}
