//! The thread that writes a worker's checkpoints, one at a time.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::thread;
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};
use reknit_protocol::RunId;

use super::directory::Directory;
use super::format::{Origin, Tensors};
use crate::metrics::CheckpointMetrics;

/// A copy of the state, ready to be written.
pub struct Snapshot {
    pub run: RunId,
    pub origin: Origin,
    pub tensors: Tensors,
}

#[derive(Default)]
struct Queue {
    /// A newer one takes its place, so a slow disk costs checkpoints and not memory or time.
    next: Option<Snapshot>,
    busy: bool,
    /// Why the last write has failed, if it has.
    failure: Option<String>,
    /// When the last one that succeeded began.
    written: Option<Instant>,
}

pub struct Writer {
    directory: Directory,
    metrics: Option<CheckpointMetrics>,
    queue: Arc<(Mutex<Queue>, Condvar)>,
}

/// Makes a limit on file sizes an error of the write, and not the end of the process.
fn block_sigxfsz() {
    // SAFETY: the set is a local, and the mask is this thread's alone.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, libc::SIGXFSZ);
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
    }
}

fn write(directory: &Directory, Snapshot { run, origin, tensors }: Snapshot) -> Result<(), String> {
    let (position, start) = (origin.position, Instant::now());
    let folder = directory.add(run, origin, &tensors).map_err(|error| {
        let cause = if directory.is_claimed_by(run) {
            error.to_string()
        } else {
            "another run of the job has taken the directory over".into()
        };
        format!(
            "cannot write the checkpoint of {position} to {}: {cause}. Older checkpoints are unharmed",
            directory.0.display()
        )
    })?;
    tracing::debug!("wrote the checkpoint {} in {:.1?}", folder.display(), start.elapsed());
    Ok(())
}

impl Writer {
    pub fn new(directory: Directory, metrics: Option<CheckpointMetrics>) -> Writer {
        Writer { directory, metrics, queue: Arc::default() }
    }

    pub fn written(&self) -> Option<Instant> {
        self.queue.0.lock().written
    }

    /// Writes in the background. A failure is logged.
    pub fn start(&self, snapshot: Snapshot) {
        let mut queue = self.queue.0.lock();
        queue.next = Some(snapshot);
        if std::mem::replace(&mut queue.busy, true) {
            return;
        }
        let (directory, shared, metrics) = (self.directory.clone(), self.queue.clone(), self.metrics.clone());
        let work = move || {
            block_sigxfsz();
            let mut queue = shared.0.lock();
            while let Some(snapshot) = queue.next.take() {
                let start = Instant::now();
                let outcome = MutexGuard::unlocked(&mut queue, || write(&directory, snapshot));
                match (&metrics, &outcome) {
                    (Some(metrics), Ok(())) => metrics.duration.observe(start.elapsed().as_secs_f64()),
                    (Some(metrics), Err(_)) => metrics.failures.inc(),
                    (None, _) => {}
                }
                queue.written = outcome.is_ok().then_some(start).or(queue.written);
                queue.failure = outcome.err().inspect(|failure| tracing::error!("{failure}"));
            }
            queue.busy = false;
            shared.1.notify_all();
        };
        if let Err(error) = thread::Builder::new().name("reknit-checkpoint".into()).spawn(work) {
            tracing::error!("cannot start to write a checkpoint: {error}");
            *queue = Queue { next: None, busy: false, failure: Some(error.to_string()), written: queue.written };
        }
    }

    /// Waits until nothing is being written, and says how the last write went.
    pub fn wait(&self, patience: std::time::Duration) -> Result<(), String> {
        let mut queue = self.queue.0.lock();
        if self.queue.1.wait_while_for(&mut queue, |queue| queue.busy, patience).timed_out() {
            return Err(format!(
                "a checkpoint in {} is still not written after {patience:?}",
                self.directory.0.display()
            ));
        }
        queue.failure.clone().map_or(Ok(()), Err)
    }
}
