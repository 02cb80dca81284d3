//! The settings for where a rank listens, and how it keeps strangers out.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use super::address::{ip_of, is_host};
use super::{BadSetting, Config, TlsFiles, Token};

impl Config {
    /// The IP address or host name on which this rank listens for the others. The default is the
    /// address from which it reached the coordinator.
    pub fn bind(self, host: impl Into<String>) -> Self {
        Self { bind: Some(host.into()), ..self }
    }

    /// The IP address or host name that the other ranks should dial, if it is not the one that this
    /// rank listens on. Without [`bind`](Self::bind), the rank then listens on every interface.
    pub fn advertise(self, host: impl Into<String>) -> Self {
        Self { advertise: Some(host.into()), ..self }
    }

    /// The ports from which this rank takes the first that is free. A rank needs one, and a second
    /// while it recovers. As text, a range looks like `7100-7199`.
    pub fn ports(self, ports: RangeInclusive<u16>) -> Self {
        Self { ports: Some(ports), ..self }
    }

    /// The group's shared secret. Both ends of every connection prove that they know it; it is
    /// never sent or logged.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(Token(token.into())), ..self }
    }

    /// The PEM file of the CA that signed every rank's certificate and the coordinator's. With the
    /// other two TLS settings, it encrypts every TCP connection.
    ///
    /// Host names are not checked, so any certificate from this CA gets in.
    pub fn tls_ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.tls.ca = Some(path.into());
        self
    }

    /// The PEM file of our certificate, which must be fit for client authentication.
    pub fn tls_cert(mut self, path: impl Into<PathBuf>) -> Self {
        self.tls.cert = Some(path.into());
        self
    }

    /// The PEM file of our certificate's private key.
    pub fn tls_key(mut self, path: impl Into<PathBuf>) -> Self {
        self.tls.key = Some(path.into());
        self
    }

    /// Allows listening beyond loopback with no token and no TLS.
    pub fn insecure(self, insecure: bool) -> Self {
        Self { insecure, ..self }
    }

    /// Checks all data between ranks with a CRC-32, so that corruption on the way is an error. All
    /// ranks must agree on it.
    pub fn checksum(self, checksum: bool) -> Self {
        Self { checksum, ..self }
    }

    /// The ports to try, where 0 is any.
    pub(crate) fn port_range(&self) -> RangeInclusive<u16> {
        self.ports.clone().unwrap_or(0..=0)
    }

    pub(super) fn check_network(&self) -> Result<(), BadSetting> {
        for (key, host) in [("bind", &self.bind), ("advertise", &self.advertise)] {
            if let Some(host) = host.as_ref().filter(|host| !is_host(host)) {
                let problem = format!("must be an IP address or a name with no port, not {host:?}");
                return BadSetting::at(key, problem);
            }
        }
        if self.advertise.as_deref().and_then(ip_of).is_some_and(|ip| ip.is_unspecified()) {
            return BadSetting::at("advertise", "must be an address that can be dialled");
        }
        if self.ports.as_ref().is_some_and(|ports| ports.is_empty() || ports.contains(&0)) {
            return BadSetting::at("ports", "must run upwards, from 1 at the least");
        }
        if self.token.as_ref().is_some_and(|token| token.0.is_empty()) {
            return BadSetting::at("token", "must not be empty");
        }
        let TlsFiles { ca, cert, key } = &self.tls;
        let files = [("tls_ca", ca), ("tls_cert", cert), ("tls_key", key)];
        match files.iter().find(|(_, path)| path.is_none()) {
            Some((key, _)) if files.iter().any(|(_, path)| path.is_some()) => {
                BadSetting::at(key, "must be set, since TLS needs a CA, a certificate and a key")
            }
            _ => Ok(()),
        }
    }
}
