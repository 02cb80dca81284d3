//! Lets a program's ordinary calls, such as `join`, find the simulated process that they are made in.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use futures::future::BoxFuture;

use super::environment::Environment;
use crate::call::Backend;
use crate::config::Config;
use crate::error::{Error, Result};

/// A join that is under way.
pub(crate) type Joining = BoxFuture<'static, Result<Arc<dyn Backend>>>;

pub(crate) trait SimulatedProcess {
    /// The process's clock, threads and network. It is an error if `config` asks for what is not simulated.
    fn environment(&self, config: &Config) -> Result<Environment>;

    /// Records a communicator's join, and later its calls.
    fn observe(&self, joining: Joining) -> Joining;

    /// Ends the simulation, because the process has done something that cannot be simulated. `deed`
    /// continues a sentence whose subject is the process.
    fn refuse(&self, deed: &str) -> Error;
}

thread_local! {
    /// Set while the simulator runs a program's own code on this thread.
    pub(crate) static SIMULATED_PROCESS: RefCell<Option<Rc<dyn SimulatedProcess>>> =
        const { RefCell::new(None) };
}

pub(crate) fn simulated_process() -> Option<Rc<dyn SimulatedProcess>> {
    SIMULATED_PROCESS.try_with(|process| process.borrow().clone()).ok()?
}

/// Fails inside a simulation. It guards whatever would start a real thread or reach the real network.
pub(crate) fn refuse_if_simulated(deed: &str) -> Result<()> {
    simulated_process().map_or(Ok(()), |process| Err(process.refuse(deed)))
}

impl Environment {
    /// For a rank or coordinator that the program starts: real, unless the program is being simulated.
    pub fn of_caller(config: &Config) -> Result<Self> {
        match simulated_process() {
            Some(process) => process.environment(config),
            None => Ok(Self::between_processes(config)),
        }
    }
}
