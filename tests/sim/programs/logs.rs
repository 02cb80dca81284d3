//! Log lines carry the rank and the virtual time.

use std::io::{Read, Seek};
use std::sync::Arc;

use allhands::sim::{Fault, Sim};
use allhands::{Communicator, Result};
use tokio::time::sleep;
use tracing::{Instrument, info, info_span};

use super::SECOND;

fn log_of(filter: &str, work: impl FnOnce()) -> String {
    let (file, mut log) = (Arc::new(tempfile::tempfile().unwrap()), String::new());
    let subscriber = tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false);
    let subscriber = subscriber.without_time().with_target(false).with_writer(file.clone());
    tracing::subscriber::with_default(subscriber.finish(), work);
    (&*file).rewind().and_then(|()| (&*file).read_to_string(&mut log)).unwrap();
    log
}

#[test]
fn a_line_has_the_time_of_its_event_whatever_the_spans_and_the_filter() {
    let log = log_of(module_path!(), || {
        let run = Sim::new(0, 2).run_main(async |process| {
            let rank = process.rank() as u32;
            let request = async move {
                sleep((1 + rank) * SECOND).await;
                info!(count = 3, path = "/fleet", "answered {}", "it");
            };
            actix::spawn(request.instrument(info_span!("request", id = 9))).await
        });
        run.unwrap();
        info!("afterwards");
    });
    let line = " INFO request{id=9}: answered it count=3 path=\"/fleet\"";
    let expected =
        format!("{line} sim.rank=0 sim.time=1s\n{line} sim.rank=1 sim.time=2s\n INFO afterwards\n");
    assert_eq!(log, expected);
}

#[test]
fn the_librarys_own_lines_are_stamped_too() {
    let log = log_of("allhands=debug", || {
        let sim = Sim::new(0, 2).fault(Fault::crash(1).after(SECOND));
        let run = sim.run_main(async |process| {
            let comm = Communicator::join(process.config()).await?;
            Result::<_>::Ok(comm.receive::<u8>(1 - comm.rank(), 0).await.is_err())
        });
        run.unwrap();
    });
    assert!(log.lines().all(|line| line.contains(" sim.time=")), "{log}");
    assert!(log.contains("sim.rank=coordinator sim.time=1.0"), "{log}");
}
