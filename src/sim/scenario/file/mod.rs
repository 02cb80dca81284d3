//! Reads a scenario from TOML. A mistake is reported with its line.

mod faults;
mod units;

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Deserialize;
use toml::Spanned;

use faults::{FaultEntry, MisdeedEntry};
use units::{Bandwidth, Bytes, Process, Time};

use super::Scenario;
use super::step::{Kind, Step};
use crate::error::printable;
use crate::sim::{Link, Network, Sim, check_node};
use crate::{Config, Error, ErrorKind, Result};

/// The version of the format.
const FORMAT: u64 = 1;
const MAX_STEPS: usize = 1_000_000;
/// The most bytes in one call, summed over all ranks, since the ranks share this process's memory.
const MAX_BYTES: usize = 8 << 30;
const SETTINGS: [&str; 9] = [
    "algorithm",
    "reproducible",
    "checksum",
    "streams",
    "min_ranks",
    "join_timeout",
    "liveness_timeout",
    "call_timeout",
    "recovery_timeout",
];

/// What is wrong, and where in the text.
struct Mistake(Range<usize>, String);

/// Turns an error into a mistake that points to `entry` in the text.
fn at<T, U>(entry: &Spanned<T>, outcome: Result<U, String>) -> Result<U, Mistake> {
    outcome.map_err(|why| Mistake(entry.span(), why))
}

/// Reads each entry of a list, up to the first mistake.
fn read_each<T, U>(
    entries: &[Spanned<T>],
    mut read: impl FnMut(&T) -> Result<U, String>,
) -> Result<Vec<U>, Mistake> {
    entries.iter().map(|entry| at(entry, read(entry.as_ref()))).collect()
}

