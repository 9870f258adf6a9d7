//! The thread that puts work on a GPU's stream. It may block in the driver, so nothing depends on it for a stop.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::program::Instruction;
use super::queue::{Next, Queue, Work};
use crate::Result;
use crate::cuda::{self, Communicator, Context, Event};

/// How often it looks for finished work while another thread waits for that, and while none does.
const URGENT_POLL: Duration = Duration::from_micros(20);
const IDLE_POLL: Duration = Duration::from_millis(1);
/// NCCL carries out most calls within this time, so they are waited for without a sleep.
const QUICK_CALL: Duration = Duration::from_micros(300);

pub(super) struct Launcher {
    context: Arc<Context>,
    queue: Arc<Queue>,
}

impl Launcher {
    pub fn new(context: Arc<Context>, queue: Arc<Queue>) -> Launcher {
        Launcher { context, queue }
    }

    /// Returns when the queue is closed and empty.
    pub fn run(&self) {
        self.context.while_current(|| {
            loop {
                match self.queue.next(|is_awaited| if is_awaited { URGENT_POLL } else { IDLE_POLL }) {
                    Next::Launch(work) => self.launch(&work),
                    Next::Reap => self.queue.reap(),
                    Next::End => return,
                }
            }
        });
    }

    fn launch(&self, work: &Work) {
        if !work.ticket.is_broken()
            && let Err(cause) = self.enqueue(work)
        {
            self.queue.lock().fail(&work.ticket, cause);
            work.ticket.communicator().iter().for_each(|communicator| communicator.abandon_call());
        }
        // Part of it may be on the stream even if it has failed.
        let done = Event::record(&self.context, self.context.stream()).map(Arc::new);
        self.queue.finish_launch(&work.ticket, done);
    }

    fn enqueue(&self, Work { ticket, launch, .. }: &Work) -> Result<()> {
        let (stream, communicator) = (self.context.stream(), ticket.communicator());
        if let Some((communicator, (id, rank))) = communicator.zip(launch.init.as_ref()) {
            communicator.begin_init(&self.context, id, *rank)?;
            self.finish_call(communicator)?;
            tracing::debug!(
                "cuda:{}: made a communicator of {} ranks",
                self.context.index(),
                communicator.seats().len()
            );
        }
        launch.ready.hold_back(stream)?;
        launch.instructions.iter().try_for_each(|instruction| match instruction {
            Instruction::Copy { to, from } => cuda::copy(&self.context, to, from, stream),
            Instruction::Kernel { function, to, from, rest } => {
                let [a, b, c, d] = rest.map(|argument| argument as u64);
                self.context.launch(*function, [to.address(), from.address(), a, b, c, d])
            }
            Instruction::Group(transfers) => {
                let communicator = communicator.expect("a team of one makes no NCCL call");
                communicator.begin_group(transfers, stream).and_then(|()| self.finish_call(communicator))
            }
        })
    }

    fn finish_call(&self, communicator: &Communicator) -> Result<()> {
        let start = Instant::now();
        while !communicator.poll()? {
            if start.elapsed() < QUICK_CALL {
                std::thread::yield_now();
                continue;
            }
            // This may block in the driver, and with an old NCCL only this thread can abort the call.
            if communicator.is_aborted_by_keeper() {
                self.queue.reap();
            }
            std::thread::sleep((start.elapsed() / 16).min(IDLE_POLL));
        }
        Ok(())
    }
}
