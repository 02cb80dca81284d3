//! Encodes and decodes a block at a time, in loops of fixed length that the compiler vectorises.
//!
//! They use only operations that IEEE 754 defines to the bit, so every processor gets the same bits.

use std::array::from_fn;

use crate::reduce::vectorised;

const SIGN: u32 = 1 << 31;
const INFINITY: u32 = f32::INFINITY.to_bits();
/// Adding this to a small number rounds it to an integer, which then stands in the low bits of the
/// sum.
const ROUNDER: f32 = (3 << 22) as f32;
/// Outside this range, a block's largest value could make its scale or the inverse overflow.
const USUAL: std::ops::Range<f32> = 1e-35..1e38;

/// A number format that stores a block of `LEN` values in `BYTES` bytes.
pub(super) trait Format<const LEN: usize, const BYTES: usize> {
    fn encode(values: &[f32; LEN], block: &mut [u8; BYTES]);
    fn decode(block: &[u8; BYTES]) -> [f32; LEN];
}

pub(super) struct Bf16;

impl Format<32, 64> for Bf16 {
    #[inline(always)]
    fn encode(values: &[f32; 32], block: &mut [u8; 64]) {
        for (value, half) in values.iter().zip(block.as_chunks_mut().0) {
            let (sign, size) = (value.to_bits() & SIGN, value.to_bits() & !SIGN);
            let nearest_even = size + 0x7fff + (size >> 16 & 1);
            let bits = match size {
                ..INFINITY => sign | nearest_even.min(INFINITY - 1),
                INFINITY => sign | size,
                _ => f32::NAN.to_bits(),
            };
            *half = ((bits >> 16) as u16).to_le_bytes();
        }
    }

    #[inline(always)]
    fn decode(block: &[u8; 64]) -> [f32; 32] {
        let (halves, _) = block.as_chunks();
        from_fn(|i| f32::from_bits(u32::from(u16::from_le_bytes(halves[i])) << 16))
    }
}

/// A scale, then a byte for each value.
pub(super) struct Int8;

impl Format<64, 68> for Int8 {
    #[inline(always)]
    fn encode(values: &[f32; 64], block: &mut [u8; 68]) {
        let (scale, codes) = quantise(values, 127);
        block[..4].copy_from_slice(&scale.to_le_bytes());
        block[4..].copy_from_slice(&codes.map(|code| code as u8));
    }

    #[inline(always)]
    fn decode(block: &[u8; 68]) -> [f32; 64] {
        restore(scale_of(block), from_fn(|i| (block[4 + i] as i8).into()), 127)
    }
}

/// A scale, then 16 bytes. Their low 4 bits hold the first 16 values, and their high 4 bits hold
/// the other 16.
pub(super) struct Int4;

impl Format<32, 20> for Int4 {
    #[inline(always)]
    fn encode(values: &[f32; 32], block: &mut [u8; 20]) {
        let (scale, codes) = quantise(values, 7);
        let pairs: [u8; 16] = from_fn(|i| (codes[i] & 15 | codes[16 + i] << 4) as u8);
        block[..4].copy_from_slice(&scale.to_le_bytes());
        block[4..].copy_from_slice(&pairs);
    }

    #[inline(always)]
    fn decode(block: &[u8; 20]) -> [f32; 32] {
        let mut codes = [0; 32];
        for i in 0..16 {
            let pair = i32::from(block[4 + i] as i8);
            (codes[i], codes[16 + i]) = (pair << 28 >> 28, pair >> 4);
        }
        restore(scale_of(block), codes, 7)
    }
}

#[inline(always)]
fn scale_of(block: &[u8]) -> f32 {
    bytemuck::pod_read_unaligned(&block[..4])
}

/// Returns a scale, and a code from `-top` to `top` for each value. Each code times the scale is as
/// near to its value as possible.
#[inline(always)]
fn quantise<const LEN: usize>(values: &[f32; LEN], top: i32) -> (f32, [i32; LEN]) {
    // Absolute values have the same order as their bits, and NaN comes last.
    let largest = f32::from_bits(values.iter().fold(0, |most, it| most.max(it.to_bits() & !SIGN)));
    if largest == 0.0 {
        return (0.0, [0; LEN]);
    }
    if !USUAL.contains(&largest) {
        return quantise_unusual(values, top);
    }
    let inverse = top as f32 / largest;
    let code =
        |i: usize| (values[i] * inverse + ROUNDER).to_bits() as i32 - ROUNDER.to_bits() as i32;
    (largest / top as f32, from_fn(code))
}

