//! Watches for the faults' cues, and knows which faults are in force.

use std::io;
use std::time::Duration;

use super::COORDINATOR;
use super::agenda::{Agenda, Happening};
use super::fault::{Cue, Cut, Fault, Harm};

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    Waiting,
    Due,
    InForce,
    Over,
}

/// Every fault and its stage. The count in a [`Cue::Bytes`] goes down as the bytes are sent.
pub(super) struct Script(Vec<(Fault, Stage)>);

impl Script {
    pub fn new(faults: &[Fault], agenda: &mut Agenda) -> Self {
        let mut script = Self(faults.iter().map(|fault| (fault.clone(), Stage::Waiting)).collect());
        script.set_off(Duration::ZERO, agenda, |fault| {
            matches!(fault.cue, Cue::Start | Cue::Bytes(0))
        });
        script
    }

    /// Sets off the faults that wait for `cue`, now that `rank` has made a call or begun to
    /// recover.
    pub fn cue(&mut self, rank: usize, cue: Cue, agenda: &mut Agenda) {
        self.set_off(agenda.now, agenda, |fault| {
            fault.cue == cue && [rank, COORDINATOR].contains(&fault.subject)
        });
    }

    /// Whether a call has just set off a fault, which will be in force before the next task runs.
    pub fn is_about_to_strike(&self) -> bool {
        let is_prompt = |fault: &Fault| matches!(fault.cue, Cue::Call(_)) && fault.delay.is_zero();
        self.0.iter().any(|(fault, stage)| *stage == Stage::Due && is_prompt(fault))
    }

    pub fn bytes_to_next_cue(&self, from: usize, to: usize) -> u64 {
        let counts = self.0.iter().filter_map(|(fault, _)| match fault.cue {
            Cue::Bytes(left @ 1..) if is_counted(fault, from, to) => Some(left),
            _ => None,
        });
        counts.min().unwrap_or(u64::MAX)
    }

    /// Counts `bytes` towards the faults' cues. The bytes will have left the sender at `time`.
    pub fn count_bytes(
        &mut self,
        from: usize,
        to: usize,
        bytes: u64,
        time: Duration,
        agenda: &mut Agenda,
    ) {
        self.set_off(time, agenda, |fault| {
            if let (true, Cue::Bytes(left)) = (is_counted(fault, from, to), &mut fault.cue) {
                *left = left.saturating_sub(bytes);
            }
            fault.cue == Cue::Bytes(0)
        });
    }

    fn set_off(
        &mut self,
        time: Duration,
        agenda: &mut Agenda,
        mut is_cued: impl FnMut(&mut Fault) -> bool,
    ) {
        for (index, (fault, stage)) in self.0.iter_mut().enumerate() {
            if *stage == Stage::Waiting && is_cued(fault) {
                *stage = Stage::Due;
                agenda.schedule(time + fault.delay, Happening::Fault { index, begins: true });
            }
        }
    }

    /// Puts a fault in force or ends it, and returns the fault.
    pub fn advance(&mut self, index: usize, begins: bool, agenda: &mut Agenda) -> Fault {
        let (fault, stage) = &mut self.0[index];
        *stage = if begins { Stage::InForce } else { Stage::Over };
        if let Some(duration) = fault.duration.filter(|_| begins) {
            agenda.schedule(agenda.now + duration, Happening::Fault { index, begins: false });
        }
        fault.clone()
    }

    pub fn in_force(&self) -> impl Iterator<Item = &Fault> {
        self.0.iter().filter(|(_, stage)| *stage == Stage::InForce).map(|(fault, _)| fault)
    }

    /// The faults that are in force now, or were earlier.
    pub fn struck(&self) -> impl Iterator<Item = &Fault> {
        self.0.iter().filter(|(_, stage)| *stage >= Stage::InForce).map(|(fault, _)| fault)
    }

    pub fn blocks(&self, from: usize, to: usize) -> bool {
        self.in_force().any(|fault| fault.blocks(from, to))
    }

    /// The error that a connection gets for sending in this direction, if a fault rejects its
    /// packets.
    pub fn rejection(&self, from: usize, to: usize, is_open: bool) -> Option<io::ErrorKind> {
        self.in_force().filter(|fault| fault.blocks(from, to)).find_map(|fault| match fault.cut {
            Cut::Silent => None,
            _ if !is_open => Some(io::ErrorKind::ConnectionRefused),
            Cut::RefusingNew => None,
            Cut::Refusing => Some(io::ErrorKind::ConnectionReset),
            Cut::Closing => Some(io::ErrorKind::UnexpectedEof),
        })
    }

    pub fn take_corruption(&mut self, from: usize, to: usize) -> bool {
        let is_it = |(fault, stage): &&mut (Fault, Stage)| {
            *stage == Stage::InForce && fault.subject == from && fault.harm == Harm::Corrupt { to }
        };
        self.0.iter_mut().find(is_it).map(|(_, stage)| *stage = Stage::Over).is_some()
    }

    /// Whether a process is down or frozen for good.
    pub fn is_gone(&self, node: usize) -> bool {
        let is_final = |fault: &Fault| {
            matches!(fault.harm, Harm::Crash | Harm::Freeze) && fault.duration.is_none()
        };
        self.in_force().any(|fault| fault.subject == node && is_final(fault))
    }

    pub fn suffers(&self, node: usize, harm: &Harm) -> bool {
        self.in_force().any(|fault| fault.subject == node && fault.harm == *harm)
    }
}

fn is_counted(fault: &Fault, from: usize, to: usize) -> bool {
    fault.subject == from && fault.target().is_none_or(|target| target == to)
}
