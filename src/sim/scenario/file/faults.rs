//! The `[[faults]]` and `[[misdeeds]]` of a scenario file.

use serde::Deserialize;

use super::units::{Bytes, Process, Time};
use crate::sim::fault::{Cue, Cut};
use crate::sim::scenario::misdeed::{Deed, Misdeed};
use crate::sim::scenario::step::Step;
use crate::sim::{Fault, check_node};

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Crash,
    Freeze,
    Slow,
    Stall,
    Reset,
    Corrupt,
    Partition,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct FaultEntry {
    kind: Kind,
    rank: Option<Process>,
    to: Option<Process>,
    ranks: Option<Vec<Process>>,
    lag: Option<Time>,
    at_call: Option<u64>,
    after_bytes: Option<Bytes>,
    #[serde(default)]
    in_recovery: bool,
    #[serde(default)]
    after: Time,
    lasting: Option<Time>,
    #[serde(default)]
    cut: Cut,
}

impl FaultEntry {
    pub fn read(&self, size: usize, is_hosted: bool) -> Result<Fault, String> {
        let bare = self.harm()?;
        let cue = match (self.at_call, self.after_bytes, self.in_recovery) {
            (None, None, false) => Cue::Start,
            (Some(number), None, false) => Cue::Call(number),
            (None, Some(Bytes(bytes)), false) => Cue::Bytes(bytes as u64),
            (None, None, true) => Cue::Recovery,
            _ => return Err("give only one of `at_call`, `after_bytes` and `in_recovery`".into()),
        };
        let duration = self.lasting.map(|lasting| lasting.0);
        let fault = Fault { cue, delay: self.after.0, duration, cut: self.cut, ..bare };
        fault.check(size, is_hosted).map(|()| fault)
    }

    fn harm(&self) -> Result<Fault, String> {
        let (rank, to) = (self.rank.map(|it| it.0), self.to.map(|it| it.0));
        Ok(match (self.kind, rank, to, &self.ranks, self.lag) {
            (Kind::Crash, Some(rank), None, None, None) => Fault::crash(rank),
            (Kind::Freeze, Some(rank), None, None, None) => Fault::freeze(rank),
            (Kind::Slow, Some(rank), None, None, Some(lag)) => Fault::slow(rank, lag.0),
            (Kind::Stall, Some(rank), Some(to), None, None) => Fault::stall(rank, to),
            (Kind::Reset, Some(rank), Some(to), None, None) => Fault::reset(rank, to),
            (Kind::Corrupt, Some(rank), Some(to), None, None) => Fault::corrupt(rank, to),
            (Kind::Partition, None, None, Some(side), None) => {
                Fault::partition(side.iter().map(|it| it.0))
            }
            (kind, ..) => {
                let needed = match kind {
                    Kind::Crash | Kind::Freeze => "`rank`",
                    Kind::Slow => "`rank` and `lag`",
                    Kind::Stall | Kind::Reset | Kind::Corrupt => "`rank` and `to`",
                    Kind::Partition => "`ranks`",
                };
                return Err(format!(
                    "of `rank`, `to`, `ranks` and `lag`, this kind needs just {needed}"
                ));
            }
        })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct MisdeedEntry {
    kind: Deed,
    rank: usize,
    at_step: usize,
}

impl MisdeedEntry {
    pub fn read(&self, size: usize, steps: &[Step]) -> Result<Misdeed, String> {
        let Self { kind: deed, rank, at_step: step } = *self;
        check_node(rank, size).map_err(|why| format!("`rank`: {why}"))?;
        match steps.get(step) {
            None => {
                Err(format!("`at_step` must be less than {}, the number of steps", steps.len()))
            }
            Some(&found) if deed.suits(found) => Ok(Misdeed { rank, step, deed }),
            Some(_) => {
                Err("`at_step` must be a collective, for a wrong call to differ from".to_owned())
            }
        }
    }
}
