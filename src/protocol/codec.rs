//! Encodes and decodes with bincode, which no other module calls. Integers are little-endian and of fixed
//! width, and every decode has a size limit.

use bincode::config::{Config, legacy};
use bincode::enc::write::Writer;
use bincode::error::EncodeError;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// With fixed widths, the limit counts exactly the bytes that are read.
fn config<const LIMIT: usize>() -> impl Config {
    legacy().with_limit::<LIMIT>()
}

/// Appends `value` to `bytes`.
pub(crate) fn encode(value: &impl Serialize, bytes: &mut Vec<u8>) -> Result<(), String> {
    bincode::serde::encode_into_std_write(value, bytes, legacy())
        .map(drop)
        .map_err(|e| e.to_string())
}

/// The count and the sum of the bytes that [`encode`] would append, if it can encode `value`.
/// Neither depends on the order in which a hash map lists its entries.
pub(crate) fn tally(value: &impl Serialize) -> Option<(usize, u64)> {
    struct Tally(usize, u64);
    impl Writer for Tally {
        fn write(&mut self, bytes: &[u8]) -> Result<(), EncodeError> {
            self.0 += bytes.len();
            self.1 += bytes.iter().copied().map(u64::from).sum::<u64>();
            Ok(())
        }
    }
    let mut tally = Tally(0, 0);
    bincode::serde::encode_into_writer(value, &mut tally, legacy()).ok()?;
    Some((tally.0, tally.1))
}

/// Decodes a value that takes up all of `bytes`. If the value claims a length above `LIMIT`, it is
/// refused before anything is allocated for that length.
pub(crate) fn decode<T: DeserializeOwned, const LIMIT: usize>(bytes: &[u8]) -> Result<T, String> {
    match bincode::serde::decode_from_slice(bytes, config::<LIMIT>()) {
        Ok((value, read)) if read == bytes.len() => Ok(value),
        Ok((_, read)) => Err(format!("{} bytes are left over", bytes.len() - read)),
        Err(error) => Err(error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_absurd_length_and_trailing_bytes_are_refused() {
        let error = decode::<String, 1024>(&(1u64 << 50).to_le_bytes()).unwrap_err();
        assert!(error.contains("Limit"), "{error}");
        assert_eq!(decode::<u8, 1024>(&[1, 2]).unwrap_err(), "1 bytes are left over");
    }
}
