//! How one rank reaches another.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures::StreamExt;
use futures::channel::mpsc::UnboundedReceiver;
use futures::future::{join_all, try_join_all};

use super::credentials::Credentials;
use super::environment::Environment;
use super::framing::{read_first_message, write_message};
use super::listening::note_fallback;
use crate::config::{Config, Transport};
use crate::error::printable;
use crate::protocol::control::{GroupId, Welcome};
use crate::protocol::handshake::{Answer, Hello, Side, TrafficClass};
use crate::transport::{
    Link, Network, Stream, descriptor_shortage, explain, striped, with_checksums,
};

/// The least time that opening a link gets, however short the liveness timeout. A crowd of idle
/// connections at the other end can take a second to clear.
const MIN_OPEN_TIMEOUT: Duration = Duration::from_secs(3);
/// A crowded listener drops connections that are slow to greet it.
const MAX_REDIALS: usize = 3;
/// By default a link has a connection for each such part of its round trip...
const ROUND_TRIP_PER_STREAM: Duration = Duration::from_millis(2);
const MAX_DEFAULT_STREAMS: usize = 16;
/// ...but so few that links to every rank would take no more descriptors than this.
const DEFAULT_STREAM_BUDGET: usize = 256;

pub(crate) struct Dialer {
    pub env: Environment,
    pub credentials: Credentials,
    pub config: Config,
    pub welcome: Welcome,
    /// The coordinator's address, as this host reaches it.
    pub coordinator_ip: Option<IpAddr>,
}

impl Dialer {
    fn open_timeout(&self) -> Duration {
        self.config.liveness_timeout.max(MIN_OPEN_TIMEOUT)
    }

    /// Opens a link, unless the peer's own attempt is the one to use.
    pub async fn dial(
        &self,
        peer: usize,
        group: GroupId,
        class: TrafficClass,
    ) -> Result<Option<Box<dyn Link>>, String> {
        let purpose = Some((group, class));
        let first = async {
            let first = self.connect(peer).await?;
            let count = self.stream_count(peer, &*first);
            Ok(self.introduce(first, peer, purpose, count).await?.map(|first| (first, count)))
        };
        let another = async |_| {
            let stream = self.introduce(self.connect(peer).await?, peer, purpose, 0).await?;
            stream.ok_or_else(|| io::Error::other("it refused a further connection"))
        };
        // Each round of handshakes gets the whole time.
        let open = async {
            let Some((first, count)) = self.within_timeout(first).await? else { return Ok(None) };
            let rest = async {
                let others = try_join_all((1..count).map(another)).await?;
                self.link_over([first].into_iter().chain(others), Side::Dialler).await
            };
            self.within_timeout(rest).await.map(Some)
        };
        open.await.map_err(|error: io::Error| {
            descriptor_shortage(&error).unwrap_or_else(|| {
                let (address, why) = (printable(&self.address_of(peer)), explain(&error));
                format!(
                    "{address}: {why}; if rank {peer} has a better address, give it in \
                     ALLHANDS_ADVERTISE there"
                )
            })
        })
    }

    /// Those of `peers` that do not answer.
    pub async fn unreachable(&self, peers: Vec<usize>) -> Vec<usize> {
        // The other survivors are waiting, and their time is running.
        let limit = self.open_timeout().min(self.config.recovery_timeout / 2);
        let if_lost = async |peer| {
            let call = async { self.introduce(self.connect(peer).await?, peer, None, 1).await };
            let answer = self.env.timeout(limit, call).await;
            (!matches!(answer, Some(Ok(_)))).then_some(peer)
        };
        join_all(peers.into_iter().map(if_lost)).await.into_iter().flatten().collect()
    }