#[derive(Deserialize)]
struct Version {
    format: Option<Spanned<u64>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "format")]
    _format: Option<u64>,
    ranks: Spanned<usize>,
    #[serde(default)]
    seed: u64,
    #[serde(default)]
    recover: bool,
    #[serde(default)]
    hosted: bool,
    time_limit: Option<Time>,
    #[serde(default)]
    network: NetworkEntry,
    #[serde(default)]
    settings: BTreeMap<Spanned<String>, serde_json::Value>,
    calls: Vec<Spanned<CallEntry>>,
    #[serde(default)]
    faults: Vec<Spanned<FaultEntry>>,
    #[serde(default)]
    misdeeds: Vec<Spanned<MisdeedEntry>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct NetworkEntry {
    #[serde(default)]
    preset: Preset,
    ranks_per_host: Option<std::num::NonZeroUsize>,
    outside: Option<Spanned<LinkEntry>>,
    inside: Option<Spanned<LinkEntry>>,
    #[serde(default)]
    links: Vec<Spanned<LinkEntry>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Preset {
    #[default]
    Datacentre,
    WideArea,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LinkEntry {
    from: Option<Process>,
    to: Option<Process>,
    latency: Option<Time>,
    jitter: Option<Time>,
    bandwidth: Option<Bandwidth>,
    loss: Option<f64>,
    short_io: Option<bool>,
    buffer: Option<Bytes>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CallEntry {
    kind: Kind,
    #[serde(default)]
    bytes: Bytes,
    #[serde(default)]
    root: usize,
    #[serde(default)]
    compute: Time,
    repeat: Option<usize>,
}

impl Scenario {
    /// Reads the format that `docs/simulation.md` describes. `world_size` replaces the file's.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`], naming the line and the key.
    pub fn from_toml(text: &str, world_size: Option<usize>) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        read(text, world_size).map_err(|Mistake(place, why)| {
            let number = text.bytes().take(place.start).filter(|&byte| byte == b'\n').count();
            let line: String =
                text.lines().nth(number).unwrap_or_default().trim().chars().take(100).collect();
            let text = format!("line {}, `{line}`: {why}", number + 1);
            Error::new(ErrorKind::Config, printable(&text))
        })
    }
}

fn read(text: &str, world_size: Option<usize>) -> Result<Scenario, Mistake> {
    let mistake = |error: toml::de::Error| {
        Mistake(error.span().unwrap_or_default(), error.message().to_owned())
    };
    // The version is read first, since a later format may have keys that this format lacks.
    let Version { format } = toml::from_str(text).map_err(mistake)?;
    if let Some(format) = format.filter(|format| *format.as_ref() != FORMAT) {
        return at(&format, Err(format!("this release reads only format {FORMAT}")));
    }
    let file: File = toml::from_str(text).map_err(mistake)?;
    let size = world_size.unwrap_or(*file.ranks.as_ref());
    let sim = Sim::new(file.seed, size).hosted(file.hosted);
    at(&file.ranks, sim.check().map_err(|error| error.to_string().replace("world_size", "ranks")))?;

    let mut sim = sim.network(file.network.read(size)?).config(read_settings(file.settings)?);
    sim.time_limit = file.time_limit.map_or(sim.time_limit, |limit| limit.0);
    let mut steps = Vec::new();
    read_each(&file.calls, |call| call.add_to(&mut steps, size))?;
    sim.faults = read_each(&file.faults, |fault| fault.read(size, file.hosted))?;
    let misdeeds = read_each(&file.misdeeds, |misdeed| misdeed.read(size, &steps))?;
    Ok(Scenario { sim, steps, misdeeds, recovers: file.recover, retries: Default::default() })
}

/// Reads the settings one key at a time, so that a mistake can point to the first key that is
/// refused.
fn read_settings(
    settings: BTreeMap<Spanned<String>, serde_json::Value>,
) -> Result<Config, Mistake> {
    let (mut object, mut config) = (serde_json::json!({}), Config::default());
    for (key, value) in settings {
        if !SETTINGS.contains(&key.as_ref().as_str()) {
            return at(&key, Err(format!("a scenario's settings are {}", SETTINGS.join(", "))));
        }
        object[key.as_ref()] = value;
        config =
            at(&key, Config::from_json(&object.to_string()).map_err(|error| error.to_string()))?;
    }
    Ok(config)
}

impl NetworkEntry {
    fn read(&self, size: usize) -> Result<Network, Mistake> {
        let mut network = match self.preset {
            Preset::Datacentre => Network::datacentre(),
            Preset::WideArea => Network::wide_area(),
        };
        network.ranks_per_host = self.ranks_per_host.map_or(1, usize::from);
        for (entry, link) in
            [(&self.outside, &mut network.outside), (&self.inside, &mut network.inside)]
        {
            let Some(entry) = entry else { continue };
            let changes @ LinkEntry { from: None, to: None, .. } = entry.as_ref() else {
                return at(entry, Err("`from` and `to` belong in [[network.links]]".to_owned()));
            };
            *link = at(entry, changes.apply_to(*link))?;
        }
        for entry in &self.links {
            let ends = entry.as_ref().from.zip(entry.as_ref().to);
            let (Process(from), Process(to)) =
                at(entry, ends.ok_or("a link needs `from` and `to`".to_owned()))?;
            at(entry, check_node(from, size).and(check_node(to, size)))?;
            let link = at(entry, entry.as_ref().apply_to(network.between(from, to).0))?;
            network = network.link(from, to, link);
        }
        Ok(network)
    }
}

impl LinkEntry {
    fn apply_to(&self, base: Link) -> Result<Link, String> {
        let link = Link {
            latency: self.latency.map_or(base.latency, |it| it.0),
            jitter: self.jitter.map_or(base.jitter, |it| it.0),
            bits_per_second: self.bandwidth.map_or(base.bits_per_second, |it| it.0),
            loss: self.loss.unwrap_or(base.loss),
            short_io: self.short_io.unwrap_or(base.short_io),
            buffer: self.buffer.map_or(base.buffer, |it| it.0),
        };
        link.check().map(|()| link)
    }
}

impl CallEntry {
    fn add_to(&self, steps: &mut Vec<Step>, size: usize) -> Result<(), String> {
        let Self { kind, bytes: Bytes(bytes), root, compute: Time(compute), repeat } = *self;
        let repeat = repeat.unwrap_or(1);
        check_node(root, size).map_err(|why| format!("`root`: {why}"))?;
        if repeat > MAX_STEPS - steps.len() {
            return Err(format!("`repeat` takes the scenario past {MAX_STEPS} steps"));
        }
        if bytes > MAX_BYTES / size {
            let limit = MAX_BYTES >> 30;
            return Err(format!("`bytes` times the ranks passes the limit of {limit} GiB"));
        }
        let step = Step { kind, len: bytes.div_ceil(size_of::<u32>()), root, compute };
        steps.extend(std::iter::repeat_n(step, repeat));
        Ok(())
    }
}
