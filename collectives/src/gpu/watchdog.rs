//! The thread that watches the work on a GPU, so that a program which is blocked on its own stream is freed when that
//! work cannot finish. It makes no CUDA call, since the driver may be locked until that work has been stopped.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::queue::{Overview, Queue, Running};
use crate::Error;
use crate::os::end_process;

/// The exit status of a process that has ended itself because NCCL's abort hung.
pub const ABORT_HUNG: i32 = 117;

const TICK: Duration = Duration::from_millis(5);
/// How long work that is no longer wanted may take to end by itself. It does if all members have launched it, and then
/// its communicator can stay. Work with a lost member is stopped at once, by whoever hears of the loss.
const GRACE: Duration = Duration::from_secs(1);

pub(super) struct Watchdog {
    index: u32,
    queue: Arc<Queue>,
    /// When each piece of work, by its number, was first found to be no longer wanted.
    unwanted: HashMap<u64, Instant>,
    /// The oldest work if it is broken, and since when it has been both.
    overdue: Option<(u64, Instant)>,
}

impl Watchdog {
    pub fn new(index: u32, queue: Arc<Queue>) -> Watchdog {
        Watchdog { index, queue, unwanted: HashMap::new(), overdue: None }
    }

    /// Returns when the queue is closed and empty.
    pub fn run(mut self) {
        while self.queue.wait_for_work() {
            std::thread::sleep(TICK);
            self.review();
        }
    }

    fn review(&mut self) {
        let Overview { oldest_broken, unbroken, abort_patience } = self.queue.overview();
        self.watch_abort(oldest_broken, abort_patience);
        self.unwanted.retain(|&number, _| unbroken.first().is_some_and(|first| number >= first.number));
        for Running { number, communicator, doom, since } in unbroken {
            let Some(communicator) = communicator else { continue };
            if let Some(Err(problem)) = communicator.health() {
                self.queue.fail_numbered(number, Error::Device(problem));
            } else if doom(since.elapsed())
                && self.unwanted.entry(number).or_insert_with(Instant::now).elapsed() > GRACE
            {
                let (index, age) = (self.index, since.elapsed());
                tracing::warn!("cuda:{index}: a collective has waited {age:.0?} for other members, and is broken off");
                self.queue.fail_numbered(number, Error::Interrupted);
            }
        }
    }

    /// Ends the process if broken work stays on the device. Nothing short of that frees a GPU whose abort hangs.
    fn watch_abort(&mut self, broken: Option<u64>, patience: Duration) {
        let earlier = self.overdue.filter(|&(number, _)| Some(number) == broken);
        self.overdue = earlier.or(broken.map(|number| (number, Instant::now())));
        if self.overdue.is_some_and(|(_, since)| since.elapsed() > patience) {
            end_process(&format!("cuda:{}: NCCL's abort has hung for {patience:?}", self.index), ABORT_HUNG);
        }
    }
}
