//! Encodes floats as integers, so that their sum can be masked.
//!
//! The values are cut into *blocks*, and each block is scaled by a power of two that fits the largest
//! value that any party has in it. The parties first find those scales with a masked [or](super::codes::Flags),
//! so nobody chooses a range and nothing is clipped. A word is twice as wide as its float. It holds every
//! value within 2^-30 of the block's largest exactly, and the sum of the words is exact too. So the
//! result is rounded only once, and does not depend on the order of the parties.

use std::marker::PhantomData;
use std::ops::Range;

use super::codes::{Code, Combination};
use super::masks::Stream;
use crate::reduce::vectorised;

/// A value is exact if its exponent is at most this far below the largest exponent in its block.
const EXACT_RANGE: u32 = 30;
/// A short buffer is cut into this many blocks, so that a few unlike numbers each get their own scale.
const FEWEST_BLOCKS: usize = 32;
const LONGEST_BLOCK: usize = 1024;
/// The scales go up in steps of several exponents. Each step costs a word for each block, so the steps
/// are as long as the words' spare bits allow, up to this.
const LONGEST_STEP: u32 = 16;
/// In a larger group, the carries would leave `f32` so few spare bits that it must be summed as `f64`.
pub(in crate::federated) const MOST_PARTIES_FOR_F32: usize = 64;

/// The flags of an element that is not finite. NaN has both, as it is the sum of both infinities.
const POSITIVE_INFINITY: u8 = 1;
const NEGATIVE_INFINITY: u8 = 2;
pub(in crate::federated) const NON_FINITE_FLAGS: usize = 2;

/// `f32` or `f64`, and the loops on them. `top` is the largest biased exponent that a block's scale
/// holds, and `bits` is the number of bits for a word's magnitude.
pub(in crate::federated) trait Float: Sized {
    const MANTISSA_BITS: u32;
    /// The biased exponent of NaN and the infinities.
    const NON_FINITE: u32;

    /// The largest biased exponent among the finite values, and whether there are other values.
    fn survey(values: &[u8]) -> (u32, bool);
    fn encode(values: &[u8], top: u32, bits: u32, words: &mut [u8]);
    fn decode(words: &[u8], top: u32, bits: u32, values: &mut [u8]);
    fn flags(value: &[u8]) -> u8;
    fn set_non_finite(value: &mut [u8], flags: u8);
}

