//! A whole `main` joins, leaves and hosts with the calls of a real program.

use std::error::Error;

use allhands::sim::{Fault, Outcome, Process, Sim};
use allhands::{Communicator, Config, Coordinator, ErrorKind, Op, Result, Status};
use tokio::time::sleep;

use super::SECOND;

async fn count(comm: Communicator) -> Result<usize> {
    let [count] = comm.all_reduce([1], Op::Sum).await?;
    comm.close().await.map(|()| count)
}

#[test]
fn the_environment_leads_to_the_simulated_group_each_time() {
    for (seed, is_hosted) in (0..6).zip([false, true].into_iter().cycle()) {
        let run = Sim::new(seed, 3).hosted(is_hosted).run_main(async |process| {
            let first = Communicator::join(Config::from_env()?).await?;
            assert_eq!((first.rank(), process.world_size()), (process.rank(), 3));
            let first = count(first).await?;
            sleep(SECOND).await;
            let again = async { count(Communicator::join_local(Config::from_env()?).await?).await };
            Result::<_>::Ok([first, actix::spawn(again).await.unwrap()?])
        });
        let run = run.unwrap();
        assert!(run.outcomes.iter().all(|it| it.value() == Some(&[3, 3])), "{run:?}");
    }
    assert!(!format!("{:?}", Config::from_env()).contains("coordinator:1"));
}

#[test]
fn a_rank_that_was_dropped_from_its_group_joins_again() {
    let sim = Sim::new(0, 3).fault(Fault::freeze(2).at_call(1).lasting(30 * SECOND));
    let run = sim.run_main(async |process| {
        let (mut comm, mut joins) = (Communicator::join(process.config()).await?, 1);
        while process.elapsed() < 99 * SECOND / 2 {
            sleep(SECOND).await;
            comm = match comm.newcomers().await {
                Ok(0) => comm,
                Ok(_) => comm.admit().await?,
                Err(_) => match comm.recover().await {
                    Ok(next) => next,
                    Err(_) => {
                        joins += 1;
                        Communicator::join(process.config()).await?
                    }
                },
            };
        }
        Result::<_>::Ok((joins, count(comm).await?))
    });
    let run = run.unwrap();
    let results = Vec::from_iter(run.outcomes.iter().filter_map(Outcome::value).copied());
    assert_eq!(results, [(1, 3), (1, 3), (2, 3)], "{run:?}");
}

#[test]
fn the_programs_own_settings_count() {
    let detection = |timeout| {
        let run = Sim::new(0, 3).fault(Fault::freeze(2).at_call(0)).run_main(async |process| {
            count(Communicator::join(process.config().liveness_timeout(timeout)).await?).await
        });
        run.unwrap().duration.as_secs_f64().round()
    };
    assert_eq!([2, 40].map(|seconds| detection(seconds * SECOND)), [2.0, 40.0]);

    let sim = Sim::new(0, 2).config(Config::default().token("right").join_timeout(SECOND));
    let run = sim.run_main(async |process| {
        let config = process.config();
        count(
            Communicator::join(if process.rank() == 1 { config.token("wrong") } else { config })
                .await?,
        )
        .await
    });
    let error = run.unwrap().outcomes[1].error().unwrap().to_string();
    assert!(error.contains("another token"), "{error}");
}

#[test]
fn a_program_can_start_a_coordinator_and_ask_it_for_the_status() {
    let run = Sim::new(0, 3).run_main(async |process| {
        let address = process.address_of(2, 7000);
        if process.rank() == 2 {
            let config = Config::default().world_size(2);
            let coordinator = Coordinator::start("0.0.0.0:7000", config.clone()).await?;
            assert_eq!(coordinator.address(), address);
            for taken in [&address, "192.0.2.1:7000"] {
                let error = Coordinator::start(taken, config.clone()).await.unwrap_err();
                assert!(error.to_string().contains("cannot listen"), "{error}");
            }
            sleep(SECOND).await;
            let status = Status::fetch(Config::default().coordinator(address)).await?;
            return coordinator.finished().await.map(|()| status.ranks.len());
        }
        let comm = Communicator::join(process.config().coordinator(address).world_size(2)).await?;
        sleep(2 * SECOND).await;
        count(comm).await
    });
    let run = run.unwrap();
    assert!(run.outcomes.iter().all(|it| it.value() == Some(&2)), "{run:?}");
}

#[test]
fn calls_and_recoveries_set_off_faults_and_appear_on_the_timeline() {
    let sim = Sim::new(0, 5).fault(Fault::crash(4).at_call(2)).fault(Fault::crash(3).in_recovery());
    let run = sim.traced(true).run_main(async |process| {
        let (mut comm, mut sums) = (Communicator::join(process.config()).await?, Vec::new());
        while sums.len() < 3 {
            match comm.all_reduce([1], Op::Sum).await {
                Ok([sum]) => sums.push(sum),
                Err(_) => comm = comm.recover().await?,
            }
        }
        comm.close().await.map(|()| sums)
    });
    let (run, mut trace) = (run.unwrap(), Vec::new());
    assert_eq!((run.faults.len(), run.outcomes[0].value()), (2, Some(&vec![5, 5, 3])), "{run:?}");
    run.write_trace(&mut trace).unwrap();
    let trace = String::from_utf8(trace).unwrap();
    assert!(["join", "all_reduce", "recover"].iter().all(|it| trace.contains(it)), "{trace}");
}

#[test]
fn main_may_fail_with_any_error() {
    async fn main(process: Process) -> Result<u8, Box<dyn Error>> {
        if process.rank() == 0 {
            Communicator::join(process.config().join_timeout(SECOND)).await?;
        }
        Ok("many".parse()?)
    }
    let run = Sim::new(0, 2).run_main(main).unwrap();
    let [ours, own] = [0, 1].map(|rank| run.outcomes[rank].error().unwrap());
    assert_eq!((ours.kind(), own.kind()), (ErrorKind::Join, ErrorKind::Aborted));
    assert_eq!(own.to_string(), "invalid digit found in string");
}
