//! The reduction kernels: one loop for each pair of element type and operator.
//!
//! Every kernel is commutative to the bit, so two ranks that exchange operands compute the same result.
//! The hardware alone does not ensure that: it keeps the payload of whichever NaN comes first, and
//! compilers may swap operands. So every NaN result becomes the standard NaN, and -0.0 counts as less
//! than 0.0.

use bytemuck::Pod;
use half::{bf16, f16};

use super::dispatch::vectorised;
use super::halves::apply_widened;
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

/// The kernel for `op` on `element`, if there is one. The kernel for an average only sums, and
/// [`divide`] does the rest.
#[inline]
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

/// Combines each part of `others` into `ours`, from the first part to the last. Each part is as
/// long as `ours`. 16-bit floats are rounded only at the end.
pub(crate) fn combine(element: ElementType, op: Op, ours: &mut [u8], others: &[u8]) {
    let kernel = kernel(element, op).expect("a call with no kernel is refused");
    let step = if element.is_half() { others.len() } else { ours.len() };
    others.chunks(step.max(1)).for_each(|parts| kernel(ours, parts));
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
    // A vector that straddles two cache lines costs double, so the main run starts on a line.
    let lead = (ours.as_ptr().addr().wrapping_neg() % 64 / size * size).min(ours.len());
    let ((ours_lead, ours), (theirs_lead, theirs)) =
        (ours.split_at_mut(lead), theirs.split_at(lead));
    for (ours, theirs) in [(ours_lead, theirs_lead), (ours, theirs)] {
        for (a, b) in ours.chunks_exact_mut(size).zip(theirs.chunks_exact(size)) {
            let result = combine(bytemuck::pod_read_unaligned(a), bytemuck::pod_read_unaligned(b));
            a.copy_from_slice(bytemuck::bytes_of(&result));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Element;
    use crate::reduce::dispatch::MAX_BITS;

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
    fn halves_are_rounded_as_the_half_crate_rounds_them() {
        let mut rng = fastrand::Rng::with_seed(2);
        for (a, b) in (0..=u16::MAX).map(|bits| (bits, bits ^ rng.u16(..2048))) {
            let (a, b) = (bf16::from_bits(a), bf16::from_bits(b));
            let (sum, expected) = (combine(Op::Sum, a, b), bf16::from_f32(a.to_f32() + b.to_f32()));
            assert!(sum.to_bits() == expected.to_bits() || sum.is_nan() && expected.is_nan());
        }
    }

    /// The checksum was taken on x86-64, and holds other processors to its bits.
    #[test]
    fn every_width_of_vector_and_every_processor_gives_the_same_bits() {
        for bits in [128, 256, 512] {
            MAX_BITS.set(bits);
            let (mut rng, mut checksum) = (fastrand::Rng::with_seed(3), crc32fast::Hasher::new());
            let mut operand = || -> Vec<u8> {
                let mut byte =
                    || if rng.bool() { rng.u8(..) } else { [0, 0x80, 0x7f, 0xff][rng.usize(..4)] };
                (0..8 * 1001).map(|_| byte()).collect()
            };
            for &element in <ElementType as strum::VariantArray>::VARIANTS {
                for kernel in OPS.iter().filter_map(|&op| kernel(element, op)) {
                    let mut result = operand();
                    kernel(&mut result, &operand());
                    checksum.update(&result);
                }
            }
            assert_eq!(checksum.finalize(), 3_174_336_551, "{bits}");
        }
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
