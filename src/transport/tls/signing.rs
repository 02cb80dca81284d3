//! Signs and verifies messages with the keys of TLS certificates, outside any handshake.

use std::sync::Arc;

use tokio_rustls::rustls::SignatureScheme::{self, *};
use tokio_rustls::rustls::pki_types::{CertificateDer, UnixTime};
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::sign;

use super::trust::Trust;
use super::{Pem, Servers, provider};
use crate::error::Result;

/// The schemes of TLS 1.3, in each of which the number says all that a verifier needs to know.
const SCHEMES: [SignatureScheme; 4] =
    [ED25519, ECDSA_NISTP256_SHA256, ECDSA_NISTP384_SHA384, RSA_PSS_SHA256];

/// A signature, with the certificate of its key and any intermediate certificates.
pub(crate) struct Signed {
    pub chain: Vec<CertificateDer<'static>>,
    pub scheme: u16,
    pub signature: Vec<u8>,
}

/// Our own certificate and key, and the certificates by which we trust other signers.
pub(crate) struct Signer {
    pub chain: Vec<CertificateDer<'static>>,
    key: Box<dyn sign::Signer>,
    /// `None` if we trust nobody.
    trust: Option<Arc<Trust>>,
}

/// Which other signers are trusted.
pub(crate) enum Signers<'a> {
    /// Those that this file lists, or whose CA it lists.
    Listed(Pem<'a>),
    /// Those with the same CA as ourselves, if this file lists that CA.
    OfOurCa(Pem<'a>),
}

impl Signer {
    pub fn new(certificate: Pem, key: Pem, signers: Signers) -> Result<Self> {
        let loaded = provider().key_provider.load_private_key(key.key()?);
        let signer = loaded.map_err(|why| key.misfit(certificate, why))?.choose_scheme(&SCHEMES);
        let key = signer.ok_or_else(|| key.error("is of a kind that TLS 1.3 does not support"))?;
        let (Signers::Listed(file) | Signers::OfOurCa(file)) = signers;
        let chain = certificate.chain(file)?;
        let trust = match signers {
            Signers::Listed(_) => Some(file.trust(Servers::Peers)?),
            Signers::OfOurCa(_) => {
                let mut listed = file.certificates()?;
                listed.retain(|ca| *ca != chain[0] && chain.iter().any(|it| depends_on(it, ca)));
                Trust::new(listed, Servers::Peers, provider()).ok().map(Arc::new)
            }
        };
        Ok(Self { chain, key, trust })
    }

    pub fn sign(&self, message: &[u8]) -> Result<Signed, String> {
        let signature = self.key.sign(message).map_err(|error| error.to_string())?;
        Ok(Signed { chain: self.chain.clone(), scheme: self.key.scheme().into(), signature })
    }

    /// Checks that `message` was signed by the holder of a certificate that we would accept from a
    /// client. In the error, "it" is the signer.
    pub fn verify(&self, message: &[u8], signed: &Signed) -> Result<(), String> {
        let (certificate, intermediates) =
            signed.chain.split_first().ok_or("it has no certificate")?;
        let trust = self.trust.as_ref().ok_or("we know of no CA for the parties")?;
        let trusted = trust.verify_client_cert(certificate, intermediates, UnixTime::now());
        trusted.map_err(|error| super::cause(&error))?;
        let mut supported = provider().signature_verification_algorithms.mapping.iter();
        let algorithms = supported
            .find(|(scheme, _)| u16::from(*scheme) == signed.scheme && SCHEMES.contains(scheme));
        let (_, algorithms) = algorithms.ok_or("its signature is of an unknown scheme")?;
        webpki::EndEntityCert::try_from(certificate)
            .and_then(|it| it.verify_signature(algorithms[0], message, &signed.signature))
            .map_err(|_| "its signature does not fit its key and this group".to_owned())
    }
}

/// Whether `certificate` has the key of `other`, or has been signed with that key.
pub(crate) fn depends_on(certificate: &CertificateDer<'_>, other: &CertificateDer<'_>) -> bool {
    let parsed = [certificate, other].map(|it| x509_parser::parse_x509_certificate(it));
    let [Ok((_, certificate)), Ok((_, other))] = parsed else { return false };
    certificate.public_key().raw == other.public_key().raw
        || certificate.verify_signature(Some(other.public_key())).is_ok()
}
