//! The identity element of each operator, such as 0 for a sum. Rank 0 gets it from an exclusive scan.

use bytemuck::Pod;
use half::{bf16, f16};

use super::{ElementType, Op};

/// Sets every element to the identity of `op`. The identity of a sum of floats is +0.
pub(crate) fn fill_with_identity(element: ElementType, op: Op, bytes: &mut [u8]) {
    macro_rules! integer {
        ($number:ty) => {
            fill::<$number>(
                bytes,
                match op {
                    Op::Sum | Op::Average | Op::BitOr | Op::BitXor => 0,
                    Op::Product => 1,
                    Op::Min => <$number>::MAX,
                    Op::Max => <$number>::MIN,
                    Op::BitAnd => !0,
                },
            )
        };
    }
    let float = match op {
        Op::Product => 1.0,
        Op::Min => f32::INFINITY,
        Op::Max => f32::NEG_INFINITY,
        _ => 0.0,
    };
    match element {
        ElementType::I8 => integer!(i8),
        ElementType::I16 => integer!(i16),
        ElementType::I32 => integer!(i32),
        ElementType::I64 => integer!(i64),
        ElementType::U8 => integer!(u8),
        ElementType::U16 => integer!(u16),
        ElementType::U32 => integer!(u32),
        ElementType::U64 => integer!(u64),
        ElementType::F16 => fill(bytes, f16::from_f32(float)),
        ElementType::Bf16 => fill(bytes, bf16::from_f32(float)),
        ElementType::F32 => fill(bytes, float),
        ElementType::F64 => fill(bytes, f64::from(float)),
    }
}

fn fill<T: Pod>(bytes: &mut [u8], value: T) {
    bytemuck::cast_slice_mut(bytes).fill(value);
}
