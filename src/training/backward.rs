//! Puts one backward pass's gradients into the buckets, and sends each bucket as soon as it may go.

use bytemuck::cast_slice_mut;
use futures::FutureExt;
use futures::future::BoxFuture;
use half::{bf16, f16};

use super::layout::{Layout, Manifest};
use super::tensor::{Aligned, Float, Form};
use crate::call::OwnFault;
use crate::communicator::blocking::Communicator;
use crate::error::{ErrorKind, Result};
use crate::reduce::{ElementType, Op};
use crate::runtime::block_on;

/// Takes the gradients of one backward pass, by name and in any order.
pub struct Backward<'a> {
    comm: &'a Communicator,
    buckets: &'a mut Buckets,
    weight: f64,
    /// Whether this is the first pass of its sum, and so replaces what the buckets hold.
    is_first: bool,
    /// Whether complete buckets may be sent: no pass follows, and the ranks have agreed on the layout.
    may_send: bool,
    /// The tensors of the very first pass, which wait here until they give the layout.
    loose: Vec<(String, Form, Aligned)>,
    /// Whether each tensor has been given.
    given: Vec<bool>,
    /// How many tensors each bucket still lacks.
    lacking: Vec<usize>,
    fault: Option<OwnFault>,
}

/// The memory of the gradients, and the sums that are under way.
#[derive(Default)]
pub(super) struct Buckets {
    pub layout: Option<Layout>,
    /// A bucket is empty while its sum is under way, or if that sum has failed.
    pub data: Vec<Aligned>,
    /// The buckets in the order in which all ranks send them.
    pub order: Vec<usize>,
    /// The buckets in the order in which the latest pass completed them.
    pub completed: Vec<usize>,
    /// The sums of the first buckets of `order`.
    sent: Vec<BoxFuture<'static, Result<Aligned>>>,
}

/// Evaluates `$body` with `$float` as the type that `$element` names.
macro_rules! with_float {
    ($element:expr, $float:ident => $body:expr) => {
        match $element {
            ElementType::F16 => with_float!(@ $float = f16, $body),
            ElementType::Bf16 => with_float!(@ $float = bf16, $body),
            ElementType::F64 => with_float!(@ $float = f64, $body),
            _ => with_float!(@ $float = f32, $body),
        }
    };
    (@ $float:ident = $type:ty, $body:expr) => {{
        type $float = $type;
        $body
    }};
}

impl Buckets {
    pub fn lay_out(&mut self, manifest: Manifest) {
        self.layout = Some(Layout::new(manifest));
        self.reset();
    }

    /// Forgets any sums that a failure has left unfinished, and replaces the memory that they took.
    pub fn reset(&mut self) {
        self.sent.clear();
        let Some(Layout { buckets, .. }) = &self.layout else { return };
        self.data.resize_with(buckets.len(), Aligned::default);
        for (data, bucket) in self.data.iter_mut().zip(buckets) {
            if data.bytes().len() != bucket.bytes {
                *data = Aligned::zeroed(bucket.bytes);
            }
        }
    }

    /// Starts to sum the next buckets of the order, for as long as they are complete.
    ///
    /// The last bucket stays. A rank whose pass turns out to be faulty never sends it, so no rank can finish
    /// the sum.
    fn send(&mut self, comm: &Communicator, is_complete: impl Fn(usize) -> bool) {
        let Some(Layout { buckets, .. }) = &self.layout else { return };
        while let [bucket, _, ..] = self.order[self.sent.len()..]
            && is_complete(bucket)
        {
            let data = std::mem::take(&mut self.data[bucket]);
            self.sent.push(with_float!(buckets[bucket].element, T => {
                comm.0.all_reduce::<T, _>(data, Op::Sum).boxed()
            }));
        }
    }

    /// Sends the buckets that are left, and waits for all sums.
    pub fn finish(&mut self, comm: &Communicator) -> Result<()> {
        self.send(comm, |_| true);
        if let Some((layout, &last)) = self.layout.as_ref().zip(self.order.last()) {
            let data = &mut self.data[last];
            with_float!(layout.buckets[last].element, T => comm.all_reduce::<T>(data.as_mut(), Op::Sum))?;
        }
        for (sum, &bucket) in self.sent.drain(..).zip(&self.order) {
            self.data[bucket] = block_on(sum)?;
        }
        Ok(())
    }
}

