//! The `federated_*` settings, which have XGBoost's names.

use std::ffi::OsString;
use std::path::PathBuf;

use super::given::{Given, Setter};
use super::{BadSetting, Config, check_membership, is_host_and_port};

const ADDRESS: &str = "federated_server_address";
const WORLD_SIZE: &str = "federated_world_size";
const RANK: &str = "federated_rank";
const TLS: [&str; 3] =
    ["federated_server_cert_path", "federated_client_key_path", "federated_client_cert_path"];

/// Each is a JSON key and, in capitals with no prefix, a variable.
pub(super) const KEYS: &[(&str, Setter)] = &[
    (ADDRESS, |config, given| given.text().map(|x| config.federated.server_address = Some(x))),
    (WORLD_SIZE, |config, given| given.count().map(|x| config.federated.world_size = Some(x))),
    (RANK, |config, given| given.count().map(|x| config.federated.rank = Some(x))),
    (TLS[0], |config, given| path(given).map(|x| config.federated.tls[0] = x)),
    (TLS[1], |config, given| path(given).map(|x| config.federated.tls[1] = x)),
    (TLS[2], |config, given| path(given).map(|x| config.federated.tls[2] = x)),
];

fn path(given: &Given<'_>) -> Result<Option<PathBuf>, String> {
    given.text().map(|text| Some(text.into()))
}

/// The settings as given, perhaps incomplete.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Settings {
    server_address: Option<String>,
    world_size: Option<usize>,
    rank: Option<usize>,
    /// In the order of [`TLS`].
    tls: [Option<PathBuf>; 3],
}

/// The settings once they are known to be complete.
#[cfg(feature = "federated")]
pub(crate) struct Federation<'a> {
    pub server_address: &'a str,
    pub world_size: usize,
    pub rank: usize,
    /// What to trust the server by, our key, and our certificate.
    pub tls: Option<[&'a std::path::Path; 3]>,
}

/// Settings for a federated group, whose parties reach each other only
/// through a server. Their variables have no `ALLHANDS_` prefix: `FEDERATED_RANK` and so on.
impl Config {
    /// The `host:port` of an allhands hub or of XGBoost's federated server. The world size and the
    /// rank must be given with it.
    pub fn federated_server_address(mut self, address: impl Into<String>) -> Self {
        self.federated.server_address = Some(address.into());
        self
    }

    /// The number of parties.
    pub fn federated_world_size(mut self, world_size: usize) -> Self {
        self.federated.world_size = Some(world_size);
        self
    }

    /// This party's rank. The parties agree on their ranks beforehand.
    pub fn federated_rank(mut self, rank: usize) -> Self {
        self.federated.rank = Some(rank);
        self
    }

    /// A PEM file with the CA that signed the server's certificate, or with that certificate. The
    /// three paths are given together, for mutual TLS, or not at all.
    pub fn federated_server_cert_path(mut self, path: impl Into<PathBuf>) -> Self {
        self.federated.tls[0] = Some(path.into());
        self
    }

    /// A PEM file with this party's private key.
    pub fn federated_client_key_path(mut self, path: impl Into<PathBuf>) -> Self {
        self.federated.tls[1] = Some(path.into());
        self
    }

    /// A PEM file with this party's certificate.
    pub fn federated_client_cert_path(mut self, path: impl Into<PathBuf>) -> Self {
        self.federated.tls[2] = Some(path.into());
        self
    }

    /// Whether these settings are for a federated group, whose parties keep their data apart.
    pub fn is_federated(&self) -> bool {
        self.federated != Settings::default()
    }

