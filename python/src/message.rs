//! Sends, receives and probes. Unlike a collective, a message with a bad argument does not fail the
//! group, because no other rank depends on that message yet.

use allhands::binding::{self, Intake};
use futures::TryFutureExt;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::arguments::whole_number;
use crate::array::{Array, into_bits, with_type};
use crate::call::Call;
use crate::collective::Conversion;
use crate::errors::OrRaise;
use crate::handle::Handle;
use crate::transfer::{Status, Transfer, summary};

type Object<'py> = Bound<'py, PyAny>;
/// A source and a tag, where `None` stands for any.
pub type Pattern = (Option<usize>, Option<u64>);

pub fn send(call: Call<'_>, array: &Object<'_>, to: &Object<'_>, tag: &Object<'_>) -> PyResult<()> {
    let (array, to, tag) = outgoing(array, to, tag)?;
    with_type!(array.number, T => call.run(|comm| comm.send::<T>(array.as_ref(), to, tag)))
}

/// Returns the handle for a call that runs in the background. The call's errors show the Python line
/// that is running now.
fn here(handle: &Bound<'_, Handle>) -> PyResult<allhands::Communicator> {
    Ok(binding::asynchronous(&handle.get().call(handle.py(), "")?.comm).clone())
}

pub fn start_send(
    handle: &Bound<'_, Handle>,
    array: &Object<'_>,
    to: &Object<'_>,
    tag: &Object<'_>,
) -> PyResult<Transfer> {
    let comm = here(handle)?;
    let (array, to, tag) = outgoing(array, to, tag)?;
    let (send, id) = with_type!(array.number, T => binding::send::<T, _>(&comm, array, to, tag));
    Ok(Transfer::new(handle, send, Some(id)))
}

pub fn receive(
    call: Call<'_>,
    array: &Object<'_>,
    pattern: Pattern,
    may_be_shorter: bool,
) -> PyResult<Status> {
    let (py, intake) = (call.py, intake(may_be_shorter));
    let mut array = Array::adapt(array, true).or_raise(py)?;
    let status = with_type!(array.number, T => {
        call.run(|comm| binding::receive_now::<T>(comm, array.as_mut(), pattern, intake))?
    });
    array.copied.take().map_or(Ok(()), |output| output.write_back(py))?;
    Ok(summary(status))
}

pub fn start_receive(
    handle: &Bound<'_, Handle>,
    array: &Object<'_>,
    pattern: Pattern,
    may_be_shorter: bool,
) -> PyResult<Transfer> {
    let (comm, intake) = (here(handle)?, intake(may_be_shorter));
    let mut array = Array::adapt(array, true).or_raise(handle.py())?;
    let copied = array.copied.take();
    let (receive, id) =
        with_type!(array.number, T => binding::receive::<T, _>(&comm, array, pattern, intake));
    Ok(Transfer::new(handle, receive, Some(id)).writing_back(copied))
}

/// Receives a message of any length, and returns its bits in a new array. The message's numbers must be
/// of the same type as the numbers of the array `like`.
pub fn receive_new(
    call: Call<'_>,
    like: &Object<'_>,
    (source, tag): Pattern,
) -> PyResult<(Py<PyAny>, Status)> {
    let py = call.py;
    with_type!(Array::input(like).or_raise(py)?.number, T => {
        let (values, status) = call.run(|comm| comm.receive_any::<T>(source, tag))?;
        Ok((into_bits(py, values).unbind(), summary(status)))
    })
}

pub fn start_receive_bytes(handle: &Bound<'_, Handle>, pattern: Pattern) -> PyResult<Transfer> {
    let (receive, id) = binding::receive_bytes(&here(handle)?, pattern);
    let later =
        |bytes| Box::new(|py: Python<'_>| into_bits(py, bytes).into_py_any(py)) as Conversion;
    let receive = receive.map_ok(move |(status, bytes)| (status, later(bytes)));
    Ok(Transfer::with_result(handle, receive, Some(id)))
}

pub fn pattern(source: &Object<'_>, tag: &Object<'_>) -> PyResult<Pattern> {
    let py = source.py();
    let read = |name, given: &Object<'_>, wildcard| match whole_number(name, given) {
        Ok(number) => Ok(Some(number)),
        Err(_) if py.import("allhands")?.getattr(wildcard)?.is(given) => Ok(None),
        Err(fault) => Err(fault).or_raise(py),
    };
    Ok((read("a rank", source, "ANY_SOURCE")?, read("tag", tag, "ANY_TAG")?.map(|tag| tag as u64)))
}

fn outgoing(
    array: &Object<'_>,
    to: &Object<'_>,
    tag: &Object<'_>,
) -> PyResult<(Array, usize, u64)> {
    let py = array.py();
    let array = Array::adapt(array, false).or_raise(py)?;
    let to = whole_number("a rank", to).or_raise(py)?;
    let tag = whole_number("tag", tag).or_raise(py)?;
    Ok((array, to, tag as u64))
}

fn intake(may_be_shorter: bool) -> Intake {
    if may_be_shorter { Intake::AtMost } else { Intake::Exact }
}
