//! The simulations that a search may try. Drawing and shrinking both stay within these bounds.

use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use strum::VariantArray;

use crate::sim::{COORDINATOR, Fault, FaultKind, Sim, check_duration, check_node};

#[derive(Clone, Debug)]
pub(super) struct Space {
    pub ranks: RangeInclusive<usize>,
    pub faults: RangeInclusive<usize>,
    pub kinds: Vec<FaultKind>,
    pub targets: Option<Vec<usize>>,
    pub window: Option<Range<Duration>>,
    pub lasting: Option<RangeInclusive<Duration>>,
    pub is_endless: bool,
}

impl Default for Space {
    fn default() -> Self {
        Self {
            ranks: 3..=5,
            faults: 1..=3,
            kinds: FaultKind::VARIANTS.to_vec(),
            targets: None,
            window: None,
            lasting: None,
            is_endless: false,
        }
    }
}

impl Space {
    pub fn check(&self) -> Result<(), String> {
        let empty = [
            ("ranks", self.ranks.is_empty()),
            ("faults", self.faults.is_empty()),
            ("kinds", self.kinds.is_empty()),
            ("targets", self.targets.as_ref().is_some_and(Vec::is_empty)),
            ("window", self.window.as_ref().is_some_and(Range::is_empty)),
            ("lasting", self.lasting.as_ref().is_some_and(RangeInclusive::is_empty)),
        ];
        if let Some((name, _)) = empty.iter().find(|(_, is_empty)| *is_empty) {
            return Err(format!("`{name}` is empty"));
        }
        for size in [*self.ranks.start(), *self.ranks.end()] {
            Sim::new(0, size).check().map_err(|error| format!("`ranks` is wrong: {error}"))?;
        }
        let ends = self.window.iter().map(|it| it.end);
        ends.chain(self.lasting.iter().map(|it| *it.end())).try_for_each(check_duration)?;
        self.targets.iter().flatten().try_for_each(|&node| check_node(node, *self.ranks.end()))
    }

    pub fn may_strike(&self, node: usize) -> bool {
        self.targets.as_ref().is_none_or(|targets| targets.contains(&node))
    }

    /// Whether the user has allowed for this simulation. The user's checks may not hold outside the space.
    pub fn contains(&self, sim: &Sim) -> bool {
        self.ranks.contains(&sim.world_size)
            && sim.faults.iter().all(|fault| self.has_fault(fault, sim.world_size))
    }

    fn has_fault(&self, fault: &Fault, world_size: usize) -> bool {
        let struck = if fault.target().is_some() { vec![fault.subject] } else { fault.ranks() };
        let lasting = self.lasting.as_ref().zip(fault.duration);
        self.kinds.contains(&fault.kind())
            && fault.check(world_size, false).is_ok()
            && struck.into_iter().all(|node| self.may_strike(node))
            && self.window.as_ref().is_none_or(|window| window.contains(&fault.delay))
            && lasting.is_none_or(|(lasting, duration)| lasting.contains(&duration))
    }
}

/// What a test can learn about the simulation that was drawn for it.
impl Sim {
    /// The seed.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.world_size
    }

    /// The faults that are planned. [`Run::faults`](crate::sim::Run::faults) lists those that struck.
    pub fn faults(&self) -> &[Fault] {
        &self.faults
    }

    /// The virtual time after which no fault begins or ends. It is unknown only if a call, bytes or
    /// a recovery set a fault off, and [`Explore`](super::Explore) draws no such faults.
    pub fn faults_end(&self) -> Option<Duration> {
        self.faults.iter().try_fold(Duration::ZERO, |latest, fault| {
            Some(latest.max(fault.start()?.saturating_add(fault.duration.unwrap_or_default())))
        })
    }

    /// The ranks, and the coordinator if it has a process of its own.
    pub(super) fn nodes(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.world_size).chain((!self.is_hosted).then_some(COORDINATOR))
    }
}
