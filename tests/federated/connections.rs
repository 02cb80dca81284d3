//! Connections that are late, drop or fall silent.

use std::time::Duration;

use allhands::blocking::Communicator;
use allhands::federated::{Hub, HubConfig};
use allhands::{ErrorKind, Op};

use crate::proxy::Proxy;
use crate::{assert_fails, party, run, run_job, start_hub};

/// Long enough that a loaded machine does not look like a silent party.
const LIVENESS_TIMEOUT: Duration = Duration::from_secs(2);

/// A pair whose rank 1 reaches the hub through a proxy.
fn proxied_pair() -> (Hub, Proxy, [allhands::Config; 2]) {
    let hub = Hub::start(HubConfig::new(2).liveness_timeout(LIVENESS_TIMEOUT)).unwrap();
    let proxy = Proxy::to(hub.address());
    let configs = [party(hub.address(), 2, 0), party(proxy.address, 2, 1)];
    (hub, proxy, configs)
}

#[tokio::test]
async fn calls_wait_for_a_hub_that_is_not_up_yet() {
    let proxy = Proxy::to(None);
    let comm = allhands::Communicator::join(party(proxy.address, 1, 0)).await.unwrap();
    let call = comm.all_reduce([7u8], Op::Sum);
    let hub = start_hub(1);
    proxy.redirect(hub.address());
    assert_eq!(call.await.unwrap(), [7]);
    assert!(proxy.connections() > 1);
}

#[test]
fn a_hub_that_never_comes_up_fails_the_call_at_the_join_timeout() {
    let proxy = Proxy::to(None);
    let config = party(proxy.address, 2, 0).join_timeout(Duration::from_millis(200));
    let comm = Communicator::join(config).unwrap();
    assert_fails(comm.barrier(), ErrorKind::Join, &[], "did not come up within 200ms");
}

#[test]
fn calls_count_once_wherever_their_connection_is_cut() {
    let hub = start_hub(2);
    let proxy = Proxy::to(hub.address());
    let mut rng = fastrand::Rng::with_seed(5);
    proxy.cut_each_connection_after(move || rng.usize(..3000));
    run([0, 1].map(|rank| party(proxy.address, 2, rank)), |comm| {
        for call in 0..200 {
            let mut values = [call + comm.rank(); 40];
            comm.all_reduce(&mut values, Op::Sum).unwrap();
            assert_eq!(values, [2 * call + 1; 40]);
        }
        comm.close().unwrap();
    });
    assert!(proxy.connections() > 100, "only {} connections", proxy.connections());
}

#[test]
fn a_repeated_request_takes_memory_once_whenever_its_connection_fails() {
    /// The hub has room for one such request, and not for two.
    const LEN: usize = 600_000;
    #[derive(Clone, Copy, PartialEq)]
    enum Moment {
        HalfSent,
        Waiting,
        Answered,
    }
    for moment in [Moment::HalfSent, Moment::Waiting, Moment::Answered] {
        let config = HubConfig::new(2).liveness_timeout(LIVENESS_TIMEOUT);
        let hub = Hub::start(config.max_memory_bytes(1 << 20)).unwrap();
        let proxy = Proxy::to(hub.address());
        if moment == Moment::HalfSent {
            proxy.throttle(Duration::from_micros(5));
        }
        run([party(hub.address(), 2, 0), party(proxy.address, 2, 1)], |comm| {
            comm.barrier().unwrap();
            if comm.rank() == 0 {
                proxy.await_bytes(if moment == Moment::HalfSent { 20_000 } else { LEN });
                // The request's last few bytes may still be on their way.
                std::thread::sleep(Duration::from_millis(100));
                proxy.silence(false);
                proxy.throttle(Duration::ZERO);
                while moment == Moment::Waiting && proxy.connections() == 1 {
                    std::thread::sleep(Duration::from_millis(10));
                }
            }
            let mut bytes = vec![comm.rank() as u8; LEN];
            comm.broadcast(&mut bytes, 1).unwrap();
            assert!(bytes == [1; LEN]);
            comm.close().unwrap();
        });
        assert!(proxy.connections() > 1);
    }
}

#[test]
fn a_party_comes_back_from_a_connection_that_fell_silent() {
    let (_hub, proxy, configs) = proxied_pair();
    run(configs, |comm| {
        comm.barrier().unwrap();
        if comm.rank() == 1 {
            proxy.silence(false);
        }
        assert_eq!(comm.all_gather(&[comm.rank()]).unwrap(), [0, 1]);
    });
    assert!(proxy.connections() > 1);
}

#[test]
fn a_message_may_take_longer_than_the_liveness_timeout_in_each_direction() {
    const LEN: u32 = 200_000;
    let (_hub, proxy, configs) = proxied_pair();
    proxy.throttle(LIVENESS_TIMEOUT * 3 / 2 / LEN);
    run(configs, |comm| {
        let mut values = vec![1u8; LEN as usize];
        comm.all_reduce(&mut values, Op::Sum).unwrap();
        assert!(values.iter().all(|&sum| sum == 2));
        comm.barrier().unwrap();
    });
}

#[test]
fn a_busy_party_is_not_lost_even_if_its_connection_drops_meanwhile() {
    let (hub, proxy, configs) = proxied_pair();
    run(configs, |comm| {
        let slow_sum = |a, b| {
            std::thread::sleep(LIVENESS_TIMEOUT * 3 / 2);
            a + b
        };
        assert_eq!(comm.all_reduce_value(1, slow_sum).unwrap(), 2);
        if comm.rank() == 1 {
            proxy.redirect(hub.address());
            std::thread::sleep(LIVENESS_TIMEOUT * 3 / 2);
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn a_party_that_stays_away_is_named_and_the_next_job_runs() {
    let cut_off: [fn(&Proxy); 2] = [|proxy| proxy.redirect(None), |proxy| proxy.silence(true)];
    for cut_off in cut_off {
        let (hub, proxy, configs) = proxied_pair();
        run(configs, |comm| {
            comm.barrier().unwrap();
            if comm.rank() == 1 {
                cut_off(&proxy);
                assert_fails(comm.barrier(), ErrorKind::CoordinatorLost, &[], "did not return");
            } else {
                assert_fails(comm.barrier(), ErrorKind::RankLost, &[1], "lost rank 1");
            }
        });
        run_job(&hub, 2, |comm| comm.barrier().unwrap());
    }
}

#[test]
fn a_restarted_hub_is_not_mistaken_for_the_old_one() {
    let (old, new) = (start_hub(1), start_hub(1));
    let proxy = Proxy::to(old.address());
    let comm = Communicator::join(party(proxy.address, 1, 0)).unwrap();
    comm.barrier().unwrap();
    proxy.redirect(new.address());
    assert_fails(comm.barrier(), ErrorKind::CoordinatorLost, &[], "was it restarted?");
}

#[test]
fn a_party_between_calls_learns_that_the_hub_was_stopped() {
    for calls in 0..2 {
        let hub = Hub::start(HubConfig::new(1).liveness_timeout(LIVENESS_TIMEOUT)).unwrap();
        let comm = Communicator::join(party(hub.address(), 1, 0)).unwrap();
        (0..calls).for_each(|_| comm.barrier().unwrap());
        drop(hub);
        assert_fails(comm.barrier(), ErrorKind::CoordinatorLost, &[], "the hub was stopped");
    }
}
