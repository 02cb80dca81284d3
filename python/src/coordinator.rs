//! A coordinator on a thread of the Python process, and the status of any coordinator.

use std::sync::Arc;

use allhands::{Event, Status, binding};
use futures::future::{ready, select};
use futures::{FutureExt, StreamExt};
use pyo3::prelude::*;

use crate::arguments::{Settings, whole_number};
use crate::errors::OrRaise;
use crate::fork_guard::ForkGuard;
use crate::waiting;

#[pyclass(frozen, module = "allhands._native")]
pub struct Coordinator {
    pub running: ForkGuard<Arc<allhands::Coordinator>>,
    #[pyo3(get)]
    address: String,
}

#[pymethods]
impl Coordinator {
    /// `in_a_rank` says that this process will join the group too.
    #[new]
    fn new(
        world_size: &Bound<'_, PyAny>,
        listen: &str,
        settings: Settings,
        in_a_rank: bool,
    ) -> PyResult<Self> {
        let py = world_size.py();
        let world_size = whole_number("world_size", world_size).or_raise(py)?;
        let config = settings.into_config(py)?.world_size(world_size);
        let start = match in_a_rank {
            true => binding::host(listen, config).boxed(),
            false => allhands::Coordinator::start(listen, config).boxed(),
        };
        let coordinator = waiting::for_future(py, start)?.or_raise(py)?;
        let address = coordinator.address().to_owned();
        Ok(Self { running: ForkGuard::new(Arc::new(coordinator)), address })
    }

    /// Waits until the group has ended or failed.
    fn outlast_group(&self, py: Python<'_>) -> PyResult<()> {
        let Some(coordinator) = self.running.get(py)? else { return Ok(()) };
        waiting::for_future(py, async move {
            // We subscribe before we look for a past failure, so that we cannot miss a failure in
            // between.
            let mut failures =
                coordinator.events().filter(|it| ready(matches!(it, Event::Failed(_))));
            if coordinator.failure().is_none() {
                select(failures.next(), coordinator.finished().boxed()).await;
            }
        })
    }

    fn stop(&self, py: Python<'_>) {
        py.detach(|| drop(self.running.take()));
    }
}

/// Asks the coordinator of `settings` for its status, and returns that as JSON.
#[pyfunction]
pub fn status(py: Python<'_>, settings: Settings) -> PyResult<String> {
    let status = waiting::for_future(py, Status::fetch(settings.into_config(py)?))?.or_raise(py)?;
    Ok(serde_json::to_string(&status).expect("a status has only texts and numbers"))
}
