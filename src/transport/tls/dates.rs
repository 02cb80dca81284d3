//! Checks the dates of certificates. We check our own certificates when we read them. Otherwise only the
//! other end would notice that they are out of date, and only once it connects.

use tokio_rustls::rustls::pki_types::CertificateDer;
use x509_parser::prelude::{ASN1Time, X509Certificate};

/// Returns `None` for a certificate that does not parse. We leave it to rustls to refuse such a
/// certificate.
fn parse<'a>(certificate: &'a CertificateDer<'_>) -> Option<X509Certificate<'a>> {
    x509_parser::parse_x509_certificate(certificate).ok().map(|(_, parsed)| parsed)
}

pub(super) fn has_expired(certificate: &CertificateDer<'_>) -> bool {
    parse(certificate).is_some_and(|it| it.validity().not_after < ASN1Time::now())
}

/// Why the certificate is out of date, if it is, as in `expired on Jan  1 00:00:00 2000 +00:00`.
pub(super) fn fault(certificate: &CertificateDer<'_>) -> Option<String> {
    let (parsed, now) = (parse(certificate)?, ASN1Time::now());
    let (start, end) = (parsed.validity().not_before, parsed.validity().not_after);
    if end < now {
        Some(format!("expired on {end}"))
    } else {
        (now < start).then(|| format!("is not valid before {start}, and our clock says {now}"))
    }
}

/// If all the certificates are out of date, returns the fault of the last. A single certificate
/// that is in date is enough, because a file may keep an old CA beside its successor.
pub(super) fn fault_of_all<'a>(
    certificates: impl IntoIterator<Item = &'a CertificateDer<'a>>,
) -> Option<String> {
    certificates.into_iter().map(fault).collect::<Option<Vec<_>>>()?.pop()
}

/// Looks among the `known` certificates for the CA that signed `certificate`. If that CA is out of
/// date, returns why.
pub(super) fn fault_of_issuer<'a>(
    certificate: &CertificateDer<'_>,
    known: impl IntoIterator<Item = &'a CertificateDer<'a>>,
) -> Option<String> {
    let signed = parse(certificate)?;
    let is_issuer = |other: X509Certificate<'_>| {
        other.subject() == signed.issuer()
            && signed.verify_signature(Some(other.public_key())).is_ok()
    };
    fault_of_all(known.into_iter().filter(|other| parse(other).is_some_and(is_issuer)))
}
