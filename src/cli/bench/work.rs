//! The calls that are timed, and the check of their results.

use crate::Op;
use crate::blocking::Communicator;
use crate::cli::Outcome;

/// Displays as its name on the command line.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Collective {
    /// In-place sum
    AllReduce,
    /// From each rank in turn, so that no root can run ahead
    Broadcast,
    /// Of parts of the given size, into an existing buffer
    AllGather,
}

pub struct Work {
    collective: Collective,
    buffer: Vec<f32>,
    gathered: Vec<f32>,
    root: usize,
}

/// Small whole numbers, so that sums are exact in any order.
fn input(rank: usize, index: usize) -> f32 {
    (index % 61 + rank % 67) as f32
}

impl Work {
    pub fn new(collective: Collective, comm: &Communicator, bytes: usize) -> Outcome<Self> {
        let allocate = |len| {
            bytemuck::try_zeroed_vec(len).map_err(|()| format!("cannot allocate {len} floats"))
        };
        let len = bytes / size_of::<f32>();
        let parts = if collective == Collective::AllGather { comm.world_size() } else { 0 };
        Ok(Self { collective, buffer: allocate(len)?, gathered: allocate(len * parts)?, root: 0 })
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.buffer[..])
    }

    /// The bytes that must cross each rank's link, which makes world sizes comparable.
    pub fn bus_bytes(&self, world_size: usize) -> f64 {
        let n = world_size as f64;
        self.bytes() as f64
            * match self.collective {
                Collective::AllReduce => 2.0 * (n - 1.0) / n,
                Collective::Broadcast => (n - 1.0).min(1.0),
                Collective::AllGather => n - 1.0,
            }
    }

    /// Repeated sums overflow to infinity, which takes no longer to add.
    pub fn call(&mut self, comm: &Communicator) -> Outcome<()> {
        match self.collective {
            Collective::AllReduce => comm.all_reduce(&mut self.buffer, Op::Sum)?,
            Collective::AllGather => comm.all_gather_into(&self.buffer, &mut self.gathered)?,
            Collective::Broadcast => {
                self.root = (self.root + 1) % comm.world_size();
                comm.broadcast(&mut self.buffer, self.root)?;
            }
        }
        Ok(())
    }

    /// Makes one call on fresh input, and compares every element of the result.
    pub fn check(&mut self, comm: &Communicator) -> Outcome<()> {
        let (rank, n, len) = (comm.rank(), comm.world_size(), self.buffer.len());
        self.buffer.iter_mut().enumerate().for_each(|(index, value)| *value = input(rank, index));
        self.gathered.fill(f32::NAN);
        self.call(comm)?;
        let sum_at_0: f32 = (0..n).map(|rank| input(rank, 0)).sum();
        let expected = |index| match self.collective {
            Collective::AllReduce => sum_at_0 + n as f32 * input(0, index),
            Collective::Broadcast => input(self.root, index),
            Collective::AllGather => input(index / len, index % len),
        };
        let result =
            if self.collective == Collective::AllGather { &self.gathered } else { &self.buffer };
        match result.iter().enumerate().find(|&(index, &value)| value != expected(index)) {
            Some((index, value)) => {
                Err(format!("element {index} is {value}, not {}", expected(index)).into())
            }
            None => Ok(()),
        }
    }
}
