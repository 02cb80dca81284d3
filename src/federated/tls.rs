//! Mutual TLS for the hub and for its clients.

use std::sync::Arc;

use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::{TlsAcceptor, TlsConnector};
use x509_parser::extensions::GeneralName;

use super::RANK_URI_PREFIX;
use crate::error::{Result, printable};
pub(super) use crate::transport::tls::{Pem, failure};
use crate::transport::tls::{
    Servers, alternative_names, client_config, common_name, server_config,
};

const ALPN_HTTP2: &[u8] = b"h2";

pub(super) fn acceptor(certificate: Pem, key: Pem, trusted: Pem) -> Result<TlsAcceptor> {
    let mut config = server_config(certificate, key, trusted)?;
    config.alpn_protocols = vec![ALPN_HTTP2.to_vec()];
    Ok(Arc::new(config).into())
}

pub(super) fn connector(certificate: Pem, key: Pem, trusted: Pem) -> Result<TlsConnector> {
    let mut config = client_config(certificate, key, trusted, Servers::Named)?;
    config.alpn_protocols = vec![ALPN_HTTP2.to_vec()];
    Ok(Arc::new(config).into())
}

/// The name and the rank that a party's certificate states.
#[derive(Default)]
pub(super) struct Identity {
    pub name: Option<String>,
    pub rank: Option<usize>,
}

impl Identity {
    pub fn of(certificate: &CertificateDer<'_>) -> Self {
        let Ok((_, certificate)) = x509_parser::parse_x509_certificate(certificate) else {
            return Self::default();
        };
        let rank = alternative_names(&certificate).iter().find_map(|name| match name {
            GeneralName::URI(uri) => uri.strip_prefix(RANK_URI_PREFIX)?.parse().ok(),
            _ => None,
        });
        Self { name: common_name(&certificate).map(printable), rank }
    }
}
