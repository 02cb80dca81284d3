//! Data links that fail between live ranks.

use allhands::Result;
use allhands::blocking::Communicator;

use crate::proxy::{Fault, Proxy};
use crate::support::{Job, Process, Program, check_sum, finish_in, hold, join, note};

/// Makes the link between ranks 0 and 1 one that rank 0 has dialled, and waits for the fault.
fn open_link() -> Result<Communicator> {
    let comm = join()?;
    comm.broadcast(&mut [0u8], 0)?;
    check_sum(&comm)?;
    println!("linked");
    hold();
    Ok(comm)
}

/// Two ranks, whose link has just begun to suffer `fault`.
fn spoil(program: &Program, settings: &str, fault: Fault) -> ([Process; 2], Job, Proxy) {
    let (job, proxy) = (
        Job::new("-n 2", &format!("TRANSPORT=tcp LIVENESS_TIMEOUT=2s {settings}")),
        Proxy::start(),
    );
    let mut ranks =
        [job.rank_with(program, 0, "HOST=first"), job.rank_with(program, 1, &proxy.settings())];
    ranks.iter_mut().for_each(|rank| drop(rank.after("linked")));
    proxy.set(fault);
    ranks.iter_mut().for_each(Process::release);
    (ranks, job, proxy)
}

#[test]
fn a_link_that_breaks_goes_silent_or_corrupts_data_is_lost() {
    let program = Program::new(|| check_sum(&open_link()?));
    for (fault, settings, why) in [
        (Fault::Cut, "", "was lost"),
        (Fault::Silence, "", "nothing that was sent arrived for 2s"),
        (Fault::Silence, "CHECKSUM=1", "nothing that was sent arrived for 2s"),
        (Fault::CutOne, "STREAMS=3 LIVENESS_TIMEOUT=1h", "was lost"),
        (Fault::Silence, "STREAMS=3", "nothing that was sent arrived for 2s"),
        (Fault::Corrupt, "STREAMS=3 CHECKSUM=1", "failed its checksum"),
        (Fault::Corrupt, "CHECKSUM=1", "failed its checksum"),
    ] {
        let (mut ranks, _job, _proxy) = spoil(&program, settings, fault);
        let ids = ranks.each_ref().map(|rank| format!("process {})", rank.id()));
        for rank in &mut ranks {
            let error = rank.after("failed: LinkLost [0, 1]");
            assert!(error.contains(why) && ids.iter().all(|id| error.contains(id)), "{error}");
        }
    }
}

#[test]
fn a_silent_link_of_messages_is_lost_too() {
    let program = Program::new(|| {
        let comm = join()?;
        let pass = || match comm.rank() {
            0 => comm.send(&[1u8], 1, 0),
            _ => comm.receive::<u8>(0, 0).map(drop),
        };
        pass()?;
        println!("linked");
        hold();
        pass()?;
        comm.barrier()
    });
    let (mut ranks, _job, _proxy) = spoil(&program, "", Fault::Silence);
    ranks.iter_mut().for_each(|rank| rank.exits_with(1, "failed: LinkLost [0, 1]"));
}

#[test]
fn one_end_of_a_link_that_stays_lost_is_dropped() {
    let program = Program::new(|| {
        let comm = open_link()?;
        note(check_sum(&comm));
        finish_in(comm.recover()?)
    });
    let ([mut kept, mut cut_off], _job, _proxy) = spoil(&program, "", Fault::Cut);
    kept.exits_with(0, "rank 0 of 1, from [0]");
    cut_off.exits_with(1, "its link to another rank stays lost");
}
