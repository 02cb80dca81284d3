//! One round of sealed messages through the hub, and the round in which the parties agree on keys.

use std::ops::Range;

use bytes::{Bytes, BytesMut};
use tokio::task::yield_now;

use crate::call::OwnFault;
use crate::error::{Error, ErrorKind};
use crate::federated::client::parts::check_len;
use crate::federated::client::placement::min_ranks;
use crate::federated::client::session::Session;
use crate::federated::client::stop::Stop;
use crate::federated::client::transcript::Source;
use crate::federated::privacy::agreement::Agreement;
use crate::federated::privacy::keys::{Keys, RoundKeys};
use crate::federated::privacy::sealing::{Sealer, open};
use crate::protocol::grpc::{Method, exchange};
use crate::transport::tls::Signer;

/// With a message longer than this, the driver's thread sees to its heartbeats between the ranks' parts.
const LONG_MESSAGE_BYTES: usize = 16 << 20;

/// A session whose parties have agreed on keys.
pub(in crate::federated::client) struct Sealed<'a> {
    pub session: &'a mut Session,
    pub keys: &'a mut Keys,
}

/// What another party has sent us in one round. It is empty for our own rank.
pub(super) struct Message {
    pub shared: Bytes,
    pub part: Bytes,
}

impl Sealed<'_> {
    /// Sends all other ranks what `shared` appends, and each of them what `part` appends for that rank.
    /// Returns the message from each rank.
    pub(super) async fn exchange(
        &mut self,
        shared: impl FnOnce(&mut BytesMut),
        mut part: impl FnMut(&RoundKeys, usize, &mut BytesMut),
    ) -> Result<Vec<Message>, Stop> {
        let session = &mut *self.session;
        let keys = self.keys.next_round(&session.purpose);
        // Takes back the memory of the last request, before anything is written that would have to move.
        let _ = session.request.try_reclaim(session.request.capacity() + 1);
        let mut sealer = Sealer::new(&keys, &mut session.request, shared);
        for to in 0..session.size {
            if sealer.add_part(|request| part(&keys, to, request)) > LONG_MESSAGE_BYTES {
                yield_now().await;
            }
        }
        sealer.finish();
        let mut parts = send(session).await?;
        let Session { rank, reply, transcript, purpose, .. } = session;
        for (from, parts) in parts.iter_mut().enumerate().filter(|(from, _)| from != rank) {
            *parts = open(&keys, from, reply, parts.clone()).ok_or_else(|| not_authentic(from))?;
            for part in parts.clone() {
                transcript.record(purpose, Source::Rank(from), || &reply[part])?;
            }
            if reply.len() > LONG_MESSAGE_BYTES {
                yield_now().await;
            }
        }
        parts[*rank] = Default::default();
        let reply = reply.split().freeze();
        let message = |[shared, part]: [Range<usize>; 2]| Message {
            shared: reply.slice(shared),
            part: reply.slice(part),
        };
        Ok(parts.into_iter().map(message).collect())
    }
}

/// Sends the session's request, and returns where the two parts from each rank lie in its reply.
async fn send(session: &mut Session) -> Result<Vec<[Range<usize>; 2]>, Stop> {
    check_len(session.request.len())?;
    let request = session.request.split().freeze();
    let reply = session.exchange(Method::Exchange, request).await?;
    // Once the reply is the only owner of its memory, it can be decrypted in place.
    session.reply = BytesMut::new();
    session.reply = reply.into();
    let parts = exchange::parts(&session.reply, 2 * session.size).ok_or_else(|| {
        let text = "the hub's reply does not have a message from each rank";
        Stop::Rejected(Error::new(ErrorKind::Mismatch, text))
    })?;
    Ok(parts.as_chunks().0.to_vec())
}

fn not_authentic(from: usize) -> Stop {
    let text = format!(
        "the message from rank {from} is not authentic: the hub or the network has altered, replayed \
         or dropped it, or has shown the parties different keys"
    );
    Stop::Rejected(Error::new(ErrorKind::Mismatch, text))
}

pub(super) fn check_part(from: usize, part: &[u8], expected: usize) -> Result<(), OwnFault> {
    if part.len() == expected {
        return Ok(());
    }
    let reason = format!("rank {from} sent it {} bytes where {expected} were expected", part.len());
    Err(OwnFault { kind: ErrorKind::Mismatch, reason })
}

/// Makes the first round of a group. Returns the keys, and the highest `min_ranks` of its parties.
pub(in crate::federated::client) async fn agree_on_keys(
    session: &mut Session,
    signer: Option<&Signer>,
) -> Result<(Keys, usize), Stop> {
    let group = session.group.clone();
    let agreement = Agreement::new(session.rank, min_ranks(&session.config), &group, signer);
    let hello = agreement.hello().map_err(Stop::Rejected)?;
    let lengths = [hello.len()].into_iter().chain(std::iter::repeat_n(0, session.size));
    session.request.extend([exchange::head(lengths), hello].concat());
    session.purpose = "key agreement".to_owned();
    let parts = send(session).await?;
    let hellos = parts.into_iter().map(|[shared, _]| &session.reply[shared]);
    agreement.finish(hellos, session.server_certificate.as_ref()).map_err(Stop::Rejected)
}

/// Seals the reason with which this party aborts, for all the other parties.
pub(in crate::federated::client) fn seal_reason(keys: &Keys, reason: &str) -> Bytes {
    let (keys, mut sealed) = (keys.for_abort(), BytesMut::new());
    let mut sealer = Sealer::new(&keys, &mut sealed, |it| it.extend_from_slice(reason.as_bytes()));
    (0..keys.size()).for_each(|_| _ = sealer.add_part(|_| ()));
    sealer.finish();
    sealed.freeze()
}

/// The reason that rank `from` has sealed, or `None` if it is not authentic.
pub(in crate::federated::client) fn open_reason(
    keys: &Keys,
    from: usize,
    sealed: &[u8],
) -> Option<String> {
    let (keys, mut sealed) = (keys.for_abort(), sealed.to_vec());
    let parts = exchange::parts(&sealed, 1 + keys.size()).filter(|_| from < keys.size())?;
    let [reason, _] =
        open(&keys, from, &mut sealed, [0, 1 + keys.rank].map(|it| parts[it].clone()))?;
    String::from_utf8(sealed[reason].to_vec()).ok()
}
