//! This process's stdout and stderr, each behind a bounded queue and a thread, so that heartbeats never wait for a
//! reader.
//!
//! The locks are std's. Those of `parking_lot` share a table, which a fork can copy while it is locked.

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use once_cell::race::OnceBox;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, fstat};
use rustix::io::Errno;
use rustix::pipe::PIPE_BUF;

/// The target of the few logs that are queued even when the queue is full.
pub(crate) const NEVER_DROPPED: &str = "reknit::never_dropped";

/// Whether the process's subscriber is Reknit's own. A program's might leave an error out, or block on stderr.
pub(crate) static HAS_OWN_SUBSCRIBER: AtomicBool = AtomicBool::new(false);

/// Logs an error that is never dropped. It does so on a new thread, because the caller may be an exit handler, where the
/// thread-locals that the formatter needs are gone. Without a thread or Reknit's subscriber, the line is plain text.
pub(crate) fn log_directly(message: String) {
    let plain = format!("error: {message}\n");
    let log = move || tracing::error!(target: NEVER_DROPPED, "{message}");
    let is_logged = HAS_OWN_SUBSCRIBER.load(SeqCst)
        && std::thread::Builder::new().spawn(log).is_ok_and(|thread| thread.join().is_ok());
    if !is_logged {
        STDERR.insist(plain);
    }
}

/// How many bytes of a program's output may wait for a reader.
const CAPACITY: usize = 16 << 20;
/// Further room for logs, since a thread that logs never waits for room.
const LOG_RESERVE: usize = 1 << 20;
/// What an entry costs beyond its text.
const OVERHEAD: usize = 64;
/// Once the reader has taken nothing for this long, output is dropped instead of waiting for room.
const STALL: Duration = Duration::from_secs(5);
/// For this long after the queue was last empty, a thread waits until its own line is out. While the reader keeps up, a
/// line thus keeps its place among the program's own output, and survives a kill or an `_exit` that follows it.
const WRITE_WAIT: Duration = Duration::from_millis(25);
const POLL: Duration = Duration::from_millis(50);

/// How long a flush goes on while the reader takes nothing, and in all.
#[derive(Clone, Copy)]
struct Patience {
    stalled: Duration,
    total: Duration,
}

const IN_A_HURRY: Patience = Patience { stalled: Duration::from_secs(1), total: Duration::from_secs(10) };
static HURRY: AtomicBool = AtomicBool::new(false);

pub static STDOUT: Outlet =
    Outlet::new("stdout", rustix::stdio::stdout(), Patience { stalled: Duration::from_secs(10), total: Duration::MAX });
pub static STDERR: Outlet = Outlet::new(
    "stderr",
    rustix::stdio::stderr(),
    Patience { stalled: Duration::from_secs(2), total: Duration::from_secs(30) },
);

/// Says that this process has been told to end. From now on, writes do not wait for a slow reader, and the
/// exit waits only briefly.
pub fn hurry() {
    HURRY.store(true, SeqCst);
}

/// Waits for both readers, within the deadlines for an exit. It also runs when the process exits.
pub extern "C" fn flush() {
    STDOUT.flush();
    STDERR.flush();
}

fn flush_at_exit() {
    static REGISTERED: AtomicBool = AtomicBool::new(false);
    if !REGISTERED.swap(true, SeqCst) {
        reknit_collectives::os::at_exit(flush);
    }
}

pub struct Outlet {
    name: &'static str,
    file: BorrowedFd<'static>,
    patience: Patience,
    queue: OnceBox<Queue>,
}

/// One process's queue. A forked child has a copy of its parent's without the thread, so it appends one of its own.
struct Queue {
    process: u32,
    child: OnceBox<Queue>,
    state: Mutex<State>,
    filled: Condvar,
    emptied: Condvar,
    closed: OnceLock<()>,
}

struct State {
    entries: VecDeque<Vec<u8>>,
    /// How much of the first entry has been written.
    written: usize,
    /// The cost of the entries, and of the piece that is being written.
    size: usize,
    has_thread: bool,
    /// When the queue was last empty, and when the reader last took something or had nothing to take.
    last_empty: Instant,
    last_progress: Instant,
    first_flush: Option<Instant>,
    /// The lines that have been dropped and not reported yet.
    dropped: usize,
    has_failed: bool,
}

fn count_lines(text: &[u8]) -> usize {
    text.iter().filter(|&&byte| byte == b'\n').count().max(1)
}

