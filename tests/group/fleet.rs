//! `Group` actors on real threads: every kind of message, and bad input.

use actix::{Actor, ActorContext, Addr, Context, Handler, Message};
use allhands::actors::*;
use allhands::{Config, ErrorKind, Op, Result};
use futures::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};

async fn fleet<const N: usize>(name: &str) -> ([Addr<Group>; N], [MemberId; N]) {
    let config = Config::default().in_memory_world_size(N).in_memory_group(name);
    let join = |rank| Group::join(config.clone().in_memory_rank(rank));
    let groups = try_join_all((0..N).map(join)).await.unwrap();
    let members = groups[0].send(GetState).await.unwrap().members;
    (groups.try_into().unwrap(), std::array::from_fn(|rank| members[rank].id))
}

/// Sends each member the message that `make` gives for its rank.
async fn on_all<M, T>(groups: &[Addr<Group>], make: impl Fn(usize) -> M) -> Vec<Result<T>>
where
    M: Message<Result = Result<T>> + Send + 'static,
    T: Send + 'static,
    Group: Handler<M>,
{
    let sent = groups.iter().enumerate().map(|(rank, group)| group.send(make(rank)));
    try_join_all(sent).await.unwrap()
}

fn ok<T>(outcomes: Vec<Result<T>>) -> Vec<T> {
    outcomes.into_iter().map(Result::unwrap).collect()
}