macro_rules! float {
    ($float:ident, $bits:ident, $word:ident, $signed:ident) => {
        impl Float for $float {
            const MANTISSA_BITS: u32 = $float::MANTISSA_DIGITS - 1;
            const NON_FINITE: u32 = 2 * $float::MAX_EXP as u32 - 1;

            fn survey(values: &[u8]) -> (u32, bool) {
                let (mut finite, mut any) = (0, 0);
                vectorised(
                    #[inline(always)]
                    || {
                        (finite, any) =
                            values.as_chunks().0.iter().fold((0, 0), |(finite, any), value| {
                                let exponent =
                                    ($bits::from_ne_bytes(*value) << 1 >> 1 >> Self::MANTISSA_BITS)
                                        as u32;
                                (
                                    finite.max(if exponent == Self::NON_FINITE {
                                        0
                                    } else {
                                        exponent
                                    }),
                                    any.max(exponent),
                                )
                            });
                    },
                );
                (finite, any == Self::NON_FINITE)
            }

            fn encode(values: &[u8], top: u32, bits: u32, words: &mut [u8]) {
                let lead = bits - $float::MANTISSA_DIGITS;
                vectorised(
                    #[inline(always)]
                    || {
                        for (value, word) in
                            values.as_chunks().0.iter().zip(words.as_chunks_mut().0)
                        {
                            let value = $bits::from_ne_bytes(*value);
                            let exponent = (value << 1 >> 1 >> Self::MANTISSA_BITS) as u32;
                            let leading_one = $bits::from(exponent != 0) << Self::MANTISSA_BITS;
                            let mantissa = value & ((1 << Self::MANTISSA_BITS) - 1) | leading_one;
                            let shift = top.wrapping_sub(exponent.max(1)).min($word::BITS - 1);
                            let magnitude =
                                (($word::from(mantissa) << lead) + (1 << shift >> 1)) >> shift;
                            let is_negative = value >> ($bits::BITS - 1) == 1;
                            *word = if is_negative { magnitude.wrapping_neg() } else { magnitude }
                                .to_ne_bytes();
                        }
                    },
                );
            }

            fn decode(words: &[u8], top: u32, bits: u32, values: &mut [u8]) {
                let bias = $float::MAX_EXP - 1;
                let unit = top as i32 - bias + 1 - bits as i32;
                // The whole power of two may be too small for a float, but its halves are not.
                let [first, second] = [unit / 2, unit - unit / 2].map(|power| {
                    $float::from_bits(((power + bias) as $bits) << Self::MANTISSA_BITS)
                });
                vectorised(
                    #[inline(always)]
                    || {
                        for (word, value) in
                            words.as_chunks().0.iter().zip(values.as_chunks_mut().0)
                        {
                            *value = ($signed::from_ne_bytes(*word) as $float * first * second)
                                .to_ne_bytes();
                        }
                    },
                );
            }

            fn flags(value: &[u8]) -> u8 {
                match bytemuck::pod_read_unaligned::<$float>(value) {
                    $float::INFINITY => POSITIVE_INFINITY,
                    $float::NEG_INFINITY => NEGATIVE_INFINITY,
                    value if value.is_nan() => POSITIVE_INFINITY | NEGATIVE_INFINITY,
                    _ => 0,
                }
            }

            fn set_non_finite(value: &mut [u8], flags: u8) {
                let sum = match flags {
                    0 => return,
                    POSITIVE_INFINITY => $float::INFINITY,
                    NEGATIVE_INFINITY => $float::NEG_INFINITY,
                    _ => $float::NAN,
                };
                value.copy_from_slice(&sum.to_ne_bytes());
            }
        }
    };
}

float!(f32, u32, u64, i64);
float!(f64, u64, u128, i128);

/// One party's floats in a masked sum.
pub(in crate::federated) struct FixedPoint<'a, F> {
    values: &'a [u8],
    block_len: usize,
    /// The bits for a word's magnitude. The other bits are for the sign and the carries of the sum.
    bits: u32,
    step: u32,
    /// For each block, the number of steps by which its scale is above the lowest.
    levels: Vec<u32>,
    /// Set if we have values that are not finite. Their words are random, since the party that adds
    /// the words would otherwise see the sum of the other values there, which the result does not show.
    noise: Option<Stream>,
    float: PhantomData<F>,
}

impl<'a, F: Float> FixedPoint<'a, F> {
    const BYTES: usize = size_of::<F>();

    pub fn new(values: &'a [u8], parties: usize) -> Self {
        let bits = 16 * Self::BYTES as u32 - 1 - parties.max(2).next_power_of_two().ilog2();
        let step = (bits - F::MANTISSA_BITS - EXACT_RANGE).min(LONGEST_STEP);
        let block_len =
            (values.len() / Self::BYTES).div_ceil(FEWEST_BLOCKS).clamp(1, LONGEST_BLOCK);
        let surveys = Vec::from_iter(values.chunks(block_len * Self::BYTES).map(F::survey));
        let levels =
            surveys.iter().map(|&(exponent, _)| exponent.saturating_sub(1) / step).collect();
        let noise = surveys.iter().any(|&(_, has_non_finite)| has_non_finite).then(Stream::secret);
        Self { values, block_len, bits, step, levels, noise, float: PhantomData }
    }

    /// The bytes of flags that a block's level takes.
    fn level_bytes(&self) -> usize {
        ((F::NON_FINITE - 2) / self.step).div_ceil(8) as usize
    }

    /// What this party needs, as flags. A block's level is written as that many set bits, so that the
    /// or of all parties' flags has the highest level. The last byte says if any value is not finite.
    pub fn needs(&self) -> Vec<u8> {
        let unary = |&level: &u32| {
            ((1u128 << level) - 1).to_le_bytes().into_iter().take(self.level_bytes())
        };
        self.levels.iter().flat_map(unary).chain([self.noise.is_some().into()]).collect()
    }

