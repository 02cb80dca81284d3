//! Lets the Python and C bindings make any collective on arrays through one set of methods, in place of a
//! method for each kind.

use super::calls::{Calls, Collective, new_vec};
use super::started::Started;
use super::{Communicator, blocking};
use crate::call::{Buffer, Buffers, Call, Loan};
use crate::error::Result;
use crate::protocol::collective::Shape;
use crate::reduce::Element;

/// What a call gives beyond the caller's own buffers.
pub struct Outcome<T> {
    /// The result, if there was no output to hold it.
    pub values: Option<Vec<T>>,
    /// If the ranks' arrays may differ in length, this is how many elements came from each rank. After
    /// a scatter, its only entry is how many elements this rank got.
    pub counts: Vec<usize>,
}

impl<T: Element> Outcome<T> {
    #[inline]
    fn of(buffers: &mut Buffers) -> Self {
        let (counts, is_new) = (buffers.counts::<T>(), buffers.output.is_resizable());
        Self { values: is_new.then(|| std::mem::take(&mut buffers.output).into_inner()), counts }
    }
}

impl Started {
    /// The outcome of a finished call on elements of the type `T`. Only the first call gets the values.
    pub fn outcome<T: Element>(&self) -> Result<Outcome<T>> {
        self.ticket.read(Outcome::of)
    }
}

/// A call that works in place uses the output buffer. A rank whose buffer the call does not write, such
/// as the root of a broadcast, may give an input instead. Given both, the call takes its data from the input.
impl Collective {
    /// Makes the call on this thread. Each buffer is its slices joined end to end.
    #[inline]
    pub fn run<'a, T: Element>(
        &self,
        comm: &blocking::Communicator,
        inputs: impl ExactSizeIterator<Item = &'a [T]>,
        outputs: impl ExactSizeIterator<Item = &'a mut [T]>,
    ) -> Result<Outcome<T>> {
        let has_output = outputs.len() > 0;
        self.run_on(&comm.0, Loan::default().inputs(inputs).outputs(outputs), has_output)
    }

    /// As [`run`](Self::run), and much quicker, for a small call that repeats a recent call on arrays of
    /// equal lengths. For any other call it does nothing, and returns `None`. A buffer that the call does
    /// not have is an empty slice, but a result must have an output.
    #[inline(always)]
    pub fn repeat<T: Element>(
        &self,
        comm: &blocking::Communicator,
        input: &[T],
        output: &mut [T],
    ) -> Option<Result<()>> {
        comm.0.calls::<T>().repeat(comm.backend(), self, input, output)
    }

    /// As [`run`](Self::run), for elements of the type `T` that may lie at any address. The call must not
    /// reduce them, and each slice must hold whole elements.
    pub fn run_unaligned<'a, T: Element>(
        &self,
        comm: &blocking::Communicator,
        inputs: impl ExactSizeIterator<Item = &'a [u8]>,
        outputs: impl ExactSizeIterator<Item = &'a mut [u8]>,
    ) -> Result<Outcome<T>> {
        assert!(self.op.is_none(), "only calls that move data take unaligned elements");
        let has_output = outputs.len() > 0;
        self.run_on(&comm.0, Loan::default().inputs(inputs).outputs(outputs), has_output)
    }

    /// As [`run`](Self::run), for a compressed sum.
    pub fn run_compressed<T: Element>(
        &self,
        comm: &blocking::Communicator,
        residual: &mut [T],
        data: &mut [T],
    ) -> Result<Outcome<T>> {
        self.run_on(&comm.0, Loan::default().residual(residual).output(data), true)
    }

    /// Starts the call, and leaves it running.
    pub fn start<T: Element, B: AsRef<[T]> + AsMut<[T]> + Send + 'static>(
        &self,
        comm: &Communicator,
        input: Option<B>,
        output: Option<B>,
    ) -> Started {
        let is_residual = self.compression.is_some();
        let input = input.map(if is_residual { Buffer::owned } else { Buffer::read_only });
        let (input, output) = (input.unwrap_or_default(), output.map(Buffer::owned));
        Started::new(comm, self.call::<T>(comm.calls::<T>(), input, output))
    }

    /// As [`start`](Self::start), for memory that needs no owner. Each buffer is its slices joined end to end.
    pub fn start_on_slices<T: Element>(
        &self,
        comm: &Communicator,
        inputs: impl ExactSizeIterator<Item = &'static [T]>,
        outputs: impl ExactSizeIterator<Item = &'static mut [T]>,
    ) -> Started {
        let has_output = outputs.len() > 0;
        let (input, output) = Loan::default().inputs(inputs).outputs(outputs).into_buffers();
        Started::new(comm, self.call::<T>(comm.calls::<T>(), input, has_output.then_some(output)))
    }

    #[inline]
    fn run_on<T: Element>(
        &self,
        comm: &Communicator,
        loan: Loan<'_>,
        has_output: bool,
    ) -> Result<Outcome<T>> {
        let calls = comm.calls::<T>();
        let run = |input, output| {
            comm.backend.run(self.call::<T>(calls, input, has_output.then_some(output)))
        };
        Ok(Outcome::of(&mut *loan.run(run)?))
    }

    #[inline]
    fn call<T: Element>(&self, calls: Calls, input: Buffer, output: Option<Buffer>) -> Call {
        let (input, output) = match output {
            Some(output) => (input, output),
            None if self.kind.describe().shape == Shape::InPlace => (Buffer::default(), input),
            None => (input, new_vec::<T>()),
        };
        calls.collective(self, input, output)
    }
}
