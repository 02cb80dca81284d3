//! A collective whose arguments have been checked, and the two ways to make it.

use allhands::binding::{self, Collective, Started};
use allhands::blocking::Communicator;

use crate::error::Failure;
use crate::memory::Region;
use crate::types::{allhands_datatype_t, with_type};

/// The regions that make up one buffer. Most buffers have a single region, which needs no allocation.
pub enum Regions {
    None,
    One(Region),
    Many(Vec<Region>),
}

impl From<Region> for Regions {
    #[inline]
    fn from(region: Region) -> Self {
        Self::One(region)
    }
}

impl Regions {
    #[inline(always)]
    fn as_mut_slice(&mut self) -> &mut [Region] {
        match self {
            Self::None => &mut [],
            Self::One(region) => std::slice::from_mut(region),
            Self::Many(regions) => regions,
        }
    }
}

pub struct Plan {
    call: Collective,
    inputs: Regions,
    outputs: Regions,
    remainder: Remainder,
}

/// What a plan still needs once its call has started.
pub struct Remainder {
    datatype: allhands_datatype_t,
    /// How many elements the caller expects from each rank, beginning with `first_sender`.
    expected: Vec<usize>,
    first_sender: usize,
    /// The memory of a copied input.
    copy: Vec<u64>,
}

impl Plan {
    #[inline(always)]
    pub fn new(
        call: Collective,
        datatype: allhands_datatype_t,
        inputs: impl Into<Regions>,
        outputs: impl Into<Regions>,
    ) -> Self {
        let remainder =
            Remainder { datatype, expected: Vec::new(), first_sender: 0, copy: Vec::new() };
        let mut plan = Self { call, inputs: inputs.into(), outputs: outputs.into(), remainder };
        if Region::any_overlap(plan.inputs.as_mut_slice(), plan.outputs.as_mut_slice()) {
            // SAFETY: the copy stays in the remainder, which outlives the call.
            let (copy, region) = unsafe { Region::copy_of(plan.inputs.as_mut_slice(), datatype) };
            (plan.remainder.copy, plan.inputs) = (copy, region.into());
        }
        plan
    }

    pub fn expecting(mut self, first_sender: usize, counts: Vec<usize>) -> Self {
        (self.remainder.first_sender, self.remainder.expected) = (first_sender, counts);
        self
    }

    #[inline(always)]
    pub fn run(mut self, comm: &Communicator) -> Result<(), Failure> {
        let (inputs, outputs) = (self.inputs.as_mut_slice(), self.outputs.as_mut_slice());
        if let ([] | [_], [] | [_]) = (&*inputs, &*outputs) {
            let repeated = with_type!(self.remainder.datatype, T => {
                let input = inputs.first().map_or(&[][..], AsRef::<[T]>::as_ref);
                self.call.repeat(comm, input, outputs.first_mut().map_or(&mut [], AsMut::as_mut))
            });
            if let Some(outcome) = repeated {
                return Ok(outcome?);
            }
        }
        let counts = run(&self.call, comm, self.remainder.datatype, inputs, outputs)?;
        self.remainder.check_counts(&counts)
    }

    /// # Safety
    ///
    /// The remainder must be kept, and the regions must stay valid, until the call has finished.
    pub unsafe fn start(mut self, comm: &Communicator) -> Result<(Started, Remainder), Failure> {
        let (inputs, outputs) = (self.inputs.as_mut_slice(), self.outputs.as_mut_slice());
        let started = with_type!(self.remainder.datatype, T => {
            let (inputs, outputs) = (inputs.iter().map(|it| it.lend::<T>()), outputs.iter_mut().map(|it| it.lend_mut()));
            self.call.start_on_slices(binding::asynchronous(comm), inputs, outputs)
        });
        Ok((started, self.remainder))
    }
}

#[inline(never)]
fn run(
    call: &Collective,
    comm: &Communicator,
    datatype: allhands_datatype_t,
    inputs: &[Region],
    outputs: &mut [Region],
) -> Result<Vec<usize>, Failure> {
    with_type!(datatype, T => {
        Ok(call.run::<T>(comm, inputs.iter().map(AsRef::as_ref), outputs.iter_mut().map(AsMut::as_mut))?.counts)
    })
}

impl Remainder {
    /// Checks the outcome of a finished call.
    pub fn check(&self, started: &Started) -> Result<(), Failure> {
        self.check_counts(&with_type!(self.datatype, T => started.outcome::<T>()?.counts))
    }

    #[inline(always)]
    fn check_counts(&self, counts: &[usize]) -> Result<(), Failure> {
        let mut parts = counts.iter().zip(&self.expected).zip(self.first_sender..);
        match parts.find(|((sent, expected), _)| sent != expected) {
            Some(((sent, expected), rank)) => {
                Err(format!("rank {rank} sent {sent} elements, not {expected}").into())
            }
            None => Ok(()),
        }
    }
}
