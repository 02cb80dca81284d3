//! Outages and resets that end in time, and that the program must not notice.

use std::time::Duration;

use allhands::sim::{COORDINATOR, Fault, Link, Network, Run, Sim};
use allhands::{Communicator, ErrorKind, Op, Result};
use tokio::time::{Instant, sleep};

const SECOND: Duration = Duration::from_secs(1);
/// A second less than the default liveness timeout.
const LONGEST: Duration = Duration::from_secs(9);

/// Each sub-group opens new links, and its `close` needs every control message of its members.
async fn work(comm: Communicator) -> Result<()> {
    for _ in 0..3 {
        assert_eq!(comm.all_reduce([1u32], Op::Sum).await?, [3]);
        sleep(SECOND / 3).await;
        let twin = comm.duplicate().await?;
        assert_eq!(twin.all_gather([twin.rank()]).await?, [0, 1, 2]);
        twin.close().await?;
    }
    comm.close().await
}

async fn use_every_link(comm: Communicator) -> Result<()> {
    for _ in 0..6 {
        comm.all_to_all(vec![0u8; 3]).await?;
    }
    comm.close().await
}

#[track_caller]
fn assert_unnoticed(sim: Sim, fault: Fault) {
    let run = sim.fault(fault.clone()).run(work).unwrap();
    assert!(run.outcomes.iter().all(|it| it.value().is_some()), "{fault:?}: {:?}", run.outcomes);
}

/// Outages that rank 2's calls set off, with whether the coordinator runs in rank 0.
fn outages() -> [(Fault, bool); 6] {
    [
        (Fault::partition([2]), false),
        (Fault::partition([2]), true),
        (Fault::partition([2, COORDINATOR]), false),
        (Fault::stall(2, COORDINATOR), false),
        (Fault::stall(2, 0), true),
        (Fault::stall(2, 1), false),
    ]
}

#[test]
fn an_outage_that_ends_a_second_before_the_timeout_is_only_a_delay() {
    let replies = (Fault::stall(COORDINATOR, 2), false);
    for (outage, is_hosted) in outages().into_iter().chain([replies]) {
        // The starts fall all over the time between two heartbeats.
        for (seed, millis) in (0..).zip([500, 3000, 6500, 7000, 8000, 9000, 9000, 9000, 9000, 9000])
        {
            let network = if seed % 2 == 0 { Network::datacentre() } else { Network::wide_area() };
            let outage = outage.clone().at_call(1).after(Duration::from_millis(53 * seed));
            let sim = Sim::new(seed, 3).hosted(is_hosted).network(network);
            assert_unnoticed(sim, outage.lasting(Duration::from_millis(millis)));
        }
    }
}

#[test]
fn a_firewall_that_refuses_only_new_connections_is_only_a_delay() {
    for (outage, is_hosted) in outages() {
        for millis in [3000, 7000, 8000, 9000] {
            let outage = outage.clone().refusing_new().at_call(3);
            let sim = Sim::new(millis, 3).hosted(is_hosted);
            let run = sim.fault(outage.lasting(Duration::from_millis(millis))).run(use_every_link);
            let run = run.unwrap();
            assert!(run.outcomes.iter().all(|it| it.value().is_some()), "{run:?}");
        }
    }
}

/// The ways to cut rank 2 off from its coordinator, with whether that runs in rank 0. A reset between
/// two ranks is left out, since it also breaks their link.
fn cuts_from_the_coordinator() -> [(Fault, bool); 5] {
    [
        (Fault::partition([2]).lasting(LONGEST), false),
        (Fault::stall(2, COORDINATOR).lasting(LONGEST), false),
        (Fault::stall(COORDINATOR, 2).lasting(LONGEST), false),
        (Fault::stall(0, 2).lasting(LONGEST), true),
        (Fault::reset(2, COORDINATOR), false),
    ]
}

