//! Sends, receives and probes. Unlike a collective, a message with a bad argument does not fail the
//! group, because no other rank depends on that message yet.

use allhands::binding::{self, ElementType, Intake, Started};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::arguments::whole_number;
use crate::array::{Array, into_bits, with_type};
use crate::call::Call;
use crate::errors::OrRaise;
use crate::handle::Handle;
use crate::transfer::{Status, Transfer, summary};

type Object<'py> = Bound<'py, PyAny>;
/// A source and a tag, where `None` stands for any.
pub type Pattern = (Option<usize>, Option<u64>);

pub fn send(call: Call<'_>, array: &Object<'_>, to: &Object<'_>, tag: &Object<'_>) -> PyResult<()> {
    let (array, (to, tag)) = (Array::adapt(array, false).or_raise(call.py)?, destination(to, tag)?);
    with_type!(array.number, T => call.run(|comm| comm.send::<T>(array.as_ref(), to, tag)))
}

#[inline]
pub fn start_send(
    handle: &Bound<'_, Handle>,
    array: &Object<'_>,
    to: &Object<'_>,
    tag: &Object<'_>,
) -> PyResult<Transfer> {
    let call = handle.get().call(handle.py(), "send")?;
    let (array, (to, tag)) = (Array::adapt(array, false).or_raise(call.py)?, destination(to, tag)?);
    let status = (call.comm.rank(), tag, AsRef::<[u8]>::as_ref(&array).len());
    let running = array.start_send(binding::asynchronous(&call.comm), to, tag);
    Ok(Transfer::of_send(handle, call.line, running, status))
}

/// Returns the message's status only if the message `may_be_shorter` than the array.
pub fn receive(
    handle: &Bound<'_, Handle>,
    array: &Object<'_>,
    pattern @ (source, tag): Pattern,
    may_be_shorter: bool,
) -> PyResult<Option<Status>> {
    let (py, named) = (handle.py(), source.zip(tag));
    let call = handle.get().call(py, "receive")?;
    if named.is_none() && !may_be_shorter {
        // The blocking handle has no call that both takes a wildcard and demands an exact length.
        call.check_not_merging()?;
        return start_receive(handle, array, pattern, None)?.wait(py, None).map(|_| None);
    }
    let mut array = Array::adapt(array, true).or_raise(py)?;
    let status = with_type!(array.number, T => call.run(|comm| match named {
        Some((source, tag)) if !may_be_shorter => {
            comm.receive_into::<T>(array.as_mut(), source, tag).map(|()| None)
        }
        _ => comm.receive_any_into::<T>(array.as_mut(), source, tag).map(Some),
    }))?;
    array.copied.take().map_or(Ok(()), |output| output.write_back(py))?;
    Ok(status.map(summary))
}

/// With a `status` to fill in, the message may be shorter than the array.
#[inline]
pub fn start_receive(
    handle: &Bound<'_, Handle>,
    array: &Object<'_>,
    pattern: Pattern,
    status: Option<Py<PyAny>>,
) -> PyResult<Transfer> {
    let call = handle.get().call(handle.py(), "receive")?;
    let intake = if status.is_some() { Intake::AtMost } else { Intake::Exact };
    let mut array = Array::adapt(array, true).or_raise(handle.py())?;
    let (comm, number) = (binding::asynchronous(&call.comm), array.number);
    let copied = array.copied.take();
    let started = with_type!(number, T => Started::receive::<T>(comm, array, pattern, intake));
    Ok(Transfer::new(handle, call.line, Some(started), number, copied).reporting_to(status))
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
    let call = handle.get().call(handle.py(), "receive")?;
    let started = Started::receive_bytes(binding::asynchronous(&call.comm), pattern);
    Ok(Transfer::new(handle, call.line, Some(started), ElementType::U8, None))
}

#[inline(always)]
pub fn pattern(source: &Object<'_>, tag: &Object<'_>) -> PyResult<Pattern> {
    static ANY_SOURCE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static ANY_TAG: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = source.py();
    let read = |name, given: &Object<'_>, wildcard: &Object<'_>| {
        (!given.is(wildcard)).then(|| whole_number(name, given)).transpose().or_raise(py)
    };
    let source = read("a rank", source, ANY_SOURCE.import(py, "allhands", "ANY_SOURCE")?)?;
    let tag = read("tag", tag, ANY_TAG.import(py, "allhands", "ANY_TAG")?)?;
    Ok((source, tag.map(|tag| tag as u64)))
}

/// The rank and the tag to which a message is sent.
#[inline(always)]
pub fn destination(to: &Object<'_>, tag: &Object<'_>) -> PyResult<(usize, u64)> {
    let rank = whole_number("a rank", to).or_raise(to.py())?;
    Ok((rank, whole_number("tag", tag).or_raise(tag.py())? as u64))
}
