//! Reads settings from JSON and from the environment, through one table of keys.

use std::cell::RefCell;
use std::ffi::OsString;
use std::rc::Rc;

use serde_json::{Map, Value};

use super::given::{Given, Variables};
use super::settings::KEYS;
use super::{BadSetting, Config};
use crate::error::{Error, ErrorKind, Result, printable};

/// The version of the JSON form, which a file may state under the key `format`.
const JSON_FORMAT: usize = 1;

thread_local! {
    /// Stands for the environment's variables while the simulator runs a program's own code on this thread.
    pub(crate) static SIMULATED_CONFIG: RefCell<Option<Rc<Config>>> = const { RefCell::new(None) };
}

impl Config {
    /// Reads the `ALLHANDS_*` and `FEDERATED_*` variables. With none set, the rank is alone. An
    /// empty variable counts as not set.
    ///
    /// Under `mpirun`, `mpiexec`, `srun`, `torchrun` or a Kubernetes indexed Job, the rank and the world
    /// size default to the launcher's, and rank 0 serves as the coordinator if nobody else does.
    /// Under `torchrun` the coordinator's host defaults to `MASTER_ADDR`.
    ///
    /// Inside a simulation it reads no variable, and returns the settings of the simulated process.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`], naming the variable, for a value that is malformed, out of range, or
    /// missing under a launcher.
    pub fn from_env() -> Result<Self> {
        match SIMULATED_CONFIG.try_with(|config| config.borrow().clone()) {
            Ok(Some(config)) => Ok(Self::clone(&config)),
            _ => Self::from_variables(std::env::vars_os()),
        }
    }

    /// As [`from_env`](Self::from_env), from these names and values in place of the environment's.
    pub fn from_variables(
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Result<Self> {
        let variables = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
        Self::from_layers(variables.collect(), "{}")
    }

    /// Reads settings from `variables` and from the JSON object `overrides`. A variable is ignored
    /// if `overrides` has its setting.
    pub(crate) fn from_layers(variables: Variables, overrides: &str) -> Result<Self> {
        let overrides = json_object(overrides)?;
        let prefix = |key: &str| if key.starts_with("federated_") { "" } else { "ALLHANDS_" };
        let variable = |key: &str| format!("{}{}", prefix(key), key.to_uppercase());
        let spell =
            |key: &str| if overrides.contains_key(key) { key.to_owned() } else { variable(key) };
        // An in-memory group makes no sense for a whole process.
        let keys = KEYS.iter().filter(|(key, _)| !key.starts_with("in_memory_"));
        let given = keys.filter_map(|&(key, _)| {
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
        let spelling = config.check_federated_spelling(variables.into_iter());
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

    fn read<'a>(mut given: impl Iterator<Item = (&'a str, Given<'a>)>) -> Result<Self, BadSetting> {
        given.try_fold(Self::default(), |config, (key, value)| {
            config.set(key, &value).or_else(|problem| BadSetting::at(key, problem))
        })
    }

    fn set(self, key: &str, value: &Given<'_>) -> Result<Self, String> {
        match KEYS.iter().find(|(name, _)| *name == key) {
            _ if key == "streams" && value.is_auto() => Ok(self),
            Some((_, set)) => set(self, value),
            None if key == "format" => match value.count()? {
                JSON_FORMAT => Ok(self),
                other => {
                    Err(format!("is {other}, but this release reads only format {JSON_FORMAT}"))
                }
            },
            None => {
                let names: Vec<&str> = KEYS.iter().map(|(name, _)| *name).collect();
                Err(format!("is not a setting; these are: {}", names.join(", ")))
            }
        }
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
            ("ALLHANDS_STREAMS", " Auto"),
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
            ("ALLHANDS_HOST_COORDINATOR", "1", "ALLHANDS_COORDINATOR"),
            ("ALLHANDS_STREAMS", "0", "ALLHANDS_STREAMS"),
            ("ALLHANDS_STREAMS", "65", "ALLHANDS_STREAMS"),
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
