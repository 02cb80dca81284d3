//! Checks the settings for where a rank listens, and how it keeps strangers out.

use std::ops::RangeInclusive;
use std::path::Path;

use super::address::{ip_of, is_host};
use super::{BadSetting, Config, check_all_or_none};

impl Config {
    /// The CA, our certificate and its key, if we use TLS.
    pub(crate) fn tls_files(&self) -> Option<[&Path; 3]> {
        Some([self.tls_ca.as_deref()?, self.tls_cert.as_deref()?, self.tls_key.as_deref()?])
    }

    /// The ports to try. Port 0 stands for any free port.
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
        let files =
            [("tls_ca", &self.tls_ca), ("tls_cert", &self.tls_cert), ("tls_key", &self.tls_key)];
        check_all_or_none(files, "must be set, since TLS needs a CA, a certificate and a key")
    }
}
