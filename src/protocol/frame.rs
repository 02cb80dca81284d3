//! The fixed headers in front of data. The payload follows as raw little-endian elements.

use strum::VariantArray;

use super::signature::Signature;
use crate::reduce::ElementType;

/// Three words, so that a header and 32 bytes of payload fit in one cell of a shared-memory ring.
pub(crate) type Header = [u64; 3];
pub(crate) const HEADER_BYTES: usize = size_of::<Header>();

/// Which call a collective's frames belong to.
///
/// The receiver knows every word of the header that it expects, so it never parses a header. It builds
/// the expected header, and compares that with the header that arrived.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stamp {
    pub call: u64,
    pub signature: Signature,
    /// Tells this group from every other group, past or present.
    pub generation: u64,
    /// The running hash of all the group's signatures, up to and including this call's. It stands for
    /// the call's number and signature too.
    pub hash: u64,
}

impl Stamp {
    #[inline]
    pub fn header(&self, payload_bytes: usize) -> Header {
        [self.generation, self.hash, payload_bytes as u64]
    }

    #[inline]
    pub fn matches(&self, header: &Header, payload_bytes: usize) -> bool {
        are_equal(header, self.header(payload_bytes))
    }
}

/// Compares in registers, whereas `==` on arrays would call `memcmp`.
#[inline]
fn are_equal(header: &Header, other: Header) -> bool {
    header.iter().zip(other).fold(0, |differences, (a, b)| differences | (a ^ b)) == 0
}

/// A frame of point-to-point traffic. Both ends count a link's offers from 0, which gives each offer its `id`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Note {
    /// A small message, sent without asking. Its payload follows.
    Eager(Label),
    /// A message that will be sent once its receiver accepts it.
    Offer(Label),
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

impl Label {
    #[inline]
    fn has_whole_elements(&self) -> bool {
        self.bytes & (self.element.size() - 1) == 0
    }
}

impl Note {
    /// The first word holds the note's kind, its element type, and the lower 48 bits of the generation.
    #[inline]
    pub fn header(self, generation: u64) -> Header {
        let plain = |kind: u64, word| [generation << 16 | kind, word, 0];
        let labelled = |kind: u64, Label { tag, element, bytes }| {
            [generation << 16 | (element as u64) << 8 | kind, tag, bytes as u64]
        };
        match self {
            Self::Eager(label) => labelled(1, label),
            Self::Offer(label) => labelled(2, label),
            Self::Accept { id } => plain(3, id),
            Self::Delivery { id } => plain(4, id),
            Self::Decline { id } => plain(5, id),
            Self::Cleared(total) => plain(6, total),
        }
    }

    /// As [`parse`](Self::parse), and quicker, if the header is that of an eager message with this tag
    /// and element type.
    #[inline(always)]
    pub fn eager_label(
        header: &Header,
        generation: u64,
        tag: u64,
        element: ElementType,
    ) -> Option<Label> {
        let label = Label { tag, element, bytes: header[2] as usize };
        (are_equal(header, Self::Eager(label).header(generation)) && label.has_whole_elements())
            .then_some(label)
    }

    /// Reads a header. Returns `None` if the header is malformed or belongs to another group.
    #[inline]
    pub fn parse(header: &Header, generation: u64) -> Option<Self> {
        let [first, word, bytes] = *header;
        let [kind, element, ..] = first.to_le_bytes();
        let (element, bytes) = (*ElementType::VARIANTS.get(usize::from(element))?, bytes as usize);
        let label = Label { tag: word, element, bytes };
        let note = match kind {
            1 => Self::Eager(label),
            2 => Self::Offer(label),
            3 => Self::Accept { id: word },
            4 => Self::Delivery { id: word },
            5 => Self::Decline { id: word },
            6 => Self::Cleared(word),
            _ => return None,
        };
        (are_equal(header, note.header(generation)) && label.has_whole_elements()).then_some(note)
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
            Note::Offer(label),
            Note::Accept { id: 5 },
            Note::Decline { id: 5 },
            Note::Cleared(77),
            Note::Delivery { id: 5 },
        ] {
            assert_eq!(Note::parse(&note.header(1), 1), Some(note));
            assert_eq!(Note::parse(&note.header(1), 2), None);
        }
        assert_eq!(Note::parse(&Note::Eager(Label { bytes: 13, ..label }).header(1), 1), None);
        assert_eq!(Note::parse(&[1 << 16 | 99 << 8 | 1, 0, 0], 1), None);
    }
}
