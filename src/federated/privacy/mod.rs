//! The cryptography and the arithmetic that keep the parties' data private. Nothing here does I/O.
//!
//! Each pair of parties [agrees](agreement) on a secret, from which come new [`keys`] for every round.
//! Whatever a party sends is [sealed](sealing) for the parties that are to get it, so the hub can
//! neither read nor change it. In a sum, one party adds the other parties' values for each element.
//! Those values are [encoded](codes) as integers and hidden under [`masks`] that cancel only in the sum.
//!
//! The primitives are X25519 from `x25519-dalek`, and HKDF-SHA-256 and AES-256-GCM from `ring`.

pub(super) mod agreement;
pub(super) mod codes;
pub(super) mod fixed_point;
pub(super) mod keys;
pub(super) mod masks;
pub(super) mod sealing;
