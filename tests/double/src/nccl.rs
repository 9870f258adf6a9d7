//! NCCL's entry points, each thread's open group, and the exit handler.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::c_char;
use std::sync::Once;

use crate::communicator::{Communicator, INVALID_USAGE, version};
use crate::context::{needs_context, wait_for_lock};
use crate::links::REMOTE_ERROR;
use crate::log::log;
use crate::report::{count, counter};
use crate::streams::new_handle;
use crate::transfers::{Transfer, Verb};
use crate::{export, rule, violation};

type Handle = &'static Communicator;

#[repr(C)]
pub struct UniqueId([u8; 128]);

#[repr(C)]
pub struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
}

/// The calls since `ncclGroupStart`.
#[derive(Default)]
struct Group {
    /// Their communicator and stream.
    target: Option<(Handle, usize)>,
    transfers: Vec<Transfer>,
    /// The first error that one of them has returned, or 0.
    error: i32,
}

thread_local! {
    static GROUP: RefCell<Option<Group>> = const { RefCell::new(None) };
}

impl Group {
    fn add(&mut self, this: Handle, stream: usize, transfer: Transfer) -> i32 {
        let (first, on) = *self.target.get_or_insert((this, stream));
        rule!(std::ptr::eq(first, this) && on == stream, "the double takes one communicator and stream in a group");
        self.transfers.push(transfer);
        if self.error == 0 {
            self.error = this.admit(&transfer);
        }
        self.error
    }

    fn end(self) -> i32 {
        needs_context("ncclGroupEnd");
        match self.target {
            Some((this, stream)) if self.error == 0 => this.launch(stream, self.transfers),
            _ => self.error,
        }
    }
}

fn call(this: Handle, stream: usize, transfer: Transfer) -> i32 {
    let added = GROUP.with_borrow_mut(|open| open.as_mut().map(|group| group.add(this, stream, transfer)));
    added.unwrap_or_else(|| violation("the double takes calls only in a group"))
}

/// What happens at a process's first communicator. Exit handlers that were registered earlier run after NCCL's.
fn start() {
    extern "C" fn at_exit() {
        count("exit_handlers");
    }
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        log(&format!("version {}, a test double", version()));
        unsafe { libc::atexit(at_exit) };
    });
}

fn check_not_exited(call: &str) {
    rule!(counter("exit_handlers") == 0, "{call} after NCCL's exit handler has run");
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(code: i32) -> *const c_char {
    match code {
        INVALID_USAGE => c"invalid usage",
        REMOTE_ERROR => c"a peer or the network has failed",
        _ => c"unhandled system error",
    }
    .as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetLastError(_communicator: usize) -> *const c_char {
    c"".as_ptr()
}

export! {
    first check_not_exited;
    ncclGetVersion(code: *mut i32) { *code = version() as i32 }
    ncclGetUniqueId(id: &mut UniqueId) {
        let name = format!("double-{}-{}-{:?}", std::process::id(), new_handle(), std::time::SystemTime::UNIX_EPOCH.elapsed());
        id.0 = [b' '; 128];
        id.0[..name.len()].copy_from_slice(name.as_bytes());
    }
    ncclCommInitRankConfig(new: *mut Handle, size: i32, id: UniqueId, rank: i32, config: &Config) {
        needs_context("ncclCommInitRankConfig");
        rule!(config.magic == 0xcafe_beef, "a configuration that has not been initialised");
        rule!(config.blocking == 0, "a communicator that blocks cannot be aborted");
        start();
        wait_for_lock();
        let this = Communicator::new(rank as usize, size as usize);
        new.write_volatile(this);
        return this.init(String::from_utf8_lossy(&id.0).trim().into());
    }
    ncclCommGetAsyncError(this: Handle, state: *mut i32) { *state = this.async_result() }
    ncclCommRevoke(this: Handle, _flags: i32) {
        return this.revoke();
    }
    ncclCommAbort(this: Handle) { this.abort() }
    ncclGroupStart() { rule!(GROUP.replace(Some(Group::default())).is_none(), "a group inside a group") }
    ncclGroupEnd() {
        return GROUP.take().map_or(INVALID_USAGE, Group::end);
    }
    ncclAllReduce(from: u64, to: u64, count: usize, kind: i32, op: i32, this: Handle, stream: usize) {
        return call(this, stream, Transfer { verb: Verb::AllReduce, from, to, count, kind, op, other: 0 });
    }
    ncclReduce(from: u64, to: u64, count: usize, kind: i32, op: i32, root: i32, this: Handle, stream: usize) {
        return call(this, stream, Transfer { verb: Verb::Reduce, from, to, count, kind, op, other: root as usize });
    }
    ncclReduceScatter(from: u64, to: u64, count: usize, kind: i32, op: i32, this: Handle, stream: usize) {
        return call(this, stream, Transfer { verb: Verb::ReduceScatter, from, to, count, kind, op, other: 0 });
    }
    ncclAllGather(from: u64, to: u64, count: usize, kind: i32, this: Handle, stream: usize) {
        return call(this, stream, Transfer { verb: Verb::AllGather, from, to, count, kind, op: 0, other: 0 });
    }
    ncclBroadcast(from: u64, to: u64, count: usize, kind: i32, root: i32, this: Handle, stream: usize) {
        return call(this, stream, Transfer { verb: Verb::Broadcast, from, to, count, kind, op: 0, other: root as usize });
    }
    ncclSend(from: u64, count: usize, kind: i32, peer: i32, this: Handle, stream: usize) {
        return call(this, stream, Transfer { verb: Verb::Send, from, to: 0, count, kind, op: 0, other: peer as usize });
    }
    ncclRecv(to: u64, count: usize, kind: i32, peer: i32, this: Handle, stream: usize) {
        return call(this, stream, Transfer { verb: Verb::Recv, from: 0, to, count, kind, op: 0, other: peer as usize });
    }
}
