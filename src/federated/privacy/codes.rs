//! The ways in which elements become words that another party can combine.

use std::ops::Range;

use super::masks::Stream;
use crate::reduce::{self, ElementType, Kernel, Op};

/// How the parties' words are combined.
#[derive(Clone, Copy)]
pub(in crate::federated) enum Combination {
    /// They are masked and added, as unsigned words of this many bytes.
    MaskedSum { word_bytes: usize },
    /// They are not masked, so the party that applies the kernel sees them.
    Visible(Kernel),
}

/// One party's input to a reduction. A range always counts elements.
pub(in crate::federated) trait Code {
    fn combination(&self) -> Combination;

    /// The size of one element's words.
    fn encoded_bytes(&self) -> usize;

    /// The size of one element of the result.
    fn result_bytes(&self) -> usize;

    fn encode(&self, range: Range<usize>, words: &mut [u8]);

    /// Turns the combined words of all parties into the result.
    fn decode(&self, range: Range<usize>, words: &[u8], result: &mut [u8]);
}

/// Elements that are their own words. This serves every reduction but a sum of floats.
pub(in crate::federated) struct Plain<'a> {
    pub values: &'a [u8],
    pub element: ElementType,
    pub op: Op,
}

impl Code for Plain<'_> {
    fn combination(&self) -> Combination {
        match self.op {
            Op::Sum => Combination::MaskedSum { word_bytes: self.element.size() },
            op => Combination::Visible(
                reduce::kernel(self.element, op).expect("a call with no kernel is refused"),
            ),
        }
    }

    fn encoded_bytes(&self) -> usize {
        self.element.size()
    }

    fn result_bytes(&self) -> usize {
        self.element.size()
    }

    fn encode(&self, range: Range<usize>, words: &mut [u8]) {
        words.copy_from_slice(&self.values[range.start * self.element.size()..][..words.len()]);
    }

    fn decode(&self, _: Range<usize>, words: &[u8], result: &mut [u8]) {
        result.copy_from_slice(words);
    }
}

/// A bitwise or of bytes, which does not show who has set a bit, or how many parties have.
///
/// A bit that is set becomes a random word, and a bit that is not becomes 0. The sum of several random
/// words is random too, and is 0 only once in 2^64 times.
pub(in crate::federated) struct Flags<'a> {
    flags: &'a [u8],
    /// How many of each byte's low bits are in use.
    bits: usize,
    random: Stream,
}

const FLAG_BYTES: usize = size_of::<u64>();

impl<'a> Flags<'a> {
    pub fn new(flags: &'a [u8], bits: usize) -> Self {
        Self { flags, bits, random: Stream::secret() }
    }
}

impl Code for Flags<'_> {
    fn combination(&self) -> Combination {
        Combination::MaskedSum { word_bytes: FLAG_BYTES }
    }

    fn encoded_bytes(&self) -> usize {
        self.bits * FLAG_BYTES
    }

    fn result_bytes(&self) -> usize {
        1
    }

    fn encode(&self, range: Range<usize>, words: &mut [u8]) {
        self.random.fill(range.start, words);
        for (flags, words) in self.flags[range].iter().zip(words.chunks_mut(self.encoded_bytes())) {
            let words = words.as_chunks_mut::<FLAG_BYTES>().0.iter_mut().enumerate();
            words.filter(|(bit, _)| flags >> bit & 1 == 0).for_each(|(_, word)| word.fill(0));
        }
    }

    fn decode(&self, _: Range<usize>, words: &[u8], result: &mut [u8]) {
        for (flags, words) in result.iter_mut().zip(words.chunks(self.encoded_bytes())) {
            let words = words.as_chunks().0.iter().rev();
            *flags = words.fold(0, |flags, &word| flags << 1 | u8::from(word != [0; FLAG_BYTES]));
        }
    }
}
