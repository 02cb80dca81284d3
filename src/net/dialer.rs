//! Opens links from one rank to another, through memory or over one or more network connections.

use std::io;
use std::net::IpAddr;
use std::pin::pin;
use std::time::Duration;

use futures::channel::mpsc::UnboundedReceiver;
use futures::future::{join_all, pending, select, try_join_all};
use futures::{FutureExt, StreamExt};
use tracing::debug;

use super::directory::Directory;
use super::environment::Environment;
use super::framing::{read_first_message, write_message};
use super::listening::{note_fallback, resolve};
use super::outage::Redialer;
use crate::config::{Config, Transport};
use crate::error::printable;
use crate::protocol::control::{Contact, GroupId, Welcome};
use crate::protocol::handshake::{Answer, Hello, Purpose, Role, Side, TrafficClass};
use crate::transport::{
    Growth, Link, Stream, descriptor_shortage, explain, striped, with_checksums,
};

/// By default, a link gets one connection for each 2 ms of its round trip.
const ROUND_TRIP_PER_STREAM: Duration = Duration::from_millis(2);
const MAX_DEFAULT_STREAMS: usize = 16;
/// Caps the default number of connections, so that links to every rank take at most this many descriptors.
const DEFAULT_STREAM_BUDGET: usize = 256;

/// Names one of this rank's links. The peer is in the world's numbering.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LinkId {
    pub group: GroupId,
    pub peer: usize,
    pub class: TrafficClass,
}

impl LinkId {
    fn purpose(self, role: Role) -> Purpose {
        Purpose::Link(self.group, self.class, role)
    }
}

/// The connections that the peer dials for one link.
pub(crate) type Arriving = UnboundedReceiver<Box<dyn Stream>>;

pub(crate) type Opened = (Box<dyn Link>, Option<Growable>);

/// What we need in order to [grow](Dialer::grow) a link that began with `count` connections.
pub(crate) struct Growable {
    growth: Growth,
    count: usize,
    arriving: Arriving,
}

pub(crate) struct Dialer {
    pub env: Environment,
    pub redialer: Redialer,
    pub config: Config,
    pub welcome: Welcome,
    pub directory: Directory,
    /// The coordinator's address, as this host reaches it.
    pub coordinator_ip: Option<IpAddr>,
}

impl Dialer {
    /// Opens a link. Returns `None` if the peer has dialled us too and its connection is kept.
    pub async fn dial(&self, id: LinkId, arriving: Arriving) -> Result<Option<Opened>, String> {
        let peer = id.peer;
        // Without a coordinator the group has failed, and the link is of no use.
        let Some(contact) = self.directory.contact(peer).await else { return Ok(None) };
        // Each round of handshakes gets the whole time.
        let open = async {
            let first = self.connect(&contact).await?;
            let role = self.role_of_first(&contact, &*first);
            let first = self.introduce(first, peer, id.purpose(role));
            let Some(first) = self.within_timeout(peer, first).await? else { return Ok(None) };
            let rest = async {
                let others = try_join_all((1..role.count()).map(|_| self.dial_further(id))).await?;
                self.link_over([first].into_iter().chain(others), Side::Dialler, role, arriving)
                    .await
            };
            self.within_timeout(peer, rest).await.map(Some)
        };
        open.await.map_err(|error: io::Error| {
            descriptor_shortage(&error).unwrap_or_else(|| {
                let (address, why) = (printable(&self.address_of(&contact)), explain(&error));
                format!(
                    "{address}: {why}; if rank {peer} has a better address, give it in \
                     ALLHANDS_ADVERTISE there"
                )
            })
        })
    }

    /// Dials the `peers`, and returns the peers that do not answer.
    pub async fn unreachable(&self, peers: Vec<usize>) -> Vec<usize> {
        // The other survivors are waiting, and their time is running.
        let limit = self.redialer.limit().min(self.config.recovery_timeout / 2);
        let if_lost = async |peer| {
            let contact = self.directory.contact(peer).await?;
            let call = async {
                let connect = self.redialer.despite_refusals(async || self.connect(&contact).await);
                self.introduce(connect.await?, peer, Purpose::Probe).await
            };
            let answer = self.env.timeout(limit, call).await;
            (!matches!(answer, Some(Ok(_)))).then_some(peer)
        };
        join_all(peers.into_iter().map(if_lost)).await.into_iter().flatten().collect()
    }

    /// Makes a link of the connections whose [`Hello`]s we accept. `role` is the role of the first
    /// connection.
    pub async fn accept(
        &self,
        peer: usize,
        mut arriving: Arriving,
        role: Role,
    ) -> Result<Option<Opened>, String> {
        let open = async {
            let mut streams = Vec::new();
            while streams.len() < role.count() {
                let Some(mut stream) = arriving.next().await else { return Ok(None) };
                write_message(&mut stream, &Answer::Accepted).await?;
                streams.push(stream);
            }
            self.link_over(streams, Side::Listener, role, arriving).await.map(Some)
        };
        self.within_timeout(peer, open).await.map_err(|error| explain(&error))
    }

