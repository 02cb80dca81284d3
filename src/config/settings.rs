//! Every setting, with its type, its default and how it is read from text.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::given::Given;
use crate::member_id::MemberId;

/// How ranks in different processes carry their data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory within a host where it can be set up, and TCP otherwise.
    #[default]
    Auto,
    /// Shared memory within a host, or an error. TCP between hosts.
    Shm,
    /// TCP, even within a host.
    Tcp,
}

/// An algorithm to force on the collectives that can use it. The others still choose their own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Algorithm {
    /// Choose by buffer size, world size and host layout.
    #[default]
    Auto,
    /// All-reduce by exchanging whole buffers in log n rounds.
    RecursiveDoubling,
    /// All-reduce by recursive halving, then recursive doubling.
    HalvingDoubling,
    /// All-reduce or all-gather around a ring.
    Ring,
    /// All-reduce within each host, then between hosts.
    TwoLevel,
    /// Broadcast down a binomial tree.
    Tree,
    /// Broadcast by scattering, then all-gathering.
    ScatterGather,
    /// All-gather in log n rounds.
    Bruck,
}

/// A shared secret, kept out of `Debug` output.
#[derive(Clone, Default)]
pub(crate) struct Token(pub String);

impl<T: Into<String>> From<T> for Token {
    fn from(text: T) -> Self {
        Self(text.into())
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

/// One stay of a member in a fleet. A member that is dropped and joins again begins another stay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stay {
    pub member: MemberId,
    /// Rises with each attempt to join.
    pub serial: u64,
    /// The size of the group in which the member's previous stay ended, if it had one.
    pub earlier_size: Option<usize>,
}

type Setter = fn(Config, &Given<'_>) -> Result<Config, String>;

/// Makes a field, a method and a key for each setting. The last word of a setting's entry names the
/// [`Given`] method that reads its value.
macro_rules! settings {
    (
        $($(#[$doc:meta])* $optional:ident($argument:ty): $type:ty, $read:ident;)*
        @with_defaults
        $($(#[$its_doc:meta])* $name:ident: $its_type:ty = $default:expr, $its_read:ident;)*
    ) => {
        /// Which group to join, and how. The default is a rank alone.
        ///
        /// Each method sets the setting of the same name. [`from_json`](Self::from_json) reads it from
        /// the key of that name, and [`from_env`](Self::from_env) from `ALLHANDS_` and the name in
        /// capitals. The `federated_*` settings have XGBoost's names, and their variables no prefix.
        /// Settings made in code are checked when they are used.
        ///
        /// ```
        /// use allhands::Config;
        ///
        /// let in_code = Config::default().coordinator("localhost:7000").world_size(4).rank(2);
        /// let in_json = Config::from_json(r#"{"coordinator": "localhost:7000", "rank": 2}"#)?;
        /// # Ok::<(), allhands::Error>(())
        /// ```
        #[derive(Clone, Debug)]
        #[non_exhaustive]
        #[must_use]
        #[cfg_attr(not(feature = "federated"), allow(dead_code, reason = "the client reads some settings"))]
        pub struct Config {
            $(pub(crate) $optional: Option<$type>,)*
            $(pub(crate) $name: $its_type,)*
            /// Set for the rank of a [`Group`](crate::actors::Group) actor.
            pub(crate) stay: Option<Stay>,
            /// Whether these settings are for the coordinator of a launcher, whose ranks end when
            /// it ends.
            pub(crate) is_launcher: bool,
        }

        impl Default for Config {
            fn default() -> Self {
                Self { $($optional: None,)* $($name: $default,)* stay: None, is_launcher: false }
            }
        }

        impl Config {
            $($(#[$doc])* pub fn $optional(self, $optional: $argument) -> Self {
                Self { $optional: Some(Into::<$type>::into($optional)), ..self }
            })*
            $($(#[$its_doc])* pub fn $name(self, $name: $its_type) -> Self {
                Self { $name, ..self }
            })*
        }

        pub(super) const KEYS: &[(&str, Setter)] = &[
            $((stringify!($optional), |config, given| Ok(config.$optional(given.$read()?))),)*
            $((stringify!($name), |config, given| Ok(config.$name(given.$its_read()?))),)*
        ];
    };
}

settings! {
    /// The coordinator's `host:port`. An IPv6 address goes in brackets.
    coordinator(impl Into<String>): String, text;
    /// The size of the group, from 1 to 65,536. A coordinator that expects another size refuses
    /// this rank. Without it, the rank takes the coordinator's.
    world_size(usize): usize, count;
    /// The rank to ask for. Without it, the coordinator gives out free ranks, sorted by host.
    rank(usize): usize, count;
    /// The fewest ranks with which a group may recover. If fewer survive, they wait for newcomers
    /// to make up the number. The group uses the highest value that any rank or the coordinator
    /// has. A low value is not always enough: survivors never go on while a majority of their group
    /// may be going on elsewhere.
    ///
    /// For a [`Group`](crate::actors::Group), this is also the fewest members with which a fleet may
    /// start. The default for that is a majority of the world size.
    ///
    /// For a federated party, the default is half of all the parties, rounded up.
    min_ranks(usize): usize, count;
    /// This rank's host, in place of the machine's own name. Errors show this name, and ranks count
    /// as neighbours only if they have the same name.
    host(impl Into<String>): String, text;
    /// The IP address or host name on which this rank listens for the others. The default is the
    /// address from which it reached the coordinator.
    bind(impl Into<String>): String, text;
    /// The IP address or host name that the other ranks should dial, if it differs from the address
    /// that this rank listens on. Without [`bind`](Self::bind), the rank then listens on every
    /// interface.
    advertise(impl Into<String>): String, text;
    /// The ports that this rank may listen on. It takes the first free port. A rank needs one port,
    /// and a second while it recovers. As text, a range looks like `7100-7199`.
    ports(RangeInclusive<u16>): RangeInclusive<u16>, ports;
    /// The number of TCP connections in each link that this rank opens to another host, from 1 to
    /// 64. The default, which as text is `auto`, is one connection on a short clean link, and up to
    /// 16 on a long or lossy link.
    streams(usize): usize, count;
    /// The group's shared secret. Both ends of every connection prove that they know it; it is
    /// never sent or logged.
    token(impl Into<String>): Token, text;
    /// The PEM file of the CA that signed every rank's certificate and the coordinator's. With the
    /// other two TLS settings, it encrypts every TCP connection.
    ///
    /// Any certificate from this CA gets in: see [`tls_check_hosts`](Self::tls_check_hosts).
    tls_ca(impl Into<PathBuf>): PathBuf, text;
    /// The PEM file of our certificate, which must be fit for client authentication.
    tls_cert(impl Into<PathBuf>): PathBuf, text;
    /// The PEM file of our certificate's private key.
    tls_key(impl Into<PathBuf>): PathBuf, text;
    /// The file for one timeline of all ranks' calls: a web page if its name ends in `.html`, and otherwise
    /// Chrome's trace format.
    ///
    /// The process that runs the coordinator writes the file. Give the setting to every rank too, since
    /// any rank may take the coordinator over. A federated party ignores it, with a warning.
    trace(impl Into<PathBuf>): PathBuf, text;
    /// Joins a group of this many threads of this process, each of which joins on its own.
    in_memory_world_size(usize): usize, count;
    /// The rank to ask for in the in-memory group.
    in_memory_rank(usize): usize, count;
    /// A name that tells apart in-memory groups that form at the same time.
    in_memory_group(impl Into<String>): String, text;
    /// The `host:port` of an allhands hub or of XGBoost's federated server. The world size and the
    /// rank must be given with it.
    federated_server_address(impl Into<String>): String, text;
    /// The number of parties.
    federated_world_size(usize): usize, count;
    /// This party's rank. The parties agree on their ranks beforehand.
    federated_rank(usize): usize, count;
    /// A PEM file with the CA that signed the server's certificate, or with that certificate. The
    /// three paths are given together, for mutual TLS, or not at all.
    federated_server_cert_path(impl Into<PathBuf>): PathBuf, text;
    /// A PEM file with this party's private key.
    federated_client_key_path(impl Into<PathBuf>): PathBuf, text;
    /// A PEM file with this party's certificate.
    federated_client_cert_path(impl Into<PathBuf>): PathBuf, text;
    /// A PEM file with the CA that signed the other parties' certificates, or with those
    /// certificates. The default is the CA that signed this party's own certificate, if the file of
    /// [`federated_server_cert_path`](Self::federated_server_cert_path) has it.
    federated_party_ca_path(impl Into<PathBuf>): PathBuf, text;
    /// A file to which this party appends everything that it learns from the other parties, so that
    /// someone can check what they give away.
    federated_transcript_path(impl Into<PathBuf>): PathBuf, text;

    @with_defaults

    /// Runs a coordinator in this rank's process, at the [`coordinator`](Self::coordinator) address,
    /// unless that port is taken or that IP address belongs to another host. It needs the world size.
    ///
    /// Any number of ranks may set this, since only the coordinator that the address leads to is used.
    /// It is off by default, because it could take the port of a separate coordinator that starts later.
    /// Under a launcher such as `mpirun`, it is on for rank 0.
    host_coordinator: bool = false, flag;
    /// How data travels between processes.
    transport: Transport = Transport::Auto, choice;
    /// Forces an algorithm. All ranks must force the same algorithm.
    algorithm: Algorithm = Algorithm::Auto, choice;
    /// Makes a float reduction give the same bits whatever the transport, host layout or buffer
    /// length. All ranks must agree on it.
    reproducible: bool = false, flag;
    /// Checks all data between ranks with a CRC-32, so that corruption on the way is an error. All
    /// ranks must agree on it.
    checksum: bool = false, flag;
    /// When this rank dials the coordinator or another rank, makes it accept the peer's certificate
    /// only if the certificate names the host that was dialled. A rank is dialled by its
    /// [`advertise`](Self::advertise) name, or else by its IP address.
    tls_check_hosts: bool = false, flag;
    /// Allows listening beyond loopback with no token and no TLS.
    insecure: bool = false, flag;
    /// How long to wait for the coordinator and the whole group. The default is 5 minutes.
    join_timeout: Duration = Duration::from_mins(5), duration;
    /// The silence after which this rank counts as dead. The default is 10 seconds. Heartbeats
    /// come from a thread of their own, so computing for longer is fine.
    liveness_timeout: Duration = Duration::from_secs(10), duration;
    /// How long to wait for a live rank that does not call. The default is 30 minutes.
    call_timeout: Duration = Duration::from_mins(30), duration;
    /// How long [`recover`](crate::Communicator::recover) waits for the other survivors, and before
    /// that for a lost coordinator. The default is 1 minute.
    recovery_timeout: Duration = Duration::from_mins(1), duration;
    /// Makes this party send its data in the clear, so that the server can read all of it. XGBoost's
    /// server and XGBoost's own workers need that. All allhands parties of a job must agree on it.
    federated_trust_server: bool = false, flag;
    /// The fewest rows, over all parties, that a bin or a category of a federated sketch may
    /// describe. The default is 10. The parties use the highest value that any of them has.
    federated_min_rows: usize = 10, count;
}
