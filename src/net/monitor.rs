//! Lets a coordinator know for certain that a rank on its own host has died.
//!
//! The rank holds a *monitor connection* to the coordinator, over a Unix socket. No firewall or tunnel
//! can break that connection, so it ends only with the rank. The coordinator then knows that the rank can
//! be in no other group.
//!
//! Before a rank accepts another coordinator's proposal, it says on the monitor connection that it
//! *detaches*. Its death would then prove nothing, because the group that it helped to form may live on.

use std::time::Duration;

use futures::StreamExt;
use futures::channel::{mpsc, oneshot};

use super::acceptor::{Accepted, accept};
use super::credentials::Credentials;
use super::environment::Environment;
use super::framing::{read_first_message, write_message};
use crate::protocol::control::{Monitored, ToCoordinator, Welcome};
use crate::succession::Observation;
use crate::transport::{Listener, Stream};

/// A rank that cannot connect in this time goes unmonitored, and so counts as possibly alive.
const DIAL_TIMEOUT: Duration = Duration::from_secs(1);

/// The coordinator's end. It reports how each monitor connection ends.
pub(crate) async fn observe(
    listener: Box<dyn Listener>,
    credentials: Credentials,
    env: Environment,
    report: impl Fn(Monitored, Observation),
) {
    let (_acceptor, visits) = accept::<Monitored>(listener, credentials, &env);
    let follow = async |visit| {
        let Accepted::Admitted((mut stream, rank)) = visit else { return };
        match read_first_message::<ToCoordinator>(&mut stream).await {
            Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => {
                report(rank, Observation::Ended)
            }
            _ => report(rank, Observation::Detached),
        }
    };
    visits.for_each_concurrent(None, follow).await;
}

/// The rank's end, if the coordinator has offered a monitor connection and it can be opened.
pub(crate) async fn connect(
    welcome: &Welcome,
    credentials: &Credentials,
    env: &Environment,
) -> Option<Box<dyn Stream>> {
    let dial = credentials.dial(env.local.as_deref()?, welcome.monitor.as_ref()?, env);
    let mut stream = env.timeout(DIAL_TIMEOUT, dial).await?.ok()?;
    write_message(&mut stream, &Monitored { job: welcome.job, rank: welcome.rank }).await.ok()?;
    Some(stream)
}

/// Holds the rank's end open. On a request to detach, it tells the coordinator and only then answers.
pub(crate) async fn hold(
    mut stream: Option<Box<dyn Stream>>,
    mut requests: mpsc::UnboundedReceiver<oneshot::Sender<()>>,
) {
    while let Some(done) = requests.next().await {
        if let Some(mut stream) = stream.take() {
            // This fails only if the coordinator has gone.
            let _ = write_message(&mut stream, &ToCoordinator::Detach).await;
        }
        let _ = done.send(());
    }
}
