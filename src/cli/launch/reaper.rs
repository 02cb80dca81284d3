//! Makes sure that no rank outlives the launcher, however the launcher ends.
//!
//! The ranks, and whatever they start, run in a process group led by a small shell. The shell waits on a
//! pipe that only the launcher holds, and kills the group when the pipe closes. The pipe closes even if
//! the launcher gets KILL.
#![allow(unsafe_code)]

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Resource, Rlimit, Signal};

const SCRIPT: &str = "trap '' HUP INT QUIT TERM; echo; read -r _; kill -s KILL 0";

pub struct Reaper {
    shell: Child,
    /// The limit on open files that the ranks would have had without us.
    file_limit: Rlimit,
}

impl Reaper {
    pub fn start(file_limit: Rlimit) -> io::Result<Self> {
        let mut shell = Command::new("/bin/sh")
            .args(["-c", SCRIPT])
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        // The shell prints a line once it ignores the signals that we may send to the group.
        shell.stdout.take().map(|mut ready| ready.read_exact(&mut [0])).transpose()?;
        Ok(Self { shell, file_limit })
    }

    /// Starts a rank. The caller must be the main thread, since Linux signals the rank when the
    /// thread that started it ends.
    pub fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        let file_limit = self.file_limit;
        let prepare = move || {
            // This kills even a rank that has left the process group.
            #[cfg(target_os = "linux")]
            rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
            Ok(rustix::process::setrlimit(Resource::Nofile, file_limit)?)
        };
        // SAFETY: `prepare` runs between fork and exec, and only makes system calls: it takes no
        // lock and allocates nothing.
        unsafe { command.pre_exec(prepare) };
        command.process_group(self.shell.id() as i32).spawn()
    }

    pub fn signal_all(&self, signal: Signal) {
        // The shell is not reaped before we are dropped, so its process id cannot belong to another
        // process.
        let _ = rustix::process::kill_process_group(Pid::from_child(&self.shell), signal);
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        self.signal_all(Signal::KILL);
        let _ = self.shell.wait();
    }
}
