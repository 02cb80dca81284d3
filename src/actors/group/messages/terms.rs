//! What requests and collectives have in common.

use std::sync::Arc;
use std::time::Duration;

use tracing::{Span, info_span};

use crate::actors::group::actor::Group;
use crate::actors::group::meters::Timer;
use crate::actors::group::reply::Reply;
use crate::config::MAX_TIMEOUT;

pub(super) struct Terms {
    pub kind: &'static str,
    pub name: Arc<str>,
    pub timeout: Option<Duration>,
    /// It is made with the message, on the caller's thread, and so is a child of the caller's span.
    pub span: Span,
}

impl Terms {
    pub fn new(kind: &'static str, name: &str) -> Self {
        Self { kind, name: name.into(), timeout: None, span: info_span!("allhands", kind, name) }
    }

    /// Starts the call's clock. Returns its reply, its timeout and its deadline.
    pub fn begin<T: 'static>(&self, group: &mut Group) -> (Reply<T>, Duration, Duration) {
        let timer = Timer::start(self.kind, &self.name, self.span.clone(), group.membership.env());
        let timeout = self.timeout.unwrap_or(group.config.call_timeout).min(MAX_TIMEOUT);
        let deadline = timer.began + timeout;
        group.alarm.ring_by(deadline);
        (Reply::new(Some(timer)), timeout, deadline)
    }
}
