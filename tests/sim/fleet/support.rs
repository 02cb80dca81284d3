//! An actor for the tests to ask, and ways to wait for a fleet.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use actix::fut::wrap_future;
use actix::{Actor, Addr, Context, Handler, Message, ResponseActFuture};
use allhands::actors::{GetState, Group, GroupState, MemberId, Register, Subscribe};
use allhands::sim::{Process, Run};
use allhands::{Event, Result};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

pub const MILLI: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);

/// The answer is the answering member and `number`, after `delay`.
#[derive(Clone, Message, Serialize, Deserialize)]
#[rtype(result = "(MemberId, u64)")]
pub struct Echo {
    pub from: MemberId,
    pub number: u64,
    pub delay: Duration,
    pub padding: String,
}

/// What a member's actor has been sent.
#[derive(Default)]
pub struct Log {
    pub echoes: Vec<(MemberId, u64)>,
    pub events: Vec<Event>,
}

struct Recorder(MemberId, Rc<RefCell<Log>>);

impl Actor for Recorder {
    type Context = Context<Self>;
}

impl Handler<Echo> for Recorder {
    type Result = ResponseActFuture<Self, (MemberId, u64)>;

    fn handle(&mut self, echo: Echo, _: &mut Context<Self>) -> Self::Result {
        let mut log = self.1.borrow_mut();
        let last = log.echoes.iter().rfind(|(from, _)| *from == echo.from);
        assert!(
            last.is_none_or(|last| last.1 < echo.number),
            "{} came after {last:?}",
            echo.number
        );
        log.echoes.push((echo.from, echo.number));
        let answer = (self.0, echo.number);
        Box::pin(wrap_future(async move {
            if !echo.delay.is_zero() {
                sleep(echo.delay).await;
            }
            answer
        }))
    }
}

impl Handler<Event> for Recorder {
    type Result = ();

    fn handle(&mut self, event: Event, _: &mut Context<Self>) {
        self.1.borrow_mut().events.push(event);
    }
}

/// A member with an actor under the name `echo`, which checks that each sender's numbers rise.
pub struct Member {
    pub group: Addr<Group>,
    pub id: MemberId,
    pub log: Rc<RefCell<Log>>,
    pub is_leaving: Cell<bool>,
    next_number: Cell<u64>,
}

impl Member {
    /// The members take turns in running the actor on a thread of its own and beside the program.
    pub async fn join(process: &Process) -> Result<Self> {
        let group = match process.rank() % 2 {
            0 => Group::join_local(process.config()).await?,
            _ => Group::join(process.config()).await?,
        };
        let (id, log) = (group.send(GetState).await.unwrap().id, Rc::<RefCell<Log>>::default());
        let recorder = Recorder(id, log.clone()).start();
        group.do_send(Subscribe(recorder.clone().recipient()));
        // The others may be asking already.
        sleep(MILLI).await;
        group.send(Register::new("echo", recorder.recipient::<Echo>())).await.unwrap()?;
        Ok(Self { group, id, log, is_leaving: false.into(), next_number: 0.into() })
    }

    /// Sends at once, as `Addr::send` does.
    pub fn send<M, T>(&self, message: M) -> impl Future<Output = Result<T>> + use<M, T>
    where
        M: Message<Result = Result<T>> + Send + 'static,
        T: Send + 'static,
        Group: Handler<M>,
    {
        let answer = self.group.send(message);
        async { answer.await.unwrap() }
    }

    pub fn echo(&self, delay: Duration) -> Echo {
        let number = self.next_number.replace(self.next_number.get() + 1);
        Echo { from: self.id, number, delay, padding: String::new() }
    }

    pub async fn state(&self) -> GroupState {
        self.group.send(GetState).await.unwrap()
    }

    /// The id of the member in the process with this index.
    pub async fn id_of(&self, index: usize) -> MemberId {
        self.state().await.members.iter().find(|it| it.asked_for == Some(index)).unwrap().id
    }

    pub async fn await_size(&self, size: usize) {
        while self.state().await.members.len() != size {
            sleep(10 * MILLI).await;
        }
    }

    /// The kinds of the events so far, without `Formed`.
    pub fn story(&self) -> String {
        let log = self.log.borrow();
        let words =
            log.events.iter().map(|it| format!("{it:?}").split('(').next().unwrap().to_owned());
        Vec::from_iter(words.filter(|word| word != "Formed")).join(" ")
    }
}

/// The results of the processes that a fault has not ended.
#[track_caller]
pub fn results<T: std::fmt::Debug + Clone>(run: Result<Run<T>>) -> Vec<T> {
    let run = run.unwrap();
    assert!(
        run.deadlock.is_none() && run.outcomes.iter().all(|it| it.error().is_none()),
        "{run:?}"
    );
    run.outcomes.iter().filter_map(|it| it.value().cloned()).collect()
}
