//! Stands between a rank or a coordinator and those who dial it, and spoils what passes when told to.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::sockopt::set_socket_linger;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    None,
    /// Closes the connections.
    Cut,
    /// Closes only the second connection.
    CutOne,
    /// Closes the connections with a reset.
    Reset,
    /// Passes nothing on, and does not close either.
    Silence,
    /// Flips a bit in each long piece, so that handshakes still work.
    Corrupt,
}

struct Orders {
    /// `None` once the proxy is dropped.
    fault: Option<Fault>,
    /// The connections are numbered from 0, and the fault spares those from this number on.
    spared: usize,
    accepted: usize,
}

impl Orders {
    fn fault_for(&self, number: usize) -> Option<Fault> {
        self.fault.map(|fault| if number < self.spared { fault } else { Fault::None })
    }
}

pub struct Proxy {
    port: u16,
    orders: Arc<Mutex<Orders>>,
}

impl Proxy {
    /// For a rank, whose port it has too, on another loopback address.
    pub fn start() -> Self {
        Self::relay_to(|port| format!("127.0.0.3:{port}"))
    }

    /// For whatever listens at `address`.
    pub fn before(address: &str) -> Self {
        Self::relay_to(|_| address.to_owned())
    }

    fn relay_to(target: impl FnOnce(u16) -> String) -> Self {
        let listener = TcpListener::bind("127.0.0.2:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let orders =
            Arc::new(Mutex::new(Orders { fault: Some(Fault::None), spared: 0, accepted: 0 }));
        let (target, shared) = (target(port), orders.clone());
        thread::spawn(move || {
            let incoming =
                listener.incoming().flatten().take_while(|_| shared.lock().fault.is_some());
            for (number, near) in incoming.enumerate() {
                shared.lock().accepted += 1;
                let Ok(far) = TcpStream::connect(&target) else { continue };
                for (from, to) in
                    [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)]
                {
                    let orders = shared.clone();
                    thread::spawn(move || relay(from, to, number, &orders));
                }
            }
        });
        Self { port, orders }
    }

    pub fn address(&self) -> String {
        format!("127.0.0.2:{}", self.port)
    }

    /// The settings that put a rank behind it. The rank's next group takes another port, on which
    /// nobody relays.
    pub fn settings(&self) -> String {
        let port = self.port;
        format!("BIND=127.0.0.3 ADVERTISE=127.0.0.2 PORTS={port}-{}", port.saturating_add(50))
    }

    pub fn set(&self, fault: Fault) {
        let mut orders = self.orders.lock();
        (orders.fault, orders.spared) = (Some(fault), usize::MAX);
    }

    /// As [`set`](Self::set), but only for the connections that are open now.
    pub fn set_for_open(&self, fault: Fault) {
        let mut orders = self.orders.lock();
        (orders.fault, orders.spared) = (Some(fault), orders.accepted);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.orders.lock().fault = None;
        let _ = TcpStream::connect(("127.0.0.2", self.port));
    }
}

fn relay(mut from: TcpStream, mut to: TcpStream, number: usize, orders: &Mutex<Orders>) {
    let mut bytes = [0; 16 * 1024];
    while let Ok(count @ 1..) = from.read(&mut bytes) {
        match orders.lock().fault_for(number) {
            Some(Fault::CutOne) if number != 1 => {}
            None | Some(Fault::Cut | Fault::CutOne) => {
                return drop([from, to].map(|end| end.shutdown(Shutdown::Both)));
            }
            Some(Fault::Reset) => {
                for end in [&from, &to] {
                    let _ = set_socket_linger(end, Some(Duration::ZERO));
                }
                // This wakes the other direction's thread, and sends nothing.
                return drop(to.shutdown(Shutdown::Read));
            }
            Some(Fault::Silence) => continue,
            Some(Fault::Corrupt) if count > 4096 => bytes[count / 2] ^= 1,
            Some(_) => {}
        }
        if to.write_all(&bytes[..count]).is_err() {
            break;
        }
    }
    if orders.lock().fault_for(number) != Some(Fault::Reset) {
        let _ = to.shutdown(Shutdown::Write);
    }
}
