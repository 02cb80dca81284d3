//! Makes the collectives on arrays: turns their Python arguments into a call, and its outcome into Python
//! objects.

use allhands::binding::{self, Collective, Cut, Data, ElementType, Kind, Operator, Shape};
use allhands::{Element, Op, blocking};
use pyo3::prelude::*;

use crate::arguments::{self, check_even_cut, operator, output_for, whole_number};
use crate::array::{Array, CopiedOutput, Meaning, convert, with_type};
use crate::call::Call;
use crate::handle::Handle;
use crate::transfer::Transfer;

type Object<'py> = Bound<'py, PyAny>;

/// Makes the Python form of a call's result.
type Conversion = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

/// A collective with its arrays.
pub struct ArrayCall {
    collective: Collective,
    input: Option<Array>,
    output: Option<Array>,
}

/// The arguments of a collective on arrays. The collective ignores those that it does not take.
pub struct Arguments<'a, 'py> {
    pub array: &'a Object<'py>,
    /// The operator or the counts. No collective takes both.
    pub how: &'a Object<'py>,
    pub root: &'a Object<'py>,
    pub out: Option<&'a Object<'py>>,
    /// A compression and its residual.
    pub lossy: Option<(Object<'py>, Object<'py>)>,
}

/// A barrier, which has no arrays.
impl Default for ArrayCall {
    #[inline(always)]
    fn default() -> Self {
        Self { collective: Collective::of(Kind::Barrier), input: None, output: None }
    }
}

impl ArrayCall {
    /// Fills in a default call. Returning a new call would copy it, which is a noticeable part of a small
    /// call's time.
    pub fn read(&mut self, call: &Call<'_>, given: &Arguments<'_, '_>) -> Result<(), String> {
        let Self { collective, input, output } = self;
        collective.kind = kind_named(call.name)?;
        let description = collective.kind.describe();
        if description.data == Data::Internal {
            return Ok(());
        }
        if collective.kind.is_rooted() {
            collective.root = whole_number("root", given.root)?;
        }
        let is_root = call.comm.rank() == collective.root;
        let (is_in_place, writes) =
            (description.shape == Shape::InPlace, description.writes(is_root));
        let out = given.out.filter(|out| writes && !(is_in_place && out.is(given.array)));
        let is_written = is_in_place && writes && out.is_none();
        let slot = if is_written { &mut *output } else { &mut *input };
        let array = slot.insert(Array::adapt(given.array, is_written)?);
        match description.cut(is_root) {
            Some(Cut::ByCounts) => collective.counts = arguments::counts(given.how, array)?,
            Some(Cut::Evenly) => check_even_cut(array, call.comm.world_size())?,
            None => {}
        }
        if description.operator != Operator::Unused {
            collective.op = Some(operator(given.how, description.operator, array)?);
        }
        if let (Some(out), Some(array)) = (out, &*input) {
            let output = output.insert(output_for(out, array)?);
            if is_in_place {
                output.check_as_long_as(array)?;
            }
            // A compressed sum uses the call's input for its residual, so its data must start in the output.
            if is_in_place && given.lossy.is_some() {
                let (to, from): (&mut [u8], &[u8]) = (output.as_mut(), array.as_ref());
                call.py.detach(|| to.copy_from_slice(from));
            }
        }
        given.lossy.as_ref().map_or(Ok(()), |(format, residual)| self.compress(format, residual))
    }

    /// A call that works in place on `array`.
    pub fn in_place(collective: Collective, array: Array) -> Self {
        Self { collective, input: None, output: Some(array) }
    }

    fn compress(&mut self, compression: &Object<'_>, residual: &Object<'_>) -> Result<(), String> {
        let residual = &*self.input.insert(Array::output(residual)?);
        let is_sum = matches!(self.collective.op, Some(Op::Sum | Op::Average));
        let is_float32 = |it: &Array| it.number == ElementType::F32 && it.meaning == Meaning::Real;
        if !(self.output.as_ref().is_some_and(is_float32) && is_float32(residual) && is_sum) {
            return Err("only a sum or an average of float32 can be compressed".into());
        }
        let unknown = |_| format!("there is no compression {compression:?}");
        self.collective.compression = Some(compression.to_string().parse().map_err(unknown)?);
        Ok(())
    }

    fn number(&self) -> ElementType {
        self.output.as_ref().or(self.input.as_ref()).map_or(ElementType::U8, |array| array.number)
    }

    fn copied_output(&mut self) -> Option<Box<CopiedOutput>> {
        self.output.as_mut()?.copied.take()
    }

