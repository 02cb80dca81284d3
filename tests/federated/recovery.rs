//! Parties that drop out, and come back.

use std::time::Duration;

use allhands::federated::{Hub, HubConfig};
use allhands::{Communicator, Config, ErrorKind, Op};
use futures::future::{join, join_all, try_join, try_join_all};

use crate::certificates::Folder;
use crate::proxy::Proxy;
use crate::{assert_fails, party, start_hub};

/// Long enough that a loaded machine does not look like a silent party.
const LIVENESS_TIMEOUT: Duration = Duration::from_secs(2);

/// Joins, and makes a first call.
async fn start(configs: impl IntoIterator<Item = Config>) -> Vec<Communicator> {
    let group = try_join_all(configs.into_iter().map(Communicator::join)).await.unwrap();
    try_join_all(group.iter().map(Communicator::barrier)).await.unwrap();
    group
}

async fn recover(group: &[Communicator]) -> Vec<Communicator> {
    try_join_all(group.iter().map(Communicator::recover)).await.unwrap()
}

/// Has `config` join, and the group admit it.
async fn admit(group: &[Communicator], config: Config) -> Vec<Communicator> {
    let members = async {
        loop {
            let counts = try_join_all(group.iter().map(Communicator::newcomers)).await?;
            assert!(counts.iter().all(|&count| count == counts[0]));
            if counts[0] > 0 {
                return try_join_all(group.iter().map(Communicator::admit)).await;
            }
        }
    };
    let (mut next, newcomer) = try_join(members, Communicator::join(config)).await.unwrap();
    next.push(newcomer);
    next
}

/// Checks that the group has these handles in this order, and that its sums and gathers work.
async fn check(group: &[Communicator], earlier_ranks: &[usize]) {
    let size = group.len();
    join_all(group.iter().enumerate().map(async |(rank, comm)| {
        assert_eq!((comm.rank(), comm.world_size()), (rank, size));
        assert!(comm.origins().iter().map(|it| &it.rank).eq(earlier_ranks));
        assert_eq!(comm.all_reduce([0.5f32], Op::Sum).await.unwrap(), [size as f32 / 2.0]);
        assert!(comm.all_gather([rank]).await.unwrap().into_iter().eq(0..size));
    }))
    .await;
}

#[tokio::test]
async fn the_others_go_on_without_a_party_and_take_it_back_again_and_again() {
    let folder = Folder::with_certs("-n 3 --host 127.0.0.1");
    let hub = Hub::start(folder.hub(3)).unwrap();
    for trusts in [false, true] {
        let config = |it| {
            folder
                .as_holder(&format!("party-{it}"), party(hub.address(), 3, it))
                .federated_trust_server(trusts)
        };
        let (mut group, mut parties) = (start([0, 1, 2].map(config)).await, vec![0, 1, 2]);
        for (turn, gone) in [0, 1, 2, 0, 0].into_iter().enumerate() {
            let (leaver, kind) =
                (group.remove(gone), [ErrorKind::Aborted, ErrorKind::RankLeft][turn % 2]);
            if kind == ErrorKind::Aborted {
                leaver.abort("out of memory")
            } else {
                drop(leaver)
            }
            for outcome in join_all(group.iter().map(Communicator::barrier)).await {
                let name = if parties[gone] == gone { "rank" } else { "federated_rank" };
                assert_fails(outcome, kind, &[gone], &format!("{name} {}", parties[gone]));
            }
            let smaller = recover(&group).await;
            assert_fails(group[0].barrier().await, kind, &[gone], "");
            assert!(
                smaller[0].origins().iter().all(|it| it.finished == if turn == 0 { 1 } else { 2 })
            );
            check(&smaller, &Vec::from_iter((0..3).filter(|&rank| rank != gone))).await;

            parties[gone..].rotate_left(1);
            group = admit(&smaller, config(parties[2])).await;
            assert_fails(smaller[0].barrier().await, ErrorKind::RankLeft, &[0], "closed");
            check(&group, &[0, 1]).await;
        }
        try_join_all(group.iter().map(Communicator::close)).await.unwrap();
    }
}

#[tokio::test]
async fn a_party_that_was_cut_off_learns_that_it_was_dropped_and_joins_again() {
    let hub = Hub::start(HubConfig::new(3).liveness_timeout(LIVENESS_TIMEOUT)).unwrap();
    let proxy = Proxy::to(hub.address());
    let configs =
        [party(proxy.address, 3, 0), party(hub.address(), 3, 1), party(hub.address(), 3, 2)];
    let group = start(configs.clone()).await;
    proxy.redirect(None);
    assert_fails(group[1].barrier().await, ErrorKind::RankLost, &[0], "lost rank 0");
    let smaller = recover(&group[1..]).await;
    check(&smaller, &[1, 2]).await;

    proxy.redirect(hub.address());
    assert!(group[0].barrier().await.unwrap_err().is_recoverable());
    assert_fails(group[0].recover().await, ErrorKind::Join, &[], "gone on without this party");
    check(&admit(&smaller, configs[0].clone()).await, &[0, 1]).await;
}

