//! The types and shapes of tensors, and memory that holds tensors of any element type.

use std::fmt;

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use super::summary::Summary;
use crate::reduce::{Element, ElementType};

/// The element type of a gradient: `f32`, `f64`, or the `half` crate's `f16` or `bf16`.
pub trait Float: Element + sealed::Weighted {}

pub(super) mod sealed {
    pub trait Weighted: Copy {
        /// `self + weight * value`
        fn add_weighted(self, weight: f64, value: Self) -> Self;
    }
}

macro_rules! floats {
    ($($float:ty: $wide:ty, $narrow:expr;)*) => {$(
        impl sealed::Weighted for $float {
            #[inline]
            fn add_weighted(self, weight: f64, value: Self) -> Self {
                $narrow(<$wide>::from(self) + weight as $wide * <$wide>::from(value))
            }
        }
        impl Float for $float {}
    )*};
}

floats! {
    f16: f32, f16::from_f32;
    bf16: f32, bf16::from_f32;
    f32: f32, f32::from;
    f64: f64, f64::from;
}

/// A tensor's element type and shape. It displays as in `f32 [3, 4]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Form {
    pub element: ElementType,
    pub shape: Vec<usize>,
}

impl Form {
    pub fn new<T: Element>(shape: &[usize]) -> Self {
        Self { element: ElementType::of::<T>(), shape: shape.to_vec() }
    }

    /// The form of `values`, or the end of a sentence that says why they do not have this `shape`.
    pub fn of<T: Element>(shape: &[usize], values: &[T]) -> Result<Self, String> {
        let form = Self::new::<T>(shape);
        if form.bytes() != size_of_val(values) {
            return Err(format!(
                "has {} values, which do not fit the shape {shape:?}",
                values.len()
            ));
        }
        Ok(form)
    }

    /// The summary of a tensor of this form, if its values are floats.
    pub fn summary(&self, bytes: &[u8]) -> Option<Summary> {
        match self.element {
            ElementType::F16 => Some(Summary::of::<f16>(cast_slice(bytes))),
            ElementType::Bf16 => Some(Summary::of::<bf16>(cast_slice(bytes))),
            ElementType::F32 => Some(Summary::of::<f32>(cast_slice(bytes))),
            ElementType::F64 => Some(Summary::of::<f64>(cast_slice(bytes))),
            _ => None,
        }
    }

    pub fn bytes(&self) -> usize {
        self.shape.iter().fold(self.element.size(), |bytes, &length| bytes.saturating_mul(length))
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.element, self.shape)
    }
}

/// Bytes that are aligned for any element type.
#[derive(Default)]
pub(super) struct Aligned {
    words: Vec<u64>,
    len: usize,
}

impl Aligned {
    pub fn zeroed(len: usize) -> Self {
        Self { words: vec![0; len.div_ceil(size_of::<u64>())], len }
    }

    pub fn bytes(&self) -> &[u8] {
        &cast_slice(&self.words)[..self.len]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut cast_slice_mut(&mut self.words)[..self.len]
    }

    /// Appends `bytes` at the next aligned position, and returns that position.
    pub fn push(&mut self, bytes: &[u8]) -> usize {
        let start = size_of_val(&self.words[..]);
        self.len = start + bytes.len();
        self.words.resize(self.len.div_ceil(size_of::<u64>()), 0);
        self.bytes_mut()[start..].copy_from_slice(bytes);
        start
    }
}

impl<T: Element> AsMut<[T]> for Aligned {
    fn as_mut(&mut self) -> &mut [T] {
        cast_slice_mut(self.bytes_mut())
    }
}
