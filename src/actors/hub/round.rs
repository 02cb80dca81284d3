//! One round at the hub: checks that the parties' requests agree, and combines them into the reply.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use tokio::sync::OwnedSemaphorePermit;

use crate::error::{Error, ErrorKind, Result, name_ranks, printable};
use crate::protocol::grpc::{Method, Reduction, exchange};
use crate::reduce::{Kernel, kernel};
use crate::vote::Vote;

/// A party's reply, in pieces that share the memory of the round's requests.
pub(crate) type Outcome = Arc<[Bytes]>;

/// The replies of a round. There is one for all ranks, or one for each rank.
pub(super) struct Outcomes(Vec<Outcome>);

impl Outcomes {
    pub fn of(&self, rank: usize) -> Outcome {
        self.0.get(rank).unwrap_or(&self.0[0]).clone()
    }

    pub fn longest_bytes(&self) -> usize {
        self.0.iter().map(|pieces| pieces.iter().map(Bytes::len).sum()).max().unwrap_or(0)
    }
}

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
    /// The number of that call in the party's program.
    pub call: Option<u64>,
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
            Method::Exchange if exchange::parts(&self.payload.bytes, 1 + world_size).is_none() => {
                Err(format!("its payload is not a list of {} parts", 1 + world_size))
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

    /// What every party's request must have in common.
    fn shape(&self) -> (Method, usize) {
        match self.method {
            Method::Allgather | Method::Allreduce(_) => (self.method, self.payload.bytes.len()),
            Method::AllgatherV | Method::Broadcast { .. } | Method::Exchange => (self.method, 0),
        }
    }

    /// As in `Allreduce(16 bytes, SUM of FLOAT)`.
    pub(super) fn describe(&self) -> String {
        let (name, len) = (self.method.name(), self.payload.bytes.len());
        match self.method {
            Method::Allgather => format!("{name}({len} bytes)"),
            Method::AllgatherV | Method::Exchange => name.to_owned(),
            Method::Allreduce(reduction) => format!("{name}({len} bytes, {reduction})"),
            Method::Broadcast { root } => format!("{name}(root {root})"),
        }
    }
}

/// Fails if the requests differ. Each request comes with its sender's rank.
pub(super) fn compare<'a>(
    requests: impl Iterator<Item = (usize, &'a RoundRequest)> + Clone,
) -> Result<()> {
    check_all_or_none_sealed(requests.clone())?;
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

fn check_all_or_none_sealed<'a>(
    requests: impl Iterator<Item = (usize, &'a RoundRequest)> + Clone,
) -> Result<()> {
    let ranks = |is_sealed: bool| -> Vec<usize> {
        let alike = requests.clone().filter(|(_, it)| (it.method == Method::Exchange) == is_sealed);
        alike.map(|(rank, _)| rank).collect()
    };
    let (sealed, clear) = (ranks(true), ranks(false));
    if sealed.is_empty() || clear.is_empty() {
        return Ok(());
    }
    let text = format!(
        "the data of {} comes in the clear, as XGBoost's workers send it, but the data of {} is \
         sealed. Turn federated_trust_server off where it is set, or else set it on every allhands \
         party if the hub may read all the data",
        name_ranks(&clear),
        name_ranks(&sealed),
    );
    Err(Error::blaming(ErrorKind::Mismatch, clear, text))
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

/// Makes the replies to requests that are valid, agree, and are in rank order. The replies reuse the
/// requests' buffers, so a round needs no further memory.
pub(super) fn combine(mut requests: Vec<RoundRequest>) -> Outcomes {
    let method = requests[0].method;
    match method {
        Method::Allgather | Method::AllgatherV | Method::Exchange => {}
        Method::Broadcast { root } => requests = vec![requests.swap_remove(root as usize)],
        Method::Allreduce(reduction) => {
            let others = requests.split_off(1);
            reduce(reduction, &mut requests[0], &others);
        }
    }
    let payloads: Vec<_> = requests.into_iter().map(|it| Bytes::from_owner(it.payload)).collect();
    let replies =
        if method == Method::Exchange { exchange::route(&payloads) } else { vec![payloads] };
    Outcomes(replies.into_iter().map(Outcome::from).collect())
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
