//! Data links and control connections that fail between live processes.

use allhands::Result;
use allhands::blocking::Communicator;
use rustix::process::Signal;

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

/// Two ranks, of which rank 1 reaches the coordinator through the proxy.
fn behind_proxy(program: &Program, settings: &str) -> ([Process; 2], Job, Proxy) {
    let job = Job::new("-n 2", settings);
    let proxy = Proxy::before(&job.address);
    let detour = format!("COORDINATOR={}", proxy.address());
    let mut ranks = [job.rank(program, 0), job.rank_with(program, 1, &detour)];
    ranks.iter_mut().for_each(|rank| drop(rank.after("joined")));
    (ranks, job, proxy)
}

#[test]
fn a_control_connection_that_is_closed_reset_or_silent_is_replaced() {
    let program = Program::new(|| {
        let comm = join()?;
        hold();
        check_sum(&comm)?;
        comm.close()
    });
    for fault in [Fault::Cut, Fault::Reset, Fault::Silence] {
        let (mut ranks, mut job, proxy) = behind_proxy(&program, "");
        proxy.set_for_open(fault);
        ranks.iter_mut().for_each(Process::release);
        ranks.iter_mut().for_each(|rank| rank.exits_with(0, ""));
        job.coordinator.exits_with(0, "");
    }
}

#[test]
fn a_rank_keeps_its_place_while_its_proxy_is_restarted() {
    let program = Program::new(|| {
        let comm = join()?;
        note(comm.receive::<u8>(1 - comm.rank(), 0).map(drop));
        finish_in(comm.recover()?)
    });
    let (mut ranks, job, proxy) = behind_proxy(&program, "LIVENESS_TIMEOUT=1m");
    proxy.set(Fault::Cut);
    job.await_states(&["recovering", "lost"]);
    proxy.set(Fault::None);
    ranks.iter_mut().for_each(|rank| rank.exits_with(0, "of 2, from [0, 1]"));
}

#[test]
fn a_proxy_does_not_hide_the_death_of_the_coordinator() {
    let program = Program::new(|| {
        let comm = join()?;
        comm.receive::<u8>(1 - comm.rank(), 0).map(drop)
    });
    // Nothing but the proxy's closing of each new connection could end this in time.
    let (mut ranks, job, proxy) = behind_proxy(&program, "LIVENESS_TIMEOUT=1h");
    proxy.set_for_open(Fault::Reset);
    job.coordinator.signal(Signal::KILL);
    ranks[1].after("failed: CoordinatorLost []");
}