#[test]
fn the_group_may_form_while_a_rank_that_has_applied_is_cut_off() {
    for (cut, is_hosted) in cuts_from_the_coordinator() {
        for millis in (0..9000).step_by(700) {
            let last = Fault::late_start(1, SECOND + Duration::from_millis(millis));
            let sim = Sim::new(millis, 3).hosted(is_hosted).fault(last);
            assert_unnoticed(sim, cut.clone().after(SECOND));
        }
    }
}

#[test]
fn an_outage_of_any_length_may_end_before_the_group_forms() {
    // After this outage, TCP would leave the old connection silent until 52 s.
    let outage = Fault::partition([2]).after(SECOND).lasting(27 * SECOND);
    assert_unnoticed(Sim::new(0, 3).fault(Fault::late_start(1, 30 * SECOND)), outage);
}

#[test]
fn a_rank_that_never_gets_its_welcome_is_lost_though_its_heartbeats_arrive() {
    let sim = Sim::new(0, 3).fault(Fault::late_start(1, 2 * SECOND));
    let run = sim.fault(Fault::stall(COORDINATOR, 2).after(SECOND)).run(async |comm| {
        let start = Instant::now();
        Ok((comm.barrier().await.unwrap_err(), start.elapsed()))
    });
    let (error, elapsed) = run.unwrap().outcomes[0].value().cloned().unwrap();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[2][..]));
    assert!(elapsed <= LONGEST + SECOND, "{elapsed:?}");
}

#[test]
fn a_late_welcome_is_not_taken_for_a_lost_link_after_a_pause_of_the_coordinator() {
    let pause = Fault::freeze(COORDINATOR).after(3 * SECOND).lasting(8 * SECOND);
    for outage in [Fault::stall(COORDINATOR, 2), Fault::partition([2])] {
        let sim = Sim::new(0, 3).fault(Fault::late_start(1, 2 * SECOND)).fault(pause.clone());
        let run = sim.fault(outage.after(SECOND).lasting(14 * SECOND)).run(work).unwrap();
        let error = run.outcomes[0].error().unwrap();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[2][..]), "{error}");
    }
}

#[test]
fn an_outage_or_a_reset_may_come_at_any_step_of_joining() {
    for (cut, is_hosted) in cuts_from_the_coordinator() {
        for micros in (0..400).step_by(10) {
            let sim = Sim::new(micros, 3).hosted(is_hosted).fault(Fault::late_start(2, SECOND));
            assert_unnoticed(sim, cut.clone().after(SECOND + Duration::from_micros(micros)));
        }
    }
}

#[test]
fn an_outage_or_a_reset_may_come_at_any_step_of_a_recovery() {
    for (cut, is_hosted) in cuts_from_the_coordinator() {
        for micros in (0..600).step_by(20) {
            let cut = cut.clone().in_recovery().after(Duration::from_micros(micros));
            let sim = Sim::new(micros, 4).hosted(is_hosted).fault(Fault::crash(3).at_call(1));
            let run = sim.fault(cut.clone()).run(async |comm| {
                while comm.barrier().await.is_ok() {}
                use_every_link(comm.recover().await?).await
            });
            let Run { outcomes, .. } = run.unwrap();
            assert!(outcomes[..3].iter().all(|it| it.value().is_some()), "{cut:?}: {outcomes:?}");
        }
    }
}

#[test]
fn an_outage_may_begin_at_any_step_of_opening_a_link() {
    for (outage, is_hosted) in outages() {
        // The steps of a handshake are 25 µs apart.
        for micros in (0..300).step_by(20) {
            let outage = outage.clone().at_call(2).after(Duration::from_micros(micros));
            assert_unnoticed(Sim::new(micros, 3).hosted(is_hosted), outage.lasting(LONGEST));
        }
    }
}

