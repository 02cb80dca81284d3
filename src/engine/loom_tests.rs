//! The data plane's own code under loom: a caller that lends its memory to the engine gets it back,
//! and is woken, whatever other threads do meanwhile.

use std::panic::Location;
use std::sync::Arc;
use std::time::Instant;

use futures::channel::mpsc::unbounded;
use loom::thread;

use super::{Engine, EngineEvent, Input, LinkCounts, Members, Outbox, SharedHistory};
use crate::call::{Buffer, Call, Envelope, Request, Site};
use crate::config::Config;
use crate::error::{Error, ErrorKind};
use crate::protocol::control::Steering;
use crate::reduce::ElementType;
use crate::runtime::TokioClock;
use crate::runtime::loom_sync::check;
use crate::transport::WaitStrategy;
use data_plane::{DataPlane, Owner};

#[allow(dead_code, clippy::duplicate_mod, reason = "it is compiled against the primitives below")]
#[path = "data_plane.rs"]
mod data_plane;

mod sync {
    pub(super) use loom::future::block_on;

    pub(super) use crate::runtime::loom_sync::{AtomicBool, Mutex};
}

/// Memory whose count of owners shows whether the engine still has it.
struct Tracked([u8; 1], #[expect(dead_code, reason = "it is only counted")] Arc<()>);

impl AsMut<[u8]> for Tracked {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

fn message(request: fn(Envelope) -> Request, input: Buffer, output: Buffer) -> Call {
    let request = request(Envelope { peer: 0, tag: 0, element: ElementType::U8, ticket: None });
    Call::new(request, input, output, Site { location: Location::caller(), foreign: None })
}

fn send(plane: &DataPlane) {
    drop(plane.run(message(Request::Send, Buffer::owned([7u8]), Buffer::default())));
}

fn cancel() -> Input {
    Input::Cancel(Error::new(ErrorKind::Aborted, "cancelled"))
}

/// A rank alone waits for a message from itself, while each of `others` runs on a thread of its own.
fn receive_beside(others: &'static [fn(&DataPlane)], may_fail: bool) {
    check(3, move || {
        let members = Members::on_one_host(0, 1);
        let owner = Owner {
            notify: Box::new(drop),
            driver: unbounded().0,
            clock: Arc::new(TokioClock(Instant::now())),
            callers: Arc::default(),
            job: 0,
            steering: Steering::of(&Config::default()),
            strategy: WaitStrategy::None,
        };
        let (plane, owners) = (Arc::new(DataPlane::new(members, Arc::new(owner))), Arc::new(()));
        for other in others {
            let plane = plane.clone();
            thread::spawn(move || other(&plane));
        }
        let output = Buffer::owned(Tracked([0], owners.clone()));
        match plane.run(message(Request::Receive, Buffer::default(), output)) {
            Ok(buffers) => assert_eq!(buffers.output.piece(0, 1), [7]),
            Err(error) => assert!(may_fail, "{error}"),
        }
        assert_eq!(Arc::strong_count(&owners), 1, "the engine still holds the memory");
    });
}

#[test]
fn a_call_that_another_thread_finishes_returns() {
    receive_beside(&[send], false);
}

#[test]
fn a_call_that_is_cancelled_returns_only_once_the_engine_has_let_go() {
    receive_beside(&[|plane| plane.post(cancel())], true);
    receive_beside(&[|plane| plane.post(cancel()), send], true);
}

#[test]
fn a_failure_that_does_not_cancel_leaves_the_memory_lent() {
    let fail_then_cancel: &[fn(&DataPlane)] = &[|plane| {
        plane.post(Input::Failed(Error::new(ErrorKind::Aborted, "failed")));
        plane.assist();
        plane.post(cancel());
    }];
    receive_beside(fail_then_cancel, true);
}
