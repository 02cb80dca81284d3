//! Widens elements to twice their size, where a reduction cannot be made in their own type.
//!
//! Integers come out the same, since the low 16 bits of a sum do not depend on the high bits. Floats are
//! rounded once at the end instead of after each rank.

use bytemuck::Pod;
use bytes::Bytes;
use half::{bf16, f16};

use crate::reduce::ElementType;

pub(super) struct Widening {
    pub wide: ElementType,
    pub widen: fn(&[u8]) -> Bytes,
    pub narrow: fn(&[u8]) -> Bytes,
}

impl Widening {
    pub const OF_F32: Self = Self {
        wide: ElementType::F64,
        widen: |bytes| convert(bytes, |x: f32| f64::from(x)),
        narrow: |bytes| convert(bytes, |x: f64| x as f32),
    };

    /// `None` unless the type has 16 bits.
    pub fn of(element: ElementType) -> Option<Self> {
        macro_rules! through {
            ($wide:ident, $widen:expr, $narrow:expr) => {
                Some(Self {
                    wide: ElementType::$wide,
                    widen: |bytes| convert(bytes, $widen),
                    narrow: |bytes| convert(bytes, $narrow),
                })
            };
        }
        match element {
            ElementType::I16 => through!(I32, |x: i16| i32::from(x), |x: i32| x as i16),
            ElementType::U16 => through!(U32, |x: u16| u32::from(x), |x: u32| x as u16),
            ElementType::F16 => through!(F32, f16::to_f32, f16::from_f32),
            ElementType::Bf16 => through!(F32, bf16::to_f32, bf16::from_f32),
            _ => None,
        }
    }
}

fn convert<From: Pod, To: Pod>(bytes: &[u8], convert: impl Fn(From) -> To) -> Bytes {
    let mut converted = Vec::with_capacity(bytes.len() / size_of::<From>() * size_of::<To>());
    for value in bytes.chunks_exact(size_of::<From>()).map(bytemuck::pod_read_unaligned) {
        converted.extend_from_slice(bytemuck::bytes_of(&convert(value)));
    }
    converted.into()
}
