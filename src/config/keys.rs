//! Reads settings from JSON and from the environment, through one table of keys.

use std::ffi::OsString;

use serde_json::{Map, Value};

use super::given::{Given, Setter, Variables};
use super::{BadSetting, Config, Token, federated};
use crate::error::{Error, ErrorKind, Result, printable};

/// The version of the JSON form, which a file may state under the key `format`.
const JSON_FORMAT: usize = 1;

/// Keys that are variables too.
const KEYS: &[(&str, Setter)] = &[
    ("coordinator", |config, given| given.text().map(|x| config.coordinator = Some(x))),
    ("world_size", |config, given| given.count().map(|x| config.world_size = Some(x))),
    ("rank", |config, given| given.count().map(|x| config.rank = Some(x))),
    ("transport", |config, given| given.choice().map(|x| config.transport = x)),
    ("algorithm", |config, given| given.choice().map(|x| config.algorithm = x)),
    ("reproducible", |config, given| given.flag().map(|x| config.reproducible = x)),
    ("host", |config, given| given.text().map(|x| config.host = Some(x))),
    ("bind", |config, given| given.text().map(|x| config.bind = Some(x))),
    ("advertise", |config, given| given.text().map(|x| config.advertise = Some(x))),
    ("ports", |config, given| given.ports().map(|x| config.ports = Some(x))),
    ("checksum", |config, given| given.flag().map(|x| config.checksum = x)),
    ("tls_ca", |config, given| given.text().map(|x| config.tls.ca = Some(x.into()))),
    ("tls_cert", |config, given| given.text().map(|x| config.tls.cert = Some(x.into()))),
    ("tls_key", |config, given| given.text().map(|x| config.tls.key = Some(x.into()))),
    ("token", |config, given| given.text().map(|x| config.token = Some(Token(x)))),
    ("insecure", |config, given| given.flag().map(|x| config.insecure = x)),
    ("join_timeout", |config, given| given.duration().map(|x| config.join_timeout = x)),
    ("liveness_timeout", |config, given| given.duration().map(|x| config.liveness_timeout = x)),
    ("call_timeout", |config, given| given.duration().map(|x| config.call_timeout = x)),
    ("recovery_timeout", |config, given| given.duration().map(|x| config.recovery_timeout = x)),
    ("min_ranks", |config, given| given.count().map(|x| config.min_ranks = Some(x))),
];

/// Keys that make no sense for a whole process.
const JSON_ONLY_KEYS: &[(&str, Setter)] = &[
    ("in_memory_world_size", |config, given| {
        given.count().map(|x| config.in_memory_world_size = Some(x))
    }),
    ("in_memory_rank", |config, given| given.count().map(|x| config.in_memory_rank = Some(x))),
    ("in_memory_group", |config, given| given.text().map(|x| config.in_memory_group = Some(x))),
    ("format", |_, given| match given.count()? {
        JSON_FORMAT => Ok(()),
        other => Err(format!("is {other}, but this release reads only format {JSON_FORMAT}")),
    }),
];

impl Config {
    /// Reads the `ALLHANDS_*` and `FEDERATED_*` variables. With none set, the rank is alone. An
    /// empty variable counts as not set.
    ///
    /// Under `mpirun`, `mpiexec`, `srun`, `torchrun` or a Kubernetes indexed Job, the rank and the world
    /// size default to the launcher's, and rank 0 serves as the coordinator if nobody else does.
    /// Under `torchrun` the coordinator's host defaults to `MASTER_ADDR`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`], naming the variable, for a value that is malformed, out of range, or
    /// missing under a launcher.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(std::env::vars_os())
    }

    /// As [`from_env`](Self::from_env), from these names and values in place of the environment's.
    pub fn from_variables(
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Result<Self> {
        let variables = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
        Self::from_layers(variables.collect(), "{}")
    }

    /// Reads variables, except those whose settings the JSON object `overrides` has.
    pub(crate) fn from_layers(variables: Variables, overrides: &str) -> Result<Self> {
        let overrides = json_object(overrides)?;
        let prefix = |key: &str| if key.starts_with("federated_") { "" } else { "ALLHANDS_" };
        let variable = |key: &str| format!("{}{}", prefix(key), key.to_uppercase());
        let spell =
            |key: &str| if overrides.contains_key(key) { key.to_owned() } else { variable(key) };
        let given = KEYS.iter().chain(federated::KEYS).filter_map(|&(key, _)| {
            let value = variables.get(&OsString::from(variable(key)))?;
            let counts = !value.is_empty() && !overrides.contains_key(key);
            counts.then(|| (key, Given::Variable(value.clone())))
        });
        let given = given.chain(Given::in_object(&overrides));
        let mut config = Self::read(given).map_err(|fault| fault.into_error(spell))?;
        config
            .adopt_launcher(&variables)
            .map_err(|why| Error::new(ErrorKind::Config, printable(&why)))?;
        config.check().map_err(|fault| fault.into_error(spell))?;
        let spelling = config.check_federated_spelling(variables.into_keys());
        spelling.map(|()| config).map_err(|fault| fault.into_error(str::to_owned))
    }

    /// Reads a JSON object whose keys are the names of this type's setting methods.
    ///
    /// A timeout is a number of seconds or a string such as `"500ms"` or `"5m"`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`], naming the key, for an unknown key, a value of the wrong type or one
    /// out of range.
    pub fn from_json(json: &str) -> Result<Self> {
        Self::read(Given::in_object(&json_object(json)?))
            .and_then(|config| config.check().map(|()| config))
            .map_err(|fault| fault.into_error(str::to_owned))
    }

    fn read<'a>(given: impl Iterator<Item = (&'a str, Given<'a>)>) -> Result<Self, BadSetting> {
        let known = || KEYS.iter().chain(JSON_ONLY_KEYS).chain(federated::KEYS);
        let mut config = Self::default();
        for (key, value) in given {
            let Some((_, set)) = known().find(|(name, _)| *name == key) else {
                let names: Vec<&str> = known().map(|(name, _)| *name).collect();
                return BadSetting::at(
                    key,
                    format!("is not a setting; these are: {}", names.join(", ")),
                );
            };
            set(&mut config, &value).or_else(|problem| BadSetting::at(key, problem))?;
        }
        Ok(config)
    }
}

