//! One round at the hub: checks that the parties' requests agree, and combines them into the reply.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use tokio::sync::OwnedSemaphorePermit;

use crate::error::{Error, ErrorKind, Result, name_ranks, printable};
use crate::protocol::grpc::{Method, Reduction};
use crate::reduce::{Kernel, kernel};
use crate::vote::Vote;

/// The reply of a round, in pieces that all parties share.
pub(crate) type Outcome = Arc<[Bytes]>;

/// A party's bytes, which count against the hub's memory limit for as long as they live.
#[derive(Default)]
pub(crate) struct Payload {
    pub bytes: BytesMut,
    pub _reservation: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Payload {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// What one party sends for a round.
pub(crate) struct RoundRequest {
    pub sequence: u64,
    pub method: Method,
    /// The call that an allhands party is making, which says more than the method does.
    pub purpose: Option<String>,
    pub payload: Payload,
    /// Whether this repeats a request that the hub already has. The payload is then left out, so
    /// that it does not take memory twice.
    pub omits_payload: bool,
}

impl RoundRequest {
    /// A hash that tells a repeated request from a different request with the same number. It
    /// covers only the start of the payload, since it guards only against mistakes and must be very
    /// cheap.
    pub(super) fn digest(&self) -> u64 {
        let bytes = &self.payload.bytes;
        let mut hasher = DefaultHasher::new();
        (self.sequence, self.method, bytes.len(), &bytes[..bytes.len().min(256)]).hash(&mut hasher);
        hasher.finish()
    }

    /// Fails if no round could honour this request.
    pub(super) fn check(&self, world_size: usize) -> Result<(), String> {
        match self.method {
            Method::Allreduce(reduction) => self.kernel(reduction).map(drop),
            Method::Broadcast { root } if !(0..world_size as i32).contains(&root) => {
                Err(format!("the root must be from 0 to {}", world_size - 1))
            }
            _ => Ok(()),
        }
    }

    fn kernel(&self, reduction: Reduction) -> Result<Kernel, String> {
        let element = reduction.element().ok_or("the hub does not reduce this type")?;
        let op = reduction.op().ok_or("the hub has no such operation")?;
        if !self.payload.bytes.len().is_multiple_of(element.size()) {
            return Err(format!("each element takes {} bytes", element.size()));
        }
        kernel(element, op).ok_or_else(|| "bitwise operations take integers only".to_owned())
    }

    /// The bytes that this request adds to the reply of a gather. Other methods count as 0, because
    /// their reply is no larger than a request.
    pub(super) fn gathered_bytes(&self) -> usize {
        match self.method {
            Method::Allgather | Method::AllgatherV => self.payload.bytes.len(),
            Method::Allreduce(_) | Method::Broadcast { .. } => 0,
        }
    }

    /// What every party's request must have in common.
    fn shape(&self) -> (Method, usize) {
        match self.method {
            Method::Allgather | Method::Allreduce(_) => (self.method, self.payload.bytes.len()),
            Method::AllgatherV | Method::Broadcast { .. } => (self.method, 0),
        }
    }

    /// As in `Allreduce(16 bytes, SUM of FLOAT)`.
    pub(super) fn describe(&self) -> String {
        let (name, len) = (self.method.name(), self.payload.bytes.len());
        match self.method {
            Method::Allgather => format!("{name}({len} bytes)"),
            Method::AllgatherV => name.to_owned(),
            Method::Allreduce(reduction) => format!("{name}({len} bytes, {reduction})"),
            Method::Broadcast { root } => format!("{name}(root {root})"),
        }
    }
}

/// Fails if the requests differ. Each request comes with its sender's rank.
pub(super) fn compare<'a>(
    requests: impl Iterator<Item = (usize, &'a RoundRequest)> + Clone,
) -> Result<()> {
    let purposes = requests.clone().filter_map(|(rank, it)| Some((rank, it.purpose.as_deref()?)));
    let same_shapes = all_equal(requests.clone().map(|(_, request)| request.shape()));
    let same_purposes = all_equal(purposes.clone().map(|(_, purpose)| purpose));
    // A purpose names the call as the program made it, so the error shows purposes if all requests have them.
    let all_state_purposes = purposes.clone().count() == requests.clone().count();
    if !same_purposes && (same_shapes || all_state_purposes) {
        Err(mismatch(purposes.map(|(rank, purpose)| (rank, printable(purpose)))))
    } else if !same_shapes {
        Err(mismatch(requests.map(|(rank, request)| (rank, request.describe()))))
    } else {
        Ok(())
    }
}

fn all_equal<T: PartialEq>(mut items: impl Iterator<Item = T>) -> bool {
    items.next().is_none_or(|first| items.all(|item| item == first))
}

fn mismatch(calls: impl Iterator<Item = (usize, String)>) -> Error {
    let vote = Vote::count(calls);
    let calls: Vec<_> =
        vote.0.iter().map(|(call, ranks)| format!("{} called {call}", name_ranks(ranks))).collect();
    Error::blaming(
        ErrorKind::Mismatch,
        vote.culprits(),
        format!("mismatched calls: {}", calls.join("; ")),
    )
}

/// Makes the reply to requests that are valid, agree, and are in rank order. The reply reuses the
/// requests' buffers, so a round needs no further memory.
pub(super) fn combine(mut requests: Vec<RoundRequest>) -> Outcome {
    match requests[0].method {
        Method::Allgather | Method::AllgatherV => {}
        Method::Broadcast { root } => requests = vec![requests.swap_remove(root as usize)],
        Method::Allreduce(reduction) => {
            let others = requests.split_off(1);
            reduce(reduction, &mut requests[0], &others);
        }
    }
    requests.into_iter().map(|request| Bytes::from_owner(request.payload)).collect()
}

fn reduce(reduction: Reduction, first: &mut RoundRequest, others: &[RoundRequest]) {
    /// Small enough for the running result to stay in cache while every rank is added to it.
    const BLOCK_BYTES: usize = 64 << 10;
    let kernel = first.kernel(reduction).expect("requests are checked on arrival");
    for (index, block) in first.payload.bytes.chunks_mut(BLOCK_BYTES).enumerate() {
        for other in others {
            kernel(block, &other.payload.bytes[index * BLOCK_BYTES..][..block.len()]);
        }
    }
}
