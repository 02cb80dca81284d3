//! The payloads of the method `Exchange`, by which the hub passes on what parties send to each other.
//!
//! A payload is a list of parts. It begins with the length of each part, as a little-endian `u32`, and
//! the parts follow.
//!
//! - A request has a *shared* part that is for all other ranks, and then a part for each rank.
//! - A reply has two parts from each rank: its shared part, and its part for the rank that gets the
//!   reply. That rank's own two parts are empty.

use std::ops::Range;

use bytes::{Buf, Bytes};

const LENGTH_BYTES: usize = size_of::<u32>();

/// The size of the lengths with which a payload of `count` parts begins.
pub(crate) fn head_bytes(count: usize) -> usize {
    count * LENGTH_BYTES
}

/// The start of a payload whose parts have these lengths. No part may exceed a gRPC message.
pub(crate) fn head(lengths: impl IntoIterator<Item = usize>) -> Vec<u8> {
    lengths.into_iter().flat_map(|len| (len as u32).to_le_bytes()).collect()
}

/// Where each part lies in `payload`. This is `None` unless the payload is a list of `count` parts.
pub(crate) fn parts(payload: &[u8], count: usize) -> Option<Vec<Range<usize>>> {
    let (mut lengths, mut end) = (payload.get(..head_bytes(count))?, head_bytes(count));
    let mut next = |_| {
        let start = end;
        end = start.saturating_add(lengths.get_u32_le() as usize);
        start..end
    };
    let parts = (0..count).map(&mut next).collect();
    (end == payload.len()).then_some(parts)
}

/// The reply for each rank, in pieces that share the requests' memory. The requests are in rank order,
/// and each must be a list of the right number of parts.
pub(crate) fn route(requests: &[Bytes]) -> Vec<Vec<Bytes>> {
    let size = requests.len();
    let cut = |request: &Bytes| parts(request, 1 + size).expect("requests are checked on arrival");
    let cuts: Vec<_> = requests.iter().map(cut).collect();
    let reply = |to: usize| {
        let from = |from: usize| match from == to {
            true => [Bytes::new(), Bytes::new()],
            false => [0, 1 + to].map(|part| requests[from].slice(cuts[from][part].clone())),
        };
        let mut pieces: Vec<Bytes> = (0..size).flat_map(from).collect();
        pieces.insert(0, head(pieces.iter().map(Bytes::len)).into());
        pieces
    };
    (0..size).map(reply).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(parts: &[&str]) -> Vec<u8> {
        [head(parts.iter().map(|part| part.len())), parts.concat().into_bytes()].concat()
    }

    #[test]
    fn each_rank_gets_the_shared_parts_and_its_own() {
        let requests = [["A", "", "a1", "a2"], ["", "b0", "", ""], ["CC", "c0", "c1", ""]];
        let replies = route(&requests.map(|parts| list(&parts).into()));
        assert_eq!(replies[0].concat(), list(&["", "", "", "b0", "CC", "c0"]));
        assert_eq!(replies[2].concat(), list(&["A", "a2", "", "", "", ""]));
    }

    #[test]
    fn lengths_must_add_up_to_the_payload() {
        let payload = list(&["ab", "c"]);
        assert_eq!(parts(&payload, 2), Some(vec![8..10, 10..11]));
        for (len, count) in [(10, 2), (11, 1), (11, 3), (7, 2)] {
            assert_eq!(parts(&payload[..len], count), None);
        }
        assert_eq!(parts(&[0xff; 8], 2), None);
    }
}