fn json_object(json: &str) -> Result<Map<String, Value>> {
    let json = json.trim_start_matches('\u{feff}');
    let malformed = |why| Error::new(ErrorKind::Config, format!("the settings are not {why}"));
    match serde_json::from_str(json).map_err(|e| malformed(format!("JSON: {e}")))? {
        Value::Object(object) => Ok(object),
        _ => Err(malformed("a JSON object".to_owned())),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::Transport;

    fn from_variables(variables: &[(&str, &str)]) -> Result<Config> {
        Config::from_variables(variables.iter().copied())
    }

    #[test]
    fn variables_are_read() {
        let config = from_variables(&[
            ("ALLHANDS_COORDINATOR", "[::1]:7000"),
            ("ALLHANDS_WORLD_SIZE", "4"),
            ("ALLHANDS_RANK", ""),
            ("ALLHANDS_TRANSPORT", "TCP"),
            ("ALLHANDS_REPRODUCIBLE", "1"),
            ("ALLHANDS_TOKEN", "open sesame"),
            ("ALLHANDS_JOIN_TIMEOUT", "1m 30s"),
            ("ALLHANDS_LIVENESS_TIMEOUT", "0.5"),
            ("ALLHANDS_PORTS", "7100 - 7199"),
            ("ALLHANDS_BIND", "[::]"),
        ])
        .unwrap();
        assert_eq!((config.world_size, config.rank), (Some(4), None));
        assert_eq!((config.transport, config.reproducible), (Transport::Tcp, true));
        assert_eq!(config.ports, Some(7100..=7199));
        assert_eq!(config.join_timeout, Duration::from_secs(90));
        assert_eq!(config.liveness_timeout, Duration::from_millis(500));
        assert!(!format!("{config:?}").contains("sesame"));
    }

    #[test]
    fn a_bad_variable_is_named() {
        for (name, value, named) in [
            ("ALLHANDS_WORLD_SIZE", "0", "ALLHANDS_WORLD_SIZE"),
            ("ALLHANDS_WORLD_SIZE", "4", "ALLHANDS_COORDINATOR"),
            ("ALLHANDS_RANK", "-1", "ALLHANDS_RANK"),
            ("ALLHANDS_COORDINATOR", "::1:7000", "ALLHANDS_COORDINATOR"),
            ("ALLHANDS_TRANSPORT", "udp", "ALLHANDS_TRANSPORT"),
            ("ALLHANDS_PORTS", "7199-7100", "ALLHANDS_PORTS"),
            ("ALLHANDS_PORTS", "70000", "ALLHANDS_PORTS"),
            ("ALLHANDS_BIND", "node:7000", "ALLHANDS_BIND"),
            ("ALLHANDS_ADVERTISE", "0.0.0.0", "ALLHANDS_ADVERTISE"),
            ("ALLHANDS_TLS_CA", "ca.pem", "ALLHANDS_TLS_CERT"),
            ("ALLHANDS_MIN_RANKS", "0", "ALLHANDS_MIN_RANKS"),
            ("ALLHANDS_CALL_TIMEOUT", "nan", "ALLHANDS_CALL_TIMEOUT"),
        ] {
            let error = from_variables(&[(name, value)]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Config);
            assert!(error.to_string().starts_with(named), "{error}");
        }
    }

    #[test]
    fn a_bad_json_key_is_named() {
        for (json, named) in [
            (r#"{"in_memory_world_size": 0}"#, "in_memory_world_size"),
            (r#"{"in_memory_world_size": 1, "in_memory_rank": -1}"#, "in_memory_rank"),
            (r#"{"in_memory_world_size": 1, "in_memory_rank": 1}"#, "in_memory_rank"),
            (r#"{"in_memory_world_size": "1", "in_memory_rank": 0}"#, "in_memory_world_size"),
            (r#"{"in_memory_world_size": 1, "in_memory_rank": "0"}"#, "in_memory_rank"),
            (r#"{"in_memory_rank": 0}"#, "in_memory_world_size"),
            (r#"{"world_size": 65537}"#, "world_size"),
            (r#"{"world_size": 1, "rank": 1}"#, "rank"),
            (r#"{"wolrd_size": 1}"#, "wolrd_size"),
            (r#"{"join_timeout": 0}"#, "join_timeout"),
            (r#"{"algorithm": "ring", "reproducible": true}"#, "algorithm"),
            (r#"{"format": 2}"#, "format"),
            ("[]", "the settings"),
            ("{", "the settings"),
        ] {
            let error = Config::from_json(json).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Config);
            assert!(error.to_string().starts_with(named), "{json}: {error}");
        }
    }
}
