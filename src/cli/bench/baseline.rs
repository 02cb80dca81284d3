//! The baseline of a benchmark, which shows what TCP alone can do. Two processes swap a buffer over a
//! plain socket, with no framing, checks or arithmetic. A two-rank all-reduce sends the same number of
//! bytes.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use crate::blocking::Communicator;
use crate::cli::Outcome;

const WRITE_BYTES: usize = 256 * 1024;

pub struct BareExchange {
    socket: TcpStream,
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
}

impl BareExchange {
    /// Connects the ranks of a group of two, if they share a loopback interface.
    pub fn connect(comm: &Communicator) -> Outcome<Option<Self>> {
        let coordinator = std::env::var("ALLHANDS_COORDINATOR").unwrap_or_default();
        let is_local = coordinator.starts_with("127.0.0.1:");
        if comm.world_size() != 2 || comm.all_gather_value(is_local)?.contains(&false) {
            return Ok(None);
        }
        let listener =
            (comm.rank() == 0).then(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).transpose()?;
        let address =
            comm.broadcast_value(listener.as_ref().map(TcpListener::local_addr).transpose()?, 0)?;
        let dialled = listener.is_none().then(|| TcpStream::connect(address)).transpose()?;
        // The barrier keeps rank 0 from waiting in `accept` for a rank that has failed.
        comm.barrier()?;
        let socket = match listener {
            Some(listener) => listener.accept()?.0,
            None => dialled.ok_or("rank 1 has dialled")?,
        };
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        Ok(Some(Self { socket, outgoing: Vec::new(), incoming: Vec::new() }))
    }

    pub fn prepare(&mut self, bytes: usize) {
        self.outgoing.resize(bytes, 1);
        self.incoming.resize(bytes, 1);
    }

    pub fn exchange(&mut self) -> io::Result<()> {
        let (len, mut sent, mut received) = (self.outgoing.len(), 0, 0);
        while sent < len || received < len {
            let before = sent + received;
            // Running far ahead would only push the bytes out of the cache before they are read.
            if sent < len.min(received + WRITE_BYTES) {
                let piece = &self.outgoing[sent..len.min(sent + WRITE_BYTES)];
                sent += unless_blocked(self.socket.write(piece))?;
            }
            if received < len {
                received += unless_blocked(self.socket.read(&mut self.incoming[received..]))?;
            }
            if sent + received == before {
                std::thread::yield_now();
            }
        }
        Ok(())
    }
}

fn unless_blocked(outcome: io::Result<usize>) -> io::Result<usize> {
    match outcome {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(0)
        }
        other => other,
    }
}
