//! TLS on the connections of a group, in which a rank is a server to some peers and a client to others.

use std::io::{self, BufRead, IoSlice, Write};
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;

use tokio_rustls::rustls::client::Resumption;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{Connection, Error};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::{Pem, Servers, client_config, server_config};
use crate::error::Result;
use crate::protocol::handshake::Side;
use crate::transport::coded::{Codec, CodedLink};
use crate::transport::{Link, Pending, Route, Stream};

#[derive(Clone)]
pub(crate) struct Tls {
    acceptor: TlsAcceptor,
    connector: TlsConnector,
    checks_hosts: bool,
}

impl Tls {
    pub fn load([ca, certificate, key]: [&Path; 3], checks_hosts: bool) -> Result<Self> {
        let ca = Pem { role: "tls_ca", path: ca };
        let certificate = Pem { role: "tls_cert", path: certificate };
        let key = Pem { role: "tls_key", path: key };
        let mut server = server_config(certificate, key, ca)?;
        let servers = if checks_hosts { Servers::NamedPeers } else { Servers::Peers };
        let mut client = client_config(certificate, key, ca, servers)?;
        // Sessions are not resumed. Many peers go by the same server name, so a session with one
        // peer would be offered to another peer.
        server.send_tls13_tickets = 0;
        client.resumption = Resumption::disabled();
        Ok(Self {
            acceptor: Arc::new(server).into(),
            connector: Arc::new(client).into(),
            checks_hosts,
        })
    }

    /// Makes the TLS handshake. `dialled` is the `host:port` that we dialled, or `None` if the
    /// other end dialled us.
    pub async fn secure(
        &self,
        stream: Box<dyn Stream>,
        dialled: Option<&str>,
    ) -> io::Result<Box<dyn Stream>> {
        let Some(address) = dialled else {
            return Ok(Box::new(TlsStream::from(self.acceptor.accept(stream).await?)));
        };
        let name = match address.rsplit_once(':').filter(|_| self.checks_hosts) {
            Some((host, _)) => ServerName::try_from(host.trim_matches(['[', ']']).to_owned())
                .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?,
            None => Ipv4Addr::UNSPECIFIED.into(),
        };
        Ok(Box::new(TlsStream::from(self.connector.connect(name, stream).await?)))
    }
}

impl Stream for TlsStream<Box<dyn Stream>> {
    fn route(&self) -> Option<Route> {
        self.get_ref().0.route()
    }

    fn into_link(self: Box<Self>, side: Side) -> Pending<Box<dyn Link>> {
        let (stream, mut connection) = match *self {
            Self::Client(client) => {
                let (stream, connection) = client.into_inner();
                (stream, Connection::from(connection))
            }
            Self::Server(server) => {
                let (stream, connection) = server.into_inner();
                (stream, Connection::from(connection))
            }
        };
        // rustls needs no limit on its buffer, because the link limits how much it encodes at a
        // time.
        connection.set_buffer_limit(None);
        Box::pin(async move { Ok(CodedLink::wrap(stream.into_link(side).await?, connection)) })
    }
}

impl Codec for Connection {
    fn encode(&mut self, head: &[u8], body: &[u8], coded: &mut Vec<u8>) -> io::Result<()> {
        let taken = self.writer().write_vectored(&[IoSlice::new(head), IoSlice::new(body)])?;
        if taken < head.len() + body.len() {
            return Err(io::ErrorKind::WriteZero.into());
        }
        while self.wants_write() {
            self.write_tls(coded)?;
        }
        Ok(())
    }

    fn decode(&mut self, mut coded: &[u8], plain: &mut Vec<u8>) -> io::Result<()> {
        let failed = |error: Error| io::Error::other(format!("TLS failed: {error}"));
        loop {
            while self.process_new_packets().map_err(failed)?.plaintext_bytes_to_read() > 0 {
                let chunk = self.reader().into_first_chunk()?;
                plain.extend_from_slice(chunk);
                let count = chunk.len();
                self.reader().consume(count);
            }
            if coded.is_empty() {
                return Ok(());
            }
            if self.read_tls(&mut coded)? == 0 {
                return Err(crate::transport::closed_by_peer());
            }
        }
    }
}
