//! Element types, operators, and the kernels that reduce buffers with them.

mod copy;
mod dispatch;
mod halves;
mod identity;
mod kernels;
mod streaming;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

pub(crate) use copy::copy;
pub(crate) use dispatch::vectorised;
pub(crate) use identity::fill_with_identity;
pub(crate) use kernels::{Kernel, combine, divide, kernel};
pub(crate) use streaming::{copy_past_cache, last_cache_bytes};

/// How a reduction combines two elements.
///
/// Integers wrap. For floats, any NaN operand gives NaN, for `Min` and `Max` too, and -0 is less
/// than +0. The bitwise operators take integers only, and `Average` floats only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Op {
    /// `a + b`
    Sum,
    /// `a * b`
    Product,
    /// The lesser.
    Min,
    /// The greater.
    Max,
    /// `a & b`
    BitAnd,
    /// `a | b`
    BitOr,
    /// `a ^ b`
    BitXor,
    /// The sum, divided by the number of ranks.
    Average,
}

/// A number that collectives can carry: `i8` to `i64`, `u8` to `u64`, `usize`, `f32`, `f64`, and
/// the `half` crate's `f16` and `bf16`.
///
/// The trait is sealed. Other data travels as serde values.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {}

mod sealed {
    pub trait Sealed: bytemuck::Pod {
        const TYPE: super::ElementType;
    }
}

/// An element type as a value. It is `pub` only for the sealed trait and the bindings.
#[allow(missing_docs)]
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, Display, VariantArray,
)]
#[strum(serialize_all = "lowercase")]
pub enum ElementType {
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    Bf16,
    F32,
    F64,
}

macro_rules! elements {
    ($($number:ty => $variant:ident),*) => {$(
        impl sealed::Sealed for $number {
            const TYPE: ElementType = ElementType::$variant;
        }
        impl Element for $number {}
    )*};
}

elements!(i8 => I8, i16 => I16, i32 => I32, i64 => I64);
elements!(u8 => U8, u16 => U16, u32 => U32, u64 => U64, usize => U64);
elements!(f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64);

impl ElementType {
    pub(crate) fn of<T: Element>() -> Self {
        T::TYPE
    }

    pub(crate) fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16)
    }

    /// The size of one element in bytes.
    #[inline]
    pub(crate) fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }
}
