//! Turns corruption on a link into an error, before any of the bytes are used.
//!
//! A record is its length, the complement of its length, a CRC-32, and its bytes. The CRC covers all
//! records so far, so it also catches a record that is lost, repeated or out of order.

use std::io;

use super::Link;
use super::coded::{Codec, CodedLink, RECORD_BYTES};

type Prefix = [u32; 3];
const PREFIX_BYTES: usize = size_of::<Prefix>();

pub(crate) fn with_checksums(link: Box<dyn Link>) -> Box<dyn Link> {
    CodedLink::wrap(link, Checksums::default())
}

#[derive(Default)]
struct Checksums {
    sent: crc32fast::Hasher,
    received: crc32fast::Hasher,
    /// The start of a record whose rest has not arrived.
    partial: Vec<u8>,
}

impl Codec for Checksums {
    fn encode(&mut self, head: &[u8], body: &[u8], coded: &mut Vec<u8>) -> io::Result<()> {
        self.sent.update(head);
        self.sent.update(body);
        let len = (head.len() + body.len()) as u32;
        let prefix: Prefix = [len, !len, self.sent.clone().finalize()];
        for part in [bytemuck::bytes_of(&prefix), head, body] {
            coded.extend_from_slice(part);
        }
        Ok(())
    }

    fn decode(&mut self, coded: &[u8], plain: &mut Vec<u8>) -> io::Result<()> {
        let corrupt = || io::Error::new(io::ErrorKind::InvalidData, "data failed its checksum");
        self.partial.extend_from_slice(coded);
        let mut unread = &self.partial[..];
        while let Some((prefix, rest)) = unread.split_at_checked(PREFIX_BYTES) {
            let [len, complement, checksum]: Prefix = bytemuck::pod_read_unaligned(prefix);
            if len != !complement || len as usize > 2 * RECORD_BYTES {
                return Err(corrupt());
            }
            let Some((record, rest)) = rest.split_at_checked(len as usize) else { break };
            self.received.update(record);
            if self.received.clone().finalize() != checksum {
                return Err(corrupt());
            }
            plain.extend_from_slice(record);
            unread = rest;
        }
        self.partial.drain(..self.partial.len() - unread.len());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flipped_bit_and_a_repeated_record_are_caught() {
        let mut coded = Vec::new();
        Checksums::default().encode(b"head", b"body", &mut coded).unwrap();
        let decode = |coded: &[u8]| {
            let (mut codec, mut plain) = (Checksums::default(), Vec::new());
            let outcome = coded.chunks(5).try_for_each(|piece| codec.decode(piece, &mut plain));
            (outcome.is_ok(), String::from_utf8(plain).unwrap())
        };
        assert_eq!(decode(&coded), (true, "headbody".into()));
        assert_eq!(decode(&coded.repeat(2)), (false, "headbody".into()));
        for bit in 0..8 * coded.len() {
            let mut damaged = coded.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(decode(&damaged), (false, String::new()), "bit {bit}");
        }
    }
}
