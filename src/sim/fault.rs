//! The faults that a simulation can inject, and the cues that set them off.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use serde::Deserialize;

use super::{COORDINATOR, check_duration, check_node, name_node};

/// Something that goes wrong once. By default, a fault strikes at the start of the run and never
/// ends.
///
/// A fault's *subject* is the first rank that the fault names. The subject's calls or bytes can set
/// the fault off.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Fault {
    pub(super) subject: usize,
    pub(super) harm: Harm,
    pub(super) cue: Cue,
    pub(super) delay: Duration,
    pub(super) duration: Option<Duration>,
    pub(super) cut: Cut,
}

/// The kinds of [`Fault`], for [`Explore::kinds`](super::Explore::kinds) and for checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::VariantArray)]
#[non_exhaustive]
pub enum FaultKind {
    /// A [crash](Fault::crash) from which the process never comes back.
    Crash,
    /// A crash after which the process is started again.
    Restart,
    /// See [`Fault::freeze`].
    Freeze,
    /// See [`Fault::slow`].
    Slow,
    /// See [`Fault::stall`].
    Stall,
    /// See [`Fault::partition`].
    Partition,
    /// See [`Fault::reset`].
    Reset,
    /// See [`Fault::corrupt`].
    Corrupt,
}

/// What a stall or a partition does to a connection that sends across it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Cut {
    #[default]
    Silent,
    Refusing,
    RefusingNew,
    Closing,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Harm {
    Crash,
    Freeze,
    Slow(Duration),
    Stall { to: usize },
    Reset { to: usize },
    Corrupt { to: usize },
    Partition(BTreeSet<usize>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cue {
    Start,
    Call(u64),
    Bytes(u64),
    Recovery,
}

impl Fault {
    fn new(subject: usize, harm: Harm) -> Self {
        Self {
            subject,
            harm,
            cue: Cue::Start,
            delay: Duration::ZERO,
            duration: None,
            cut: Cut::Silent,
        }
    }

    /// Kills a process, whose sockets close. With [`lasting`](Self::lasting) it is then restarted.
    pub fn crash(rank: usize) -> Self {
        Self::new(rank, Harm::Crash)
    }

    /// Starts a process only after `delay`.
    pub fn late_start(rank: usize, delay: Duration) -> Self {
        Self::crash(rank).lasting(delay)
    }

    /// Stops a process, whose sockets stay open.
    pub fn freeze(rank: usize) -> Self {
        Self::new(rank, Harm::Freeze)
    }

    /// Makes a process take up to `lag` to react to anything.
    pub fn slow(rank: usize, lag: Duration) -> Self {
        Self::new(rank, Harm::Slow(lag))
    }

    /// Lets nothing pass in one direction. Neither end gets an error.
    pub fn stall(from: usize, to: usize) -> Self {
        Self::new(from, Harm::Stall { to })
    }

    /// Breaks the connections between two processes, and loses the bytes that were on their way.
    pub fn reset(from: usize, to: usize) -> Self {
        Self::new(from, Harm::Reset { to })
    }

    /// Flips a bit in the next bytes that pass. It turns the group's `checksum` setting on.
    pub fn corrupt(from: usize, to: usize) -> Self {
        Self::new(from, Harm::Corrupt { to })
    }

    /// Lets nothing pass between these processes and the other processes, of which the coordinator
    /// may be one.
    pub fn partition(side: impl IntoIterator<Item = usize>) -> Self {
        let mut side = side.into_iter().peekable();
        let subject = side.peek().copied().unwrap_or(COORDINATOR);
        Self::new(subject, Harm::Partition(side.collect()))
    }

    /// Makes a [`stall`](Self::stall) or a [`partition`](Self::partition) act as a firewall that rejects
    /// packets. A connection that sends across it is reset, and a new connection is refused.
    pub fn refusing(self) -> Self {
        Self { cut: Cut::Refusing, ..self }
    }

    /// As [`refusing`](Self::refusing), but an open connection only loses its packets. A firewall that
    /// rejects with ICMP messages does that.
    pub fn refusing_new(self) -> Self {
        Self { cut: Cut::RefusingNew, ..self }
    }

    /// As [`refusing`](Self::refusing), but connections seem to be closed by their other ends. A tunnel
    /// that has died does that, and so looks just like a dead process.
    pub fn closing(self) -> Self {
        Self { cut: Cut::Closing, ..self }
    }

    /// Strikes this long after the start, or after the call, bytes or recovery that sets it off.
    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Sets the fault off at the subject's call of this number. Calls count from 0, through all the
    /// subject's groups. If the subject is the coordinator, any rank's call of this number sets the
    /// fault off.
    pub fn at_call(self, number: u64) -> Self {
        Self { cue: Cue::Call(number), ..self }
    }

    /// Sets the fault off once the subject has sent exactly this many bytes. If the fault names a
    /// link, only the bytes on that link count. Handshakes and heartbeats count too.
    pub fn after_bytes(self, bytes: u64) -> Self {
        Self { cue: Cue::Bytes(bytes), ..self }
    }

    /// Sets the fault off when the subject calls `recover`. If the subject is the coordinator, any
    /// rank's call of `recover` sets the fault off.
    pub fn in_recovery(self) -> Self {
        Self { cue: Cue::Recovery, ..self }
    }

    /// Ends after this long: the process is restarted, thawed or quick again, or the link repaired.
    pub fn lasting(self, duration: Duration) -> Self {
        Self { duration: Some(duration), ..self }
    }

    /// What the fault does.
    pub fn kind(&self) -> FaultKind {
        match self.harm {
            Harm::Crash if self.duration.is_some() => FaultKind::Restart,
            Harm::Crash => FaultKind::Crash,
            Harm::Freeze => FaultKind::Freeze,
            Harm::Slow(_) => FaultKind::Slow,
            Harm::Stall { .. } => FaultKind::Stall,
            Harm::Reset { .. } => FaultKind::Reset,
            Harm::Corrupt { .. } => FaultKind::Corrupt,
            Harm::Partition(_) => FaultKind::Partition,
        }
    }

    /// The processes that the fault names, with its subject first.
    pub fn ranks(&self) -> Vec<usize> {
        let mut ranks = vec![self.subject];
        ranks.extend(self.target());
        if let Harm::Partition(side) = &self.harm {
            ranks.extend(side.iter().filter(|&&rank| rank != self.subject));
        }
        ranks
    }

    /// The virtual time at which the fault strikes, unless a call, bytes or a recovery set it off.
    pub fn start(&self) -> Option<Duration> {
        (self.cue == Cue::Start).then_some(self.delay)
    }

    /// How long the fault lasts, if it was given an [end](Self::lasting).
    pub fn duration(&self) -> Option<Duration> {
        self.duration
    }

    /// The other end of the link, if the fault strikes a single link.
    pub(super) fn target(&self) -> Option<usize> {
        match self.harm {
            Harm::Stall { to } | Harm::Reset { to } | Harm::Corrupt { to } => Some(to),
            _ => None,
        }
    }

    /// Whether the fault holds back bytes in this direction while it lasts.
    pub(super) fn blocks(&self, from: usize, to: usize) -> bool {
        match &self.harm {
            Harm::Stall { to: target } => (self.subject, *target) == (from, to),
            Harm::Partition(side) => side.contains(&from) != side.contains(&to),
            _ => false,
        }
    }

    pub(super) fn check(&self, world_size: usize, is_hosted: bool) -> Result<(), String> {
        let nodes = self.ranks();
        match &self.harm {
            Harm::Partition(side) if side.is_empty() => {
                return Err("a partition needs a rank on its side".to_owned());
            }
            Harm::Slow(lag) => check_duration(*lag)?,
            Harm::Reset { .. } | Harm::Corrupt { .. } if self.duration.is_some() => {
                return Err("a reset or corruption happens at once, and cannot be lasting".into());
            }
            _ if self.target() == Some(self.subject) => {
                return Err("a link needs two different ends".to_owned());
            }
            _ => {}
        }
        if self.cut != Cut::Silent && !matches!(self.harm, Harm::Stall { .. } | Harm::Partition(_))
        {
            return Err("only a stall or a partition can be refusing or closing".to_owned());
        }
        if is_hosted && nodes.contains(&COORDINATOR) {
            return Err("a hosted coordinator is part of rank 0, so name that".to_owned());
        }
        check_duration(self.delay.max(self.duration.unwrap_or_default()))?;
        nodes.into_iter().try_for_each(|node| check_node(node, world_size))
    }
}

/// As in `rank 2 freezes for 5s`.
impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subject = name_node(self.subject);
        let link = |to: &usize| format!("the link from {subject} to {}", name_node(*to));
        match &self.harm {
            Harm::Crash if self.duration.is_some() => write!(f, "{subject} is down"),
            Harm::Crash => write!(f, "{subject} crashes"),
            Harm::Freeze => write!(f, "{subject} freezes"),
            Harm::Slow(lag) => write!(f, "{subject} lags by up to {lag:?}"),
            Harm::Stall { to } => write!(f, "{} stalls", link(to)),
            Harm::Reset { to } => write!(f, "{} is reset", link(to)),
            Harm::Corrupt { to } => write!(f, "{} flips a bit", link(to)),
            Harm::Partition(side) => {
                let names: Vec<String> = side.iter().copied().map(name_node).collect();
                write!(f, "a partition cuts off {}", names.join(", "))
            }
        }?;
        f.write_str(match self.cut {
            Cut::Silent => "",
            Cut::Refusing => " (refusing connections)",
            Cut::RefusingNew => " (refusing new connections)",
            Cut::Closing => " (closing connections)",
        })?;
        self.duration.map_or(Ok(()), |duration| write!(f, " for {duration:?}"))
    }
}
