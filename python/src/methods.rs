//! The methods of a [`Handle`] that `_communicator.py` and the PyTorch backend call.

use std::panic::resume_unwind;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use allhands::binding::{self, Collective, Kind};
use allhands::{CallRecord, Communicator, Op, Stats, blocking};
use pyo3::prelude::*;
use serde_bytes::ByteBuf;

use crate::arguments::{Settings, whole_number};
use crate::array::Array;
use crate::call::IS_MERGING;
use crate::collective::{self, Arguments, ArrayCall};
use crate::errors::OrRaise;
use crate::handle::Handle;
use crate::message::{self, pattern};
use crate::transfer::{Status, Transfer, summary};
use crate::{callback, caller, waiting};

type Object<'py> = Bound<'py, PyAny>;

/// A call's text, number and name, whether it has finished, and its start, duration and waiting in seconds.
type CallFacts = (String, u64, &'static str, bool, [Option<f64>; 3]);

#[pymethods]
impl Handle {
    #[staticmethod]
    fn join(py: Python<'_>, settings: Settings) -> PyResult<Self> {
        let config = settings.into_config(py)?;
        let comm = waiting::for_future(py, Communicator::join(config))?.or_raise(py)?;
        Ok(Self::of_world(comm))
    }

    #[staticmethod]
    fn in_memory(py: Python<'_>, world_size: &Object<'_>) -> PyResult<Vec<Self>> {
        let world_size = whole_number("world_size", world_size).or_raise(py)?;
        let group = waiting::for_future(py, Communicator::in_memory(world_size))?.or_raise(py)?;
        Ok(group.into_iter().map(Self::of_world).collect())
    }

    /// The same handle, for another thread to make calls in the name of the present line.
    fn here(&self, py: Python<'_>) -> Self {
        Self { member: self.member.clone(), line: Some(caller::line(py)) }
    }

    /// The rank, the local rank, the world size, and whether it is distributed.
    fn place(&self, py: Python<'_>) -> PyResult<(usize, usize, usize, bool)> {
        let comm = self.comm(py)?;
        Ok((comm.rank(), comm.local_rank(), comm.world_size(), comm.is_distributed()))
    }

    fn group_id(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        Ok(binding::group_id(&self.comm(py)?))
    }

    #[getter]
    fn world_rank(&self) -> usize {
        self.member.world_rank
    }

    #[getter]
    fn is_federated(&self) -> bool {
        self.member.federated_min_rows.is_some()
    }

    #[getter]
    fn federated_min_rows(&self) -> Option<usize> {
        self.member.federated_min_rows
    }

    #[getter]
    fn is_inherited(&self) -> bool {
        self.member.comm.is_inherited()
    }

    fn refuse(&self, py: Python<'_>, name: &str, reason: &str) -> PyResult<()> {
        Err(self.call(py, name)?.refuse(reason))
    }

    /// Makes the array collective of this name, with these [`Arguments`].
    #[pyo3(signature = (name, array, how, root, out = None, lossy = None))]
    fn run<'py>(
        &self,
        name: &str,
        array: &Object<'py>,
        how: &Object<'py>,
        root: &Object<'py>,
        out: Option<&Object<'py>>,
        lossy: Option<(Object<'py>, Object<'py>)>,
    ) -> PyResult<Py<PyAny>> {
        let call = self.call(array.py(), name)?;
        let mut request = ArrayCall::default();
        call.accept(request.read(&call, &Arguments { array, how, root, out, lossy }))?;
        request.run(call)
    }

    /// As `run`, in the background.
    #[pyo3(signature = (name, array, how, root, out = None, lossy = None))]
    fn start<'py>(
        this: &Bound<'py, Self>,
        name: &str,
        array: &Object<'py>,
        how: &Object<'py>,
        root: &Object<'py>,
        out: Option<&Object<'py>>,
        lossy: Option<(Object<'py>, Object<'py>)>,
    ) -> PyResult<Transfer> {
        let call = this.get().call(this.py(), name)?;
        call.check_not_merging()?;
        let mut request = ArrayCall::default();
        call.accept(request.read(&call, &Arguments { array, how, root, out, lossy }))?;
        Ok(request.start(this, &call))
    }

    fn run_on_pieces(
        &self,
        name: &str,
        outputs: Vec<Object<'_>>,
        inputs: Vec<Object<'_>>,
        argument: &Object<'_>,
    ) -> PyResult<Vec<usize>> {
        collective::run_on_pieces(self.call(argument.py(), name)?, &outputs, &inputs, argument)
    }

    /// Sums a plain PyTorch tensor in place, and says whether it could. If not, no call was made.
    /// The user's line is sought from `frame` outwards.
    fn sum_tensor(&self, tensor: &Object<'_>, frame: Object<'_>) -> PyResult<bool> {
        let Some(array) = Array::of_tensor(tensor)? else { return Ok(false) };
        let line = self.line.unwrap_or_else(|| caller::line_from(frame));
        let call = self.call_at(tensor.py(), "all_reduce", line)?;
        ArrayCall::in_place(Collective::of(Kind::AllReduce).op(Op::Sum), array)
            .run(call)
            .map(|_| true)
    }

    fn send(&self, array: &Object<'_>, to: &Object<'_>, tag: &Object<'_>) -> PyResult<()> {
        message::send(self.call(array.py(), "send")?, array, to, tag)
    }

    fn receive(
        this: &Bound<'_, Self>,
        array: &Object<'_>,
        source: &Object<'_>,
        tag: &Object<'_>,
        may_be_shorter: bool,
    ) -> PyResult<Option<Status>> {
        message::receive(this, array, pattern(source, tag)?, may_be_shorter)
    }

    fn send_bytes(&self, bytes: &[u8], to: &Object<'_>, tag: &Object<'_>) -> PyResult<()> {
        let (call, (to, tag)) = (self.call(to.py(), "send")?, message::destination(to, tag)?);
        call.run(|comm| comm.send(bytes, to, tag))
    }

    fn receive_bytes(&self, source: &Object<'_>, tag: &Object<'_>) -> PyResult<(Vec<u8>, Status)> {
        let (call, (source, tag)) = (self.call(source.py(), "receive")?, pattern(source, tag)?);
        let (bytes, status) = call.run(|comm| comm.receive_any(source, tag))?;
        Ok((bytes, summary(status)))
    }

    fn receive_new(
        &self,
        like: &Object<'_>,
        source: &Object<'_>,
        tag: &Object<'_>,
    ) -> PyResult<(Py<PyAny>, Status)> {
        message::receive_new(self.call(like.py(), "receive")?, like, pattern(source, tag)?)
    }

    fn probe(&self, source: &Object<'_>, tag: &Object<'_>) -> PyResult<Status> {
        let (call, (source, tag)) = (self.call(source.py(), "probe")?, pattern(source, tag)?);
        call.run(|comm| comm.probe(source, tag)).map(summary)
    }

    fn start_send(
        this: &Bound<'_, Self>,
        array: &Object<'_>,
        to: &Object<'_>,
        tag: &Object<'_>,
    ) -> PyResult<Transfer> {
        message::start_send(this, array, to, tag)
    }

    #[pyo3(signature = (array, source, tag, status = None))]
    fn start_receive(
        this: &Bound<'_, Self>,
        array: &Object<'_>,
        source: &Object<'_>,
        tag: &Object<'_>,
        status: Option<Py<PyAny>>,
    ) -> PyResult<Transfer> {
        message::start_receive(this, array, pattern(source, tag)?, status)
    }

    fn start_receive_bytes(
        this: &Bound<'_, Self>,
        source: &Object<'_>,
        tag: &Object<'_>,
        status: Py<PyAny>,
    ) -> PyResult<Transfer> {
        Ok(message::start_receive_bytes(this, pattern(source, tag)?)?.reporting_to(Some(status)))
    }

    fn broadcast_value(&self, value: &[u8], root: &Object<'_>) -> PyResult<Vec<u8>> {
        let call = self.call(root.py(), "broadcast_value")?;
        let root = call.accept(whole_number("root", root))?;
        Ok(call.run(|comm| comm.broadcast_value(Some(ByteBuf::from(value)), root))?.into_vec())
    }

    fn all_gather_value(&self, py: Python<'_>, value: &[u8]) -> PyResult<Vec<Vec<u8>>> {
        let call = self.call(py, "all_gather_value")?;
        let values = call.run(|comm| comm.all_gather_value(ByteBuf::from(value)))?;
        Ok(values.into_iter().map(ByteBuf::into_vec).collect())
    }

    fn gather_value(&self, value: &[u8], root: &Object<'_>) -> PyResult<Option<Vec<Vec<u8>>>> {
        let call = self.call(root.py(), "gather_value")?;
        let root = call.accept(whole_number("root", root))?;
        let values = call.run(|comm| comm.gather_value(ByteBuf::from(value), root))?;
        Ok(values.map(|values| values.into_iter().map(ByteBuf::into_vec).collect()))
    }

    fn scatter_value(&self, values: Vec<Vec<u8>>, root: &Object<'_>) -> PyResult<Vec<u8>> {
        let call = self.call(root.py(), "scatter_value")?;
        let root = call.accept(whole_number("root", root))?;
        let values = values.into_iter().map(ByteBuf::from).collect();
        Ok(call.run(|comm| comm.scatter_value(Some(values), root))?.into_vec())
    }

    fn all_reduce_value(
        &self,
        py: Python<'_>,
        value: &[u8],
        merge: Py<PyAny>,
    ) -> PyResult<Vec<u8>> {
        let raised = Arc::new(OnceLock::new());
        let slot = raised.clone();
        let merge = move |lower: ByteBuf, upper: ByteBuf| {
            IS_MERGING.set(true);
            let merged = Python::attach(|py| {
                let merged = callback::call(merge.bind(py), (lower.as_slice(), upper.as_slice()))?;
                Ok(ByteBuf::from(merged.extract::<&[u8]>()?))
            });
            IS_MERGING.set(false);
            // Unwinding is how a merge function aborts the group, and this way prints nothing.
            merged.unwrap_or_else(|error: PyErr| {
                resume_unwind(Box::new(slot.get_or_init(|| error).to_string()))
            })
        };
        let call = self.call(py, "all_reduce_value")?;
        let merged = call.run(|comm| comm.all_reduce_value(ByteBuf::from(value), merge));
        raised.get().map_or(merged.map(ByteBuf::into_vec), |error| Err(error.clone_ref(py)))
    }

    fn split(&self, color: &Object<'_>, key: &Object<'_>) -> PyResult<Self> {
        let call = self.call(color.py(), "split")?;
        let color = call.accept(whole_number("color", color))?;
        let key = call.accept(whole_number("key", key))?;
        Ok(self.of_sub_group(binding::asynchronous(&call.run(|comm| comm.split(color, key))?)))
    }

    fn duplicate(&self, py: Python<'_>) -> PyResult<Self> {
        let comm = self.call(py, "duplicate")?.run(blocking::Communicator::duplicate)?;
        Ok(self.of_sub_group(binding::asynchronous(&comm)))
    }

    fn sub_group(&self, py: Python<'_>, ranks: Vec<usize>) -> PyResult<Self> {
        Ok(self.of_sub_group(&binding::sub_group(&self.comm(py)?, &ranks).or_raise(py)?))
    }

    fn recover(&self, py: Python<'_>) -> PyResult<Self> {
        let next = self.call(py, "recover")?.wait(Communicator::recover)?;
        Ok(Self::of_world(next))
    }

    fn coordinator_address(&self, py: Python<'_>) -> PyResult<Option<String>> {
        Ok(binding::coordinator_address(&self.comm(py)?))
    }

    fn set_call_timeout(&self, py: Python<'_>, timeout: Duration) -> PyResult<()> {
        binding::set_call_timeout(&self.comm(py)?, timeout).or_raise(py)
    }

    fn newcomers(&self, py: Python<'_>) -> PyResult<usize> {
        self.call(py, "newcomers")?.run(blocking::Communicator::newcomers)
    }

    fn admit(&self, py: Python<'_>) -> PyResult<Self> {
        let next = self.call(py, "admit")?.wait(Communicator::admit)?;
        Ok(Self::of_world(next))
    }

    fn origins(&self, py: Python<'_>) -> PyResult<Vec<(usize, u64)>> {
        Ok(self.comm(py)?.origins().iter().map(|origin| (origin.rank, origin.finished)).collect())
    }

    fn stats(&self, py: Python<'_>) -> PyResult<(u64, u64, u64, f64, Vec<CallFacts>)> {
        let stats = self.comm(py)?.stats();
        let facts = |call: &CallRecord| {
            let times = [call.started(), call.duration(), call.waited()];
            let seconds = times.map(|time| time.map(|it| it.as_secs_f64()));
            (call.to_string(), call.number(), call.name(), call.is_finished(), seconds)
        };
        let recent = stats.recent_calls.iter().map(facts).collect();
        let Stats { calls, bytes_sent, bytes_received, waited, .. } = stats;
        Ok((calls, bytes_sent, bytes_received, waited.as_secs_f64(), recent))
    }

    fn abort(&self, py: Python<'_>, reason: &str) -> PyResult<()> {
        self.abort_group(py, reason)
    }

    /// Leaves and waits for the others. It raises the group's error only if that is news.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Some(comm) = self.member.comm.get(py)? else { return Ok(()) };
        match waiting::for_thread(py, move || futures::executor::block_on(comm.close())) {
            Ok(Err(error)) if self.reported().knows(&error) => Ok(()),
            outcome => self.reported().raise(py, outcome),
        }
    }

    /// Leaves without waiting for the others.
    fn leave(&self, py: Python<'_>) -> PyResult<()> {
        self.member.comm.take().map_or(Ok(()), |comm| waiting::for_thread(py, || drop(comm)))
    }
}