    /// Takes the scales from the or of all parties' [`needs`](Self::needs). Returns whether any party
    /// has a value that is not finite.
    pub fn agree(&mut self, needs: &[u8]) -> bool {
        let (level_bytes, highest) = (self.level_bytes(), (F::NON_FINITE - 2) / self.step);
        for (level, flags) in self.levels.iter_mut().zip(needs.chunks(level_bytes)) {
            *level = flags.iter().map(|byte| byte.count_ones()).sum::<u32>().min(highest);
        }
        needs.last() != Some(&0)
    }

    /// A byte for each value, which says whether it is an infinity or NaN.
    pub fn non_finite_flags(&self) -> Vec<u8> {
        self.values.chunks(Self::BYTES).map(F::flags).collect()
    }

    /// Puts infinities and NaN into `sums`, from the or of all parties' [flags](Self::non_finite_flags).
    pub fn set_non_finite(sums: &mut [u8], flags: &[u8]) {
        let sums = sums.chunks_mut(Self::BYTES).zip(flags);
        sums.for_each(|(sum, &flags)| F::set_non_finite(sum, flags));
    }

    /// Cuts `range` where blocks end. Each piece is the bytes of its floats, counted from the start of
    /// `range`, and comes with its block's top exponent.
    fn pieces(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, u32)> {
        let blocks = range.start / self.block_len..range.end.div_ceil(self.block_len);
        let offset = move |block: usize| {
            ((block * self.block_len).clamp(range.start, range.end) - range.start) * Self::BYTES
        };
        blocks.map(move |it| (offset(it)..offset(it + 1), (self.levels[it] + 1) * self.step))
    }
}

