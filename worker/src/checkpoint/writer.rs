//! The thread that does a worker's work in its checkpoint directory, one piece at a time.
//!
//! The program only ever waits for it until a deadline, so a directory that hangs stops nothing else.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use reknit_protocol::Trouble;

struct Task {
    work: Box<dyn FnOnce() + Send>,
    patience: Duration,
    /// A newer write takes the place of one that waits, so a slow disk costs checkpoints and not memory or time.
    is_write: bool,
}

#[derive(Default)]
struct Queue {
    tasks: VecDeque<Task>,
    has_thread: bool,
    /// When the task that is running began, and how long it may take.
    running: Option<(Instant, Duration)>,
}

pub struct Writer {
    directory: PathBuf,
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

fn serve(shared: &(Mutex<Queue>, Condvar)) {
    block_sigxfsz();
    let mut queue = shared.0.lock();
    while let Some(Task { work, patience, .. }) = queue.tasks.pop_front() {
        queue.running = Some((Instant::now(), patience));
        shared.1.notify_all();
        // Whoever waits for a task that has panicked gets no answer, and takes that for a failure.
        MutexGuard::unlocked(&mut queue, || drop(catch_unwind(AssertUnwindSafe(work))));
    }
    (queue.has_thread, queue.running) = (false, None);
    shared.1.notify_all();
}

impl Writer {
    pub fn new(directory: PathBuf) -> Writer {
        Writer { directory, queue: Arc::default() }
    }

    /// Has `work` done in the background. The directory is taken to hang if that takes longer than `patience`.
    pub fn start(
        &self,
        patience: Duration,
        is_write: bool,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<(), Trouble> {
        let mut queue = self.queue.0.lock();
        if !queue.has_thread {
            let shared = self.queue.clone();
            let started = thread::Builder::new().name("reknit-checkpoint".into()).spawn(move || serve(&shared));
            started.map_err(|error| Trouble::Error(format!("cannot start a thread for checkpoints: {error}")))?;
            queue.has_thread = true;
        }
        queue.tasks.retain(|task| !(is_write && task.is_write));
        queue.tasks.push_back(Task { work: Box::new(work), patience, is_write });
        Ok(())
    }

    /// [`start`](Self::start), and then [`wait`](Self::wait) for the outcome.
    pub fn run<T: Send + 'static>(
        &self,
        patience: Duration,
        is_write: bool,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Trouble> {
        let (sender, outcome) = mpsc::channel();
        self.start(patience, is_write, move || drop(sender.send(work())))?;
        self.wait()?;
        outcome.try_recv().map_err(|_| Trouble::Error(format!("work in {} has panicked", self.directory.display())))
    }

    /// Waits until all work is done, or some of it is past its deadline.
    pub fn wait(&self) -> Result<(), Trouble> {
        let mut queue = self.queue.0.lock();
        while queue.has_thread {
            self.overdue(&queue).map_or(Ok(()), |text| Err(Trouble::Hung(text)))?;
            match queue.running {
                Some((since, patience)) => _ = self.queue.1.wait_until(&mut queue, since + patience),
                None => self.queue.1.wait(&mut queue),
            }
        }
        Ok(())
    }

    /// Says so if the directory hangs.
    pub fn hang(&self) -> Option<String> {
        self.overdue(&self.queue.0.lock())
    }

    fn overdue(&self, queue: &Queue) -> Option<String> {
        let (_, patience) = queue.running.filter(|(since, patience)| since.elapsed() >= *patience)?;
        Some(format!("the checkpoint directory {} has not answered within {patience:.0?}", self.directory.display()))
    }
}
