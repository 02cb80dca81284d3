//! The server that federated parties dial.

mod config;
mod router;
mod server;
mod services;

use std::fmt;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};

use futures::channel::oneshot;
use tokio::net::TcpListener;

pub use config::HubConfig;

use crate::error::{Error, ErrorKind, Result, printable};
use crate::net::simulated::refuse_if_simulated;
use crate::runtime::{THREADS, Thread, block_on};

/// A federated hub, serving one job after another on a thread of its own.
///
/// It logs through `tracing`. Dropping it fails the calls in progress, and waits up to 2 seconds
/// for the parties to be told.
#[must_use = "dropping a hub stops it"]
pub struct Hub {
    address: SocketAddr,
    /// Dropped to stop the thread.
    stop: Option<oneshot::Sender<()>>,
    thread: Thread,
}

impl Hub {
    /// Starts to listen. It needs no async runtime, and may be called from within any.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`] if a setting is out of range, a TLS file is unusable, the address
    /// cannot be bound, or it is beyond loopback with neither TLS nor `insecure`.
    pub fn start(config: HubConfig) -> Result<Self> {
        refuse_if_simulated("starts a federated hub, which is not simulated")?;
        config.validate()?;
        let tls = config.acceptor()?;
        let ((report, address), (stop, stopped)) = (oneshot::channel(), oneshot::channel());
        let serve = async move || match listen(&config).await {
            Ok((listener, address)) => {
                let _ = report.send(Ok(address));
                server::serve(listener, config, tls, stopped).await;
            }
            Err(error) => {
                let text = format!("the hub cannot listen on {}: {error}", config.listen);
                let _ = report.send(Err(Error::new(ErrorKind::Config, printable(&text))));
            }
        };
        let thread = THREADS.start("allhands-hub", true, serve)?;
        let address = block_on(address).map_err(Error::unanswered)??;
        Ok(Self { address, stop: Some(stop), thread })
    }

    /// The address on which the hub listens. If port 0 was asked for, this has the port that the
    /// system chose.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

async fn listen(config: &HubConfig) -> io::Result<(TcpListener, SocketAddr)> {
    let addresses: Vec<SocketAddr> = config.listen.to_socket_addrs()?.collect();
    if !addresses.iter().all(|address| config.may_listen_on(address.ip())) {
        return Err(io::Error::other("beyond loopback it needs TLS, or the insecure setting"));
    }
    let listener = TcpListener::bind(&addresses[..]).await?;
    listener.local_addr().map(|address| (listener, address))
}

impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hub").field("address", &self.address).finish_non_exhaustive()
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.stop = None;
        std::mem::take(&mut self.thread).join();
    }
}