/// As [`quantise`], for a block whose largest value is tiny, huge or not finite. The scale is
/// negated to mark such a block. In it, the codes `top` and `-top` stand for the infinities, and
/// `-top - 1` stands for NaN.
#[cold]
fn quantise_unusual<const LEN: usize>(values: &[f32; LEN], top: i32) -> (f32, [i32; LEN]) {
    let finite = values.iter().filter(|it| it.is_finite());
    let largest = finite.fold(0.0, |most: f32, it| most.max(it.abs()));
    let most = (top - 1) as f32;
    let scale = match largest / most {
        // A subnormal number has few digits, so rounding it down could cut off the largest values.
        scale if scale < f32::MIN_POSITIVE => scale.next_up(),
        scale => scale.min((f32::MAX / most).next_down()),
    };
    let code = |value: f32| match value {
        _ if value.is_nan() => -top - 1,
        _ if value.is_infinite() => top * value.signum() as i32,
        _ => (value / scale).round_ties_even().clamp(-most, most) as i32,
    };
    (-scale, values.map(code))
}

#[inline(always)]
fn restore<const LEN: usize>(scale: f32, codes: [i32; LEN], top: i32) -> [f32; LEN] {
    if scale.is_sign_negative() {
        return restore_unusual(-scale, codes, top);
    }
    from_fn(|i| codes[i] as f32 * scale)
}

#[cold]
fn restore_unusual<const LEN: usize>(scale: f32, codes: [i32; LEN], top: i32) -> [f32; LEN] {
    codes.map(|code| match code.abs() {
        size if size > top => f32::NAN,
        size if size == top => code as f32 * f32::INFINITY,
        _ => code as f32 * scale,
    })
}

/// The bytes that `len` values take. The last block is padded with zeros.
pub(super) fn encoded_bytes<F: Format<LEN, BYTES>, const LEN: usize, const BYTES: usize>(
    len: usize,
) -> usize {
    len.div_ceil(LEN) * BYTES
}

#[inline(always)]
fn padded<const LEN: usize>(values: &[f32]) -> [f32; LEN] {
    from_fn(|i| values.get(i).copied().unwrap_or(0.0))
}

pub(super) fn encode<F: Format<LEN, BYTES>, const LEN: usize, const BYTES: usize>(
    values: &[f32],
    residual: &mut [f32],
    encoded: &mut [u8],
) {
    let ((values, last), (residuals, last_residual)) =
        (values.as_chunks(), residual.as_chunks_mut());
    let (blocks, _) = encoded.as_chunks_mut();
    vectorised(
        #[inline(always)]
        || {
            for ((values, residual), block) in values.iter().zip(residuals).zip(&mut *blocks) {
                encode_block::<F, LEN, BYTES>(values, residual, block);
            }
        },
    );
    if let Some(block) = blocks.get_mut(values.len()) {
        let mut residual = padded(last_residual);
        encode_block::<F, LEN, BYTES>(&padded(last), &mut residual, block);
        last_residual.copy_from_slice(&residual[..last.len()]);
    }
}

#[inline(always)]
fn encode_block<F: Format<LEN, BYTES>, const LEN: usize, const BYTES: usize>(
    values: &[f32; LEN],
    residual: &mut [f32; LEN],
    block: &mut [u8; BYTES],
) {
    let meant: [f32; LEN] = from_fn(|i| values[i] + residual[i]);
    F::encode(&meant, block);
    let sent = F::decode(block);
    *residual = from_fn(|i| meant[i] - sent[i]);
    // A value is not finite, so the whole block's residual is dropped. The other values of the
    // block may be huge too, and a training program skips such a step, so their errors must not
    // reach the next sum.
    if residual.iter().fold(0, |most, it| most.max(it.to_bits() & !SIGN)) >= INFINITY {
        *residual = [0.0; LEN];
    }
}

pub(super) fn decode<F: Format<LEN, BYTES>, const LEN: usize, const BYTES: usize>(
    encoded: &[u8],
    values: &mut [f32],
    adds: bool,
) {
    let ((blocks, _), (whole, last)) = (encoded.as_chunks(), values.as_chunks_mut());
    vectorised(
        #[inline(always)]
        || {
            for (block, values) in blocks.iter().zip(&mut *whole) {
                decode_block::<F, LEN, BYTES>(block, values, adds);
            }
        },
    );
    if let Some(block) = blocks.get(whole.len()) {
        let mut values = padded(last);
        decode_block::<F, LEN, BYTES>(block, &mut values, adds);
        last.copy_from_slice(&values[..last.len()]);
    }
}

#[inline(always)]
fn decode_block<F: Format<LEN, BYTES>, const LEN: usize, const BYTES: usize>(
    block: &[u8; BYTES],
    values: &mut [f32; LEN],
    adds: bool,
) {
    let decoded = F::decode(block);
    *values = if adds { from_fn(|i| values[i] + decoded[i]) } else { decoded };
}