fn kinds<T>(outcomes: Vec<Result<T>>) -> Vec<Option<ErrorKind>> {
    outcomes.into_iter().map(|it| it.err().map(|error| error.kind())).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn every_collective_gives_its_result() {
    let (g, ids) = fleet::<3>("collectives").await;
    let root = ids[1];
    assert_eq!(ok(on_all(&g, |r| AllReduce::new("a", [r, 1], Op::Sum)).await), [[3, 3]; 3]);
    assert_eq!(ok(on_all(&g, |r| Reduce::new("a", [r], Op::Max, root)).await), [[0], [2], [2]]);
    let parts = ok(on_all(&g, |_| ReduceScatter::new("a", [1, 2, 3, 4], Op::Sum)).await);
    assert_eq!(parts, [(0..2, vec![3, 6]), (2..3, vec![9]), (3..4, vec![12])]);
    assert_eq!(ok(on_all(&g, |_| Scan::new("a", [2], Op::Sum)).await), [[2], [4], [6]]);
    assert_eq!(ok(on_all(&g, |_| ExclusiveScan::new("a", [2], Op::Sum)).await), [[0], [2], [4]]);
    assert_eq!(ok(on_all(&g, |r| Broadcast::new("a", [r], root)).await), [[1]; 3]);
    let labelled = [(ids[0], &[][..]), (ids[1], &[1]), (ids[2], &[2, 2])];
    for parts in ok(on_all(&g, |r| AllGather::new("a", vec![r; r])).await) {
        assert!(parts.iter().eq(labelled));
    }
    let gathered = ok(on_all(&g, |r| Gather::new("a", vec![r; r], root)).await);
    assert!(matches!(&gathered[..], [None, Some(parts), None] if parts.iter().eq(labelled)));
    let scatter = |r| Scatter::new("a", (r == 1).then(|| vec![1, 2, 3, 4]), root);
    assert_eq!(ok(on_all(&g, scatter).await), [vec![1, 2], vec![3], vec![4]]);
    let exchange =
        |r| AllToAll::new("a", move |to, _, part| part.extend((to != root).then_some(r)));
    let received = ok(on_all(&g, exchange).await).into_iter().map(Parts::into_values);
    assert_eq!(Vec::from_iter(received), [vec![0, 1, 2], vec![], vec![0, 1, 2]]);
    ok(on_all(&g, |_| Barrier::new("a")).await);
    let broadcast = |r: usize| BroadcastValue::new("a", (r == 1).then(|| r.to_string()), root);
    assert_eq!(ok(on_all(&g, broadcast).await), ["1"; 3]);
    let values = ok(on_all(&g, |r| AllGatherValue::new("a", Some(r))).await);
    assert_eq!(values[2], [0, 1, 2].map(|r| (ids[r], Some(r))));
    let join = |r: usize| AllReduceValue::new("a", r.to_string(), |a, b| a + &b);
    assert_eq!(ok(on_all(&g, join).await), ["012"; 3]);
    ok(on_all(&g, |_| Leave).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn any_number_of_tasks_can_call_at_once_and_buffers_are_not_copied() {
    let (groups, _) = fleet::<2>("tasks").await;
    let calls = (0..200).map(|task| {
        // The two members' tasks start in opposite orders.
        let (group, name) = (groups[task / 100].clone(), task.min(199 - task));
        tokio::spawn(async move {
            let buffer = vec![name; 10_000];
            let place = buffer.as_ptr() as usize;
            let sums = group
                .send(AllReduce::new(name.to_string(), buffer, Op::Sum))
                .await
                .unwrap()
                .unwrap();
            assert!(sums.as_ptr() as usize == place && sums.iter().all(|&sum| sum == 2 * name));
        })
    });
    try_join_all(calls).await.unwrap();
}

#[tokio::test]
async fn a_bad_collective_fails_alone() {
    let (g, ids) = fleet::<2>("bad collectives").await;
    let both = |kind| [Some(kind); 2];
    let invalid = both(ErrorKind::InvalidInput);
    assert_eq!(kinds(on_all(&g, |_| AllReduce::new("a", [1.0], Op::BitOr)).await), invalid);
    assert_eq!(kinds(on_all(&g, |_| Scan::new("a", [1.0], Op::Average)).await), invalid);
    assert_eq!(kinds(on_all(&g, |_| Barrier::new("a".repeat(1025))).await), invalid);
    assert_eq!(kinds(on_all(&g, |r| Scatter::<u8>::new("a", None, ids[r])).await), invalid);
    assert_eq!(
        kinds(on_all(&g, |r| Broadcast::new("a", [1], ids[r])).await),
        both(ErrorKind::Mismatch)
    );
    let one_bad = on_all(&g, |r| AllReduce::new("a", [1.0], [Op::BitOr, Op::Sum][r])).await;
    assert_eq!(kinds(one_bad), [ErrorKind::InvalidInput, ErrorKind::Mismatch].map(Some));
    let stranger = "1".parse().unwrap();
    assert_eq!(
        kinds(on_all(&g, |_| Broadcast::new("a", [1], stranger)).await),
        both(ErrorKind::RankLost)
    );
    let merge =
        |r| AllReduceValue::new("a", 1, move |a, b| if r == 0 { panic!("no") } else { a + b });
    assert_eq!(kinds(on_all(&g, merge).await), [Some(ErrorKind::Aborted), None]);
    assert_eq!(g[0].send(GetState).await.unwrap().recoveries, 0);

    let exchange = |r| AllToAll::<u8>::new("a", move |_, _, _| assert!(r == 0));
    assert_eq!(kinds(on_all(&g, exchange).await), both(ErrorKind::Aborted));
    assert_eq!(ok(on_all(&g, |_| AllReduce::new("a", [1], Op::Sum)).await), [[2]; 2]);
}

struct Table(u32);

impl Actor for Table {
    type Context = Context<Self>;
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "u32")]
struct Add {
    amount: u32,
}

impl Handler<Add> for Table {
    type Result = u32;

    fn handle(&mut self, Add { amount }: Add, ctx: &mut Context<Self>) -> u32 {
        self.0 = self.0.saturating_add(amount);
        if amount == u32::MAX {
            ctx.stop();
        }
        self.0
    }
}

/// Messages from another version of the program.
mod other {
    use super::*;

    #[derive(Message, Serialize, Deserialize)]
    #[rtype(result = "u32")]
    pub struct Add {
        pub amount: String,
    }

    #[derive(Message, Serialize, Deserialize)]
    #[rtype(result = "u32")]
    pub struct Remove;
}

#[actix::test]
async fn requests_reach_the_actors_and_a_bad_request_fails_alone() {
    let ([first, second], ids) = fleet::<2>("requests").await;
    let tables = [Table(0).start(), Table(10_000).start()];
    for (group, table) in [&first, &second].into_iter().zip(&tables) {
        group
            .send(Register::new("table", table.clone().recipient::<Add>()))
            .await
            .unwrap()
            .unwrap();
    }
    // That is more than an actor's mailbox and the window hold, and the order must still be kept.
    let asks = (0..3000).map(|_| first.send(Ask::new(ids[1], "table", Add { amount: 1 })));
    assert!(join_all(asks).await.into_iter().map(|it| it.unwrap().unwrap()).eq(10_001..=13_000));
    first.do_send(Tell::new(ids[0], "table", Add { amount: 5 }));
    let sum = AskAll::new("table", Add { amount: 0 }).merge(|a, b| a + b);
    assert_eq!(first.send(sum).await.unwrap().unwrap(), 13_005);

    let stranger = "1".parse().unwrap();
    let errors = [
        first.send(Ask::new(ids[1], "chair", Add { amount: 1 })).await,
        first.send(Ask::new(ids[1], "table", other::Add { amount: "1".into() })).await,
        first.send(Ask::new(ids[1], "table", other::Remove)).await,
        first.send(Ask::new(stranger, "table", Add { amount: 1 })).await,
        first.send(AskAll::new("table", Add { amount: 0 }).merge(|_, _| panic!("no"))).await,
    ];
    let errors = errors.map(|it| it.unwrap().unwrap_err());
    use ErrorKind::*;
    assert_eq!(
        errors.each_ref().map(|it| it.kind()),
        [NoRecipient, InvalidInput, Mismatch, RankLost, Aborted]
    );
    let expected = format!(
        "the request to \"chair\" on member {} failed: it has registered no actor under that name",
        ids[1]
    );
    assert_eq!((errors[0].to_string(), errors[0].members()), (expected, &ids[1..]));
    let told = first.send(Tell::new(ids[1], "chair", Add { amount: 1 })).await.unwrap();
    assert_eq!(told.unwrap_err().kind(), NoRecipient);

    tables[1].send(Add { amount: u32::MAX }).await.unwrap();
    let answers = first.send(AskAll::new("table", Add { amount: 0 })).await.unwrap().unwrap();
    let answers =
        Vec::from_iter(answers.into_iter().map(|(id, it)| (id, it.map_err(|it| it.kind()))));
    assert_eq!(answers, [(ids[0], Ok(5)), (ids[1], Err(NoRecipient))]);
    assert_eq!(first.send(GetState).await.unwrap().recoveries, 0);
}

#[tokio::test]
async fn a_member_whose_address_is_dropped_leaves_and_a_newcomer_is_admitted() {
    let ([kept, dropped], ids) = fleet::<2>("changes").await;
    drop(dropped);
    assert_eq!(kept.send(AllReduce::new("a", [1], Op::Sum)).await.unwrap().unwrap(), [1]);
    let config = Config::default().in_memory_world_size(2).in_memory_group("changes");
    let groups = [kept, Group::join(config).await.unwrap()];
    assert_eq!(ok(on_all(&groups, |_| AllReduce::new("a", [1], Op::Sum)).await), [[2]; 2]);
    let state = groups[0].send(GetState).await.unwrap();
    assert_eq!((state.id, state.recoveries, state.phase), (ids[0], 0, Phase::Serving));
    assert_eq!(serde_json::to_value(state).unwrap()["members"][0]["id"], ids[0].to_string());
    groups[0].send(Leave).await.unwrap().unwrap();
    assert!(groups[0].send(GetState).await.is_err());
}

#[tokio::test]
async fn bad_settings_are_refused() {
    let hosting = Config::default().host_coordinator(true);
    for (config, words) in [
        (hosting.clone().coordinator("localhost:1"), "world_size must be set"),
        (hosting.coordinator("pod-0:1").world_size(3), "token must be set"),
    ] {
        let error = Group::join(config).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Config && error.to_string().starts_with(words),
            "{error}"
        );
    }
    let error = Group::join_local(Config::default()).await.unwrap_err();
    assert!(error.to_string().contains("needs a tokio LocalSet"), "{error}");
}
