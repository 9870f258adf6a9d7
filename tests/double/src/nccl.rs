//! NCCL's communicators, in non-blocking mode, and the rules for using them.

use std::cell::RefCell;
use std::ffi::c_char;
use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::thread::{sleep, spawn};
use std::time::Duration;

use crate::cuda::{enqueue, handle, needs_context};
use crate::transfers::{Links, Transfer, Verb};
use crate::{export, rule, setting};

const IN_PROGRESS: i32 = 7;
const MOMENT: Duration = Duration::from_micros(200);

#[derive(Default)]
pub struct Communicator {
    name: String,
    rank: usize,
    size: usize,
    state: AtomicI32,
    links: OnceLock<Links>,
    /// How many of its kernels are on a stream.
    kernels: AtomicUsize,
    revoked: AtomicBool,
    aborted: AtomicBool,
}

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

thread_local! {
    static GROUP: RefCell<Option<Vec<(Handle, usize, Transfer)>>> = const { RefCell::new(None) };
}

fn version() -> i32 {
    setting("DOUBLE_NCCL").unwrap_or(22809)
}

fn hang_if_asked() {
    if std::env::var("DOUBLE_HANG_ONCE").is_ok_and(|path| std::fs::remove_file(path).is_ok()) {
        sleep(Duration::MAX);
    }
}

impl Communicator {
    fn new(name: String, rank: usize, size: usize, config: &Config) -> Handle {
        rule!((config.magic, config.blocking) == (0xcafe_beef, 0), "a communicator that blocks cannot be aborted");
        Box::leak(Box::new(Communicator { name, rank, size, state: IN_PROGRESS.into(), ..Communicator::default() }))
    }

