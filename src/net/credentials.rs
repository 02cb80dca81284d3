//! Authenticates a connection with the token and TLS, by the steps that [`handshake`] describes.

use std::io;

use tokio::io::AsyncWriteExt;

use super::environment::Environment;
use super::framing::{invalid, read_array, write_bytes};
use crate::config::{Config, Token};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::handshake::{self, Challenge, Greeting, Proof, REFUSAL, Side};
use crate::transport::{Listener, Network, Stream, tls::Tls};

#[derive(Clone)]
pub(crate) struct Credentials {
    token: Token,
    tls: Option<Tls>,
    /// Whether we may listen where other hosts can reach us. That needs a token or TLS to keep
    /// strangers out, or else the user's `insecure` setting.
    pub may_be_exposed: bool,
}

pub(crate) struct Greetings {
    ours: Greeting,
    pub theirs: Greeting,
}

impl Credentials {
    pub fn load(config: &Config) -> Result<Self> {
        let tls = config.tls_files().map(|it| Tls::load(it, config.tls_check_hosts)).transpose()?;
        let may_be_exposed = config.token.is_some() || tls.is_some() || config.insecure;
        Ok(Self { token: config.token.clone().unwrap_or_default(), tls, may_be_exposed })
    }

    /// Refuses a listener that strangers could reach and join through.
    pub fn check_exposure(&self, listener: &dyn Listener) -> Result<()> {
        if self.may_be_exposed || !listener.is_exposed() {
            return Ok(());
        }
        let text = format!(
            "{} can be reached from other hosts: set ALLHANDS_TOKEN to a shared secret, set up \
             TLS, or set ALLHANDS_INSECURE=1 to let anyone join",
            listener.address(),
        );
        Err(Error::new(ErrorKind::Config, text))
    }

    /// Connects, and makes the whole handshake.
    pub async fn dial(
        &self,
        network: &dyn Network,
        address: &str,
        env: &Environment,
    ) -> io::Result<Box<dyn Stream>> {
        let mut stream = network.dial(address).await?;
        let greetings = self.greet(&mut stream, Side::Dialler, env).await?;
        self.authenticate(stream, Some(address), greetings).await
    }

    pub async fn greet(
        &self,
        stream: &mut Box<dyn Stream>,
        side: Side,
        env: &Environment,
    ) -> io::Result<Greetings> {
        // A stream that cannot leave the host, such as a Unix socket, needs no TLS. It never carries payload.
        let uses_tls = self.tls.is_some() && stream.route().is_some();
        let ours = Greeting::new(uses_tls, env.random_bytes());
        stream.write_all(&ours.to_bytes()).await?;
        let version = handshake::read_banner(&read_array(stream).await?).map_err(invalid)?;
        if side == Side::Dialler {
            handshake::check_version(version).map_err(invalid)?;
        }
        let theirs = ours.parse_answer(version, read_array(stream).await?).map_err(invalid)?;
        Ok(Greetings { ours, theirs })
    }

    /// `dialled` is the other end's address, unless that end has dialled us.
    pub async fn authenticate(
        &self,
        mut stream: Box<dyn Stream>,
        dialled: Option<&str>,
        Greetings { ours, theirs }: Greetings,
    ) -> io::Result<Box<dyn Stream>> {
        if let Some(tls) = self.tls.as_ref().filter(|_| ours.uses_tls) {
            stream = tls.secure(stream, dialled).await?;
        }
        let is_proven = if dialled.is_some() {
            let challenge = Challenge { token: &self.token, dialler: ours, listener: theirs };
            write_bytes(&mut stream, &challenge.prove(Side::Dialler)).await?;
            challenge.verify(Side::Listener, &read_array(&mut stream).await?)
        } else {
            let challenge = Challenge { token: &self.token, dialler: theirs, listener: ours };
            let is_proven = challenge.verify(Side::Dialler, &read_array(&mut stream).await?);
            let answer: Proof = if is_proven { challenge.prove(Side::Listener) } else { REFUSAL };
            write_bytes(&mut stream, &answer).await?;
            is_proven
        };
        let differs = "the other end has another token; ALLHANDS_TOKEN must be the same on both";
        is_proven
            .then_some(stream)
            .ok_or_else(|| io::Error::new(io::ErrorKind::PermissionDenied, differs))
    }
}

/// Whether the other end answered but failed the handshake, so that it is useless to try again.
pub(crate) fn is_refusal(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::PermissionDenied)
}
