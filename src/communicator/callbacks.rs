//! The calls on bytes that the [`Group`](crate::actors::Group) actor makes.
//!
//! Its sends and receives report to a callback, and nobody counts as waiting for them. So a receive may stay
//! open for ever without a timeout.

use super::Communicator;
use super::asynchronous::output;
use super::calls::{Collective, into_vec, new_vec};
use crate::call::Buffer;
use crate::error::Result;
use crate::protocol::collective::Kind;

const TAG: u64 = 0;

impl Communicator {
    pub(crate) fn post_send(
        &self,
        bytes: Vec<u8>,
        to: usize,
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let call = self.calls::<u8>().send(Buffer::read_only(bytes), to, TAG);
        self.backend.submit(call, Box::new(|outcome| done(outcome.map(drop))));
    }

    pub(crate) fn post_receive(
        &self,
        from: usize,
        done: impl FnOnce(Result<Vec<u8>>) + Send + 'static,
    ) {
        let call = self.calls::<u8>().receive(new_vec::<u8>(), from, TAG);
        self.backend.submit(call, Box::new(|outcome| done(outcome.map(|it| into_vec(*it)))));
    }

    /// Gives every rank the root's bytes, whatever their length.
    pub(crate) fn broadcast_bytes(
        &self,
        bytes: Vec<u8>,
        root: usize,
    ) -> impl Future<Output = Result<Vec<u8>>> + use<> {
        let broadcast = Collective::of(Kind::BroadcastValue).root(root);
        let call =
            self.calls::<u8>().collective(&broadcast, Buffer::default(), Buffer::resizable(bytes));
        self.submit(call, output)
    }
}
