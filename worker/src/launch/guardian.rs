//! Making sure that a command, and whatever it starts, does not outlive its supervisor.
//!
//! The command runs in a process group whose leader is a *guardian*: a fork of the supervisor that only waits for the
//! end of a pipe. However the supervisor ends, the pipe closes, and the guardian kills the group.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{
    Pid, Signal, WaitOptions, kill_process_group, set_parent_process_death_signal, setpgid, waitpid,
};

/// A process group that a guardian leads. Dropping it kills every process in it.
pub(super) struct ProcessGroup {
    guardian: Pid,
    _pipe: OwnedFd,
}

impl ProcessGroup {
    pub fn new() -> io::Result<ProcessGroup> {
        let (read, write) = pipe_with(PipeFlags::CLOEXEC)?;
        // SAFETY: the child makes only async-signal-safe calls, and never returns. Signals are blocked around the
        // fork, so the child never runs one of the parent's handlers.
        let pid = unsafe {
            let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
            let pid = libc::fork();
            if pid == 0 {
                guard(read.as_raw_fd());
            }
            libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
            pid
        };
        let guardian = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?;
        // The guardian does this too; whichever comes first, the group exists before the command joins it.
        let _ = setpgid(Some(guardian), Some(guardian));
        Ok(ProcessGroup { guardian, _pipe: write })
    }

    /// Has `command` start in the group. The calling thread must outlive it.
    pub fn adopt(&self, command: &mut Command) {
        command.process_group(self.guardian.as_raw_nonzero().get());
        // SAFETY: the closure is one system call. It covers a command that leaves the group.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        let _ = kill_process_group(self.guardian, Signal::KILL);
        let _ = rustix::io::retry_on_intr(|| waitpid(Some(self.guardian), WaitOptions::empty()));
    }
}

/// What the guardian runs: it waits for `pipe` to close, and then kills its process group.
///
/// # Safety
/// Call it only in a child that has just been forked.
unsafe fn guard(pipe: RawFd) -> ! {
    // SAFETY: all of these are async-signal-safe, and nothing else in this process will use a descriptor again.
    unsafe {
        if libc::setpgid(0, 0) != 0 {
            libc::_exit(1);
        }
        libc::prctl(libc::PR_SET_NAME, c"reknit-guardian".as_ptr());
        libc::dup2(pipe, 0);
        if libc::syscall(libc::SYS_close_range, 1, u32::MAX, 0) != 0 {
            for file in 1..libc::sysconf(libc::_SC_OPEN_MAX).clamp(1024, 1 << 20) {
                libc::close(file as RawFd);
            }
        }
        let mut byte = 0u8;
        libc::read(0, (&raw mut byte).cast(), 1);
        libc::kill(0, libc::SIGKILL);
        libc::_exit(0)
    }
}
