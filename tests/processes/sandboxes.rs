//! Systems that forbid or lack some system calls, played by real seccomp filters.
#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

use std::mem::offset_of;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::time::{Duration, Instant};

use libc::{c_long, seccomp_data, sock_filter};

use crate::support::{Job, Process, Program, TRANSPORTS, hold, join, sum_once};

/// What `systemd-analyze syscall-filter @resources` lists, as far as 64-bit systems have it.
const RESOURCES: [c_long; 12] = [
    libc::SYS_ioprio_set,
    libc::SYS_mbind,
    libc::SYS_migrate_pages,
    libc::SYS_move_pages,
    libc::SYS_sched_setaffinity,
    libc::SYS_sched_setattr,
    libc::SYS_sched_setparam,
    libc::SYS_sched_setscheduler,
    libc::SYS_set_mempolicy,
    SET_MEMPOLICY_HOME_NODE,
    libc::SYS_setpriority,
    SETRLIMIT,
];
// `libc` does not name these two for every processor.
const SET_MEMPOLICY_HOME_NODE: c_long = 450;
const SETRLIMIT: c_long = if cfg!(target_arch = "x86_64") { 160 } else { 164 };

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn load(offset: usize) -> sock_filter {
    statement(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32)
}

/// Skips the next `count` statements, unless the word that was loaded is `value`.
fn skip_unless(value: u32, count: u8) -> sock_filter {
    sock_filter { jf: count, ..statement(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, value) }
}

fn verdict(action: u32) -> sock_filter {
    statement(libc::BPF_RET | libc::BPF_K, action)
}

/// Starts `command` under a filter. Its `rules` begin with the call's number loaded, and any call on
/// which they give no verdict is allowed.
fn start_filtered(command: &mut Command, rules: &[sock_filter]) -> Process {
    let mut filter =
        [&[load(offset_of!(seccomp_data, nr))], rules, &[verdict(libc::SECCOMP_RET_ALLOW)]]
            .concat();
    let install = move || {
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        rustix::thread::set_no_new_privs(true)?;
        let mode = libc::SECCOMP_MODE_FILTER as libc::c_ulong;
        // SAFETY: the kernel copies the program, which points to as many statements as it says.
        match unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) } {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        }
    };
    // SAFETY: `install` only makes system calls, which is allowed between fork and exec.
    Process::start(unsafe { command.pre_exec(install) })
}

#[test]
fn a_job_runs_where_changing_resources_is_fatal() {
    let program = Program::new(|| {
        if std::env::var_os("CHANGES_PRIORITY").is_some() {
            let _ = rustix::process::nice(1);
        }
        sum_once()
    });
    let kill = |call| [skip_unless(call as u32, 1), verdict(libc::SECCOMP_RET_KILL_PROCESS)];
    let rules = RESOURCES.map(kill).concat();
    for transport in TRANSPORTS {
        let mut launcher = program.launcher("-n 2");
        start_filtered(launcher.env("ALLHANDS_TRANSPORT", transport), &rules)
            .exits_with(0, "[1] joined");
    }
    // This shows that the filter does kill.
    let folder = tempfile::tempdir().unwrap();
    let mut offender = program.command();
    offender.env("CHANGES_PRIORITY", "1").current_dir(&folder);
    assert_eq!(start_filtered(&mut offender, &rules).finish().signal(), Some(libc::SIGSYS));
}

#[test]
fn leaving_is_prompt_and_loses_nothing_where_the_send_queue_cannot_be_asked_for() {
    let program = Program::new(|| {
        let comm = join()?;
        if comm.rank() == 1 {
            hold();
        }
        let mut buffer = [comm.rank() as u8 + 1; 20_000];
        comm.broadcast(&mut buffer, 0)?;
        assert_eq!(buffer, [1; 20_000]);
        let start = Instant::now();
        drop(comm);
        // A rank that cannot tell that its bytes have arrived waits for all of this time.
        assert!(start.elapsed() < Duration::from_secs(5), "leaving took {:?}", start.elapsed());
        Ok(())
    });
    let rules = [
        skip_unless(libc::SYS_ioctl as u32, 3),
        load(offset_of!(seccomp_data, args) + size_of::<u64>()),
        skip_unless(libc::TIOCOUTQ as u32, 1),
        verdict(libc::SECCOMP_RET_ERRNO | libc::ENOTTY as u32),
    ];
    let job = Job::new("-n 2", "TRANSPORT=tcp");
    let mut late = job.rank(&program, 1);
    start_filtered(&mut job.configure(program.command(), "RANK=0"), &rules).exits_with(0, "joined");
    late.release();
    late.exits_with(0, "joined");
}
