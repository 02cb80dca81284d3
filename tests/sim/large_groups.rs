//! Groups whose ranks do not all know each other.

use allhands::sim::{COORDINATOR, Fault, Network, Sim};
use allhands::{ErrorKind, Event, Op};
use futures::StreamExt;

#[test]
fn the_coordinators_traffic_grows_with_the_group_and_not_its_square() {
    let bytes = |size| {
        let sim = Sim::new(0, size).network(Network::datacentre().ranks_per_host(4));
        let run = sim.fault(Fault::crash(7).at_call(4)).run(async |comm| {
            let half = comm.split(comm.rank().count_ones() as usize % 2, 0).await?;
            assert_eq!(half.all_reduce([2], Op::Sum).await?, [size]);
            half.close().await?;
            while comm.barrier().await.is_ok() {}
            comm.recover().await?.close().await
        });
        let run = run.unwrap();
        assert_eq!(run.outcomes.iter().filter_map(|it| it.value()).count(), size - 1);
        let links = run.bytes.iter().filter(|((from, to), _)| [from, to].contains(&&COORDINATOR));
        links.map(|(_, bytes)| bytes).sum::<u64>()
    };
    let (small, large) = (bytes(128), bytes(512));
    assert!(large < 5 * small, "{small} became {large}");
}

#[test]
fn a_receive_hears_of_a_departure_that_fails_no_collective() {
    let run = Sim::new(0, 40).run(async |comm| {
        let group = comm.duplicate().await?;
        let error = match comm.rank() {
            38 => group.receive::<u8>(37, 0).await.map(drop),
            39 => group.receive_any::<u8>(None, Some(0)).await.map(drop),
            rank => {
                tokio::time::sleep(std::time::Duration::from_millis(rank as u64)).await;
                return Ok(None);
            }
        };
        Ok(error.err().map(|error| (error.kind(), error.ranks().to_vec())))
    });
    let outcomes = run.unwrap().outcomes;
    assert_eq!(outcomes[38].value(), Some(&Some((ErrorKind::RankLeft, vec![37]))));
    assert_eq!(outcomes[39].value(), Some(&Some((ErrorKind::RankLeft, vec![0]))));
}

#[test]
fn every_rank_can_list_the_members() {
    let run = Sim::new(0, 40).run(async |comm| {
        let Some(Event::Formed(status)) = comm.events().next().await else { panic!("no group") };
        assert!(status.ranks.iter().map(|rank| rank.process).eq(0..40));
        comm.close().await
    });
    assert!(run.unwrap().outcomes.iter().all(|outcome| outcome.value().is_some()));
}
