//! Frames a gRPC message so that its payload can be sent from its own buffer. tonic would copy the payload.
//!
//! Protocol buffers allow fields in any order, so the payload can always be the last field.

use bytes::{BufMut, Bytes, BytesMut};

/// A gRPC message starts with a flag for compression and its length in four bytes.
pub(crate) const PREFIX_BYTES: usize = 5;

/// The field that holds the payload, by its number.
#[derive(Clone, Copy)]
pub(crate) enum Field {
    ReceiveBuffer = 1,
    SendBuffer = 3,
}

/// The encoded length of a payload's field, which is a tag, the payload's length, and the payload.
pub(crate) fn field_bytes(payload_bytes: usize) -> usize {
    1 + prost::length_delimiter_len(payload_bytes) + payload_bytes
}

/// The bytes of a message that come before its payload. `others` holds the message's other fields,
/// already encoded.
pub(crate) fn head(others: &[u8], field: Field, payload_bytes: usize) -> Bytes {
    const LENGTH_DELIMITED: u8 = 2;
    let mut head = BytesMut::with_capacity(others.len() + 16);
    head.put_u8(0);
    head.put_u32((others.len() + field_bytes(payload_bytes)) as u32);
    head.put_slice(others);
    head.put_u8((field as u8) << 3 | LENGTH_DELIMITED);
    prost::encode_length_delimiter(payload_bytes, &mut head).expect("a BytesMut grows");
    head.freeze()
}
