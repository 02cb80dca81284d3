//! Mutual TLS from PEM files.

mod dates;
#[cfg(feature = "federated")]
mod signing;
mod stream;
mod trust;

use std::fmt::Display;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{self, AlertDescription, CertificateError, crypto};

use crate::error::{Error, ErrorKind, Result, printable};
#[cfg(feature = "federated")]
pub(crate) use signing::{Signed, Signer, Signers, depends_on};
pub(crate) use stream::Tls;
pub(crate) use trust::Servers;
use trust::Trust;
#[cfg(feature = "federated")]
pub(crate) use trust::{alternative_names, common_name};

/// Several times the size of a system's whole CA bundle.
const MAX_PEM_BYTES: u64 = 4 << 20;

/// A file, and what an error should call it.
#[derive(Clone, Copy)]
pub(crate) struct Pem<'a> {
    pub role: &'static str,
    pub path: &'a Path,
}

impl Pem<'_> {
    fn error(self, problem: impl Display) -> Error {
        let text = format!("{} {:?} {problem}", self.role, self.path);
        Error::new(ErrorKind::Config, printable(&text))
    }

    /// Reads every item of this kind from the file, and fails if there is none.
    fn read<T: PemObject>(self, kind: &str) -> Result<Vec<T>> {
        let mut bytes = Vec::new();
        std::fs::File::open(self.path)
            .and_then(|file| file.take(MAX_PEM_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| self.error(format_args!("cannot be read: {error}")))?;
        if bytes.len() as u64 > MAX_PEM_BYTES {
            return Err(self.error(format_args!("is larger than {MAX_PEM_BYTES} bytes")));
        }
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        match T::pem_slice_iter(text).collect::<Result<Vec<T>, pem::Error>>() {
            Ok(items) if items.is_empty() => Err(self.error(format_args!("holds no {kind}"))),
            Ok(items) => Ok(items),
            // The parser's message may quote a line of a private key.
            Err(_) => Err(self.error("is damaged: it is not valid PEM")),
        }
    }

    fn certificates(self) -> Result<Vec<CertificateDer<'static>>> {
        self.read("PEM certificate")
    }

    /// Reads our own certificate, and the intermediate certificates between it and the CA.
    fn chain(self, trusted: Self) -> Result<Vec<CertificateDer<'static>>> {
        let (chain, trusted) = (self.certificates()?, trusted.certificates()?);
        if trust::is_version_1(&chain[0]) {
            Err(self.error(trust::VERSION_1))
        } else if let Some(fault) = dates::fault(&chain[0]) {
            Err(self.error(fault))
        } else if let Some(fault) = dates::fault_of_issuer(&chain[0], chain.iter().chain(&trusted))
        {
            Err(self.error(format_args!("is signed by a CA whose own certificate {fault}")))
        } else {
            Ok(chain)
        }
    }

    fn key(self) -> Result<PrivateKeyDer<'static>> {
        Ok(self.read("unencrypted PEM private key")?.swap_remove(0))
    }

    fn trust(self, servers: Servers) -> Result<Arc<Trust>> {
        let listed = self.certificates()?;
        if let Some(fault) = dates::fault_of_all(&listed) {
            return Err(
                self.error(format_args!("holds no certificate that is in date: one {fault}"))
            );
        }
        let trust = Trust::new(listed, servers, provider());
        trust.map(Arc::new).map_err(|why| self.error(format_args!("cannot be trusted: {why}")))
    }

    fn misfit(self, certificate: Self, why: rustls::Error) -> Error {
        self.error(format_args!("cannot be used with {:?}: {why}", certificate.path))
    }
}

/// We name the provider, since a program that embeds us may have another provider as its default.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but is far lighter to build")]
fn provider() -> Arc<crypto::CryptoProvider> {
    Arc::new(crypto::ring::default_provider())
}

pub(crate) fn server_config(
    certificate: Pem,
    key: Pem,
    trusted: Pem,
) -> Result<rustls::ServerConfig> {
    rustls::ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions")
        .with_client_cert_verifier(trusted.trust(Servers::Named)?)
        .with_single_cert(certificate.chain(trusted)?, key.key()?)
        .map_err(|why| key.misfit(certificate, why))
}

pub(crate) fn client_config(
    certificate: Pem,
    key: Pem,
    trusted: Pem,
    servers: Servers,
) -> Result<rustls::ClientConfig> {
    rustls::ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions")
        .dangerous()
        .with_custom_certificate_verifier(trusted.trust(servers)?)
        .with_client_auth_cert(certificate.chain(trusted)?, key.key()?)
        .map_err(|why| key.misfit(certificate, why))
}

/// If `error` came from TLS, its cause in plain words, in which "it" is the other end.
pub(crate) fn failure(error: &io::Error) -> Option<String> {
    error.get_ref()?.downcast_ref().map(cause)
}

fn cause(error: &rustls::Error) -> String {
    use AlertDescription::{CertificateExpired, CertificateRequired, UnknownCA};
    use CertificateError::{BadSignature, UnknownIssuer};
    use rustls::Error::*;

    let cause = match error {
        General(cause) => return printable(cause),
        NoCertificatesPresented => "it sent no certificate",
        InvalidCertificate(UnknownIssuer | BadSignature) => {
            "its certificate is not from a CA that we trust"
        }
        InvalidCertificate(_) => "its certificate is not acceptable",
        AlertReceived(UnknownCA) => "it does not trust the CA of our certificate",
        AlertReceived(CertificateRequired) => "it wants a certificate",
        AlertReceived(CertificateExpired) => "it finds our certificate out of date",
        AlertReceived(_) => "it refused the handshake, probably over our certificate",
        InvalidMessage(_) => "it does not speak TLS",
        _ => "TLS failed",
    };
    printable(&format!("{cause} ({error})"))
}