    /// Makes a link of `count` connections whose [`Hello`]s we accept.
    pub async fn accept(
        &self,
        mut arriving: UnboundedReceiver<Box<dyn Stream>>,
        count: usize,
    ) -> Result<Option<Box<dyn Link>>, String> {
        let open = async {
            let mut streams = Vec::new();
            while streams.len() < count {
                let Some(mut stream) = arriving.next().await else { return Ok(None) };
                write_message(&mut stream, &Answer::Accepted).await?;
                streams.push(stream);
            }
            self.link_over(streams, Side::Listener).await.map(Some)
        };
        self.within_timeout(open).await.map_err(|error| explain(&error))
    }

    fn stream_count(&self, peer: usize, first: &dyn Stream) -> usize {
        let Welcome { rank, roster, .. } = &self.welcome;
        if roster[*rank].host_id == roster[peer].host_id {
            return 1;
        }
        self.config.streams.unwrap_or_else(|| {
            let round_trip = first.route().map_or(Duration::ZERO, |route| route.round_trip);
            let wanted = round_trip.div_duration_f64(ROUND_TRIP_PER_STREAM) as usize;
            wanted.min(DEFAULT_STREAM_BUDGET / roster.len()).clamp(1, MAX_DEFAULT_STREAMS)
        })
    }

    async fn within_timeout<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        self.env.timeout(self.open_timeout(), work).await.ok_or(io::ErrorKind::TimedOut)?
    }

    async fn link_over(
        &self,
        streams: impl IntoIterator<Item = Box<dyn Stream>>,
        side: Side,
    ) -> io::Result<Box<dyn Link>> {
        let link = striped(try_join_all(streams.into_iter().map(|it| it.into_link(side))).await?);
        Ok(if self.config.checksum { with_checksums(link) } else { link })
    }

    /// Sends a [`Hello`], and gives the connection back if that is accepted.
    async fn introduce(
        &self,
        mut stream: Box<dyn Stream>,
        peer: usize,
        purpose: Option<(GroupId, TrafficClass)>,
        streams: usize,
    ) -> io::Result<Option<Box<dyn Stream>>> {
        let Welcome { job, rank, .. } = self.welcome;
        write_message(&mut stream, &Hello { job, from: rank, to: peer, purpose, streams }).await?;
        match read_first_message(&mut stream).await? {
            Answer::Accepted => Ok(Some(stream)),
            Answer::Crossed => Ok(None),
            Answer::WrongPeer => Err(io::Error::other("another rank or another job answered")),
        }
    }

    /// Goes through memory if the peer is on this host, and over the network otherwise.
    async fn connect(&self, peer: usize) -> io::Result<Box<dyn Stream>> {
        let Welcome { rank, roster, .. } = &self.welcome;
        let (ours, theirs) = (&roster[*rank], &roster[peer]);
        let is_nearby = ours.host_id == theirs.host_id && ours.nearby_address.is_some();
        let nearby = self.env.nearby.as_deref().zip(theirs.nearby_address.as_ref());
        let mut nearby_error = None;
        if let Some((network, address)) = nearby.filter(|_| is_nearby) {
            match self.shake_hands(network, address).await {
                Err(error) if self.config.transport == Transport::Auto => {
                    nearby_error = Some(error)
                }
                outcome => return outcome,
            }
        }
        let stream = self.shake_hands(&*self.env.network, &self.address_of(peer)).await?;
        nearby_error.iter().for_each(note_fallback);
        Ok(stream)
    }

    async fn shake_hands(
        &self,
        network: &dyn Network,
        address: &str,
    ) -> io::Result<Box<dyn Stream>> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        let dial = || self.credentials.dial(network, address, &self.env);
        for _ in 0..MAX_REDIALS {
            match dial().await {
                Err(error)
                    if matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof) => {}
                outcome => return outcome,
            }
        }
        dial().await
    }

    fn address_of(&self, peer: usize) -> String {
        let address = &self.welcome.roster[peer].address;
        match (address.parse::<SocketAddr>(), self.coordinator_ip) {
            (Ok(socket), Some(ip)) if socket.ip().is_unspecified() => {
                SocketAddr::new(ip, socket.port()).to_string()
            }
            _ => address.clone(),
        }
    }
}
