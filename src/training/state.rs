//! The program's state, in a form that can be sent to other ranks and written to a file.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::Range;

use bytemuck::{cast_slice, try_cast_slice};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::summary::Summary;
use super::tensor::{Aligned, Form};
use crate::communicator::blocking::Communicator;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::value;
use crate::reduce::Element;

/// A snapshot is broadcast in pieces of this size, so a rank that only passes it on needs no more memory.
const PIECE_BYTES: usize = 16 << 20;

/// All that training changes: the weights, the optimizer's state, and anything else that a step keeps.
///
/// [`Training`](super::Training) saves the state to write a checkpoint, to give it to a rank that lacks it,
/// and now and then to compare it between the ranks. It loads a snapshot only when all of it has arrived.
pub trait State {
    /// The program's error type, such as `anyhow::Error`, `Box<dyn Error>` or this crate's [`Error`].
    type Error: From<Error> + Display;

    /// Puts the whole state into an empty `snapshot`. It must make no collective.
    fn save(&self, snapshot: &mut Snapshot) -> Result<(), Self::Error>;

    /// Replaces the whole state by what another rank, or an earlier run, has saved. It must read every
    /// part of the `snapshot`, and make no collective.
    fn load(&mut self, snapshot: &Snapshot) -> Result<(), Self::Error>;
}

/// A copy of a [`State`], made of named tensors of any size and named serde values.
#[derive(Default)]
pub struct Snapshot {
    pub(super) parts: Parts,
    pub(super) data: Aligned,
    /// The names that the program has asked for.
    loaded: Mutex<BTreeSet<String>>,
}

pub(super) type Parts = BTreeMap<String, Part>;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Part {
    /// A serde value has no form.
    form: Option<Form>,
    bytes: Range<usize>,
}

impl Snapshot {
    /// Copies a tensor into the snapshot.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if the name is taken, or if the values do not fit the shape.
    pub fn put_tensor<T: Element>(
        &mut self,
        name: &str,
        shape: &[usize],
        values: &[T],
    ) -> Result<()> {
        let form =
            Form::of(shape, values).map_err(|why| fault(ErrorKind::InvalidInput, name, why))?;
        self.put(name, Some(form), cast_slice(values))
    }

    /// Copies a serde value of up to 2 GiB into the snapshot. Many numbers are much quicker as a tensor.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if the name is taken, or if the value cannot be serialised.
    pub fn put_value<V: Serialize + DeserializeOwned>(
        &mut self,
        name: &str,
        value: &V,
    ) -> Result<()> {
        let unfit = |why| fault(ErrorKind::InvalidInput, name, format!("cannot be saved: {why}"));
        self.put(name, None, &value::encode(value).map_err(unfit)?)
    }

    /// The values of the tensor `name`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Mismatch`] if the snapshot has no such tensor of this element type and shape.
    pub fn tensor<T: Element>(&self, name: &str, shape: &[usize]) -> Result<&[T]> {
        let bytes = self.get(name, Some(Form::new::<T>(shape)))?;
        try_cast_slice(bytes).map_err(|_| fault(ErrorKind::Mismatch, name, "is malformed"))
    }

    /// The shape of the tensor `name`, if there is one. It serves a state whose tensors come and go, or
    /// change their size.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.parts.get(name)?.form.as_ref()?.shape)
    }

    /// The serde value `name`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Mismatch`] if the snapshot has no such value, or if it cannot be read as a `V`.
    pub fn value<V: DeserializeOwned>(&self, name: &str) -> Result<V> {
        let unfit = |why| fault(ErrorKind::Mismatch, name, format!("cannot be loaded: {why}"));
        value::decode(self.get(name, None)?).map_err(unfit)
    }

    pub(super) fn new(parts: Parts, data: Aligned) -> Self {
        Self { parts, data, ..Self::default() }
    }

    /// Has `state` load this snapshot. A part that it leaves out means that it is another model.
    pub(super) fn load_into<S: State>(&self, state: &mut S) -> Result<(), S::Error> {
        state.load(self)?;
        let loaded = std::mem::take(&mut *self.loaded.lock());
        match self.parts.keys().find(|&name| !loaded.contains(name)) {
            Some(name) => {
                Err(fault(ErrorKind::Mismatch, name, "was saved, but is not loaded").into())
            }
            None => Ok(()),
        }
    }

    /// A summary of each tensor of floats.
    pub(super) fn summaries(&self) -> BTreeMap<String, Summary> {
        let summary = |(name, Part { form, bytes }): (&String, &Part)| {
            Some((name.clone(), form.as_ref()?.summary(&self.data.bytes()[bytes.clone()])?))
        };
        self.parts.iter().filter_map(summary).collect()
    }

    fn put(&mut self, name: &str, form: Option<Form>, bytes: &[u8]) -> Result<()> {
        if self.parts.contains_key(name) {
            return Err(fault(ErrorKind::InvalidInput, name, "is given twice"));
        }
        let start = self.data.push(bytes);
        self.parts.insert(name.to_owned(), Part { form, bytes: start..start + bytes.len() });
        Ok(())
    }

    fn get(&self, name: &str, wanted: Option<Form>) -> Result<&[u8]> {
        let mismatch = |why: &str| fault(ErrorKind::Mismatch, name, why);
        let Part { form, bytes } = self.parts.get(name).ok_or_else(|| mismatch("was not saved"))?;
        self.loaded.lock().insert(name.to_owned());
        if *form != wanted {
            let [saved, wanted] =
                [form, &wanted].map(|it| it.as_ref().map_or("a value".to_owned(), Form::to_string));
            return Err(mismatch(&format!("was saved as {saved}, but is loaded as {wanted}")));
        }
        let is_whole = |it: &&[u8]| form.as_ref().is_none_or(|form| form.bytes() == it.len());
        self.data
            .bytes()
            .get(bytes.clone())
            .filter(is_whole)
            .ok_or_else(|| mismatch("is malformed"))
    }

    /// Sends the snapshot of `root`, which is the only rank to have one. Returns it on each rank that
    /// `keeps` it.
    pub(super) fn broadcast(
        comm: &Communicator,
        own: Option<Self>,
        root: usize,
        keeps: bool,
    ) -> Result<Option<Self>> {
        let index = own.as_ref().map(|it| (it.parts.clone(), it.data.bytes().len()));
        let (parts, len) = comm.broadcast_value(index, root)?;
        let is_whole = keeps || own.is_some();
        let room = if is_whole { len } else { len.min(PIECE_BYTES) };
        let mut data = own.map_or_else(|| Aligned::zeroed(room), |it| it.data);
        for start in (0..len).step_by(PIECE_BYTES) {
            let rest = &mut data.bytes_mut()[if is_whole { start } else { 0 }..];
            comm.broadcast(&mut rest[..PIECE_BYTES.min(len - start)], root)?;
        }
        Ok(keeps.then(|| Self::new(parts, data)))
    }
}

fn fault(kind: ErrorKind, name: &str, why: impl Display) -> Error {
    Error::new(kind, format!("the state's {name:?} {why}"))
}
