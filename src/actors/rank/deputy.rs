//! Lets a rank act as a deputy, which starts a new coordinator when the group has lost its own. The
//! module also keeps the coordinators that run in the rank's process.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::{Arc, Weak};

use futures::FutureExt;
use futures::future::{LocalBoxFuture, Shared};
use parking_lot::Mutex;
use tracing::warn;

use crate::actors::coordinator::terms::Predecessor;
use crate::actors::coordinator::{Coordinator, Takeover};
use crate::net::dialer::Dialer;
use crate::net::listening::resolve;
use crate::net::probe::Target;
use crate::protocol::control::{Contact, Welcome};

/// The coordinators in this rank's process. They pass from each of the rank's groups to the next, and
/// stop when it has left the last.
#[derive(Default)]
pub(crate) struct Hosted {
    _first: Option<Arc<Coordinator>>,
    as_deputy: Mutex<Vec<Coordinator>>,
}

impl Hosted {
    pub fn new(first: Option<Arc<Coordinator>>) -> Self {
        Self { _first: first, as_deputy: Mutex::default() }
    }

    /// Stops the deputy's coordinators unless the `next` group uses them. A coordinator that is in use
    /// will wait for the other ranks when it is dropped, unless a rank shares our process and might wait
    /// for this thread.
    pub fn settle(&self, next: Option<&Welcome>) {
        let mut started = self.as_deputy.lock();
        started.iter_mut().for_each(|coordinator| coordinator.lingers = false);
        let Some(Welcome { contact, contacts, host, .. }) = next else { return };
        let is_ours = |other: &&Contact| other.identity() == contact.identity();
        if host.and_then(|host| contacts.get(&host)).filter(is_ours).is_none() {
            started.clear();
        }
        for coordinator in &mut *started {
            coordinator.lingers = contacts.values().filter(is_ours).count() == 1;
        }
    }
}

/// What a rank needs to start a coordinator. The actor has it only while the program is recovering.
pub(crate) struct Standby {
    pub hosted: Weak<Hosted>,
    pub first_address: String,
}

pub(super) type Started = Shared<LocalBoxFuture<'static, Option<String>>>;

impl Standby {
    /// Starts a coordinator on the interface of the rank's `listener`, and gives its address.
    pub(super) fn take_over(&self, listener: &str, dialer: Rc<Dialer>) -> Started {
        let (hosted, first_address) = (self.hosted.clone(), self.first_address.clone());
        let listen = listener.parse().map(|it: SocketAddr| SocketAddr::new(it.ip(), 0).to_string());
        let start = async move {
            let Dialer { env, config, welcome, coordinator_ip, .. } = &*dialer;
            let contacts = welcome.contacts.iter();
            let target = |contact: &Contact| Target {
                address: resolve(&contact.address, *coordinator_ip),
                is_on_our_host: contact.host_id == env.host_id,
            };
            let listeners = contacts.map(|(&rank, contact)| (rank, target(contact))).collect();
            let takeover = Takeover {
                predecessor: Predecessor { job: welcome.job, listeners },
                founding: welcome.founding,
                first_address,
                rank_address: welcome.contact.address.clone(),
            };
            let listen = listen.unwrap_or_default();
            let started =
                Coordinator::take_over(env.clone(), listen, config.clone(), takeover).await;
            let coordinator =
                started.inspect_err(|error| warn!("this rank cannot take over: {error}")).ok()?;
            let address = coordinator.address().to_owned();
            hosted.upgrade()?.as_deputy.lock().push(coordinator);
            Some(address)
        };
        start.boxed_local().shared()
    }
}
