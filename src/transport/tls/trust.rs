//! Decides which certificates to trust, given a file of certificates. A certificate is trusted if a CA in
//! the file has signed it, or if it is in the file itself.
//!
//! XGBoost's users give each side the other side's self-signed certificate, as `openssl req -x509` makes
//! it. Such a certificate is marked as a CA, and often names the host only in its subject. rustls refuses
//! it for either reason. So a certificate that is itself in the file needs only to be of version 3, to be
//! in date and, for a server, to name the host. All other certificates go through rustls's own checks, as
//! do all handshake signatures.

use std::sync::Arc;

use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::client::{WebPkiServerVerifier, verify_server_name};
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use tokio_rustls::rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore,
    SignatureScheme,
};
use x509_parser::extensions::GeneralName;
use x509_parser::prelude::{X509Certificate, X509Version};

pub(crate) const RANK_URI_PREFIX: &str = "urn:allhands:rank:";

pub(super) const VERSION_1: &str = "is of X.509 version 1, and version 3 is needed. `allhands certs` \
    makes such certificates, and so does `openssl x509 -req` if you add \
    `-extfile <(echo subjectAltName=DNS:HOST)`";

/// What is asked of a server's certificate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Servers {
    /// The certificate must be valid for a server, and must name the host that was dialled.
    Named,
    /// The certificate must be valid for a client, and need not name a host. The ranks of a group
    /// are equals, and their addresses are not known in advance.
    Peers,
    /// The certificate must be valid for a client, and must name the host that was dialled.
    NamedPeers,
}

#[derive(Debug)]
pub(super) struct Trust {
    expected: Servers,
    listed: Vec<CertificateDer<'static>>,
    clients: Arc<dyn ClientCertVerifier>,
    servers: Arc<WebPkiServerVerifier>,
}

impl Trust {
    pub fn new(
        listed: Vec<CertificateDer<'static>>,
        expected: Servers,
        provider: Arc<CryptoProvider>,
    ) -> Result<Self, Box<dyn std::error::Error>> {
        let mut roots = RootCertStore::empty();
        // rustls does not look at the dates of a CA that it is told to trust.
        let mut unexpired = listed.iter().filter(|it| !super::dates::has_expired(it));
        unexpired.try_for_each(|certificate| roots.add(certificate.clone()))?;
        let roots = Arc::new(roots);
        let clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let servers = WebPkiServerVerifier::builder_with_provider(roots, provider);
        Ok(Self { expected, listed, clients: clients.build()?, servers: servers.build()? })
    }
}

/// rustls accepts a certificate of X.509 version 1 as a CA's, but cannot check a handshake with it.
pub(super) fn is_version_1(certificate: &CertificateDer<'_>) -> bool {
    x509_parser::parse_x509_certificate(certificate)
        .is_ok_and(|it| it.1.version() == X509Version::V1)
}

fn refuse_version_1(certificate: &CertificateDer<'_>) -> Result<(), Error> {
    match is_version_1(certificate) {
        true => Err(Error::General(format!("its certificate {VERSION_1}"))),
        false => Ok(()),
    }
}

fn parse_in_date<'a>(
    certificate: &'a CertificateDer<'_>,
    now: UnixTime,
) -> Result<X509Certificate<'a>, CertificateError> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate)
        .map_err(|_| CertificateError::BadEncoding)?;
    match now.as_secs() as i64 {
        now if now < parsed.validity().not_before.timestamp() => Err(CertificateError::NotValidYet),
        now if now > parsed.validity().not_after.timestamp() => Err(CertificateError::Expired),
        _ => Ok(parsed),
    }
}

/// The three methods that both of rustls's verifier traits have.
macro_rules! check_signatures_with {
    ($verifier:ident) => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.$verifier.verify_tls12_signature(message, certificate, signature)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            self.$verifier.verify_tls13_signature(message, certificate, signature)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.$verifier.supported_verify_schemes()
        }
    };
}

impl ClientCertVerifier for Trust {
    /// We send no hints. With hints, a client may hold back a certificate from another CA, and our
    /// log would then say that the client has no certificate.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        refuse_version_1(certificate)?;
        if !self.listed.contains(certificate) {
            // To rustls, every listed certificate is a CA. A party could then sign itself another rank.
            let mut parties = self.listed.iter().filter(|it| named_rank(it).is_some());
            if parties.any(|party| {
                intermediates.iter().chain([certificate]).any(|it| depends_on(it, party))
            }) {
                return Err(CertificateError::UnknownIssuer.into());
            }
            return self.clients.verify_client_cert(certificate, intermediates, now);
        }
        parse_in_date(certificate, now)?;
        Ok(ClientCertVerified::assertion())
    }

    check_signatures_with!(clients);
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        refuse_version_1(certificate)?;
        if self.expected != Servers::Named {
            self.verify_client_cert(certificate, intermediates, now)?;
        } else if !self.listed.contains(certificate) {
            return self.servers.verify_server_cert(certificate, intermediates, host, ocsp, now);
        }
        if self.expected == Servers::Peers {
            return Ok(ServerCertVerified::assertion());
        }
        let parsed = parse_in_date(certificate, now)?;
        let named_in_subject = alternative_names(&parsed).is_empty()
            && common_name(&parsed).is_some_and(|name| name.eq_ignore_ascii_case(&host.to_str()));
        if !named_in_subject {
            verify_server_name(&ParsedCertificate::try_from(certificate)?, host)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    check_signatures_with!(servers);
}

pub(crate) fn common_name<'a>(certificate: &'a X509Certificate<'_>) -> Option<&'a str> {
    certificate.subject().iter_common_name().next()?.as_str().ok()
}

fn alternative_names<'a>(certificate: &'a X509Certificate<'_>) -> &'a [GeneralName<'a>] {
    let extension = certificate.subject_alternative_name().ok().flatten();
    extension.map_or(&[], |extension| &extension.value.general_names)
}

/// Whether `certificate` has the key of `other`, or has been signed with that key.
pub(crate) fn depends_on(certificate: &CertificateDer<'_>, other: &CertificateDer<'_>) -> bool {
    let parsed = [certificate, other].map(|it| x509_parser::parse_x509_certificate(it));
    let [Ok((_, certificate)), Ok((_, other))] = parsed else { return false };
    certificate.public_key().raw == other.public_key().raw
        || certificate.verify_signature(Some(other.public_key())).is_ok()
}

/// The rank that a federated party's certificate names.
pub(crate) fn named_rank(certificate: &CertificateDer<'_>) -> Option<usize> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
    alternative_names(&certificate).iter().find_map(|name| match name {
        GeneralName::URI(uri) => uri.strip_prefix(RANK_URI_PREFIX)?.parse().ok(),
        _ => None,
    })
}
