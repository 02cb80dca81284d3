//! One loop for each pair of element type and operator.
//!
//! Every kernel is commutative to the bit, so two ranks that exchange operands compute the same
//! result. Hardware is not: it keeps the payload of whichever NaN comes first, and compilers may
//! swap operands. Hence every NaN result becomes the one standard NaN, and zeros are ordered.

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::dispatch::vectorised;
use super::{ElementType, Op};

/// Combines the second slice into the first. Both hold the same whole number of elements, at any
/// alignment.
pub(crate) type Kernel = fn(&mut [u8], &[u8]);

macro_rules! kernel_of {
    ($apply:ident, $number:ty, $combine:expr) => {
        Some(|ours: &mut [u8], theirs: &[u8]| {
            vectorised(
                #[inline(always)]
                || $apply::<$number>(ours, theirs, $combine),
            )
        })
    };
}

macro_rules! integer_kernel {
    ($number:ty, $op:expr) => {
        match $op {
            Op::Sum => kernel_of!(apply, $number, <$number>::wrapping_add),
            Op::Product => kernel_of!(apply, $number, <$number>::wrapping_mul),
            Op::Min => kernel_of!(apply, $number, Ord::min),
            Op::Max => kernel_of!(apply, $number, Ord::max),
            Op::BitAnd => kernel_of!(apply, $number, |a, b| a & b),
            Op::BitOr => kernel_of!(apply, $number, |a, b| a | b),
            Op::BitXor => kernel_of!(apply, $number, |a, b| a ^ b),
            Op::Average => None,
        }
    };
}

/// `$wide` is the type in which the arithmetic is done.
macro_rules! float_kernel {
    ($apply:ident, $number:ty, $wide:ty, $op:expr) => {{
        #[inline(always)]
        fn standard(x: $wide) -> $wide {
            if x.is_nan() { <$wide>::NAN } else { x }
        }
        // Equal operands differ at most in the sign of zero, which the bitwise step settles.
        #[inline(always)]
        fn min(a: $wide, b: $wide) -> $wide {
            let (x, y) = (if a < b { a } else { b }, if b < a { b } else { a });
            standard(<$wide>::from_bits(x.to_bits() | y.to_bits()))
        }
        match $op {
            Op::Sum | Op::Average => kernel_of!($apply, $number, |a, b| standard(a + b)),
            Op::Product => kernel_of!($apply, $number, |a, b| standard(a * b)),
            Op::Min => kernel_of!($apply, $number, min),
            Op::Max => kernel_of!($apply, $number, |a, b| standard(-min(-a, -b))),
            Op::BitAnd | Op::BitOr | Op::BitXor => None,
        }
    }};
}

/// The kernel for `op` on `element`, if there is one. That of an average only sums.
pub(crate) fn kernel(element: ElementType, op: Op) -> Option<Kernel> {
    match element {
        ElementType::I8 => integer_kernel!(i8, op),
        ElementType::I16 => integer_kernel!(i16, op),
        ElementType::I32 => integer_kernel!(i32, op),
        ElementType::I64 => integer_kernel!(i64, op),
        ElementType::U8 => integer_kernel!(u8, op),
        ElementType::U16 => integer_kernel!(u16, op),
        ElementType::U32 => integer_kernel!(u32, op),
        ElementType::U64 => integer_kernel!(u64, op),
        ElementType::F16 => float_kernel!(apply_widened, f16, f32, op),
        ElementType::Bf16 => float_kernel!(apply_widened, bf16, f32, op),
        ElementType::F32 => float_kernel!(apply, f32, f32, op),
        ElementType::F64 => float_kernel!(apply, f64, f64, op),
    }
}

/// Divides aligned floats by `count`.
pub(crate) fn divide(element: ElementType, bytes: &mut [u8], count: usize) {
    fn each<T: Pod>(bytes: &mut [u8], change: impl Fn(T) -> T) {
        let values: &mut [T] = bytemuck::cast_slice_mut(bytes);
        vectorised(
            #[inline(always)]
            || values.iter_mut().for_each(|it| *it = change(*it)),
        );
    }
    match element {
        ElementType::F16 => each(bytes, |it: f16| f16::from_f32(it.to_f32() / count as f32)),
        ElementType::Bf16 => each(bytes, |it: bf16| bf16::from_f32(it.to_f32() / count as f32)),
        ElementType::F32 => each(bytes, |it: f32| it / count as f32),
        ElementType::F64 => each(bytes, |it: f64| it / count as f64),
        _ => unreachable!("only floats are averaged"),
    }
}