    /// The federated group that valid settings describe, if they describe one.
    #[cfg(feature = "federated")]
    pub(crate) fn federation(&self) -> Option<Federation<'_>> {
        let Settings { server_address, world_size, rank, tls } = &self.federated;
        let tls = match tls {
            [Some(trusted), Some(key), Some(certificate)] => Some([trusted, key, certificate]),
            _ => None,
        };
        Some(Federation {
            server_address: server_address.as_deref()?,
            world_size: (*world_size)?,
            rank: (*rank)?,
            tls: tls.map(|paths| paths.map(PathBuf::as_path)),
        })
    }

    pub(super) fn check_federated(&self) -> Result<(), BadSetting> {
        if !self.is_federated() {
            return Ok(());
        }
        let Settings { server_address, world_size, rank, tls } = &self.federated;
        check_membership((WORLD_SIZE, *world_size), (RANK, *rank))?;
        let required = [
            (ADDRESS, server_address.is_some()),
            (WORLD_SIZE, world_size.is_some()),
            (RANK, rank.is_some()),
        ];
        if let Some((key, _)) = required.into_iter().find(|&(_, is_set)| !is_set) {
            return BadSetting::at(key, "must be set to join a federated group");
        }
        if let Some(missing) = tls.iter().position(Option::is_none)
            && tls.iter().any(Option::is_some)
        {
            return BadSetting::at(TLS[missing], "must be set too: TLS takes all three files");
        }
        match server_address {
            _ if self.coordinator.is_some() || self.in_memory_world_size.is_some() => {
                BadSetting::at(
                    ADDRESS,
                    "cannot be combined with a coordinator or an in-memory group",
                )
            }
            Some(address) if !is_host_and_port(address) => BadSetting::at(
                ADDRESS,
                format!("must look like host:9091 or [::1]:9091, not {address:?}"),
            ),
            _ => Ok(()),
        }
    }

    /// Refuses a federated party's misspelt variables, since a TLS path that is quietly ignored
    /// means plaintext.
    pub(super) fn check_federated_spelling(
        &self,
        variables: impl Iterator<Item = OsString>,
    ) -> Result<(), BadSetting> {
        let known: Vec<String> = KEYS.iter().map(|(key, _)| key.to_uppercase()).collect();
        let is_misspelt = |name: &String| {
            let bare = name.strip_prefix("ALLHANDS_").unwrap_or(name);
            bare.to_uppercase().starts_with("FEDERATED_") && !known.contains(name)
        };
        match variables.map(|name| name.to_string_lossy().into_owned()).find(is_misspelt) {
            Some(name) if self.is_federated() => {
                BadSetting::at(&name, format!("is not a setting; these are: {}", known.join(", ")))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    const PARTY: &str = r#""federated_server_address": "hub:9091", "federated_world_size": 3"#;

    #[test]
    fn an_incomplete_or_misspelt_setting_is_named() {
        for (rest, named) in [
            (r#""join_timeout": 1"#, "federated_rank"),
            (r#""federated_rank": 3"#, "federated_rank"),
            (r#""federated_rank": -1"#, "federated_rank"),
            (r#""federated_rank": "0""#, "federated_rank"),
            (r#""federated_rank": 0, "federated_world_size": 0"#, "federated_world_size"),
            (r#""federated_rank": 0, "federated_server_address": "hub""#, ADDRESS),
            (r#""federated_rank": 0, "coordinator": "host:1""#, ADDRESS),
            (r#""federated_rank": 0, "federated_server_cert_path": "ca.pem""#, TLS[1]),
            (r#""federated_rank": 0, "federated_client_key_path": "key.pem""#, TLS[0]),
            (r#""federated_rank": 0, "federated_server_cert": "ca.pem""#, "federated_server_cert "),
        ] {
            let error = Config::from_json(&format!("{{{PARTY}, {rest}}}")).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Config);
            assert!(error.to_string().starts_with(named), "{rest}: {error}");
        }
    }

    #[test]
    fn a_misspelt_variable_matters_only_to_a_federated_party() {
        let party = Config::from_json(&format!(r#"{{{PARTY}, "federated_rank": 0}}"#)).unwrap();
        let check = |config: &Config, name: &str| {
            config.check_federated_spelling([name.into()].into_iter()).map_err(|fault| fault.key)
        };
        for name in ["FEDERATED_SERVER_CERT", "ALLHANDS_FEDERATED_SERVER_CERT_PATH", TLS[0]] {
            assert_eq!(check(&party, name), Err(name.to_owned()));
            assert_eq!(check(&Config::default(), name), Ok(()));
        }
        assert_eq!(check(&party, "FEDERATED_SERVER_CERT_PATH"), Ok(()));
    }
}
