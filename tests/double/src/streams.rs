//! Streams, each a thread with a queue of work, and the events that mark places in them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use parking_lot::Mutex;

use crate::memory::is_host_memory;
use crate::violation;

type Work = Box<dyn FnOnce() + Send>;

/// The null handle names the same stream.
const LEGACY_STREAM: usize = 1;

static STREAMS: Mutex<BTreeMap<usize, Sender<Work>>> = Mutex::new(BTreeMap::new());
/// For each event, whether its latest record has passed.
static EVENTS: Mutex<BTreeMap<usize, Arc<AtomicBool>>> = Mutex::new(BTreeMap::new());
/// How much work is queued or running, on all streams.
static UNFINISHED: AtomicUsize = AtomicUsize::new(0);

pub fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(1 << 48);
    NEXT.fetch_add(512, SeqCst)
}

pub fn are_empty() -> bool {
    UNFINISHED.load(SeqCst) == 0
}

pub fn enqueue(stream: usize, work: impl FnOnce() + Send + 'static) {
    if is_host_memory() && stream <= LEGACY_STREAM {
        return work();
    }
    let start = || {
        let (sender, queue) = channel::<Work>();
        std::thread::spawn(move || {
            // Work that is launched is never done at once, so code that forgets to wait is found out.
            while let Ok(first) = queue.recv() {
                std::thread::sleep(Duration::from_micros(100));
                for work in std::iter::once(first).chain(queue.try_iter()) {
                    work();
                    UNFINISHED.fetch_sub(1, SeqCst);
                }
            }
        });
        sender
    };
    UNFINISHED.fetch_add(1, SeqCst);
    STREAMS.lock().entry(stream.max(LEGACY_STREAM)).or_insert_with(start).send(Box::new(work)).unwrap();
}

pub fn synchronize(stream: usize) {
    let (done, wait) = channel();
    enqueue(stream, move || done.send(()).unwrap());
    wait.recv().unwrap();
}

/// An event that has not been recorded counts as passed.
pub fn create_event() -> usize {
    let event = new_handle();
    EVENTS.lock().insert(event, Arc::new(true.into()));
    event
}

pub fn record(event: usize, stream: usize) {
    let passed = Arc::new(AtomicBool::new(false));
    EVENTS
        .lock()
        .insert(event, passed.clone())
        .unwrap_or_else(|| violation("a record of an event that does not exist"));
    enqueue(stream, move || passed.store(true, SeqCst));
}

/// A test of whether the event, as it is recorded now, has passed.
pub fn has_passed(event: usize) -> impl Fn() -> bool + Send {
    let passed =
        EVENTS.lock().get(&event).cloned().unwrap_or_else(|| violation("a use of an event that does not exist"));
    move || passed.load(SeqCst)
}

pub fn destroy_event(event: usize) {
    EVENTS.lock().remove(&event);
}
