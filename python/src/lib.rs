//! `allhands._native`: carries arrays, errors and signals between Python and the crate. The classes
//! that users see, and their documentation, are in `package/allhands`.

mod arguments;
mod array;
mod call;
mod callback;
mod caller;
mod claim;
mod collective;
mod coordinator;
mod errors;
mod fork_guard;
mod handle;
mod lightgbm;
mod message;
mod methods;
mod reported_failure;
mod sampler;
mod sketch;
mod transfer;
mod waiting;

#[pyo3::pymodule(gil_used = false)]
mod _native {
    use std::collections::HashMap;
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        coordinator::{Coordinator, status},
        errors::is_recoverable,
        fork_guard::note_process,
        handle::Handle,
        lightgbm::{enter_lightgbm, exit_lightgbm, swap_lightgbm_recording},
        sampler::Sampler,
        sketch::{Cuts, Quantiles, Sketch},
        transfer::Transfer,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn ambient_variables() -> HashMap<OsString, OsString> {
        allhands::binding::ambient_variables().collect()
    }

    /// The first and last port on which a rank may listen, where 0 is any.
    #[pyfunction]
    fn ports(py: Python<'_>, settings: crate::arguments::Settings) -> PyResult<(u16, u16)> {
        Ok(allhands::binding::ports(&settings.into_config(py)?).into_inner())
    }

    /// A NumPy array on the object's memory, or else the object, which a call will then refuse.
    #[pyfunction]
    fn view(object: Bound<'_, PyAny>) -> Bound<'_, PyAny> {
        crate::array::view(&object, false).map_or(object, Bound::into_any)
    }

    #[pyfunction]
    fn run_command(py: Python<'_>, line: Vec<OsString>, own_command: Vec<OsString>) -> u8 {
        py.detach(|| allhands::cli::run(line, Some(own_command)))
    }
}
