//! Derives the keys of each round from the secrets that pairs of parties share.
//!
//! A key depends on the round's number and on the call that the round belongs to. So a message opens only
//! in the round and the call for which it was made, and no key seals more than one message.

use std::sync::Arc;

use ring::aead::{AES_256_GCM, LessSafeKey, UnboundKey};
use ring::digest::{SHA256, SHA256_OUTPUT_LEN, digest};
use ring::hkdf::Prk;

pub(super) const KEY_BYTES: usize = 32;
/// Stands in for a round's number when a party aborts, which it may do in any round, but only once.
const ABORT_ROUND: u64 = u64::MAX;

pub(super) fn random_key() -> [u8; KEY_BYTES] {
    let mut key = [0; KEY_BYTES];
    getrandom::fill(&mut key).expect("the system gave a random token when the party joined");
    key
}

pub(super) fn cipher(key: &[u8; KEY_BYTES]) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).expect("the key has the right length"))
}

/// One party's secrets in one group.
pub(in crate::federated) struct Keys {
    rank: usize,
    /// The secret that is shared with each rank.
    secrets: Arc<[Prk]>,
    rounds: u64,
    /// The hash of what the parties have last [confirmed](Self::confirm).
    confirmed: [u8; SHA256_OUTPUT_LEN],
}

impl Keys {
    pub(super) fn new(rank: usize, secrets: Arc<[Prk]>) -> Self {
        Self { rank, secrets, rounds: 0, confirmed: Default::default() }
    }

    /// The keys of the next round, which is part of the call that `purpose` describes.
    pub fn next_round(&mut self, purpose: &str) -> RoundKeys {
        self.rounds += 1;
        self.of_round(self.rounds, &[&self.confirmed, purpose.as_bytes()].concat())
    }

    /// Makes the next rounds' keys depend on `bytes`, so that those rounds work only among parties that
    /// have confirmed the same bytes.
    pub fn confirm(&mut self, bytes: &[u8]) {
        self.confirmed.copy_from_slice(digest(&SHA256, bytes).as_ref());
    }

    /// The keys for the reason with which a party aborts.
    pub fn for_abort(&self) -> RoundKeys {
        self.of_round(ABORT_ROUND, &[])
    }

    fn of_round(&self, number: u64, context: &[u8]) -> RoundKeys {
        let context = [&number.to_le_bytes(), context].concat();
        RoundKeys { rank: self.rank, secrets: self.secrets.clone(), context }
    }
}

pub(in crate::federated) struct RoundKeys {
    pub rank: usize,
    secrets: Arc<[Prk]>,
    context: Vec<u8>,
}

impl RoundKeys {
    pub fn size(&self) -> usize {
        self.secrets.len()
    }

    /// The key of the message between us and `peer` that `sender` sends.
    pub(super) fn message(&self, peer: usize, sender: usize) -> LessSafeKey {
        self.derive(peer, [b"seal", &(sender as u32).to_le_bytes()])
    }

    /// The key of the masks that we share with `peer`, for the sum that `owner` adds up.
    pub(super) fn mask(&self, peer: usize, owner: usize) -> LessSafeKey {
        self.derive(peer, [b"mask", &(owner as u32).to_le_bytes()])
    }

    fn derive(&self, peer: usize, [label, rank]: [&[u8; 4]; 2]) -> LessSafeKey {
        let info: [&[u8]; 3] = [label, rank, &self.context];
        let key = self.secrets[peer].expand(&info, &AES_256_GCM).expect("a key is short enough");
        LessSafeKey::new(key.into())
    }
}

/// The keys of each rank of a group, with made-up secrets.
#[cfg(test)]
pub(super) fn for_tests(size: usize) -> Vec<Keys> {
    let salt = ring::hkdf::Salt::new(ring::hkdf::HKDF_SHA256, &[]);
    let secret = |a: usize, b: usize| salt.extract(&[a.min(b) as u8, a.max(b) as u8]);
    let keys = |rank| Keys::new(rank, (0..size).map(|peer| secret(rank, peer)).collect());
    (0..size).map(keys).collect()
}
