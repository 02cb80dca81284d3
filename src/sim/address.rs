//! A listener's node and port, as text.

use super::COORDINATOR;

/// The port of the first coordinator. Every other listener gets a higher port.
pub(super) const FIRST_PORT: usize = 1;

pub(super) fn address_of(node: usize, port: usize) -> String {
    if node == COORDINATOR { format!("coordinator:{port}") } else { format!("{node}:{port}") }
}

/// Returns the node and the port, or `None` if the address is empty.
pub(super) fn parse_address(address: &str) -> Option<(usize, usize)> {
    let (node, port) = address.split_once(':')?;
    Some((node.parse().unwrap_or(COORDINATOR), port.parse().ok()?))
}