impl<F: Float> Code for FixedPoint<'_, F> {
    fn combination(&self) -> Combination {
        Combination::MaskedSum { word_bytes: self.encoded_bytes() }
    }

    fn encoded_bytes(&self) -> usize {
        2 * Self::BYTES
    }

    fn result_bytes(&self) -> usize {
        Self::BYTES
    }

    fn encode(&self, range: Range<usize>, words: &mut [u8]) {
        let values = &self.values[range.start * Self::BYTES..range.end * Self::BYTES];
        for (piece, top) in self.pieces(range.clone()) {
            F::encode(&values[piece.clone()], top, self.bits, &mut words[2 * piece.start..]);
        }
        if let Some(noise) = &self.noise {
            let (mut random, word_bytes) = (vec![0; words.len()], self.encoded_bytes());
            noise.fill(range.start, &mut random);
            let words = words.chunks_mut(word_bytes).zip(random.chunks(word_bytes));
            let non_finite = words.zip(values.chunks(Self::BYTES)).filter(|it| F::flags(it.1) != 0);
            non_finite.for_each(|((word, random), _)| word.copy_from_slice(random));
        }
    }

    fn decode(&self, range: Range<usize>, words: &[u8], result: &mut [u8]) {
        for (piece, top) in self.pieces(range) {
            F::decode(&words[2 * piece.start..], top, self.bits, &mut result[piece]);
        }
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Pod;

    use super::super::masks::add;
    use super::*;

    /// Does what the parties do, without masks or messages.
    fn sum<F: Float + Pod>(inputs: &[Vec<F>]) -> Vec<F> {
        let code = |values| FixedPoint::<F>::new(bytemuck::cast_slice(values), inputs.len());
        let mut codes: Vec<_> = inputs.iter().map(|values| code(&values[..])).collect();
        let or = |all: Vec<Vec<u8>>| -> Vec<u8> {
            (0..all[0].len()).map(|at| all.iter().fold(0, |or, flags| or | flags[at])).collect()
        };
        let needs = or(codes.iter().map(FixedPoint::needs).collect());
        let (len, word_bytes) = (inputs[0].len(), 2 * size_of::<F>());
        let (mut total, mut has_non_finite) = (vec![0; len * word_bytes], false);
        for code in &mut codes {
            has_non_finite = code.agree(&needs);
            // The two ranges meet inside a block, as the shares of two owners may.
            let mut words = vec![0; total.len()];
            let (first, second) = words.split_at_mut(len / 3 * word_bytes);
            code.encode(0..len / 3, first);
            code.encode(len / 3..len, second);
            add(word_bytes, &mut total, &words, false);
        }
        let mut sums = vec![F::zeroed(); len];
        codes[0].decode(0..len, &total, bytemuck::cast_slice_mut(&mut sums));
        if has_non_finite {
            let flags = or(codes.iter().map(FixedPoint::non_finite_flags).collect());
            FixedPoint::<F>::set_non_finite(bytemuck::cast_slice_mut(&mut sums), &flags);
        }
        sums
    }

    /// Each value is a whole number times a power of two, so the exact sum is known.
    macro_rules! is_rounded_once {
        ($name:ident, $float:ident, $sizes:expr) => {
            #[test]
            fn $name() {
                let (mut rng, digits) = (fastrand::Rng::with_seed(1), $float::MANTISSA_DIGITS);
                let lowest = $float::MIN_EXP - digits as i32;
                let highest = $float::MAX_EXP - (digits + EXACT_RANGE) as i32;
                for unit in
                    (lowest..lowest + 40).chain((lowest..=highest).step_by(7)).chain([highest])
                {
                    let size = rng.choice($sizes).unwrap();
                    let mut draw = |index: usize| {
                        let mantissa = rng.i128(1 << (digits - 1)..1 << digits);
                        match index % 4 {
                            0 => ((1 << digits) - 1) << EXACT_RANGE,
                            1 => mantissa,
                            _ => [1, -1][rng.usize(..2)] * mantissa << rng.u32(..=EXACT_RANGE),
                        }
                    };
                    let wholes: Vec<Vec<i128>> =
                        (0..size).map(|_| (0..130).map(&mut draw).collect()).collect();
                    let two: $float = 2.0;
                    let scale = |whole: i128| {
                        whole as $float * two.powi(unit / 2) * two.powi(unit - unit / 2)
                    };
                    let floats = |wholes: &Vec<i128>| wholes.iter().copied().map(scale).collect();
                    let exact =
                        (0..130).map(|index| scale(wholes.iter().map(|it| it[index]).sum()));
                    let sums = sum::<$float>(&Vec::from_iter(wholes.iter().map(floats)));
                    assert_eq!(sums, Vec::from_iter(exact), "{size} parties, unit 2^{unit}");
                }
            }
        };
    }
    is_rounded_once!(
        a_sum_of_f32_is_rounded_once,
        f32,
        [1, 2, 3, 4, 5, 16, 33, MOST_PARTIES_FOR_F32]
    );
    is_rounded_once!(a_sum_of_f64_is_rounded_once, f64, [1, 2, 3, 4, 5, 16, 65]);

    #[test]
    fn the_largest_group_keeps_the_exact_range() {
        let small = 1.0 + f64::EPSILON;
        let inputs = vec![[f64::from(1 << 30).next_up(), small].repeat(32); 1024];
        assert_eq!(sum(&inputs)[..2], [inputs[0][0] * 1024.0, small * 1024.0]);
    }

    #[test]
    fn a_few_unlike_numbers_each_keep_their_precision() {
        let values = vec![3e38f32 / 4.0, 1e-44, 0.0, -1.1e-20, 7.0];
        let twice = Vec::from_iter(values.iter().map(|it| 2.0 * it));
        assert_eq!(sum(&[values.clone(), values]), twice);
    }

    #[test]
    fn values_that_are_not_finite_stay_in_their_places() {
        let (inf, nan, max) = (f32::INFINITY, f32::NAN, f32::MAX);
        let cases = [
            [inf, 1.0, inf],
            [-inf, -inf, -inf],
            [inf, -inf, nan],
            [-nan, 1.0, nan],
            [1.5, 2.0, 3.5],
        ];
        let column = |at: usize| Vec::from_iter(cases.repeat(40).iter().map(|it| it[at]));
        let bits = |values: Vec<f32>| Vec::from_iter(values.into_iter().map(f32::to_bits));
        assert_eq!(bits(sum(&[column(0), column(1)])), bits(column(2)));
        assert_eq!(sum(&[vec![max, max], vec![max, max], vec![0.0, -max]]), [inf, max]);
    }
}
