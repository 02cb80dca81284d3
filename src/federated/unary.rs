//! Writes and reads the HTTP bodies of a round's request and reply.
//!
//! We do not leave that to tonic, which would copy each outgoing payload and allocate a new buffer for
//! each incoming payload. The page faults of a new buffer are a third of a large call's work.

use std::convert::Infallible;

use bytes::{Buf, Bytes, BytesMut};
use futures::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::HeaderMap;
use hyper::body::{Frame, Incoming};
use tonic::body::Body;
use tonic::{Code, Status};

use crate::protocol::grpc::framing::PREFIX_BYTES;

/// A body of these `parts`, none of which is copied.
pub(super) fn body(parts: impl Iterator<Item = Bytes>, trailers: Option<HeaderMap>) -> Body {
    let data = parts.filter(|part| !part.is_empty()).map(Frame::data);
    let frames: Vec<_> =
        data.chain(trailers.map(Frame::trailers)).map(Ok::<_, Infallible>).collect();
    Body::new(StreamBody::new(stream::iter(frames)))
}

/// Fails if these headers or trailers hold a gRPC status other than OK.
pub(super) fn check(headers: &HeaderMap) -> Result<(), Status> {
    Status::from_header_map(headers).filter(|status| status.code() != Code::Ok).map_or(Ok(()), Err)
}

/// Reads a body's only message into `buffer`, and decodes it. `admit` is told the message's length
/// before room is made for the message, and may refuse it.
pub(super) async fn read<M: prost::Message + Default>(
    mut body: Incoming,
    buffer: &mut BytesMut,
    mut admit: impl FnMut(usize) -> Result<(), Status>,
) -> Result<M, Status> {
    let mut len = None;
    buffer.clear();
    while len.is_none_or(|len| buffer.len() <= len)
        && let Some(frame) = body.frame().await
    {
        let frame = frame.map_err(|error| Status::from_error(error.into()))?;
        frame.trailers_ref().map_or(Ok(()), check)?;
        buffer.extend(frame.into_data());
        if len.is_none() && buffer.len() >= PREFIX_BYTES {
            let (0, stated) = (buffer.get_u8(), buffer.get_u32() as usize) else {
                return Err(Status::unimplemented("the message is compressed"));
            };
            admit(*len.insert(stated))?;
            buffer.reserve(stated.saturating_sub(buffer.len()));
        }
    }
    if len != Some(buffer.len()) {
        return Err(Status::invalid_argument("the message is cut short, or more follows it"));
    }
    M::decode(buffer.split().freeze()).map_err(|error| Status::invalid_argument(error.to_string()))
}