impl State {
    /// The next whole lines up to `limit` bytes, or that much of a longer line.
    fn take_piece(&mut self, limit: usize) -> Vec<u8> {
        let mut piece = Vec::new();
        while let Some(entry) = self.entries.front() {
            let (rest, room) = (&entry[self.written..], limit - piece.len());
            if rest.len() > room {
                let whole_lines = rest[..room].iter().rposition(|&byte| byte == b'\n').map(|end| end + 1);
                let len = whole_lines.unwrap_or(if piece.is_empty() { room } else { 0 });
                piece.extend_from_slice(&rest[..len]);
                self.written += len;
                break;
            }
            piece.extend_from_slice(rest);
            self.entries.pop_front();
            (self.written, self.size) = (0, self.size - OVERHEAD);
        }
        piece
    }
}

impl Queue {
    fn new() -> Box<Queue> {
        let now = Instant::now();
        let (entries, written, size, has_thread, first_flush, dropped, has_failed) = Default::default();
        let (last_empty, last_progress) = (now, now);
        let state =
            State { entries, written, size, has_thread, last_empty, last_progress, first_flush, dropped, has_failed };
        let (child, filled, emptied, closed) = Default::default();
        Box::new(Queue { process: std::process::id(), child, state: Mutex::new(state), filled, emptied, closed })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for up to `time`, or until something has been written.
    fn wait<'a>(&self, state: MutexGuard<'a, State>, time: Duration) -> MutexGuard<'a, State> {
        self.emptied.wait_timeout(state, time).unwrap_or_else(PoisonError::into_inner).0
    }
}

impl Outlet {
    const fn new(name: &'static str, file: BorrowedFd<'static>, patience: Patience) -> Outlet {
        Outlet { name, file, patience, queue: OnceBox::new() }
    }

    fn queue(&self) -> &Queue {
        let mut queue = self.queue.get_or_init(Queue::new);
        while queue.process != std::process::id() {
            queue = queue.child.get_or_init(Queue::new);
        }
        queue
    }

    /// Whether a write has found that the reader has closed its end. All further output is discarded.
    pub fn is_closed(&self) -> bool {
        self.queue().closed.get().is_some()
    }

    /// Whether it is a pipe or a socket, and so has a reader that can stop reading.
    pub(crate) fn has_reader(&self) -> bool {
        matches!(self.file_type(), Some(FileType::Fifo | FileType::Socket))
    }

    fn file_type(&self) -> Option<FileType> {
        fstat(self.file).ok().map(|stat| FileType::from_raw_mode(stat.st_mode))
    }

    /// Queues a program's output. If the queue is full, this waits as long as the reader goes on reading, and otherwise
    /// drops `text`. A thread that sends heartbeats must not call it.
    pub fn pass_on(&'static self, text: Vec<u8>) {
        let queue = self.queue();
        let mut state = queue.lock();
        while state.size >= CAPACITY
            && state.dropped == 0
            && state.has_thread
            && state.last_progress.elapsed() < STALL
            && !HURRY.load(SeqCst)
        {
            state = queue.wait(state, POLL);
        }
        // Once it has begun, dropping goes on until there is much room, so that the output has few gaps.
        let room = if state.dropped == 0 { CAPACITY } else { CAPACITY / 2 };
        self.push(state, text, room);
    }

    /// [`pass_on`](Self::pass_on) for this process's own output.
    pub fn print(&'static self, text: impl Into<Vec<u8>>) {
        self.pass_on(text.into());
        self.wait_until_written();
    }

    /// Queues a log line, or drops it if there is no room.
    pub(crate) fn log(&'static self, line: String) {
        self.push(self.queue().lock(), line.into(), CAPACITY + LOG_RESERVE);
        self.wait_until_written();
    }

    /// Queues one of the few lines that are never dropped.
    pub(crate) fn insist(&'static self, line: String) {
        self.push(self.queue().lock(), line.into(), usize::MAX);
    }

    fn wait_until_written(&self) {
        let queue = self.queue();
        let mut state = queue.lock();
        let since = state.last_empty;
        while let Some(left) = WRITE_WAIT.checked_sub(since.elapsed()).filter(|_| state.size > 0) {
            state = queue.wait(state, left);
        }
    }

