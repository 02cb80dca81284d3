//! Sums gradients by name over passes and ranks.

use std::fmt::Display;
use std::sync::{Arc, Weak};

use bytemuck::cast_slice;

use super::backward::{Backward, Buckets};
use super::layout::Manifest;
use super::sampler::{MicroBatch, Sampler};
use super::stop::Stop;
use super::tensor::Float;
use crate::call::Backend;
use crate::communicator::blocking::Communicator;
use crate::error::{Error, ErrorKind, Result};
use crate::reduce::ElementType;

/// A model's gradients, which are summed over the ranks by name.
///
/// The ranks may give their tensors in any order, such as a `HashMap`'s. The sums have the same bits on
/// every rank, and the order does not change them.
///
/// The tensors are packed into buckets by name. The first sum in each group checks that all ranks have the
/// same tensors, and notes the order in which rank 0 completes the buckets. Later sums exchange no names.
/// They send the buckets in that order, each as soon as it is complete, while the program computes the next.
///
/// ```
/// use allhands::training::Gradients;
/// use allhands::{Config, Error, blocking};
///
/// let comm = blocking::Communicator::join(Config::from_env()?)?;
/// let mut gradients = Gradients::new();
/// gradients.sum(&comm, |backward| {
///     backward.add("output.bias", &[2], &[0.5f32, 1.0]);
///     backward.add("hidden.weight", &[2, 3], &[0.25f32; 6]);
///     Ok::<_, Error>(())
/// })?;
/// assert_eq!(gradients.get::<f32>("output.bias")?[1], comm.world_size() as f32);
/// # Ok::<(), Error>(())
/// ```
pub struct Gradients {
    bucket_bytes: usize,
    buckets: Buckets,
    /// The group whose ranks have agreed on the layout and the order.
    group: Option<Weak<dyn Backend>>,
    /// Whether the latest sum has succeeded.
    is_summed: bool,
}

impl Default for Gradients {
    fn default() -> Self {
        Self::new()
    }
}

impl Gradients {
    /// Gradients in buckets of 8 MiB. The first sum says which tensors there are.
    pub fn new() -> Self {
        Self::with_bucket_bytes(8 << 20)
    }

    /// Gradients in buckets of up to this size, which must be the same on all ranks. A larger tensor has a
    /// bucket to itself.
    pub fn with_bucket_bytes(bucket_bytes: usize) -> Self {
        Self { bucket_bytes, buckets: Buckets::default(), group: None, is_summed: false }
    }

    /// Sums over all ranks the gradients that `gradient` [adds](Backward::add). It is a collective, so
    /// `gradient` must make no other collective on `comm`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Mismatch`] or [`ErrorKind::InvalidInput`] on every rank, if any rank's tensors are
    /// wrong. An error of `gradient` aborts the group. After a failure, the same `Gradients` can be used in
    /// the next group.
    pub fn sum<E: From<Error> + Display>(
        &mut self,
        comm: &Communicator,
        mut gradient: impl FnMut(&mut Backward<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.weighted(comm, &[1.0], |_, backward| gradient(backward)).map_err(Stop::into_error)
    }

    /// As [`sum`](Self::sum), but gives the mean over the sampler's present batch. It calls `gradient` for
    /// each of this rank's micro-batches, to add the mean gradient of that micro-batch. All ranks must have
    /// the same sampler, which they have [widened](Sampler::widen) to the group.
    pub fn mean<E: From<Error> + Display>(
        &mut self,
        comm: &Communicator,
        sampler: &Sampler,
        gradient: impl FnMut(&MicroBatch, &mut Backward<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        self.try_mean(comm, sampler, gradient).map_err(Stop::into_error)
    }

    /// The result of the latest sum or mean for the tensor `name`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if there is no such tensor of `T`, or if the latest sum has failed.
    pub fn get<T: Float>(&self, name: &str) -> Result<&[T]> {
        let refuse =
            |why| Error::new(ErrorKind::InvalidInput, format!("the gradient {name:?} {why}"));
        let layout = self.buckets.layout.as_ref().filter(|_| self.is_summed);
        let layout = layout.ok_or_else(|| refuse("has not been summed".to_owned()))?;
        let slot = layout.slots.get(name).ok_or_else(|| refuse("was never added".to_owned()))?;
        let (element, wanted) = (layout.buckets[slot.bucket].element, ElementType::of::<T>());
        if element != wanted {
            return Err(refuse(format!("is of {element}, not of {wanted}")));
        }
        Ok(cast_slice(&self.buckets.data[slot.bucket].bytes()[slot.bytes.clone()]))
    }

    pub(super) fn try_mean<E: From<Error> + Display>(
        &mut self,
        comm: &Communicator,
        sampler: &Sampler,
        mut gradient: impl FnMut(&MicroBatch, &mut Backward<'_>) -> Result<(), E>,
    ) -> Result<(), Stop<E>> {
        let share = sampler.share(comm.rank(), comm.world_size());
        let weights = Vec::from_iter(share.iter().map(|it| it.weight));
        self.weighted(comm, &weights, |pass, backward| gradient(&share[pass], backward))
    }

    /// Makes one pass for each weight, and sums over passes and ranks. Rank 0 must have a pass.
    fn weighted<E: From<Error> + Display>(
        &mut self,
        comm: &Communicator,
        weights: &[f64],
        mut gradient: impl FnMut(usize, &mut Backward<'_>) -> Result<(), E>,
    ) -> Result<(), Stop<E>> {
        let group = Arc::downgrade(&comm.0.backend);
        let is_agreed = self.group.as_ref().is_some_and(|known| known.ptr_eq(&group));
        self.is_summed = false;
        self.buckets.reset();
        for (pass, &weight) in weights.iter().enumerate() {
            let may_send = is_agreed && pass + 1 == weights.len();
            let mut backward = Backward::new(comm, &mut self.buckets, weight, pass == 0, may_send);
            gradient(pass, &mut backward).map_err(|error| Stop::aborting(comm, error))?;
            backward.finish(self.bucket_bytes)?;
        }
        if !is_agreed {
            self.agree(comm)?;
            self.group = Some(group);
        }
        if weights.is_empty() {
            self.buckets.data.iter_mut().for_each(|data| data.bytes_mut().fill(0));
        }
        self.buckets.finish(comm)?;
        self.is_summed = true;
        Ok(())
    }

    fn agree(&mut self, comm: &Communicator) -> Result<()> {
        let buckets = &mut self.buckets;
        let manifest = Manifest::agree(comm, buckets.layout.as_ref().map(|it| &it.manifest))?;
        if buckets.layout.is_none() {
            buckets.lay_out(manifest);
        }
        // The order may differ from run to run, since it changes no bit of any sum.
        buckets.order = comm.broadcast_value(Some(buckets.completed.clone()), 0)?;
        Ok(())
    }
}