#[inline(always)]
fn apply<T: Pod>(ours: &mut [u8], theirs: &[u8], combine: impl Fn(T, T) -> T) {
    debug_assert_eq!(ours.len(), theirs.len());
    let size = size_of::<T>();
    for (a, b) in ours.chunks_exact_mut(size).zip(theirs.chunks_exact(size)) {
        let result = combine(bytemuck::pod_read_unaligned(a), bytemuck::pod_read_unaligned(b));
        a.copy_from_slice(bytemuck::bytes_of(&result));
    }
}

/// Widens 16-bit floats a batch at a time, since `half` vectorises only whole slices.
#[inline(always)]
fn apply_widened<T: Pod>(ours: &mut [u8], theirs: &[u8], combine: impl Fn(f32, f32) -> f32)
where
    [T]: HalfFloatSliceExt,
{
    const BATCH: usize = 256;
    let mut narrow = [T::zeroed(); BATCH];
    let (mut wide_ours, mut wide_theirs) = ([0.0; BATCH], [0.0; BATCH]);
    let batch_bytes = size_of_val(&narrow);
    for (ours, theirs) in ours.chunks_mut(batch_bytes).zip(theirs.chunks(batch_bytes)) {
        let len = ours.len() / size_of::<T>();
        let narrow = &mut narrow[..len];
        for (bytes, wide) in [(&*ours, &mut wide_ours), (theirs, &mut wide_theirs)] {
            bytemuck::cast_slice_mut(narrow).copy_from_slice(bytes);
            narrow.convert_to_f32_slice(&mut wide[..len]);
        }
        for (a, b) in wide_ours[..len].iter_mut().zip(wide_theirs) {
            *a = combine(*a, b);
        }
        narrow.convert_from_f32_slice(&wide_ours[..len]);
        ours.copy_from_slice(bytemuck::cast_slice(narrow));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Element;

    const OPS: [Op; 7] =
        [Op::Sum, Op::Product, Op::Min, Op::Max, Op::BitAnd, Op::BitOr, Op::BitXor];

    /// Repeats the operands so that both the vector loop and its scalar tail see them.
    fn combine<T: Element>(op: Op, a: T, b: T) -> T {
        let mut ours = [a; 67];
        let kernel = kernel(ElementType::of::<T>(), op).unwrap();
        kernel(bytemuck::cast_slice_mut(&mut ours), bytemuck::cast_slice(&[b; 67]));
        assert_eq!(bytemuck::bytes_of(&ours[0]), bytemuck::bytes_of(&ours[66]));
        ours[0]
    }

    #[test]
    fn integers_wrap() {
        assert_eq!(combine(Op::Sum, i8::MAX, 1), i8::MIN);
        assert_eq!(combine(Op::Product, u64::MAX, 2), u64::MAX - 1);
    }

    #[test]
    fn nan_wins_and_zeros_are_ordered() {
        for op in [Op::Sum, Op::Product, Op::Min, Op::Max] {
            assert_eq!(combine(op, 1.0, -f32::NAN).to_bits(), f32::NAN.to_bits());
            assert!(combine(op, f64::NAN, f64::INFINITY).is_nan());
            assert!(combine(op, f16::ONE, f16::NAN).is_nan());
            assert!(combine(op, bf16::NAN, bf16::ONE).is_nan());
        }
        assert!(combine(Op::Min, 0.0f32, -0.0).is_sign_negative());
        assert!(combine(Op::Max, -0.0f32, 0.0).is_sign_positive());
    }

    #[test]
    fn every_kernel_commutes_to_the_bit_at_any_alignment() {
        let mut rng = fastrand::Rng::with_seed(1);
        // These bytes make many NaNs, infinities and zeros of both signs.
        let mut operand = || -> Vec<u8> {
            (0..8 * 1001).map(|_| rng.choice([0, 0, 0x80, 0x7f, 0xff, 0xf8, 3]).unwrap()).collect()
        };
        for &element in <ElementType as strum::VariantArray>::VARIANTS {
            for (op, kernel) in OPS.iter().filter_map(|&op| Some((op, kernel(element, op)?))) {
                let (a, b) = (operand(), operand());
                let (mut ab, mut ba) = (a.clone(), [&[0], &b[..]].concat());
                kernel(&mut ab, &b);
                kernel(&mut ba[1..], &a);
                assert!(ab == ba[1..], "{op:?} on {element}");
            }
        }
    }
}
