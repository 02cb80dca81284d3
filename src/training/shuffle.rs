//! A random order of `0..length` that needs no memory, so that a rank computes only its own part of it.
//!
//! A saved [`Sampler`](super::Sampler) holds a position in this order. So the order is part of the stored
//! format and must never change, which no library of random numbers promises.

const ROUNDS: u64 = 8;
/// With fewer bits, some orders of a few samples would be much more likely than others.
const FEWEST_BITS: u32 = 4;

/// The number at `position` in the order that `key` selects.
pub(super) fn shuffled(position: usize, length: usize, key: u64) -> usize {
    // A Feistel network permutes all numbers of twice `bits` bits. Applying it until the result is below
    // `length` gives a permutation of the numbers below `length`.
    let bits = (usize::BITS - (length - 1).leading_zeros()).div_ceil(2).max(FEWEST_BITS);
    let (mask, mut number) = ((1 << bits) - 1, position as u64);
    loop {
        let (mut left, mut right) = (number >> bits, number & mask);
        for round in 0..ROUNDS {
            (left, right) = (right, left ^ (derive(key, right * ROUNDS + round) & mask));
        }
        number = left << bits | right;
        if number < length as u64 {
            return number as usize;
        }
    }
}

/// Output number `index` of the generator SplitMix64, started from `seed`.
pub(super) fn derive(seed: u64, index: u64) -> u64 {
    let mut bits = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}
