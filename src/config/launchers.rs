//! Reads the rank and the world size from the variables of a launcher, such as `mpirun` or `torchrun`.

use std::ffi::{OsStr, OsString};

use super::given::{Given, Variables};
use super::{Config, ip_of, with_port};

/// Each entry has a launcher's name, a variable that only this launcher sets and only for its
/// ranks, and the launcher's variables for the rank and the world size. The innermost launcher
/// comes first, since a launcher may run inside a later launcher and inherit its variables.
const LAUNCHERS: [(&str, &str, &str, Option<&str>); 5] = [
    ("torchrun", "TORCHELASTIC_RUN_ID", "RANK", Some("WORLD_SIZE")),
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", Some("OMPI_COMM_WORLD_SIZE")),
    ("mpiexec", "PMI_RANK", "PMI_RANK", Some("PMI_SIZE")),
    // A batch script has `SLURM_PROCID` too, but belongs to no step.
    ("srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", Some("SLURM_STEP_NUM_TASKS")),
    ("a Kubernetes Job", "JOB_COMPLETION_INDEX", "JOB_COMPLETION_INDEX", None),
];

/// The prefix of the `TORCHELASTIC_RUN_ID` that `allhands run` sets. It tells our launcher from
/// torchrun.
pub(crate) const OWN_RUN_ID_PREFIX: &str = "allhands-run-";

/// The `ALLHANDS_*` variables in the environment, except the variables that would make this process
/// a rank of some group.
pub fn ambient_variables() -> impl Iterator<Item = (OsString, OsString)> {
    let placing = [
        "ALLHANDS_COORDINATOR",
        "ALLHANDS_WORLD_SIZE",
        "ALLHANDS_RANK",
        "ALLHANDS_HOST_COORDINATOR",
    ];
    let is_ambient = move |name: &str| name.starts_with("ALLHANDS_") && !placing.contains(&name);
    std::env::vars_os().filter(move |(name, _)| name.to_str().is_some_and(is_ambient))
}

fn text<'a>(variables: &'a Variables, name: &str) -> Option<&'a str> {
    variables.get(OsStr::new(name))?.to_str().filter(|value| !value.is_empty())
}

fn number(variables: &Variables, name: &str) -> Result<Option<usize>, String> {
    let value = variables.get(OsStr::new(name)).filter(|value| !value.is_empty());
    let count = value.map(|value| Given::Variable(value.clone()).count());
    count.transpose().map_err(|problem| format!("{name} {problem}"))
}

impl Config {
    /// Takes from the launcher's variables the settings that the `ALLHANDS_*` variables have left
    /// open.
    pub(super) fn adopt_launcher(&mut self, variables: &Variables) -> Result<(), String> {
        let is_set =
            |name| text(variables, name).is_some_and(|mark| !mark.starts_with(OWN_RUN_ID_PREFIX));
        let launcher =
            LAUNCHERS.into_iter().find(|(_, mark, ..)| is_set(mark) && !self.is_federated());
        let Some((name, _, rank, size)) = launcher else { return Ok(()) };
        let launched = size.map(|size| number(variables, size)).transpose()?.flatten();
        let Some(size) = self.world_size.or(launched) else {
            return Err(format!(
                "ALLHANDS_WORLD_SIZE must be set under {name}, which does not say how many ranks there are"
            ));
        };
        // The launcher's ranks mean nothing in a group of another size, and a lone rank needs no
        // coordinator.
        if launched.is_some_and(|launched| launched != size)
            || size == 1 && self.coordinator.is_none()
        {
            return Ok(());
        }
        self.world_size = Some(size);
        if self.rank.is_none() {
            self.rank = number(variables, rank)?;
        }
        let is_torchrun = name == "torchrun";
        if is_torchrun {
            self.default_to_master(variables)?;
        }
        let Some((host, port)) =
            self.coordinator.as_ref().and_then(|address| address.rsplit_once(':'))
        else {
            return Err(format!(
                "ALLHANDS_COORDINATOR must be set, as {name} has started {size} ranks: give rank \
                 0's host and a free port, such as node0:7000, or ALLHANDS_WORLD_SIZE=1 to run alone"
            ));
        };
        if is_torchrun && number(variables, "MASTER_PORT")? == port.parse().ok() {
            return Err(format!(
                "ALLHANDS_COORDINATOR must have a port other than {port}, which is torchrun's own"
            ));
        }
        if self.would_expose(host) {
            return Err(format!(
                "ALLHANDS_TOKEN must be set to a shared secret, as other hosts can reach {host:?}"
            ));
        }
        // An elastic job's rank 0 may be on any node, so each node's first rank is ready to serve.
        self.host_coordinator |=
            self.rank == Some(0) || is_torchrun && number(variables, "LOCAL_RANK")? == Some(0);
        Ok(())
    }

    /// Completes the coordinator's address from the address of torchrun's store, which is on rank
    /// 0's node.
    fn default_to_master(&mut self, variables: &Variables) -> Result<(), String> {
        let port = match self.coordinator.as_deref() {
            Some(address) => address.strip_prefix(':').and_then(|port| port.parse().ok()),
            None => number(variables, "MASTER_PORT")?
                .and_then(|port| u16::try_from(port).ok()?.checked_add(1)),
        };
        if let (Some(host), Some(port)) = (text(variables, "MASTER_ADDR"), port) {
            self.coordinator = Some(with_port(host, port));
        }
        Ok(())
    }

