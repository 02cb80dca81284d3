//! A federated group gives the results of any other.

use allhands::{Communicator, Config, ErrorKind, Op};
use futures::future::try_join_all;

use crate::{assert_fails, every_call, party, run, run_job, start_hub};

async fn join_all(hub: &allhands::federated::Hub, size: usize) -> Vec<Communicator> {
    let joins = (0..size).map(|rank| Communicator::join(party(hub.address(), size, rank)));
    try_join_all(joins).await.unwrap()
}

#[test]
fn every_collective_matches_its_formula() {
    for size in [1, 2, 5] {
        let hub = start_hub(size);
        for trusts in [false, true] {
            let config = |rank| party(hub.address(), size, rank).federated_trust_server(trusts);
            run((0..size).map(config), |comm| every_call::check(&comm).unwrap());
        }
    }
}

#[tokio::test]
async fn values_merge_in_the_order_of_other_groups() {
    let merge_in = async |group: Vec<Communicator>| {
        let bracket = |lower, higher| format!("({lower} {higher})");
        let merges = group.iter().map(|it| it.all_reduce_value(it.rank().to_string(), bracket));
        try_join_all(merges).await.unwrap()
    };
    for size in [3, 6, 7, 13] {
        let hub = start_hub(size);
        let in_memory = Communicator::in_memory(size).await.unwrap();
        assert_eq!(merge_in(join_all(&hub, size).await).await, merge_in(in_memory).await);
    }
}

#[tokio::test]
async fn calls_run_in_the_order_made_even_if_their_futures_are_dropped() {
    let hub = start_hub(2);
    let group = join_all(&hub, 2).await;
    drop(group[0].all_reduce([1], Op::Sum));
    let ours = group[0].all_reduce([10], Op::Sum);
    let (first, second) = (group[1].all_reduce([2], Op::Sum), group[1].all_reduce([20], Op::Sum));
    assert_eq!([second.await, ours.await, first.await].map(Result::unwrap), [[30], [30], [3]]);

    try_join_all(group.iter().map(Communicator::close)).await.unwrap();
    assert_fails(group[0].barrier().await, ErrorKind::RankLeft, &[0], "closed");
}

#[test]
fn one_hub_serves_job_after_job() {
    let hub = start_hub(3);
    for job in 0..30 {
        // Some jobs close and some just leave, and some make no call at all.
        run_job(&hub, 3, |comm| {
            for _ in 0..job % 3 {
                assert_eq!(comm.all_gather(&[job + comm.rank()]).unwrap(), [job, job + 1, job + 2]);
            }
            if job % 2 == 0 {
                comm.close().unwrap();
            }
        });
    }
}

#[tokio::test]
async fn json_settings_join() {
    let hub = start_hub(6);
    let json = format!(
        r#"{{"federated_server_address": "{}", "federated_world_size": 6, "federated_rank": 3}}"#,
        hub.address()
    );
    let comm = Communicator::join(Config::from_json(&json).unwrap()).await.unwrap();
    assert_eq!((comm.rank(), comm.world_size(), comm.is_distributed()), (3, 6, true));
}

#[test]
fn an_average_travels_as_a_sum() {
    crate::run_job(&crate::start_hub(2), 2, |comm| {
        let mut values = [comm.rank() as f32; 3];
        comm.all_reduce(&mut values, allhands::Op::Average).unwrap();
        assert_eq!(values, [0.5; 3]);
    });
}
