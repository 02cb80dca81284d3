//! Lets restarted ranks and `allhands status` find a coordinator that a deputy has started.
//!
//! They know only the job's first address. So the announcer listens on that address if it can, and
//! redirects whoever dials it. Otherwise it sends the new address to whichever coordinator listens there.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::Duration;

use futures::StreamExt;
use futures::channel::mpsc::UnboundedReceiver;

use crate::net::Environment;
use crate::net::acceptor::{Accepted, accept};
use crate::net::credentials::Credentials;
use crate::net::framing::write_message;
use crate::net::resumable::answer_once;
use crate::protocol::control::{Move, ToCoordinator, ToRank};
use crate::runtime::Backoff;
use crate::transport::Listener;

const PERIOD: Duration = Duration::from_millis(500);
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
/// The last dial gets little time, because the process is waiting to exit.
const LAST_DIAL_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) enum News {
    Moved(Move),
    Ended(ToCoordinator),
}

#[derive(Clone)]
pub(super) struct Announcer {
    pub first_address: String,
    /// Whether we may listen on the first address, because no other program will want it back.
    pub may_listen: bool,
    pub credentials: Credentials,
    pub env: Environment,
}

impl Announcer {
    pub async fn run(self, mut news: UnboundedReceiver<News>) {
        // A recovery that failed may be tried again, so more news may follow the news of an end.
        while let Some(next) = news.next().await {
            if let News::Moved(first) = next {
                self.announce(first, &mut news).await;
            }
        }
    }

    async fn announce(&self, first: Move, news: &mut UnboundedReceiver<News>) {
        tracing::warn!("the group's coordinator is now at {}", first.address);
        let moved = RefCell::new(first);
        let last = async {
            loop {
                match news.next().await? {
                    News::Moved(later) => drop(moved.replace(later)),
                    News::Ended(last) => return Some(last),
                }
            }
        };
        let last = tokio::select! {
            biased;
            last = last => last,
            () = self.repeat(&moved) => None,
        };
        if let Some(last) = last {
            self.tell(&last, LAST_DIAL_TIMEOUT).await;
        }
    }

    async fn repeat(&self, latest: &RefCell<Move>) {
        // After a handover, the old coordinator gives the first address up within moments.
        let (mut backoff, mut dials) = (Backoff::default(), VecDeque::new());
        loop {
            let moved = latest.borrow().clone();
            if self.may_listen
                && let Ok(listener) = self.env.network.listen(&self.first_address).await
                && self.credentials.check_exposure(&*listener).is_ok()
            {
                return self.redirect(listener, &moved.address).await;
            }
            // Dials overlap, because a dial to a host that is down is not refused and takes its whole time.
            let announcer = self.clone();
            dials.push_front(self.env.spawn(async move {
                announcer.tell(&ToCoordinator::Moved(moved), DIAL_TIMEOUT).await
            }));
            dials.truncate(DIAL_TIMEOUT.div_duration_f64(PERIOD) as usize);
            self.env.clock.sleep(backoff.next(PERIOD)).await;
        }
    }

    async fn redirect(&self, listener: Box<dyn Listener>, address: &str) {
        let (_acceptor, visits) =
            accept::<ToCoordinator>(listener, self.credentials.clone(), &self.env);
        let redirect = async |visit| {
            let Accepted::Admitted((stream, first)) = visit else { return };
            answer_once(stream, &first, ToRank::Redirect(address.to_owned()), &self.env).await;
        };
        visits.for_each_concurrent(None, redirect).await;
    }

    async fn tell(&self, message: &ToCoordinator, limit: Duration) {
        let Self { first_address, credentials, env, .. } = self;
        let tell = async {
            let mut stream = credentials.dial(&*env.network, first_address, env).await?;
            write_message(&mut stream, message).await
        };
        env.timeout(limit, tell).await;
    }
}