    /// Whether a coordinator on `host` would let anyone join.
    pub(super) fn would_expose(&self, host: &str) -> bool {
        !(self.token.is_some() || self.tls_ca.is_some() || self.insecure || is_loopback(host))
    }

    /// Where this rank should try to serve as the coordinator, in order.
    pub(crate) fn places_to_host(&self) -> Vec<String> {
        let address = self.coordinator.as_ref().filter(|_| self.host_coordinator);
        match address.and_then(|address| address.rsplit_once(':')) {
            Some((host, port)) if ip_of(host).is_some() || is_loopback(host) => {
                vec![format!("{host}:{port}")]
            }
            // On this host, the name may resolve to loopback or to a proxy, or may not resolve yet.
            // So we listen on every interface.
            Some((_, port)) => vec![format!("[::]:{port}"), format!("0.0.0.0:{port}")],
            None => Vec::new(),
        }
    }
}

fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || ip_of(host).is_some_and(|ip| ip.is_loopback())
}

#[cfg(test)]
mod tests {
    use crate::{Config, Result};

    const LOCAL: &str = "ALLHANDS_COORDINATOR=localhost:7000";
    const SRUN: &str = "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=2";
    const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=none RANK=3 WORLD_SIZE=4 MASTER_PORT=29500";

    fn read(parts: &[&str]) -> Result<Config> {
        Config::from_variables(
            parts.iter().flat_map(|part| part.split(' ')).flat_map(|it| it.split_once('=')),
        )
    }

    #[test]
    fn the_innermost_launcher_places_a_rank_unless_our_own_variables_do() {
        for (variables, place) in [
            (
                &[LOCAL, "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3", SRUN][..],
                (Some(1), Some(3)),
            ),
            (&[LOCAL, "PMI_RANK=2 PMI_SIZE=5", SRUN], (Some(2), Some(5))),
            (&[LOCAL, SRUN, TORCHRUN], (Some(3), Some(4))),
            (&[LOCAL, SRUN], (Some(0), Some(2))),
            (&[LOCAL, "JOB_COMPLETION_INDEX=6 ALLHANDS_WORLD_SIZE=7"], (Some(6), Some(7))),
            (&[LOCAL, SRUN, "ALLHANDS_RANK=1"], (Some(1), Some(2))),
            (&[LOCAL, SRUN, "ALLHANDS_WORLD_SIZE=9"], (None, Some(9))),
            (&[TORCHRUN, "ALLHANDS_WORLD_SIZE=1"], (None, Some(1))),
            (&["SLURM_PROCID=0 SLURM_NTASKS=8"], (None, None)),
            (&["SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"], (None, None)),
            (&["RANK=3 WORLD_SIZE=4"], (None, None)),
            (&["TORCHELASTIC_RUN_ID=allhands-run-7 RANK=3 WORLD_SIZE=4"], (None, None)),
        ] {
            let config = read(variables).unwrap();
            assert_eq!((config.rank, config.world_size), place, "{variables:?}");
            assert_eq!(config.host_coordinator, place.0 == Some(0), "{variables:?}");
        }
    }

    #[test]
    fn under_torchrun_the_coordinator_is_found_wherever_rank_0_is() {
        for (variables, address) in [
            ("MASTER_ADDR=node1", "node1:29501"),
            ("MASTER_ADDR=fd00::1 ALLHANDS_COORDINATOR=:7000", "[fd00::1]:7000"),
            ("MASTER_ADDR=node1 ALLHANDS_COORDINATOR=node0:7000", "node0:7000"),
        ] {
            for local_rank in 0..2 {
                let local = format!("ALLHANDS_TOKEN=x LOCAL_RANK={local_rank}");
                let config = read(&[TORCHRUN, variables, &local]).unwrap();
                assert_eq!(config.coordinator.unwrap(), address);
                assert_eq!(config.host_coordinator, local_rank == 0);
            }
        }
    }

    #[test]
    fn what_is_missing_is_named() {
        for (variables, start) in [
            (&[SRUN][..], "ALLHANDS_COORDINATOR must be set, as srun has started 2 ranks"),
            (&[SRUN, "ALLHANDS_COORDINATOR=node0:7000"], "ALLHANDS_TOKEN must be set"),
            (&[LOCAL, "JOB_COMPLETION_INDEX=0"], "ALLHANDS_WORLD_SIZE must be set"),
            (
                &[TORCHRUN, "ALLHANDS_COORDINATOR=localhost:29500"],
                "ALLHANDS_COORDINATOR must have a port other",
            ),
            (&[LOCAL, "PMI_RANK=x PMI_SIZE=2"], "PMI_RANK must be a whole number"),
        ] {
            let error = read(variables).unwrap_err().to_string();
            assert!(error.starts_with(start), "{error}");
        }
    }

    #[test]
    fn a_named_host_serves_on_every_interface() {
        let places = |address: &str| {
            read(&[SRUN, "ALLHANDS_TOKEN=x", &format!("ALLHANDS_COORDINATOR={address}")])
                .unwrap()
                .places_to_host()
        };
        assert_eq!(places("node0:7"), ["[::]:7", "0.0.0.0:7"]);
        assert_eq!(
            [places("localhost:7"), places("[fd00::1]:7")],
            [["localhost:7"], ["[fd00::1]:7"]]
        );
    }
}
