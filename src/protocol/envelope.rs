//! Frames a control message for a stream, as its length, a CRC-32, and its bytes.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::codec;

/// The length and the checksum, as 32 bits each.
pub(crate) type Prefix = [u32; 2];

pub(crate) fn seal(message: &impl Serialize) -> Result<Vec<u8>, String> {
    let mut bytes = vec![0; size_of::<Prefix>()];
    codec::encode(message, &mut bytes)?;
    let (prefix, body) = bytes.split_at_mut(size_of::<Prefix>());
    prefix.copy_from_slice(bytemuck::bytes_of(&[body.len() as u32, crc32fast::hash(body)]));
    Ok(bytes)
}

/// Returns the length of the body that follows the prefix, or an error if that length is above `limit`.
pub(crate) fn body_len([len, _]: Prefix, limit: usize) -> Result<usize, String> {
    match len as usize {
        len if len > limit => Err(format!("a message of {len} bytes passes the limit of {limit}")),
        len => Ok(len),
    }
}

pub(crate) fn open<T: DeserializeOwned, const LIMIT: usize>(
    [_, checksum]: Prefix,
    body: &[u8],
) -> Result<T, String> {
    if crc32fast::hash(body) != checksum {
        return Err("a message was corrupted on its way".to_owned());
    }
    codec::decode::<T, LIMIT>(body).map_err(|why| format!("a message is malformed: {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_read_only_if_it_is_short_enough_and_intact() {
        let mut bytes = seal(&"hello").unwrap();
        let (prefix, body) = bytes.split_at_mut(size_of::<Prefix>());
        let prefix: Prefix = bytemuck::pod_read_unaligned(prefix);
        assert_eq!(body_len(prefix, 13), Ok(body.len()));
        assert!(body_len(prefix, 12).unwrap_err().contains("passes the limit of 12"));
        assert_eq!(open::<String, 13>(prefix, body).unwrap(), "hello");
        body[12] ^= 1;
        assert!(open::<String, 13>(prefix, body).unwrap_err().contains("corrupted"));
    }
}