#[tokio::test]
async fn regrouping_survives_connections_that_are_cut_anywhere() {
    let hub = start_hub(3);
    let proxy = Proxy::to(hub.address());
    let mut group = start([0, 1, 2].map(|rank| party(proxy.address, 3, rank))).await;
    let mut rng = fastrand::Rng::with_seed(7);
    proxy.cut_each_connection_after(move || rng.usize(..6000));
    for _ in 0..20 {
        group = recover(&group).await;
        check(&group, &[0, 1, 2]).await;
        group = try_join_all(group.iter().map(Communicator::admit)).await.unwrap();
        check(&group, &[0, 1, 2]).await;
    }
    assert!(proxy.connections() > 200, "only {} connections", proxy.connections());
}

#[tokio::test]
async fn a_majority_recovers_on_a_restarted_hub() {
    let (old, new) = (start_hub(3), start_hub(3));
    let proxy = Proxy::to(old.address());
    let group = start([0, 1, 2].map(|rank| party(proxy.address, 3, rank))).await;
    proxy.redirect(new.address());
    assert_fails(group[0].barrier().await, ErrorKind::CoordinatorLost, &[], "restarted");
    check(&recover(&group).await, &[0, 1, 2]).await;
}

#[tokio::test]
async fn too_few_survivors_wait_for_a_newcomer_and_otherwise_fail() {
    let hub = start_hub(3);
    let config = |rank| party(hub.address(), 3, rank);
    let survivor = start([config(0), config(1), config(2)]).await.remove(1);
    let brief = config(2).recovery_timeout(Duration::from_secs(2));
    let (next, newcomer) = try_join(survivor.recover(), Communicator::join(brief)).await.unwrap();
    let mut group = vec![next, newcomer];
    check(&group, &[1]).await;

    group.remove(0).abort("gone");
    assert_fails(group[0].recover().await, ErrorKind::Join, &[], "min_ranks is 2");
}

#[tokio::test]
async fn a_recovery_that_is_dropped_may_be_made_again() {
    let hub = start_hub(2);
    let group = start([0, 1].map(|rank| party(hub.address(), 2, rank))).await;
    let calls_until_failure = async {
        let error = group[1].barrier().await.unwrap_err();
        assert!(error.to_string().contains("rank 0 aborted: it called recover"), "{error}");
    };
    tokio::select! {
        _ = group[0].recover() => panic!("it did not wait for rank 1"),
        () = calls_until_failure => {}
    }
    check(&recover(&group).await, &[0, 1]).await;
    assert_fails(group[0].recover().await, ErrorKind::RankLeft, &[0], "closed");
}

#[tokio::test]
async fn a_party_that_is_never_admitted_times_out_or_starts_the_next_job() {
    let hub = start_hub(2);
    let config = |rank| party(hub.address(), 2, rank);
    let mut group = start([0, 1].map(config)).await;
    group.remove(1).abort("gone");
    let alone = group[0].recover().await.unwrap();
    let impatient = Communicator::join(config(1).join_timeout(Duration::from_secs(2))).await;
    assert_fails(impatient, ErrorKind::Join, &[], "did not admit this party");

    let ends = async {
        while alone.newcomers().await? == 0 {}
        alone.close().await?;
        Communicator::join(config(0)).await
    };
    let (first, second) = try_join(ends, Communicator::join(config(1))).await.unwrap();
    check(&[first, second], &[]).await;
}

#[tokio::test]
async fn nobody_waits_for_a_party_that_has_closed_its_failed_group() {
    let hub = start_hub(2);
    let config = |rank| party(hub.address(), 2, rank).recovery_timeout(Duration::from_mins(30));
    let group = start([0, 1].map(config)).await;
    let closes = async {
        group[0].barrier().await.unwrap_err();
        group[0].close().await.unwrap_err();
    };
    let both = tokio::time::timeout(Duration::from_mins(2), join(group[1].recover(), closes));
    check(&[both.await.unwrap().0.unwrap()], &[1]).await;
}

#[tokio::test]
async fn the_min_ranks_of_a_party_holds_after_it_has_gone() {
    let hub = start_hub(3);
    let config = |rank| party(hub.address(), 3, rank).recovery_timeout(Duration::from_secs(2));
    let mut group = start([config(0).min_ranks(3), config(1), config(2)]).await;
    group.remove(0).abort("gone");
    let errors = join_all(group.iter().map(async |comm| comm.recover().await.unwrap_err())).await;
    assert!(errors.iter().any(|error| error.to_string().contains("min_ranks is 3")), "{errors:?}");
}

#[tokio::test]
async fn a_party_that_joined_while_the_hub_was_away_is_sent_to_join_again() {
    let hub = start_hub(2);
    let mut group = start([0, 1].map(|rank| party(hub.address(), 2, rank))).await;
    group.remove(1).abort("gone");
    let (alone, proxy) = (recover(&group).await, Proxy::to(None));
    let late = Communicator::join(party(proxy.address, 2, 1)).await.unwrap();
    proxy.redirect(hub.address());
    assert_fails(late.barrier().await, ErrorKind::RankLost, &[1], "must join again");
    assert_fails(late.recover().await, ErrorKind::Join, &[], "may join again");
    check(&admit(&alone, party(proxy.address, 2, 1)).await, &[0]).await;
}
