//! Lends a communicator to LightGBM.

mod callbacks;
mod federated;
mod library;
mod network;
mod recording;
mod refusal;

use std::ffi::{CString, OsString, c_int};

use allhands::ErrorKind;
use pyo3::prelude::*;

use self::federated::Party;
use self::library::Library;
use self::recording::Recording;
use crate::caller;
use crate::errors::{OrRaise, exception};
use crate::handle::Handle;

/// Makes the group the network of this thread in the copy of LightGBM that was loaded from `path`.
#[pyfunction]
pub fn enter_lightgbm(handle: Bound<'_, Handle>, path: OsString) -> PyResult<()> {
    let py = handle.py();
    let comm = handle.get().comm(py)?;
    let library = CString::new(path.into_encoded_bytes())
        .map_err(|error| error.to_string())
        .and_then(|path| Library::open(&path))
        .map_err(|reason| exception(py, ErrorKind::Unsupported, &reason, &[]))?;
    let is_federated = handle.get().member.federated_min_rows.is_some();
    let party = is_federated.then(|| Party::new(library.uses_libstdcxx));
    network::begin(handle.unbind(), caller::line(py), party).or_raise(py)?;
    let (size, rank) = (comm.world_size() as c_int, comm.rank() as c_int);
    (library.init)(size, rank, callbacks::reduce_scatter, callbacks::all_gather);
    Ok(())
}

/// Undoes [`enter_lightgbm`], and raises the error that LightGBM has run into, if any.
#[pyfunction]
pub fn exit_lightgbm(py: Python<'_>) -> PyResult<()> {
    if let Some(library) = Library::opened() {
        (library.free)();
    }
    network::end(py)
}

/// From now on, either keeps the results of LightGBM's all-gathers, or answers the next ones with `results`.
/// Returns the results that were kept, or left unused, since the last call.
#[pyfunction]
pub fn swap_lightgbm_recording(
    py: Python<'_>,
    results: Vec<Vec<u8>>,
    is_recording: bool,
) -> PyResult<Vec<Vec<u8>>> {
    let recording = Recording { results: results.into(), is_recording };
    Ok(network::swap_recording(recording).or_raise(py)?.results.into())
}
