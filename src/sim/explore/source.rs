//! Writes a drawn simulation as Rust.

use std::time::Duration;

use crate::sim::fault::{Cue, Cut, Harm};
use crate::sim::{COORDINATOR, Fault, Sim};

/// An expression that builds a simulation's seed, size and faults.
pub(super) fn expression(sim: &Sim) -> String {
    let faults = sim.faults.iter().map(|fault| format!("\n    .fault({})", fault.to_rust()));
    format!("Sim::new({}, {}){}", sim.seed, sim.world_size, String::from_iter(faults))
}

/// Statements that call the function named `test` with this simulation, and panic if it fails.
pub(super) fn replay(sim: &Sim, test: &str, allows_stuck: bool) -> String {
    let call = match allows_stuck {
        true => format!("{test}(sim).unwrap()"),
        false => format!("Explore::replay(sim, {test})"),
    };
    let code = format!("let sim = {};\n{call};\n", expression(sim));
    let mut names = vec!["COORDINATOR", "Explore", "Fault", "Sim"];
    names.retain(|name| code.contains(name));
    let time = if code.contains("Duration") { "use std::time::Duration;\n" } else { "" };
    format!("{time}use allhands::sim::{{{}}};\n{code}", names.join(", "))
}

impl Fault {
    /// A Rust expression that builds this fault, as in `Fault::crash(2).at_call(3)`.
    pub fn to_rust(&self) -> String {
        let ranks = Vec::from_iter(self.ranks().into_iter().map(node)).join(", ");
        let mut code = match &self.harm {
            Harm::Crash => format!("Fault::crash({ranks})"),
            Harm::Freeze => format!("Fault::freeze({ranks})"),
            Harm::Slow(lag) => format!("Fault::slow({ranks}, {})", duration(*lag)),
            Harm::Stall { .. } => format!("Fault::stall({ranks})"),
            Harm::Reset { .. } => format!("Fault::reset({ranks})"),
            Harm::Corrupt { .. } => format!("Fault::corrupt({ranks})"),
            Harm::Partition(_) => format!("Fault::partition([{ranks}])"),
        };
        code += match self.cut {
            Cut::Silent => "",
            Cut::Refusing => ".refusing()",
            Cut::RefusingNew => ".refusing_new()",
            Cut::Closing => ".closing()",
        };
        match self.cue {
            Cue::Start => {}
            Cue::Call(number) => code += &format!(".at_call({number})"),
            Cue::Bytes(bytes) => code += &format!(".after_bytes({bytes})"),
            Cue::Recovery => code += ".in_recovery()",
        }
        if !self.delay.is_zero() {
            code += &format!(".after({})", duration(self.delay));
        }
        code.extend(self.duration.map(|it| format!(".lasting({})", duration(it))));
        code
    }
}

fn node(node: usize) -> String {
    if node == COORDINATOR { "COORDINATOR".to_owned() } else { node.to_string() }
}

fn duration(duration: Duration) -> String {
    let nanos = duration.as_nanos();
    let mut units = [("secs", 1_000_000_000), ("millis", 1_000_000), ("micros", 1000)].into_iter();
    let (name, unit) = units.find(|(_, unit)| nanos.is_multiple_of(*unit)).unwrap_or(("nanos", 1));
    format!("Duration::from_{name}({})", nanos / unit)
}
