//! Checks the `federated_*` settings, which have XGBoost's names.

use std::ffi::OsString;
use std::path::PathBuf;

use super::settings::KEYS;
use super::{BadSetting, Config, check_address, check_all_or_none, check_membership};

const ADDRESS: &str = "federated_server_address";

impl Config {
    /// Whether these settings are for a federated group, whose parties keep their data apart.
    pub fn is_federated(&self) -> bool {
        self.federated_place().iter().any(|&(_, is_set)| is_set)
            || self.federated_tls().iter().any(|(_, path)| path.is_some())
    }

    fn federated_place(&self) -> [(&str, bool); 3] {
        [
            (ADDRESS, self.federated_server_address.is_some()),
            ("federated_world_size", self.federated_world_size.is_some()),
            ("federated_rank", self.federated_rank.is_some()),
        ]
    }

    /// The certificate by which we trust the server, our key, and our certificate. Each path comes
    /// with the name of its setting.
    pub(crate) fn federated_tls(&self) -> [(&'static str, &Option<PathBuf>); 3] {
        [
            ("federated_server_cert_path", &self.federated_server_cert_path),
            ("federated_client_key_path", &self.federated_client_key_path),
            ("federated_client_cert_path", &self.federated_client_cert_path),
        ]
    }

    pub(super) fn check_federated(&self) -> Result<(), BadSetting> {
        if !self.is_federated() {
            return Ok(());
        }
        let (size, rank) = (self.federated_world_size, self.federated_rank);
        check_membership(("federated_world_size", size), ("federated_rank", rank))?;
        if let Some((key, _)) = self.federated_place().into_iter().find(|&(_, is_set)| !is_set) {
            return BadSetting::at(key, "must be set to join a federated group");
        }
        check_all_or_none(self.federated_tls(), "must be set too: TLS takes all three files")?;
        if self.federated_party_ca_path.is_some() && self.federated_client_key_path.is_none() {
            return BadSetting::at("federated_party_ca_path", "needs the three TLS settings");
        }
        if self.federated_min_rows == 0 {
            return BadSetting::at("federated_min_rows", "must be at least 1");
        }
        if self.coordinator.is_some() || self.in_memory_world_size.is_some() {
            let problem = "cannot be combined with a coordinator or an in-memory group";
            return BadSetting::at(ADDRESS, problem);
        }
        self.federated_server_address.iter().try_for_each(|it| check_address(ADDRESS, it, 9091))
    }

    /// Refuses a federated party's misspelt variables, since a TLS path that is quietly ignored
    /// means plaintext.
    pub(super) fn check_federated_spelling(
        &self,
        variables: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<(), BadSetting> {
        let keys = KEYS.iter().filter(|(key, _)| key.starts_with("federated_"));
        let known: Vec<String> = keys.map(|(key, _)| key.to_uppercase()).collect();
        let is_misspelt = |name: &String| {
            let bare = name.strip_prefix("ALLHANDS_").unwrap_or(name);
            bare.to_uppercase().starts_with("FEDERATED_") && !known.contains(name)
        };
        let text = |text: OsString| text.to_string_lossy().into_owned();
        let variables = variables.map(|(name, value)| (text(name), text(value)));
        let ours = variables.filter(|(name, value)| !is_kubernetes_link(name, value));
        match ours.map(|(name, _)| name).find(is_misspelt) {
            Some(name) if self.is_federated() => {
                BadSetting::at(&name, format!("is not a setting; these are: {}", known.join(", ")))
            }
            _ => Ok(()),
        }
    }
}

/// Whether a variable looks like those that Kubernetes makes for each service in a namespace.
fn is_kubernetes_link(name: &str, value: &str) -> bool {
    let is_protocol = |word: &str| ["TCP", "UDP", "SCTP"].contains(&&*word.to_uppercase());
    let words: Vec<&str> = name.split('_').collect();
    (1..words.len()).any(|start| match words[start..] {
        ["SERVICE", "HOST"] | ["SERVICE", "PORT", ..] => true,
        ["PORT"] => value.split_once("://").is_some_and(|(scheme, _)| is_protocol(scheme)),
        ["PORT", port, protocol, ..] => port.parse::<u16>().is_ok() && is_protocol(protocol),
        _ => false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    const TLS: [&str; 2] = ["federated_server_cert_path", "federated_client_key_path"];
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
            (r#""federated_rank": 0, "federated_party_ca_path": "ca.pem""#, "federated_party_ca"),
            (r#""federated_rank": 0, "federated_min_rows": 0"#, "federated_min_rows"),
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
            config
                .check_federated_spelling([(name.into(), "9091".into())].into_iter())
                .map_err(|fault| fault.key)
        };
        for name in [
            "FEDERATED_SERVER_CERT",
            "FEDERATED_SERVER_PORT",
            "ALLHANDS_FEDERATED_SERVER_CERT_PATH",
            TLS[0],
        ] {
            assert_eq!(check(&party, name), Err(name.to_owned()));
            assert_eq!(check(&Config::default(), name), Ok(()));
        }
        assert_eq!(check(&party, "FEDERATED_SERVER_CERT_PATH"), Ok(()));
    }

    #[test]
    fn the_variables_of_kubernetes_services_stop_no_job() {
        let links = [
            ("SERVICE_HOST", "10.0.0.7"),
            ("SERVICE_PORT", "9091"),
            ("SERVICE_PORT_GRPC_TLS", "9091"),
            ("PORT", "tcp://10.0.0.7:9091"),
            ("PORT_9091_TCP", "tcp://10.0.0.7:9091"),
            ("PORT_9091_TCP_PROTO", "tcp"),
            ("PORT_9091_TCP_PORT", "9091"),
            ("PORT_9091_UDP_ADDR", "10.0.0.7"),
        ];
        let services = [
            "FEDERATED",
            "FEDERATED_HUB",
            "ALLHANDS",
            "ALLHANDS_COORDINATOR",
            "ALLHANDS_FEDERATED",
        ];
        let party = ["SERVER_ADDRESS=hub:1", "WORLD_SIZE=1", "RANK=0", "SERVER_CERT=ca.pem"];
        let read = |settings: &[&str]| {
            let theirs = services.iter().flat_map(|it| links.map(|link| (*it, link)));
            let ours = settings.iter().map(|it| ("FEDERATED", it.split_once('=').unwrap()));
            let named = |(prefix, (name, value))| (format!("{prefix}_{name}"), value);
            Config::from_variables(theirs.chain(ours).map(named))
        };
        assert!(read(&[]).unwrap().coordinator.is_none());
        assert!(read(&party[..3]).unwrap().is_federated());
        assert!(read(&party).unwrap_err().to_string().starts_with("FEDERATED_SERVER_CERT "));
    }
}