    /// Waits for all ranks, or for an abort of this or of `parent`.
    fn connect(&self, parent: &Communicator) -> Option<()> {
        let address = |rank| SocketAddr::from_abstract_name(format!("{}/{rank}", self.name)).unwrap();
        let listener = UnixListener::bind_addr(&address(self.rank)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let mut sockets: Vec<_> = (0..self.size).map(|_| None).collect();
        for other in (0..self.size).filter(|&other| other != self.rank) {
            let open = || match other < self.rank {
                true => UnixStream::connect_addr(&address(other))
                    .and_then(|mut to| to.write(&[self.rank as u8]).map(|_| (other, to))),
                false => listener.accept().and_then(|(mut from, _)| {
                    let mut rank = [0];
                    from.read_exact(&mut rank).map(|()| (rank[0].into(), from))
                }),
            };
            let mut tries = std::iter::repeat_with(|| open().inspect_err(|_| sleep(MOMENT)));
            let (rank, socket) = tries
                .find(|opened| opened.is_ok() || self.aborted.load(SeqCst) || parent.aborted.load(SeqCst))?
                .ok()?;
            socket.set_read_timeout(Some(5 * MOMENT)).and(socket.set_write_timeout(Some(5 * MOMENT))).unwrap();
            sockets[rank] = Some(socket);
        }
        self.links.get_or_init(|| Links { rank: self.rank, sockets, stopped: false.into() });
        self.state.store(0, SeqCst);
        Some(())
    }

    fn check_usable(&self, call: &str) {
        rule!(!self.aborted.load(SeqCst), "{call} after an abort");
        rule!(self.state.load(SeqCst) == 0, "{call} before the last call has succeeded");
    }

    /// Returns once none of its kernels is on a stream.
    fn stop(&self) {
        while self.kernels.load(SeqCst) > 0 {
            self.links.get().inspect(|links| links.stopped.store(true, SeqCst));
            sleep(MOMENT);
        }
    }

    fn call(&'static self, stream: usize, transfer: Transfer) {
        self.check_usable("a collective");
        rule!(!self.revoked.load(SeqCst), "a collective after a revoke");
        rule!(transfer.other < self.size, "there is no rank {}", transfer.other);
        let queued = GROUP.with_borrow_mut(|group| group.as_mut().map(|group| group.push((self, stream, transfer))));
        rule!(queued.is_some(), "the double takes calls only in a group");
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(_code: i32) -> *const c_char {
    c"unhandled system error".as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetLastError(_communicator: usize) -> *const c_char {
    c"".as_ptr()
}

export! {
    ncclGetVersion(code: *mut i32) { *code = version() }
    ncclGetUniqueId(id: &mut UniqueId) {
        let name = format!("double-{}-{}-{:?}", std::process::id(), handle(), std::time::SystemTime::UNIX_EPOCH.elapsed());
        id.0 = [b' '; 128];
        id.0[..name.len()].copy_from_slice(name.as_bytes());
    }
    ncclCommInitRankConfig(new: *mut Handle, size: i32, id: UniqueId, rank: i32, config: &Config) {
        needs_context("ncclCommInitRankConfig");
        let this = Communicator::new(String::from_utf8_lossy(&id.0).trim().into(), rank as usize, size as usize, config);
        *new = this;
        spawn(move || if setting("DOUBLE_FAIL_INIT").is_some() { this.state.store(2, SeqCst) } else { _ = this.connect(this) });
        return IN_PROGRESS;
    }
    ncclCommShrink(parent: Handle, lost: *const i32, count: i32, new: &'static AtomicUsize, config: &Config, flags: i32) {
        rule!(version() >= 22700, "this version cannot shrink");
        parent.check_usable("a shrink");
        rule!(flags == 1 || parent.kernels.load(SeqCst) == 0, "a shrink that does not abort, while kernels run");
        let lost = std::slice::from_raw_parts(lost, count as usize);
        rule!(count > 0 && !lost.contains(&(parent.rank as i32)), "a shrink must exclude ranks, and not its own");
        let rank = parent.rank - lost.iter().filter(|&&lost| (lost as usize) < parent.rank).count();
        let mask = lost.iter().fold(0, |mask, rank| mask | 1 << rank);
        let this = Communicator::new(format!("{}-{mask}", parent.name), rank, parent.size - lost.len(), config);
        parent.state.store(IN_PROGRESS, SeqCst);
        spawn(move || {
            parent.stop();
            this.connect(parent)?;
            new.store(std::ptr::from_ref(this) as usize, SeqCst);
            parent.state.store(0, SeqCst);
            Some(())
        });
        return IN_PROGRESS;
    }
    ncclCommGetAsyncError(this: Handle, state: *mut i32) {
        rule!(!this.aborted.load(SeqCst), "ncclCommGetAsyncError after an abort");
        *state = this.state.load(SeqCst);
    }
    ncclCommRevoke(this: Handle, _flags: i32) {
        rule!(version() >= 22807 && !this.revoked.swap(true, SeqCst), "a revoke twice, or in a version without it");
        this.check_usable("a revoke");
        this.state.store(IN_PROGRESS, SeqCst);
        spawn(move || {
            hang_if_asked();
            this.stop();
            this.state.store(0, SeqCst);
        });
        return IN_PROGRESS;
    }
    ncclCommAbort(this: Handle) {
        rule!(!this.aborted.swap(true, SeqCst), "an abort twice");
        hang_if_asked();
        this.stop();
        this.links.get().iter().flat_map(|links| links.sockets.iter().flatten()).for_each(|socket| _ = socket.shutdown(std::net::Shutdown::Both));
    }
    ncclGroupStart() { rule!(GROUP.replace(Some(Vec::new())).is_none(), "a group inside a group") }
    ncclGroupEnd() {
        needs_context("ncclGroupEnd");
        let calls = GROUP.take().unwrap();
        let (this, stream, _) = calls[0];
        this.state.store(IN_PROGRESS, SeqCst);
        this.kernels.fetch_add(1, SeqCst);
        // As in the real one, the kernel is on the stream only once the communicator is ready again.
        spawn(move || {
            sleep(MOMENT);
            enqueue(stream, move || {
                this.links.get().unwrap().run(&calls.iter().map(|call| call.2).collect::<Vec<_>>());
                this.kernels.fetch_sub(1, SeqCst);
            });
            this.state.store(0, SeqCst);
        });
        return IN_PROGRESS;
    }
    ncclAllReduce(from: u64, to: u64, count: usize, kind: i32, op: i32, this: Handle, stream: usize) {
        this.call(stream, Transfer { verb: Verb::AllReduce, from, to, count, kind, op, other: 0 })
    }
    ncclReduce(from: u64, to: u64, count: usize, kind: i32, op: i32, root: i32, this: Handle, stream: usize) {
        this.call(stream, Transfer { verb: Verb::Reduce, from, to, count, kind, op, other: root as usize })
    }
    ncclReduceScatter(from: u64, to: u64, count: usize, kind: i32, op: i32, this: Handle, stream: usize) {
        this.call(stream, Transfer { verb: Verb::ReduceScatter, from, to, count, kind, op, other: 0 })
    }
    ncclAllGather(from: u64, to: u64, count: usize, kind: i32, this: Handle, stream: usize) {
        this.call(stream, Transfer { verb: Verb::AllGather, from, to, count, kind, op: 0, other: 0 })
    }
    ncclBroadcast(from: u64, to: u64, count: usize, kind: i32, root: i32, this: Handle, stream: usize) {
        this.call(stream, Transfer { verb: Verb::Broadcast, from, to, count, kind, op: 0, other: root as usize })
    }
    ncclSend(from: u64, count: usize, kind: i32, peer: i32, this: Handle, stream: usize) {
        this.call(stream, Transfer { verb: Verb::Send, from, to: 0, count, kind, op: 0, other: peer as usize })
    }
    ncclRecv(to: u64, count: usize, kind: i32, peer: i32, this: Handle, stream: usize) {
        this.call(stream, Transfer { verb: Verb::Recv, from: 0, to, count, kind, op: 0, other: peer as usize })
    }
}
