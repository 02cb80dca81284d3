//! The fixed headers in front of data. The payload follows as raw little-endian elements.

use strum::VariantArray;

use super::signature::Signature;
use crate::reduce::ElementType;

/// Six words, so that a header and one more word fill a cell of a shared-memory ring.
pub(crate) type Header = [u64; 6];
pub(crate) const HEADER_BYTES: usize = size_of::<Header>();

/// Which call a collective's frames belong to.
///
/// The receiver knows every word of the header that it expects, so it never parses a header. It builds
/// the expected header, and compares that with the header that arrived.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stamp {
    pub call: u64,
    pub signature: Signature,
    /// The header's first five words. The sixth word is the length of the frame's payload.
    words: [u64; 5],
}

impl Stamp {
    /// `generation` tells this group from every other group, past or present. `hash` is the running
    /// hash of all the group's signatures, up to and including this call's.
    #[inline]
    pub fn new(generation: u64, call: u64, signature: Signature, hash: u64) -> Self {
        Self { call, signature, words: [generation, call, signature.shape(), signature.len, hash] }
    }

    #[inline]
    pub fn header(&self, payload_bytes: usize) -> Header {
        let [generation, call, shape, len, hash] = self.words;
        [generation, call, shape, len, hash, payload_bytes as u64]
    }

    /// Whether `header` is the expected header. This compares in registers, whereas `==` on arrays
    /// would call `memcmp`.
    #[inline]
    pub fn matches(&self, header: &Header, payload_bytes: usize) -> bool {
        let expected = self.header(payload_bytes);
        header.iter().zip(expected).fold(0, |differences, (a, b)| differences | (a ^ b)) == 0
    }
}

/// A frame of point-to-point traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Note {
    /// A small message, sent without asking. Its payload follows.
    Eager(Label),
    /// A message that will be sent once its receiver accepts it.
    Offer { id: u64, label: Label },
    /// Asks for an offered message.
    Accept { id: u64 },
    /// An accepted message. Its payload follows.
    Delivery { id: u64 },
    /// The receiver is closing, and will never accept this offer.
    Decline { id: u64 },
    /// The total cost of the eager messages that the receiver no longer holds. The sender may send that
    /// much more.
    Cleared(u64),
}

/// What a point-to-point message says about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Label {
    pub tag: u64,
    pub element: ElementType,
    pub bytes: usize,
}

impl Note {
    pub fn header(self, generation: u64) -> Header {
        let labelled = |kind, id, Label { tag, element, bytes }| {
            [generation, kind, id, tag, element as u64, bytes as u64]
        };
        match self {
            Self::Eager(label) => labelled(1, 0, label),
            Self::Offer { id, label } => labelled(2, id, label),
            Self::Accept { id } => [generation, 3, id, 0, 0, 0],
            Self::Delivery { id } => [generation, 4, id, 0, 0, 0],
            Self::Decline { id } => [generation, 5, id, 0, 0, 0],
            Self::Cleared(total) => [generation, 6, 0, total, 0, 0],
        }
    }

    /// Reads a header. Returns `None` if the header is malformed or belongs to another group.
    pub fn parse(header: Header, generation: u64) -> Option<Self> {
        let [_, kind, id, word, element, bytes] = header;
        let (element, bytes) = (*ElementType::VARIANTS.get(element as usize)?, bytes as usize);
        let label = Label { tag: word, element, bytes };
        let note = match kind {
            1 => Self::Eager(label),
            2 => Self::Offer { id, label },
            3 => Self::Accept { id },
            4 => Self::Delivery { id },
            5 => Self::Decline { id },
            6 => Self::Cleared(word),
            _ => return None,
        };
        (note.header(generation) == header && bytes % element.size() == 0).then_some(note)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notes_are_read_back_only_whole_and_in_their_group() {
        let label = Label { tag: 9, element: ElementType::F32, bytes: 12 };
        for note in [
            Note::Eager(label),
            Note::Offer { id: 5, label },
            Note::Accept { id: 5 },
            Note::Decline { id: 5 },
            Note::Cleared(77),
            Note::Delivery { id: 5 },
        ] {
            assert_eq!(Note::parse(note.header(1), 1), Some(note));
            assert_eq!(Note::parse(note.header(1), 2), None);
        }
        assert_eq!(Note::parse(Note::Eager(Label { bytes: 13, ..label }).header(1), 1), None);
        assert_eq!(Note::parse([1, 1, 0, 0, 99, 0], 1), None);
    }
}
