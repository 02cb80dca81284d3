//! *Misdeeds*: the mistakes that a scenario has its ranks make on purpose.

use serde::Deserialize;

use super::step::{Kind, Step};

/// Something wrong that a rank's program does, once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Misdeed {
    pub rank: usize,
    pub step: usize,
    pub deed: Deed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Deed {
    /// An all-reduce of the step's length, by an operator that nobody else uses.
    WrongOperator,
    /// A broadcast of a type that nobody else uses. The rank is not the root, so it only waits and
    /// sends nothing.
    WrongCall,
    Abort,
    Leave,
    /// The rank computes for longer than the call timeout.
    Straggle,
}

impl Deed {
    pub fn is_wrong_call(self) -> bool {
        matches!(self, Self::WrongOperator | Self::WrongCall)
    }

    /// Whether the deed can be done at this step. A wrong call needs a collective to differ from.
    pub fn suits(self, step: Step) -> bool {
        !(self.is_wrong_call() && matches!(step.kind, Kind::SendReceive | Kind::ReceiveAny))
    }
}