#[test]
fn an_outage_holds_up_an_open_link_for_longer_than_the_timeout_without_losing_it() {
    for (outage, is_hosted) in outages() {
        let sim = Sim::new(0, 3).hosted(is_hosted);
        let waits_for_link = !outage.to_string().contains("coordinator stalls");
        let run =
            sim.fault(outage.clone().at_call(3).lasting(LONGEST)).run(use_every_link).unwrap();
        assert!(run.outcomes.iter().all(|it| it.value().is_some()), "{outage}: {:?}", run.outcomes);
        // TCP retransmits after 0.2, 0.6, 1.4, 3, 6.2 and 12.6 s.
        assert_eq!(run.duration.as_secs(), if waits_for_link { 12 } else { 9 }, "{outage}");
    }
}

#[test]
fn a_receiver_may_begin_to_wait_late_in_an_outage() {
    // With this latency TCP retransmits just before the outage ends, and next after 17.9 s.
    let network = Network::new(Link::new(Duration::from_millis(42), 1_000_000_000));
    for millis in (5000..9500).step_by(250) {
        let outage = Fault::stall(0, 1).at_call(1).lasting(LONGEST);
        let run = Sim::new(0, 2).network(network.clone()).fault(outage).run(async |comm| {
            comm.barrier().await?;
            sleep(Duration::from_millis(millis * comm.rank() as u64)).await;
            comm.barrier().await?;
            comm.close().await
        });
        let Run { outcomes, duration, .. } = run.unwrap();
        assert!(outcomes.iter().all(|it| it.value().is_some()), "{millis}: {outcomes:?}");
        assert_eq!(duration.as_secs(), 18);
    }
}

#[test]
fn a_link_that_is_silent_after_its_outage_too_is_lost() {
    let first = Fault::stall(2, 1).at_call(3).lasting(LONGEST);
    let second = Fault::stall(2, 1).at_call(3).after(LONGEST + SECOND);
    let run = Sim::new(0, 3).fault(first).fault(second).run(use_every_link).unwrap();
    assert_eq!(run.outcomes[0].error().unwrap().kind(), ErrorKind::LinkLost);
    assert_eq!(run.duration.as_secs(), 19);
}

#[test]
fn the_connection_to_the_coordinator_may_be_reset_at_any_moment() {
    for seed in 0..60 {
        let reset =
            |millis| Fault::reset(2, COORDINATOR).at_call(0).after(Duration::from_millis(millis));
        // The second reset strikes at each step of resuming after the first.
        let sim = Sim::new(seed, 3).network(Network::wide_area()).fault(reset(61 * seed));
        assert_unnoticed(sim, reset(61 * seed + 5 * seed));
    }
}

#[test]
fn a_reset_may_come_in_an_outage() {
    let sim = Sim::new(0, 3).fault(Fault::partition([2]).at_call(1).lasting(LONGEST));
    assert_unnoticed(sim, Fault::reset(2, COORDINATOR).at_call(1).after(SECOND));
}

#[test]
fn a_coordinator_that_is_restarted_in_an_outage_is_lost_as_soon_as_that_ends() {
    let outage = Fault::partition([COORDINATOR]).at_call(1).lasting(4 * SECOND);
    let restart = Fault::crash(COORDINATOR).at_call(1).after(SECOND).lasting(SECOND);
    let run = Sim::new(0, 3).fault(outage).fault(restart).run(work).unwrap();
    for error in run.outcomes.iter().map(|outcome| outcome.error().unwrap()) {
        assert_eq!(error.kind(), ErrorKind::CoordinatorLost);
        assert!(error.to_string().ends_with("no longer knows this rank"), "{error}");
    }
    assert!(run.duration < 5 * SECOND, "{:?}", run.duration);
}

#[test]
fn a_killed_process_is_lost_within_a_second_even_if_its_host_then_vanishes() {
    for (node, kind) in [(2, ErrorKind::RankLost), (COORDINATOR, ErrorKind::CoordinatorLost)] {
        let vanish = Fault::partition([node]).at_call(1).after(Duration::from_micros(10));
        let run =
            Sim::new(0, 3).fault(Fault::crash(node).at_call(1)).fault(vanish).run(work).unwrap();
        assert_eq!(run.outcomes[0].error().unwrap().kind(), kind);
        assert!(run.duration < SECOND / 3 + SECOND, "{:?}", run.duration);
    }
}