impl<'a> Backward<'a> {
    pub(super) fn new(
        comm: &'a Communicator,
        buckets: &'a mut Buckets,
        weight: f64,
        is_first: bool,
        may_send: bool,
    ) -> Self {
        let (loose, given, lacking, fault) = Default::default();
        let mut pass =
            Self { comm, buckets, weight, is_first, may_send, loose, given, lacking, fault };
        pass.expect_all();
        pass
    }

    /// Adds the gradient of the tensor `name`. Its `values` are copied, and must be in the same order on
    /// every rank.
    ///
    /// Each pass must give the same names, shapes and element types as the first, and each name once. Give
    /// zeros for a tensor that a pass has not used. Anything else fails the sum on every rank, with an error
    /// that names the tensor.
    pub fn add<T: Float>(&mut self, name: &str, shape: &[usize], values: &[T]) {
        let (weight, is_first) = (self.weight, self.is_first);
        let write = |bytes: &mut [u8]| {
            let pairs = cast_slice_mut::<u8, T>(bytes).iter_mut().zip(values);
            if is_first {
                pairs.for_each(|(sum, &value)| *sum = T::zeroed().add_weighted(weight, value));
            } else {
                pairs.for_each(|(sum, &value)| *sum = sum.add_weighted(weight, value));
            }
        };
        match Form::of(shape, values) {
            Err(why) => self.refuse(ErrorKind::InvalidInput, name, &why),
            Ok(form) if self.buckets.layout.is_some() => self.place(name, &form, write),
            Ok(form) => {
                let mut data = Aligned::zeroed(form.bytes());
                write(data.bytes_mut());
                self.loose.push((name.to_owned(), form, data));
            }
        }
    }

    /// Ends the pass. If it was faulty, this fails the group.
    pub(super) fn finish(mut self, bucket_bytes: usize) -> Result<()> {
        if self.buckets.layout.is_none() && self.fault.is_none() {
            let loose = std::mem::take(&mut self.loose);
            let forms = loose.iter().map(|(name, form, _)| (name.clone(), form.clone())).collect();
            self.buckets.lay_out(Manifest { forms, bucket_bytes });
            self.expect_all();
            for (name, form, data) in loose {
                self.place(&name, &form, |bytes| bytes.copy_from_slice(data.bytes()));
            }
        }
        let mut slots = self.buckets.layout.iter().flat_map(|layout| &layout.slots);
        if let Some((name, _)) = slots.find(|(_, slot)| !self.given[slot.number]) {
            self.refuse(ErrorKind::Mismatch, &name.clone(), "is missing");
        }
        self.fault.map_or(Ok(()), |fault| Err(self.comm.0.backend.fail(fault)))
    }

    fn expect_all(&mut self) {
        self.buckets.completed.clear();
        if let Some(Layout { slots, buckets, .. }) = &self.buckets.layout {
            self.given = vec![false; slots.len()];
            self.lacking = buckets.iter().map(|bucket| bucket.tensors).collect();
        }
    }

    /// Has `write` put a tensor into its slot.
    fn place(&mut self, name: &str, form: &Form, write: impl FnOnce(&mut [u8])) {
        let Some(layout) = &self.buckets.layout else { return };
        let Some((slot, known)) = layout.slots.get(name).zip(layout.manifest.forms.get(name))
        else {
            return self.refuse(ErrorKind::Mismatch, name, "was not in the first pass");
        };
        if std::mem::replace(&mut self.given[slot.number], true) {
            return self.refuse(ErrorKind::InvalidInput, name, "is given twice");
        }
        if form != known {
            let why = format!("is {form}, but was {known} in the first pass");
            return self.refuse(ErrorKind::Mismatch, name, &why);
        }
        write(&mut self.buckets.data[slot.bucket].bytes_mut()[slot.bytes.clone()]);
        self.lacking[slot.bucket] -= 1;
        if self.lacking[slot.bucket] == 0 {
            self.buckets.completed.push(slot.bucket);
            if self.may_send {
                self.buckets.send(self.comm, |bucket| self.lacking[bucket] == 0);
            }
        }
    }

    fn refuse(&mut self, kind: ErrorKind, name: &str, why: &str) {
        self.fault.get_or_insert(OwnFault { kind, reason: format!("the gradient {name:?} {why}") });
    }
}
