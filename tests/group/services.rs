//! The async handle among a program's other tasks and actors.

use std::cell::Cell;
use std::time::Duration;

use actix::{Actor, Context, Handler, Message, ResponseFuture};
use allhands::{Communicator, Event, Op, Result};
use futures::StreamExt;
use futures::future::try_join;

struct Summer(Communicator);

impl Actor for Summer {
    type Context = Context<Self>;
}

#[derive(Message)]
#[rtype(result = "Result<[u32; 1]>")]
struct Add(u32);

impl Handler<Add> for Summer {
    type Result = ResponseFuture<Result<[u32; 1]>>;

    fn handle(&mut self, Add(value): Add, _: &mut Context<Self>) -> Self::Result {
        Box::pin(self.0.all_reduce([value], Op::Sum))
    }
}

async fn pair() -> [Communicator; 2] {
    Communicator::in_memory(2).await.unwrap().try_into().unwrap()
}

#[actix::test]
async fn an_actor_can_own_a_handle() {
    let [first, second] = pair().await.map(|comm| Summer(comm).start());
    let (one, other) = try_join(first.send(Add(2)), second.send(Add(3))).await.unwrap();
    assert_eq!([one.unwrap(), other.unwrap()], [[5]; 2]);
}

#[tokio::test]
async fn a_call_that_timed_out_still_counts() {
    let [early, late] = pair().await;
    tokio::time::timeout(Duration::from_millis(1), early.all_reduce([1], Op::Sum))
        .await
        .unwrap_err();
    assert_eq!(late.all_reduce([10], Op::Sum).await.unwrap(), [11]);
    let sums = try_join(early.all_reduce([2], Op::Sum), late.all_reduce([20], Op::Sum)).await;
    assert_eq!(sums.unwrap(), ([22], [22]));
}

#[tokio::test]
async fn other_tasks_run_during_a_256_mib_all_reduce() {
    const BYTES: u64 = 256 << 20;
    let group = pair().await;
    let [first, second] =
        group.each_ref().map(|comm| comm.all_reduce(vec![0u8; BYTES as usize], Op::Max));
    // A bit for each quarter of the transfer during which this thread was free.
    let quarters = Cell::new(0);
    let other_task = async {
        loop {
            quarters.set(quarters.get() | 1 << (4 * group[0].stats().bytes_sent / BYTES));
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        sums = try_join(first, second) => drop(sums.unwrap()),
        () = other_task => {}
    }
    assert_ne!(quarters.get() & 0b0110, 0, "it never ran in the middle half");
}

#[tokio::test]
async fn a_rank_is_told_which_ranks_the_members_asked_for() {
    let group = pair().await;
    let Some(Event::Formed(status)) = group[0].events().next().await else { panic!() };
    assert_eq!(Vec::from_iter(status.ranks.iter().map(|it| it.asked_for)), [Some(0), Some(1)]);
}

#[tokio::test]
async fn events_follow_a_rank_from_group_to_group() {
    let [survivor, quitter] = pair().await;
    let events = survivor.events();
    quitter.abort("disk full");
    drop(quitter);
    survivor.recover().await.unwrap().close().await.unwrap();
    let told = events.map(|event| match event {
        Event::Formed(group) => format!("{} ranks", group.ranks.len()),
        Event::Failed(error) => format!("{:?} {:?}", error.kind(), error.ranks()),
        other => format!("{other:?}"),
    });
    assert_eq!(
        told.collect::<Vec<_>>().await,
        ["2 ranks", "Aborted [1]", "1 ranks", "Ended(Ok(()))"]
    );
}
