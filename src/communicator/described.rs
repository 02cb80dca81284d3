//! The array collectives as values, so that a binding can make or start any of them in one way.

use futures::future::BoxFuture;

use super::calls::{Calls, new_vec, received_counts};
use super::{Communicator, blocking, transfer};
use crate::call::{Buffer, Buffers, Call, Loan};
use crate::compress::Compression;
use crate::error::Result;
use crate::protocol::signature::Kind;
use crate::reduce::{Element, Op};

/// A call without its buffers. Those that work in place use the output; a rank on which they write
/// nothing may give only an input.
#[allow(missing_docs, reason = "each is the handles' method of that name")]
pub enum Collective {
    AllReduce(Op),
    /// The input is the residual, and is written.
    AllReduceCompressed(Op, Compression),
    Reduce(Op, usize),
    ReduceScatter(Op),
    Scan(Op),
    ExclusiveScan(Op),
    Broadcast(usize),
    AllGather,
    AllGatherV,
    Gather(usize),
    GatherV(usize),
    Scatter(usize),
    ScatterV(Vec<usize>, usize),
    AllToAll,
    AllToAllV(Vec<usize>),
    Barrier,
}

/// What a call gives beyond the caller's own buffers.
pub struct Outcome<T> {
    /// The result, if there was no output to hold it.
    pub values: Option<Vec<T>>,
    /// How many elements came from each rank where that may differ, or after a scatter how many the
    /// root had. After a `ScatterV`, only this rank's entry is known: how many it got.
    pub counts: Vec<usize>,
}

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

    /// As [`run`](Self::run), for a compressed sum.
    pub fn run_compressed<T: Element>(
        &self,
        comm: &blocking::Communicator,
        residual: &mut [T],
        data: &mut [T],
    ) -> Result<Outcome<T>> {
        self.run_on(&comm.0, Loan::default().residual(residual).output(data), true)
    }

    /// Queues the call. It drops its buffers the moment it ends, and not when it is awaited.
    pub fn start<T: Element, B: AsRef<[T]> + AsMut<[T]> + Send + 'static>(
        self,
        comm: &Communicator,
        input: Option<B>,
        output: Option<B>,
    ) -> BoxFuture<'static, Result<Outcome<T>>> {
        let is_residual = matches!(self, Self::AllReduceCompressed(..));
        let input = input.map(if is_residual { Buffer::owned } else { Buffer::read_only });
        let (input, output) = (input.unwrap_or_default(), output.map(Buffer::owned));
        let (call, size) =
            (self.describe::<T>(comm.calls::<T>(), input, output), comm.world_size());
        transfer::start(comm, call, move |mut buffers| self.outcome(&mut buffers, size))
    }

    #[inline]
    fn run_on<T: Element>(
        &self,
        comm: &Communicator,
        loan: Loan<'_>,
        has_output: bool,
    ) -> Result<Outcome<T>> {
        let calls = comm.calls::<T>();
        let describe =
            |input, output| self.describe::<T>(calls, input, has_output.then_some(output));
        Ok(self.outcome(&mut *loan.run(&*comm.backend, describe)?, comm.world_size()))
    }

    #[inline]
    fn describe<T: Element>(&self, calls: Calls, input: Buffer, output: Option<Buffer>) -> Call {
        let or_new = |output: Option<Buffer>| output.unwrap_or_else(new_vec::<T>);
        match *self {
            Self::AllReduce(op) => calls.all_reduce(output.unwrap_or_default(), op),
            Self::AllReduceCompressed(op, compression) => {
                calls.all_reduce_compressed(input, output.unwrap_or_default(), op, compression)
            }
            Self::Reduce(op, root) => calls.reduce(output.unwrap_or(input), op, root),
            Self::ReduceScatter(op) => calls.reduce_scatter(input, or_new(output), op),
            Self::Scan(op) => calls.scan(Kind::Scan, output.unwrap_or_default(), op),
            Self::ExclusiveScan(op) => {
                calls.scan(Kind::ExclusiveScan, output.unwrap_or_default(), op)
            }
            Self::Broadcast(root) => calls.broadcast(output.unwrap_or(input), root),
            Self::AllGather => calls.all_gather(input, or_new(output)),
            Self::AllGatherV => calls.all_gather_v(input, or_new(output)),
            Self::Gather(root) => calls.gather(input, or_new(output), root),
            Self::Scatter(root) => calls.scatter(Some(input), or_new(output), root),
            Self::GatherV(root) => calls.gather_v(input, or_new(output), root),
            Self::ScatterV(ref counts, root) => {
                calls.scatter_v(Some((input, counts)), or_new(output), root)
            }
            Self::AllToAll => calls.all_to_all(input, or_new(output)),
            Self::AllToAllV(ref counts) => calls.all_to_all_v(input, counts, or_new(output)),
            Self::Barrier => calls.barrier(),
        }
    }

    #[inline]
    fn outcome<T: Element>(&self, buffers: &mut Buffers, size: usize) -> Outcome<T> {
        let counts = match self {
            Self::AllGatherV | Self::AllToAllV(_) | Self::GatherV(_) | Self::ScatterV(..) => {
                received_counts::<T>(buffers, size)
            }
            Self::Scatter(_) => received_counts::<T>(buffers, buffers.sizes.len()),
            _ => Vec::new(),
        };
        let is_new = buffers.output.is_resizable();
        Outcome { values: is_new.then(|| std::mem::take(&mut buffers.output).into_inner()), counts }
    }
}
