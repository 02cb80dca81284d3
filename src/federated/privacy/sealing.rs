//! Seals what a party sends in one round, and opens what it receives.
//!
//! The shared part of a message is encrypted once, under a random key. The part for each other rank is
//! then encrypted under the key of that pair, together with the shared part's key, and it authenticates
//! the shared part's hash too. So a party that knows the shared part's key still cannot forge that part.
//!
//! Every party has a part for every other party in every round, even with no data in it. That is how a
//! party knows that the hub has dropped nothing, and that all parties have made the same call.

use std::ops::Range;

use bytes::BytesMut;
use ring::aead::{Aad, LessSafeKey, Nonce};

use super::keys::{KEY_BYTES, RoundKeys, cipher, random_key};
use crate::protocol::grpc::exchange;

/// Each key seals a single message, so the nonce need not vary.
fn nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; 12])
}

/// Writes the request of an `Exchange`.
pub(in crate::federated) struct Sealer<'a> {
    keys: &'a RoundKeys,
    request: &'a mut BytesMut,
    /// Set if the shared part is not empty.
    shared_key: Option<[u8; KEY_BYTES]>,
    /// With SHA-256, this hash would take a seventh of a large sum's time.
    shared_hash: blake3::Hash,
    /// The parts that have been written, beginning with the shared part.
    parts: Vec<Range<usize>>,
}

impl<'a> Sealer<'a> {
    /// Starts a request whose shared part is whatever `write` appends.
    pub fn new(
        keys: &'a RoundKeys,
        request: &'a mut BytesMut,
        write: impl FnOnce(&mut BytesMut),
    ) -> Self {
        let start = exchange::head_bytes(1 + keys.size());
        request.clear();
        request.resize(start, 0);
        write(request);
        let shared_key = (request.len() > start).then(random_key);
        shared_key.iter().for_each(|key| seal(&cipher(key), &[], request, start));
        let shared_hash = blake3::hash(&request[start..]);
        let parts = Vec::from_iter(Some(start..request.len()));
        Self { keys, request, shared_key, shared_hash, parts }
    }

    /// Adds the part for the next rank, which is whatever `write` appends. It is not called for our own rank.
    /// Returns the length of the request so far.
    pub fn add_part(&mut self, write: impl FnOnce(&mut BytesMut)) -> usize {
        let (to, start) = (self.parts.len() - 1, self.request.len());
        if to != self.keys.rank {
            write(self.request);
            self.shared_key.iter().for_each(|key| self.request.extend_from_slice(key));
            let key = self.keys.message(to, self.keys.rank);
            seal(&key, self.shared_hash.as_bytes(), self.request, start);
        }
        self.parts.push(start..self.request.len());
        self.request.len()
    }

    /// Call this after the part for the last rank.
    pub fn finish(self) {
        let head = exchange::head(self.parts.iter().map(Range::len));
        self.request[..head.len()].copy_from_slice(&head);
    }
}

/// Encrypts `request` from `start` on, and appends a tag that authenticates `context` too.
fn seal(key: &LessSafeKey, context: &[u8], request: &mut BytesMut, start: usize) {
    let tag = key.seal_in_place_separate_tag(nonce(), Aad::from(context), &mut request[start..]);
    request.extend_from_slice(tag.expect("AES-GCM takes far more than a message holds").as_ref());
}

/// Decrypts in place what `sender` has sealed for us. The ranges say where its shared part and its part for
/// us lie in `bytes`, in that order. Returns where their contents lie, or `None` if they are not authentic.
pub(in crate::federated) fn open(
    keys: &RoundKeys,
    sender: usize,
    bytes: &mut [u8],
    [shared_at, own_at]: [Range<usize>; 2],
) -> Option<[Range<usize>; 2]> {
    let [shared, own] = bytes.get_disjoint_mut([shared_at.clone(), own_at.clone()]).ok()?;
    let hash = Aad::from(*blake3::hash(shared).as_bytes());
    let own = keys.message(sender, sender).open_in_place(nonce(), hash, own).ok()?;
    let (shared_len, own_len) = if shared.is_empty() {
        (0, own.len())
    } else {
        let (own, key) = own.split_last_chunk()?;
        (cipher(key).open_in_place(nonce(), Aad::empty(), shared).ok()?.len(), own.len())
    };
    Some([shared_at.start..shared_at.start + shared_len, own_at.start..own_at.start + own_len])
}

#[cfg(test)]
mod tests {
    use super::super::keys::for_tests;
    use super::*;

    fn request(keys: &RoundKeys, shared: &[u8]) -> BytesMut {
        let mut request = BytesMut::new();
        let mut sealer = Sealer::new(keys, &mut request, |it| it.extend_from_slice(shared));
        (0..3).for_each(|to| _ = sealer.add_part(|it| it.extend_from_slice(&[to; 20])));
        sealer.finish();
        request
    }

    /// The shared part and the part for rank `to`, as the holder of `keys` reads them from rank 0.
    fn read(keys: &RoundKeys, mut request: BytesMut, to: usize) -> Option<[Vec<u8>; 2]> {
        let parts = exchange::parts(&request, 4)?;
        let contents = open(keys, 0, &mut request, [0, 1 + to].map(|it| parts[it].clone()))?;
        Some(contents.map(|range| request[range].to_vec()))
    }

    #[test]
    fn a_part_opens_only_for_its_rank_in_its_round_and_call() {
        for shared in [&b""[..], b"for everyone"] {
            let mut group = for_tests(3);
            let sent = request(&group[0].next_round("gather"), shared);
            let first = group[1].next_round("gather");
            assert_eq!(read(&first, sent.clone(), 1), Some([shared.to_vec(), vec![1; 20]]));
            assert_eq!(read(&first, sent.clone(), 2), None);
            assert_eq!(read(&group[1].next_round("gather"), sent.clone(), 1), None);
            assert_eq!(read(&group[2].next_round("scatter"), sent.clone(), 2), None);
            let mut misled = for_tests(3).remove(1);
            misled.confirm(b"another scale");
            assert_eq!(read(&misled.next_round("gather"), sent.clone(), 1), None);
            assert_eq!(read(&group[1].for_abort(), sent, 1), None);
        }
    }

    #[test]
    fn no_bit_of_a_message_can_be_changed() {
        let mut group = for_tests(3);
        let (sent, keys) = (request(&group[0].next_round(""), b"shared"), group[2].next_round(""));
        let parts = exchange::parts(&sent, 4).unwrap();
        for index in parts[0].clone().chain(parts[3].clone()) {
            for bit in 0..8 {
                let mut altered = sent.clone();
                altered[index] ^= 1 << bit;
                assert_eq!(read(&keys, altered, 2), None);
            }
        }
    }

    #[test]
    fn a_recipient_cannot_forge_the_shared_part_for_another() {
        let mut group = for_tests(3);
        let mut sent = request(&group[0].next_round(""), b"pay 100");
        let parts = exchange::parts(&sent, 4).unwrap();
        let mut own = sent[parts[2].clone()].to_vec();
        let hash = Aad::from(*blake3::hash(&sent[parts[0].clone()]).as_bytes());
        let own = group[1].next_round("").message(0, 0).open_in_place(nonce(), hash, &mut own);
        let mut forged = BytesMut::from("pay 999");
        seal(&cipher(own.unwrap().last_chunk().unwrap()), &[], &mut forged, 0);
        sent[parts[0].clone()].copy_from_slice(&forged);
        assert_eq!(read(&group[2].next_round(""), sent, 2), None);
    }
}