    /// Queues `text` if less than `room` is taken.
    fn push(&'static self, mut state: MutexGuard<'static, State>, text: Vec<u8>, room: usize) {
        let queue = self.queue();
        if text.is_empty() || queue.closed.get().is_some() {
            return;
        }
        if state.size >= room {
            let is_first = state.dropped == 0;
            state.dropped += count_lines(&text);
            drop(self.start_writing(state));
            if is_first {
                log_directly(format!("{} is not being read, so lines are dropped until it is", self.name));
            }
            return;
        }
        if state.size == 0 {
            (state.last_empty, state.last_progress, state.first_flush) = (Instant::now(), Instant::now(), None);
        }
        state.size += text.len() + OVERHEAD;
        state.entries.push_back(text);
        drop(self.start_writing(state));
        queue.filled.notify_one();
    }

    /// Starts the thread. While none can be started, the caller writes what the file takes without a wait.
    fn start_writing(&'static self, mut state: MutexGuard<'static, State>) -> MutexGuard<'static, State> {
        if !state.has_thread {
            flush_at_exit();
            let thread = std::thread::Builder::new().name(format!("reknit-{}", self.name));
            state.has_thread = thread.spawn(|| self.write_forever()).is_ok();
        }
        while !state.has_thread && state.size > 0 && self.becomes_writable(Some(&Timespec::default())) {
            let piece = state.take_piece(PIPE_BUF);
            let _ = self.write_all(&piece);
            (state.size, state.last_progress) = (state.size - piece.len(), Instant::now());
        }
        state
    }

    fn write_forever(&self) {
        // A pipe takes a short piece whole, so lines from several processes do not mix. A file takes any piece whole.
        let limit = if self.file_type() == Some(FileType::RegularFile) { 1 << 20 } else { PIPE_BUF };
        let queue = self.queue();
        loop {
            let waited = queue.filled.wait_while(queue.lock(), |state| state.entries.is_empty());
            let piece = waited.unwrap_or_else(PoisonError::into_inner).take_piece(limit);
            match self.write_all(&piece) {
                Ok(()) => {}
                Err(Errno::PIPE | Errno::CONNRESET) => _ = queue.closed.set(()),
                Err(_) if std::mem::replace(&mut queue.lock().has_failed, true) => {}
                Err(error) => {
                    let error = io::Error::from(error);
                    log_directly(format!("cannot write to {}, so output is being lost: {error}", self.name));
                }
            }
            // The report is queued before the piece counts as written, so that a flush waits for it.
            let mut state = queue.lock();
            if state.dropped > 0 && state.size - piece.len() <= CAPACITY / 2 {
                self.report_dropped(state);
                state = queue.lock();
            }
            (state.size, state.last_progress) = (state.size - piece.len(), Instant::now());
            queue.emptied.notify_all();
        }
    }

    fn report_dropped(&self, mut state: MutexGuard<'_, State>) {
        let dropped = std::mem::take(&mut state.dropped);
        drop(state);
        if dropped > 0 {
            log_directly(format!("{dropped} lines of {} were dropped, because they were not read in time", self.name));
        }
    }

    fn write_all(&self, mut bytes: &[u8]) -> Result<(), Errno> {
        while !bytes.is_empty() {
            match rustix::io::write(self.file, bytes) {
                Ok(0) => return Err(Errno::IO),
                Ok(written) => bytes = &bytes[written..],
                Err(Errno::INTR) => {}
                // Another process has made the file non-blocking.
                Err(Errno::AGAIN) => _ = self.becomes_writable(None),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn becomes_writable(&self, within: Option<&Timespec>) -> bool {
        poll(&mut [PollFd::new(&self.file, PollFlags::OUT)], within) == Ok(1)
    }

    /// Waits until the reader has taken everything, and drops what is left when patience runs out. Flushes share one
    /// deadline until the reader has caught up.
    pub fn flush(&'static self) {
        let queue = self.queue();
        let mut state = queue.lock();
        while state.size > 0 {
            let Patience { stalled, total } = if HURRY.load(SeqCst) { IN_A_HURRY } else { self.patience };
            let start = *state.first_flush.get_or_insert_with(Instant::now);
            if start.elapsed() > total || start.max(state.last_progress).elapsed() > stalled {
                break;
            }
            state = queue.wait(self.start_writing(state), POLL);
        }
        // The log has no other place in which to report its own loss.
        if !std::ptr::eq(self, &STDERR) {
            while let Some(entry) = state.entries.pop_front() {
                let rest = &entry[std::mem::take(&mut state.written)..];
                (state.size, state.dropped) = (state.size - rest.len() - OVERHEAD, state.dropped + count_lines(rest));
            }
            self.report_dropped(state);
        }
    }
}