    /// Adds connections to a striped link for as long as the link lasts. It accepts the connections that
    /// the peer dials, and dials more if we lose packets. A connection that fails to open does the link
    /// no harm.
    pub async fn grow(&self, id: LinkId, Growable { growth, count, arriving }: Growable) {
        let Growth { mut losses, additions } = growth;
        let add = async |stream: io::Result<Box<dyn Stream>>, side| {
            let link = async { stream?.into_link(side).await };
            match link.await {
                Ok(link) => drop(additions.unbounded_send(link)),
                Err(error) => debug!(%error, peer = id.peer, "cannot add a connection to a link"),
            }
        };
        let accept = arriving.take(MAX_DEFAULT_STREAMS).for_each(async |mut stream| {
            let answered = write_message(&mut stream, &Answer::Accepted).await;
            add(answered.map(|()| stream), Side::Listener).await;
        });
        // We dial only half of what is allowed. Packets are seldom lost in only one direction, so the
        // peer may dial the other half.
        let wanted =
            self.config.streams.map_or(self.most_streams().saturating_sub(count) / 2, |_| 0);
        let dial = async {
            if losses.next().await.is_some() {
                let dial = async |_| add(self.dial_further(id).await, Side::Dialler).await;
                select(join_all((0..wanted).map(dial)), losses.next()).await;
                losses.count().await;
            }
        };
        select(pin!(dial), pin!(accept.then(|()| pending::<()>()))).await;
    }

    fn role_of_first(&self, peer: &Contact, first: &dyn Stream) -> Role {
        match self.config.streams {
            _ if self.welcome.contact.host_id == peer.host_id => Role::Only,
            Some(1) => Role::Only,
            Some(count) => Role::FirstOf(count),
            None => {
                let round_trip = first.route().map_or(Duration::ZERO, |route| route.round_trip);
                let wanted = round_trip.div_duration_f64(ROUND_TRIP_PER_STREAM) as usize;
                Role::FirstOf(wanted.clamp(1, self.most_streams()))
            }
        }
    }

    fn most_streams(&self) -> usize {
        (DEFAULT_STREAM_BUDGET / self.welcome.size).clamp(1, MAX_DEFAULT_STREAMS)
    }

    async fn dial_further(&self, id: LinkId) -> io::Result<Box<dyn Stream>> {
        let contact = self.directory.contact(id.peer).await.ok_or(io::ErrorKind::NotConnected)?;
        let stream = self.connect(&contact).await?;
        let stream = self.introduce(stream, id.peer, id.purpose(Role::Further)).await?;
        stream.ok_or_else(|| io::Error::other("it refused a further connection"))
    }

    /// Dials `peer`, and says whether the dial was delayed by an outage that has just ended.
    pub async fn sees_outage_end(&self, peer: usize) -> bool {
        let Some(contact) = self.directory.contact(peer).await else { return false };
        // This future is boxed, since the task of every link that opens would otherwise keep room for
        // it.
        Box::pin(self.redialer.sees_outage_end(&self.address_of(&contact))).await
    }

    /// Runs `work` with a timeout. The timeout starts again if an outage ends, since TCP may then take as
    /// long again to retransmit.
    async fn within_timeout<T>(
        &self,
        peer: usize,
        work: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        let (limit, patience) = (self.redialer.limit(), self.redialer.patience());
        let mut work = pin!(work);
        let until_repair = async {
            let repair = async {
                self.env.clock.sleep(patience).await;
                while !self.sees_outage_end(peer).await {
                    self.env.clock.sleep(patience).await;
                }
            };
            tokio::select! {
                biased;
                outcome = &mut work => Some(outcome),
                () = repair => None,
            }
        };
        match self.env.timeout(limit, until_repair).await.ok_or(io::ErrorKind::TimedOut)? {
            Some(outcome) => outcome,
            None => self.env.timeout(limit, work).await.ok_or(io::ErrorKind::TimedOut)?,
        }
    }

    async fn link_over(
        &self,
        streams: impl IntoIterator<Item = Box<dyn Stream>>,
        side: Side,
        role: Role,
        arriving: Arriving,
    ) -> io::Result<Opened> {
        let mut links = try_join_all(streams.into_iter().map(|it| it.into_link(side))).await?;
        let (link, growable) = if let Role::FirstOf(count) = role {
            let (link, growth) = striped(links);
            (link, Some(Growable { growth, count, arriving }))
        } else {
            (links.remove(0), None)
        };
        Ok((if self.config.checksum { with_checksums(link) } else { link }, growable))
    }

    /// Sends a [`Hello`], and gives the connection back if the peer accepts it. Returns `None` if our
    /// dial has crossed with the peer's dial.
    async fn introduce(
        &self,
        mut stream: Box<dyn Stream>,
        peer: usize,
        purpose: Purpose,
    ) -> io::Result<Option<Box<dyn Stream>>> {
        let Welcome { job, rank, .. } = self.welcome;
        write_message(&mut stream, &Hello { job, from: rank, to: peer, purpose }).await?;
        match read_first_message(&mut stream).await? {
            Answer::Accepted => Ok(Some(stream)),
            Answer::Crossed => Ok(None),
            _ => Err(io::Error::other("another rank or another job answered")),
        }
    }

    /// Goes through memory if the peer is on this host, and over the network otherwise.
    async fn connect(&self, theirs: &Contact) -> io::Result<Box<dyn Stream>> {
        let ours = &self.welcome.contact;
        let is_nearby = ours.host_id == theirs.host_id && ours.nearby_address.is_some();
        let nearby = self.env.nearby.as_deref().zip(theirs.nearby_address.as_ref());
        let mut nearby_error = None;
        if let Some((network, address)) = nearby.filter(|_| is_nearby) {
            match self.redialer.dial(network, address, address).await {
                Err(error) if error.kind() == io::ErrorKind::TimedOut => return Err(error),
                Err(error) if self.config.transport == Transport::Auto => {
                    nearby_error = Some(error)
                }
                outcome => return outcome,
            }
        }
        let address = self.address_of(theirs);
        let stream = self.redialer.dial(&*self.env.network, &address, &address).await?;
        nearby_error.iter().for_each(note_fallback);
        Ok(stream)
    }

    fn address_of(&self, peer: &Contact) -> String {
        resolve(&peer.address, self.coordinator_ip)
    }
}
