//! Accepts connections, and passes on the connections that complete the handshake. Handshakes run side by
//! side, so a stranger or a silent connection holds nobody up.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::channel::mpsc::{UnboundedReceiver, unbounded};
use serde::de::DeserializeOwned;
use tracing::{debug, warn};

use super::credentials::{Credentials, is_refusal};
use super::environment::Environment;
use super::framing::{invalid, read_first_message};
use crate::protocol::handshake::{Side, check_version};
use crate::runtime::Task;
use crate::transport::{Listener, Stream, descriptor_shortage, explain};

/// How long a connection may take to prove itself.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// The most handshakes at a time. Later connections wait in the kernel, and cost us nothing.
const MAX_PENDING: usize = 128;
/// When there is no room for more handshakes, a connection that has sent no greeting is dropped after this.
const MUTE_ALLOWANCE: Duration = Duration::from_millis(100);
/// When there is no room for more handshakes, a connection that has sent its greeting is dropped after
/// this. A rank that was only slow dials again.
const CROWDED_ALLOWANCE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(5);
/// How long a shortage of descriptors must last to be reported.
const SHORTAGE_ALLOWANCE: Duration = Duration::from_secs(1);
/// The least time between warnings, so that strangers cannot fill the log.
const WARNING_PERIOD: Duration = Duration::from_secs(10);

pub(crate) enum Accepted<T> {
    /// A connection that has proved itself.
    Admitted(T),
    /// No connection can be accepted, for this reason. This message repeats for as long as the reason
    /// lasts.
    NoRoom(String),
}

impl<T> actix::Message for Accepted<T> {
    type Result = ();
}

/// A connection of our own protocol, and its first message.
pub(crate) type Visit<First> = (Box<dyn Stream>, First);

/// The accepting task and its connections. The connections come as a stream and not through a mailbox,
/// since connections cannot cross threads.
type Accepting<T> = (Task, UnboundedReceiver<Accepted<T>>);

pub(crate) fn accept<First: DeserializeOwned + 'static>(
    mut listener: Box<dyn Listener>,
    credentials: Credentials,
    env: &Environment,
) -> Accepting<Visit<First>> {
    let (own_env, log) = (env.clone(), Log::default());
    let admit = async move |mut stream: Box<dyn Stream>, has_greeted: Rc<Cell<bool>>| {
        let from = stream.route().map_or("this host".to_owned(), |route| route.peer.to_string());
        let handshake = async {
            let greetings = credentials.greet(&mut stream, Side::Listener, &own_env).await?;
            let version = greetings.theirs.version;
            has_greeted.set(true);
            let mut stream = credentials.authenticate(stream, None, greetings).await?;
            let first = read_first_message(&mut stream).await;
            check_version(version).map_err(invalid)?;
            first.map(|first| (stream, first))
        };
        match handshake.await {
            Ok(visit) => return Some(visit),
            // The other end speaks our protocol, so it may be a rank that someone is waiting for.
            Err(error) if has_greeted.get() && is_refusal(&error) => {
                log.warn(
                    &own_env,
                    format!("refused a connection from {from}: {}", explain(&error)),
                );
            }
            Err(error) => debug!(%error, from, "dropped a connection"),
        }
        None
    };
    accept_with(move |cx| listener.poll_accept(cx), admit, env)
}

/// Accepts connections of any protocol. `admit` makes the handshake, and sets the flag that it is given
/// once the other end has shown a sign of life.
pub(crate) fn accept_with<S: 'static, T: 'static>(
    mut poll_accept: impl FnMut(&mut Context<'_>) -> Poll<io::Result<S>> + 'static,
    admit: impl AsyncFn(S, Rc<Cell<bool>>) -> Option<T> + 'static,
    env: &Environment,
) -> Accepting<T> {
    let ((accepted, stream), admit) = (unbounded(), Rc::new(admit));
    let pending = Handshakes { env: env.clone(), open: Rc::default() };
    let run = async move {
        let (env, log, mut short_since) = (&pending.env, Log::default(), None);
        for serial in 0.. {
            match poll_fn(&mut poll_accept).await {
                Ok(stream) => {
                    short_since = None;
                    let (admit, accepted) = (admit.clone(), accepted.clone());
                    pending.begin(serial, async move |has_greeted| {
                        let visit = admit(stream, has_greeted).await;
                        visit.map(|visit| accepted.unbounded_send(Accepted::Admitted(visit)));
                    });
                }
                Err(error) => {
                    let now = env.clock.now();
                    match descriptor_shortage(&error) {
                        Some(_) if pending.count() > 0 => drop(pending.evict()),
                        Some(why)
                            if now >= *short_since.get_or_insert(now) + SHORTAGE_ALLOWANCE =>
                        {
                            short_since = None;
                            log.warn(env, format!("cannot accept a connection: {why}"));
                            let _ = accepted.unbounded_send(Accepted::NoRoom(why));
                        }
                        _ => debug!(%error, "cannot accept a connection"),
                    }
                    env.clock.sleep(RETRY).await;
                }
            }
            while pending.count() >= MAX_PENDING && !pending.evict() {
                env.clock.sleep(RETRY).await;
            }
        }
    };
    (env.spawn(run), stream)
}

struct Handshakes {
    env: Environment,
    /// The handshakes under way, oldest first. Each has the time at which it began, and a flag that
    /// says whether the other end has sent its greeting.
    open: Rc<RefCell<BTreeMap<u64, Handshake>>>,
}

type Handshake = (Duration, Rc<Cell<bool>>, Task);

impl Handshakes {
    fn count(&self) -> usize {
        self.open.borrow().len()
    }

    fn begin(&self, serial: u64, handshake: impl AsyncFnOnce(Rc<Cell<bool>>) + 'static) {
        let (env, open, has_greeted) = (self.env.clone(), Rc::downgrade(&self.open), Rc::default());
        let handshake = handshake(Rc::clone(&has_greeted));
        let task = self.env.spawn(async move {
            env.timeout(HANDSHAKE_TIMEOUT, handshake).await;
            open.upgrade().and_then(|open| open.borrow_mut().remove(&serial));
        });
        self.open.borrow_mut().insert(serial, (self.env.clock.now(), has_greeted, task));
    }

    /// Drops the oldest connection whose allowance has run out, and says whether it found such a connection.
    fn evict(&self) -> bool {
        let now = self.env.clock.now();
        let is_overdue = |_: &u64, (since, has_greeted, _): &mut Handshake| {
            now >= *since + if has_greeted.get() { CROWDED_ALLOWANCE } else { MUTE_ALLOWANCE }
        };
        self.open.borrow_mut().extract_if(.., is_overdue).next().is_some()
    }
}

/// When the next warning may be logged.
#[derive(Default)]
struct Log(Cell<Duration>);

impl Log {
    fn warn(&self, env: &Environment, text: String) {
        if env.clock.now() >= self.0.get() {
            self.0.set(env.clock.now() + WARNING_PERIOD);
            warn!("{text}");
        }
    }
}
