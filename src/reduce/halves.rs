//! Arithmetic on 16-bit floats, which is done in `f32`.

use half::f16;
use half::slice::HalfFloatSliceExt;

/// The number of values that are widened at a time.
const BATCH: usize = 256;

/// A 16-bit float type. It converts between its values, as bytes at any alignment, and the same
/// number of `f32`s.
pub(super) trait Half {
    fn widen(bytes: &[u8], wide: &mut [f32]);

    /// Rounds to the nearest, with ties to even. Any NaN in `wide` must be the standard NaN.
    fn narrow(wide: &[f32], bytes: &mut [u8]);
}

/// `half`'s own conversions of this type branch, and so do not vectorise.
impl Half for half::bf16 {
    #[inline(always)]
    fn widen(bytes: &[u8], wide: &mut [f32]) {
        for (half, wide) in bytes.as_chunks().0.iter().zip(wide) {
            *wide = f32::from_bits(u32::from(u16::from_le_bytes(*half)) << 16);
        }
    }

    #[inline(always)]
    fn narrow(wide: &[f32], bytes: &mut [u8]) {
        for (half, wide) in bytes.as_chunks_mut().0.iter_mut().zip(wide) {
            let bits = wide.to_bits();
            *half = (((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16).to_le_bytes();
        }
    }
}

impl Half for f16 {
    #[inline(always)]
    fn widen(bytes: &[u8], wide: &mut [f32]) {
        let aligned = &mut [f16::ZERO; BATCH][..wide.len()];
        bytemuck::cast_slice_mut(aligned).copy_from_slice(bytes);
        aligned.convert_to_f32_slice(wide);
    }

    #[inline(always)]
    fn narrow(wide: &[f32], bytes: &mut [u8]) {
        let aligned = &mut [f16::ZERO; BATCH][..wide.len()];
        aligned.convert_from_f32_slice(wide);
        bytes.copy_from_slice(bytemuck::cast_slice(aligned));
    }
}

/// Combines each part of `others` into `ours`, and rounds once at the end. Each part is as long as
/// `ours`.
#[inline(always)]
pub(super) fn apply_widened<T: Half>(
    ours: &mut [u8],
    others: &[u8],
    combine: impl Fn(f32, f32) -> f32,
) {
    let (mut results, mut operands, part_len) = ([0.0; BATCH], [0.0; BATCH], ours.len());
    for (index, ours) in ours.chunks_mut(2 * BATCH).enumerate() {
        let (results, operands) = (&mut results[..ours.len() / 2], &mut operands[..ours.len() / 2]);
        T::widen(ours, results);
        for part in others.chunks_exact(part_len) {
            T::widen(&part[index * 2 * BATCH..][..ours.len()], operands);
            results.iter_mut().zip(&*operands).for_each(|(a, &b)| *a = combine(*a, b));
        }
        T::narrow(results, ours);
    }
}