    pub fn run(&mut self, call: Call<'_>) -> PyResult<Py<PyAny>> {
        let py = call.py;
        let mut new = None;
        call.run(|comm| with_type!(self.number(), T => self.make::<T>(comm, &mut new)))?;
        self.copied_output().map_or(Ok(()), |output| output.write_back(py))?;
        new.map_or_else(|| Ok(py.None()), |convert| convert(py))
    }

    /// Makes the call, and sets `new` if the result is not in the caller's own array.
    #[inline]
    fn make<T: Element>(
        &mut self,
        comm: &blocking::Communicator,
        new: &mut Option<Conversion>,
    ) -> allhands::Result<()> {
        let Self { collective, input, output } = self;
        if let (Some(residual), Some(data), Some(_)) =
            (&mut *input, &mut *output, collective.compression)
        {
            return collective
                .run_compressed::<T>(comm, residual.as_mut(), data.as_mut())
                .map(drop);
        }
        let read = input.as_ref().map(AsRef::<[T]>::as_ref);
        let mut written = output.as_mut().map(AsMut::<[T]>::as_mut);
        if (written.is_some() || collective.kind.describe().shape == Shape::InPlace)
            && let Some(outcome) = collective.repeat(
                comm,
                read.unwrap_or_default(),
                written.as_deref_mut().unwrap_or_default(),
            )
        {
            return outcome;
        }
        let outcome = collective.run(comm, read.into_iter(), written.into_iter())?;
        if outcome.values.is_some() {
            *new = Some(Box::new(|py| convert(py, outcome)));
        }
        Ok(())
    }

    pub fn start(mut self, handle: &Bound<'_, Handle>, call: &Call<'_>) -> Transfer {
        let (comm, number) = (binding::asynchronous(&call.comm), self.number());
        let copied = self.copied_output();
        let started =
            with_type!(number, T => self.collective.start::<T, _>(comm, self.input, self.output));
        Transfer::new(handle, call.line, Some(started), number, copied)
    }
}

#[inline(always)]
fn kind_named(name: &str) -> Result<Kind, String> {
    let takes_arrays = |kind: &Kind| match kind.describe().data {
        Data::EqualArrays | Data::UnequalArrays => true,
        Data::Values | Data::Internal => *kind == Kind::Barrier,
    };
    let kind = name.parse().ok().filter(takes_arrays);
    kind.ok_or_else(|| "it is no collective on arrays".to_owned())
}

/// Makes a call whose input and output are each a list of flat arrays, as if each list were joined end
/// to end. All the arrays must have one dtype. `argument` is the call's operator, root or counts.
/// Returns the counts of the outcome in items, where a complex number is one item.
pub fn run_on_pieces(
    call: Call<'_>,
    outputs: &[Object<'_>],
    inputs: &[Object<'_>],
    argument: &Object<'_>,
) -> PyResult<Vec<usize>> {
    let collective = Collective::of(call.accept(kind_named(call.name))?);
    let description = collective.kind.describe();
    let take =
        if description.operator == Operator::Unused { Array::at_any_address } else { Array::new };
    let mut outputs: Vec<Array> = call.accept(outputs.iter().map(|it| take(it, true)).collect())?;
    let inputs: Vec<Array> = call.accept(inputs.iter().map(|it| take(it, false)).collect())?;
    let first =
        call.accept(outputs.iter().chain(&inputs).next().ok_or("it has no arrays".into()))?;
    let (number, item_len) = (first.number, first.row_len);
    let read = || {
        if outputs.iter().chain(&inputs).any(|it| it.number != number) {
            return Err("the arrays must have one dtype".to_owned());
        }
        Ok(if description.operator != Operator::Unused {
            collective.op(operator(argument, description.operator, first)?)
        } else if collective.kind.is_rooted() {
            collective.root(whole_number("root", argument)?)
        } else if description.cut(true) == Some(Cut::ByCounts) {
            let counts = argument.extract::<Vec<usize>>().map_err(|error| error.to_string())?;
            collective.counts(Vec::from_iter(counts.iter().map(|it| it.saturating_mul(item_len))))
        } else {
            collective
        })
    };
    let collective = call.accept(read())?;
    let counts = with_type!(number, T => call.run(|comm| {
        let Some(op) = collective.op else {
            let (inputs, outputs) = (inputs.iter().map(Array::as_ref), outputs.iter_mut().map(Array::as_mut));
            return collective.run_unaligned::<T>(comm, inputs, outputs).map(|it| it.counts);
        };
        let outputs = outputs.iter_mut().map(AsMut::<[T]>::as_mut);
        match collective.kind {
            Kind::AllReduce => comm.all_reduce_many(&mut Vec::from_iter(outputs), op).map(|()| Vec::new()),
            _ => collective.run(comm, inputs.iter().map(Array::as_ref), outputs).map(|it| it.counts),
        }
    }))?;
    Ok(counts.into_iter().map(|count| count / item_len.max(1)).collect())
}
