//! Stands between one rank and those who dial it, and spoils what passes when told to.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    None,
    /// Closes the connections.
    Cut,
    /// Closes only the second connection.
    CutOne,
    /// Passes nothing on, and does not close either.
    Silence,
    /// Flips a bit in each long piece, so that handshakes still work.
    Corrupt,
}

pub struct Proxy {
    port: u16,
    /// `None` once it is dropped.
    fault: Arc<Mutex<Option<Fault>>>,
}

impl Proxy {
    /// It has the same port as the rank, on another loopback address.
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.2:0").unwrap();
        let (port, fault) =
            (listener.local_addr().unwrap().port(), Arc::new(Mutex::new(Some(Fault::None))));
        let shared = fault.clone();
        thread::spawn(move || {
            let incoming = listener.incoming().flatten().take_while(|_| shared.lock().is_some());
            for (number, near) in incoming.enumerate() {
                let Ok(far) = TcpStream::connect(("127.0.0.3", port)) else { continue };
                for (from, to) in
                    [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)]
                {
                    let fault = shared.clone();
                    thread::spawn(move || relay(from, to, number, &fault));
                }
            }
        });
        Self { port, fault }
    }

    /// The settings that put a rank behind it. The rank's next group takes another port, on which
    /// nobody relays.
    pub fn settings(&self) -> String {
        let port = self.port;
        format!("BIND=127.0.0.3 ADVERTISE=127.0.0.2 PORTS={port}-{}", port.saturating_add(50))
    }

    pub fn set(&self, fault: Fault) {
        *self.fault.lock() = Some(fault);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        *self.fault.lock() = None;
        let _ = TcpStream::connect(("127.0.0.2", self.port));
    }
}

fn relay(mut from: TcpStream, mut to: TcpStream, number: usize, fault: &Mutex<Option<Fault>>) {
    let mut bytes = [0; 16 * 1024];
    while let Ok(count @ 1..) = from.read(&mut bytes) {
        match *fault.lock() {
            Some(Fault::CutOne) if number != 1 => {}
            None | Some(Fault::Cut | Fault::CutOne) => {
                return drop([from, to].map(|end| end.shutdown(Shutdown::Both)));
            }
            Some(Fault::Silence) => continue,
            Some(Fault::Corrupt) if count > 4096 => bytes[count / 2] ^= 1,
            Some(_) => {}
        }
        if to.write_all(&bytes[..count]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}
