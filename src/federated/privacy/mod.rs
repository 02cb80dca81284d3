//! The cryptography and the arithmetic that keep the parties' data private. Nothing here does I/O.
//!
//! Each pair of parties [agrees](agreement) on a secret, from which come new [`keys`] for every round.
//! Whatever a party sends is [sealed](sealing) for the parties that are to get it, so the hub can
//! neither read nor change it. In a sum, one party adds the other parties' values for each element.
//! Those values are [encoded](codes) as integers and hidden under [`masks`] that cancel only in the sum.
//!
//! The primitives are X25519 from `x25519-dalek`, BLAKE3 from `blake3`, and HKDF-SHA-256 and AES-256-GCM from `ring`.

pub(super) mod agreement;
pub(super) mod codes;
pub(super) mod fixed_point;
pub(super) mod keys;
pub(super) mod masks;
pub(super) mod sealing;

#[cfg(test)]
mod tests {
    use bytes::BytesMut;

    use super::codes::Code;
    use super::fixed_point::FixedPoint;
    use super::masks::Masks;
    use super::sealing::Sealer;

    /// If this checksum changes, parties of two releases no longer understand each other. Raise
    /// `VERSION` in `agreement.rs` then.
    #[test]
    fn a_masked_and_sealed_part_keeps_its_bytes() {
        let values = Vec::from_iter((0..100).map(|it| (it as f32 - 30.5).powi(3)));
        let code = FixedPoint::<f32>::new(bytemuck::cast_slice(&values), 3);
        let mut keys = super::keys::for_tests(3).remove(1);
        keys.confirm(&code.needs());
        let (keys, mut request) = (keys.next_round("all_reduce"), BytesMut::new());
        let mut sealer = Sealer::new(&keys, &mut request, |_| ());
        for owner in 0..3 {
            let mut words = [0; 800];
            code.encode(0..100, &mut words);
            Masks::new(&keys, owner, 3, 8).apply(0, &mut words);
            sealer.add_part(|request| request.extend_from_slice(&words));
        }
        sealer.finish();
        assert_eq!(crc32fast::hash(&request), 2_981_091_798);
    }
}
