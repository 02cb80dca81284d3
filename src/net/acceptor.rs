//! Accepts connections, and passes on those that prove themselves. The others are dropped without
//! holding anyone up.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use serde::de::DeserializeOwned;
use tracing::{debug, warn};

use super::credentials::{Credentials, is_refusal};
use super::environment::Environment;
use super::framing::read_first_message;
use crate::protocol::handshake::Side;
use crate::runtime::Task;
use crate::transport::{Listener, Stream, descriptor_shortage, explain};

/// How long a connection may take to prove itself.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// The most handshakes at a time. Later connections wait in the kernel, and cost us nothing.
const MAX_PENDING: usize = 128;
/// When room is short, a connection loses its place after this long without a greeting...
const MUTE_ALLOWANCE: Duration = Duration::from_millis(100);
/// ...or this long in all. A rank that was only slow dials again.
const CROWDED_ALLOWANCE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(5);
/// How long a shortage of descriptors must last to be reported.
const SHORTAGE_ALLOWANCE: Duration = Duration::from_secs(1);
/// Strangers must not be able to fill the log.
const WARNING_PERIOD: Duration = Duration::from_secs(10);

pub(crate) enum Accepted<First> {
    /// A connection that has proved itself, and its first message.
    Admitted(Box<dyn Stream>, First),
    /// No connection can be accepted, for this reason. It repeats while that lasts.
    NoRoom(String),
}

impl<First> actix::Message for Accepted<First> {
    type Result = ();
}

/// They come as a stream, since connections cannot cross threads and so suit no mailbox.
pub(crate) fn accept<First: DeserializeOwned + 'static>(
    listener: Box<dyn Listener>,
    credentials: Credentials,
    env: &Environment,
) -> (Task, UnboundedReceiver<Accepted<First>>) {
    let (accepted, stream) = unbounded();
    let handshaker =
        Handshaker { credentials, env: env.clone(), accepted, next_warning: Cell::default() };
    let acceptor = Acceptor { handshaker: Rc::new(handshaker), pending: Rc::default() };
    (env.spawn(acceptor.run(listener)), stream)
}

struct Acceptor<First> {
    handshaker: Rc<Handshaker<First>>,
    /// In the order they came.
    pending: Rc<RefCell<BTreeMap<u64, Handshake>>>,
}

struct Handshake {
    since: Duration,
    has_greeted: Rc<Cell<bool>>,
    _handshake: Task,
}

/// What every handshake needs.
struct Handshaker<First> {
    credentials: Credentials,
    env: Environment,
    accepted: UnboundedSender<Accepted<First>>,
    next_warning: Cell<Duration>,
}

impl<First: DeserializeOwned + 'static> Acceptor<First> {
    async fn run(self, mut listener: Box<dyn Listener>) {
        let clock = &self.handshaker.env.clock;
        let mut short_since = None;
        for serial in 0.. {
            match poll_fn(|cx| listener.poll_accept(cx)).await {
                Ok(stream) => {
                    short_since = None;
                    self.begin(serial, stream);
                }
                Err(error) => {
                    match descriptor_shortage(&error) {
                        Some(_) if !self.pending.borrow().is_empty() => drop(self.evict()),
                        Some(why)
                            if clock.now()
                                >= *short_since.get_or_insert(clock.now()) + SHORTAGE_ALLOWANCE =>
                        {
                            short_since = None;
                            self.handshaker.warn(format_args!("cannot accept a connection: {why}"));
                            let _ = self.handshaker.accepted.unbounded_send(Accepted::NoRoom(why));
                        }
                        _ => debug!(%error, "cannot accept a connection"),
                    }
                    clock.sleep(RETRY).await;
                }
            }
            while self.pending.borrow().len() >= MAX_PENDING && !self.evict() {
                clock.sleep(RETRY).await;
            }
        }
    }

    fn begin(&self, serial: u64, stream: Box<dyn Stream>) {
        let (handshaker, pending) = (self.handshaker.clone(), Rc::downgrade(&self.pending));
        let has_greeted = Rc::<Cell<bool>>::default();
        let greeted = has_greeted.clone();
        let _handshake = self.handshaker.env.spawn(async move {
            handshaker.admit(stream, &greeted).await;
            pending.upgrade().and_then(|pending| pending.borrow_mut().remove(&serial));
        });
        let since = self.handshaker.env.clock.now();
        self.pending.borrow_mut().insert(serial, Handshake { since, has_greeted, _handshake });
    }

    /// Drops the oldest connection that has had its time, and says whether there was one.
    fn evict(&self) -> bool {
        let now = self.handshaker.env.clock.now();
        let is_overdue = |_: &u64, pending: &mut Handshake| {
            let allowance =
                if pending.has_greeted.get() { CROWDED_ALLOWANCE } else { MUTE_ALLOWANCE };
            now >= pending.since + allowance
        };
        self.pending.borrow_mut().extract_if(.., is_overdue).next().is_some()
    }
}

impl<First: DeserializeOwned> Handshaker<First> {
    async fn admit(&self, mut stream: Box<dyn Stream>, has_greeted: &Cell<bool>) {
        let from = stream.route().map_or("this host".to_owned(), |route| route.peer.to_string());
        let handshake = async {
            let greetings = self.credentials.greet(&mut stream, &self.env).await?;
            has_greeted.set(true);
            let mut stream =
                self.credentials.authenticate(stream, Side::Listener, greetings).await?;
            let first = read_first_message(&mut stream).await?;
            io::Result::Ok(Accepted::Admitted(stream, first))
        };
        match self.env.timeout(HANDSHAKE_TIMEOUT, handshake).await {
            Some(Ok(visit)) => drop(self.accepted.unbounded_send(visit)),
            // It speaks our protocol, so it may be a rank that someone is waiting for.
            Some(Err(error)) if has_greeted.get() && is_refusal(&error) => {
                self.warn(format_args!("refused a connection from {from}: {}", explain(&error)));
            }
            Some(Err(error)) => debug!(%error, from, "dropped a connection"),
            None => debug!(from, "dropped a silent connection"),
        }
    }

    fn warn(&self, text: std::fmt::Arguments<'_>) {
        let now = self.env.clock.now();
        if now >= self.next_warning.get() {
            self.next_warning.set(now + WARNING_PERIOD);
            warn!("{text}");
        }
    }
}
