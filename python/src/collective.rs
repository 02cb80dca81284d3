//! The array collectives: from their arguments to a call, and from its outcome to Python objects.

use allhands::binding::{self, Collective, Outcome};
use allhands::{Op, blocking};
use bytemuck::Pod;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::arguments::{
    self, cuttable, operator, operator_with_identity, output_for, whole_number,
};
use crate::array::{Array, CopiedOutput, Meaning, Number, into_bits, with_type};
use crate::call::Call;

type Object<'py> = Bound<'py, PyAny>;

/// Makes the Python form of a call's result.
pub type Conversion = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

pub struct Request {
    collective: Collective,
    input: Option<Array>,
    output: Option<Array>,
}

impl Request {
    /// `name` and `arguments` are as `_communicator.py` gives them.
    pub fn read(
        comm: &blocking::Communicator,
        name: &str,
        arguments: &[Object<'_>],
    ) -> Result<Self, String> {
        let (rank, size) = (comm.rank(), comm.world_size());
        let root_of = |root| whole_number("root", root);
        let (input, output) = (|it| Array::adapt(it, false), |it| Array::adapt(it, true));
        let cut = |array, parts| cuttable(input(array)?, parts);
        Ok(match (name, arguments) {
            ("all_reduce", [array, op]) => {
                let array = output(array)?;
                Self::on(Collective::AllReduce(operator(op, &array)?), array)
            }
            ("all_reduce", [array, op, compression, residual]) => {
                Self::compressed(output(array)?, op, compression, Array::output(residual)?)?
            }
            ("reduce", [array, op, root]) => {
                let root = root_of(root)?;
                let array = Array::adapt(array, rank == root)?;
                Self::on(Collective::Reduce(operator(op, &array)?, root), array)
            }
            ("reduce_scatter", [array, op]) => {
                let array = cut(array, size)?;
                Self::on(Collective::ReduceScatter(operator(op, &array)?), array)
            }
            ("scan", [array, op]) => {
                let array = output(array)?;
                Self::on(Collective::Scan(operator(op, &array)?), array)
            }
            ("exclusive_scan", [array, op]) => {
                let array = output(array)?;
                Self::on(Collective::ExclusiveScan(operator_with_identity(op, &array)?), array)
            }
            ("broadcast", [array, root]) => {
                let root = root_of(root)?;
                Self::on(Collective::Broadcast(root), Array::adapt(array, rank != root)?)
            }
            ("all_gather", [array]) => Self::on(Collective::AllGather, input(array)?),
            ("all_gather", [array, out]) => {
                let array = input(array)?;
                Self {
                    output: Some(output_for(out, &array)?),
                    ..Self::on(Collective::AllGather, array)
                }
            }
            ("all_gather_v", [array]) => Self::on(Collective::AllGatherV, input(array)?),
            ("gather", [array, root]) => {
                Self::on(Collective::Gather(root_of(root)?), input(array)?)
            }
            ("scatter", [array, root]) => {
                let root = root_of(root)?;
                Self::on(
                    Collective::Scatter(root),
                    cut(array, if rank == root { size } else { 1 })?,
                )
            }
            ("gather_v", [array, root]) => {
                Self::on(Collective::GatherV(root_of(root)?), input(array)?)
            }
            ("scatter_v", [array, counts, root]) => {
                let (array, root) = (input(array)?, root_of(root)?);
                let counts =
                    if rank == root { arguments::counts(counts, &array)? } else { Vec::new() };
                Self::on(Collective::ScatterV(counts, root), array)
            }
            ("all_to_all", [array]) => Self::on(Collective::AllToAll, cut(array, size)?),
            ("all_to_all_v", [array, counts]) => {
                let array = input(array)?;
                Self::on(Collective::AllToAllV(arguments::counts(counts, &array)?), array)
            }
            ("barrier", []) => Self { collective: Collective::Barrier, input: None, output: None },
            _ => return Err(format!("it does not take {} arguments", arguments.len())),
        })
    }

    /// A call with one array, which is its output if it may be written.
    pub fn on(collective: Collective, array: Array) -> Self {
        match array.is_output {
            true => Self { collective, input: None, output: Some(array) },
            false => Self { collective, input: Some(array), output: None },
        }
    }

    fn compressed(
        array: Array,
        op: &Object<'_>,
        compression: &Object<'_>,
        residual: Array,
    ) -> Result<Self, String> {
        let op = operator(op, &array)?;
        let is_float32 = |it: &Array| it.number == Number::F32 && it.meaning == Meaning::Real;
        if !(is_float32(&array) && is_float32(&residual) && matches!(op, Op::Sum | Op::Average)) {
            return Err("only a sum or an average of float32 can be compressed".into());
        }
        let unknown = |_| format!("there is no compression {compression:?}");
        let collective =
            Collective::AllReduceCompressed(op, compression.to_string().parse().map_err(unknown)?);
        Ok(Self { collective, input: Some(residual), output: Some(array) })
    }

    fn number(&self) -> Number {
        self.output.as_ref().or(self.input.as_ref()).map_or(Number::U8, |array| array.number)
    }

    pub fn copied_output(&mut self) -> Option<CopiedOutput> {
        self.output.as_mut()?.copied.take()
    }

    pub fn run(mut self, call: Call<'_>) -> PyResult<Py<PyAny>> {
        let py = call.py;
        with_type!(self.number(), T => {
            let Self { collective, input, output } = &mut self;
            let outcome = call.run(|comm| match (input, output) {
                (Some(residual), Some(data)) if residual.is_output => {
                    collective.run_compressed(comm, residual.values_mut::<T>(), data.values_mut())
                }
                (input, output) => {
                    collective.run(comm, input.iter().map(Array::values), output.iter_mut().map(Array::values_mut))
                }
            })?;
            self.copied_output().map_or(Ok(()), |output| output.write_back(py))?;
            convert(py, outcome)
        })
    }

    pub fn start(self, call: &Call<'_>) -> BoxFuture<'static, allhands::Result<Conversion>> {
        let comm = binding::asynchronous(&call.comm);
        with_type!(self.number(), T => {
            let later = |outcome| Box::new(|py: Python<'_>| convert(py, outcome)) as Conversion;
            self.collective.start::<T, _>(comm, self.input, self.output).map_ok(later).boxed()
        })
    }
}

/// `None` after a call in place, and otherwise the new array's bits and the counts.
fn convert<T: Pod>(py: Python<'_>, Outcome { values, counts }: Outcome<T>) -> PyResult<Py<PyAny>> {
    values.map(|values| (into_bits(py, values), counts)).into_py_any(py)
}

/// Makes a call whose buffers are flat arrays of one dtype, as if those were joined end to end.
/// `argument` is its operator, root or counts. Returns the counts of the outcome, in items.
pub fn run_on_pieces(
    call: Call<'_>,
    outputs: &[Object<'_>],
    inputs: &[Object<'_>],
    argument: &Object<'_>,
) -> PyResult<Vec<usize>> {
    let mut outputs: Vec<Array> = call.accept(outputs.iter().map(Array::output).collect())?;
    let inputs: Vec<Array> = call.accept(inputs.iter().map(Array::input).collect())?;
    let first =
        call.accept(outputs.iter().chain(&inputs).next().ok_or("it has no arrays".into()))?;
    let (number, item_len) = (first.number, first.row_len);
    let read = || match call.name {
        _ if outputs.iter().chain(&inputs).any(|it| it.number != number) => {
            Err("the arrays must have one dtype".to_owned())
        }
        "all_reduce" => Ok(Collective::AllReduce(operator(argument, first)?)),
        "reduce_scatter" => Ok(Collective::ReduceScatter(operator(argument, first)?)),
        "broadcast" => Ok(Collective::Broadcast(whole_number("root", argument)?)),
        "all_gather" => Ok(Collective::AllGather),
        "all_gather_v" => Ok(Collective::AllGatherV),
        "gather" => Ok(Collective::Gather(whole_number("root", argument)?)),
        "scatter" => Ok(Collective::Scatter(whole_number("root", argument)?)),
        "all_to_all_v" => {
            let counts = argument.extract::<Vec<usize>>().map_err(|error| error.to_string())?;
            Ok(Collective::AllToAllV(counts.iter().map(|it| it.saturating_mul(item_len)).collect()))
        }
        _ => Err("it cannot be made on several arrays".to_owned()),
    };
    let collective = call.accept(read())?;
    let counts = with_type!(number, T => call.run(|comm| {
        let outputs = outputs.iter_mut().map(Array::values_mut::<T>);
        match collective {
            Collective::AllReduce(op) => comm.all_reduce_many(&mut Vec::from_iter(outputs), op).map(|()| Vec::new()),
            _ => collective.run(comm, inputs.iter().map(Array::values), outputs).map(|it| it.counts),
        }
    }))?;
    Ok(counts.into_iter().map(|count| count / item_len.max(1)).collect())
}
