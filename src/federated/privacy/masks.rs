//! Pairwise masks, which hide each party's words from the party that adds them up.
//!
//! That party is the sum's *owner*. Each pair of the other parties shares a stream of random words. The
//! lower rank adds the stream to its words, and the higher rank subtracts it. All arithmetic wraps, so
//! masked words are uniformly random, and the masks cancel exactly in the sum.

use ring::aead::{Aad, LessSafeKey, Nonce};

use super::keys::{RoundKeys, cipher, random_key};
use crate::reduce::vectorised;

/// Random bytes that follow from a key. They are the AES-CTR stream with which AES-GCM encrypts zeros.
pub(super) struct Stream(LessSafeKey);

impl Stream {
    /// A stream that nobody else knows.
    pub fn secret() -> Self {
        Self(cipher(&random_key()))
    }

    /// Each `position` gives bytes that are unrelated to those of any other.
    pub fn fill(&self, position: usize, bytes: &mut [u8]) {
        let mut nonce = [0; 12];
        nonce[..8].copy_from_slice(&(position as u64).to_le_bytes());
        bytes.fill(0);
        let nonce = Nonce::assume_unique_for_key(nonce);
        let _tag = self
            .0
            .seal_in_place_separate_tag(nonce, Aad::empty(), bytes)
            .expect("a chunk is short");
    }
}

/// One party's masks for one sum.
pub(in crate::federated) struct Masks {
    /// Each stream comes with whether we subtract it.
    streams: Vec<(Stream, bool)>,
    word_bytes: usize,
    scratch: Vec<u8>,
}

impl Masks {
    /// The masks for the sum that `owner` makes over the ranks below `contributors`.
    pub fn new(keys: &RoundKeys, owner: usize, contributors: usize, word_bytes: usize) -> Self {
        let peers = (0..contributors).filter(|&peer| peer != keys.rank && peer != owner);
        let streams =
            peers.map(|peer| (Stream(keys.mask(peer, owner)), peer < keys.rank)).collect();
        Self { streams, word_bytes, scratch: Vec::new() }
    }

    /// Masks a chunk of words. All parties must cut the same chunks, and give each its own `position`.
    pub fn apply(&mut self, position: usize, words: &mut [u8]) {
        self.scratch.resize(words.len(), 0);
        for (stream, subtracts) in &self.streams {
            stream.fill(position, &mut self.scratch);
            add(self.word_bytes, words, &self.scratch, *subtracts);
        }
    }
}

/// Adds `theirs` to `ours`, or subtracts it. Both are unsigned words of this many bytes.
pub(in crate::federated) fn add(
    word_bytes: usize,
    ours: &mut [u8],
    theirs: &[u8],
    subtracts: bool,
) {
    macro_rules! of {
        ($word:ty) => {
            vectorised(
                #[inline(always)]
                || {
                    for (a, b) in ours.as_chunks_mut().0.iter_mut().zip(theirs.as_chunks().0) {
                        let b = <$word>::from_ne_bytes(*b);
                        let b = if subtracts { b.wrapping_neg() } else { b };
                        *a = <$word>::from_ne_bytes(*a).wrapping_add(b).to_ne_bytes();
                    }
                },
            )
        };
    }
    match word_bytes {
        1 => of!(u8),
        2 => of!(u16),
        4 => of!(u32),
        8 => of!(u64),
        16 => of!(u128),
        _ => unreachable!("no code has words of {word_bytes} bytes"),
    }
}

#[cfg(test)]
mod tests {
    use super::super::keys::for_tests;
    use super::*;

    #[test]
    fn masks_cancel_in_the_whole_sum_and_in_no_part_of_it() {
        for word_bytes in [1, 2, 4, 8, 16] {
            // Rank 1 owns a sum over ranks 0 to 3, as in a scan.
            let masked = |keys: &mut super::super::keys::Keys| {
                let mut words = [0; 64];
                Masks::new(&keys.next_round(""), 1, 4, word_bytes).apply(7, &mut words);
                words
            };
            let mut group = for_tests(5);
            let parts = [0, 2, 3].map(|rank| masked(&mut group[rank]));
            for chosen in 1..8 {
                let mut sum = [0; 64];
                let parts = (0..3).filter(|it| chosen >> it & 1 == 1).map(|it| &parts[it]);
                parts.for_each(|part| add(word_bytes, &mut sum, part, false));
                assert_eq!(sum == [0; 64], chosen == 7);
            }
        }
    }

    #[test]
    fn no_mask_is_used_twice() {
        let mut keys = for_tests(4).remove(0);
        let rounds = [keys.next_round(""), keys.next_round("")];
        let mut seen = std::collections::HashSet::new();
        for (round, owner, position) in [(0, 2, 0), (1, 2, 0), (0, 3, 0), (0, 2, 1)] {
            let mut word = [0; 16];
            Stream(rounds[round].mask(1, owner)).fill(position, &mut word);
            assert!(seen.insert(word));
        }
    }
}
