//! The thread that watches the work on a GPU, so that a program which is blocked on its own stream is freed when that
//! work cannot finish. It makes no CUDA call, since the driver may be locked until that work has been stopped.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::ABORT_HUNG;
use super::board::{Board, Ticket};
use super::cuda::Context;
use super::threads::end_process;
use crate::Error;

const TICK: Duration = Duration::from_millis(5);
/// How long work that is no longer wanted may take to end by itself. It does if all members have launched it, and then
/// its communicator can stay. Work with a lost member is stopped at once, by whoever hears of the loss.
const GRACE: Duration = Duration::from_secs(1);

pub(super) struct Sentinel {
    index: u32,
    board: Arc<Board>,
    /// When each piece of work, by its number, was found to be doomed.
    doomed: HashMap<u64, Instant>,
    /// The oldest work if it is broken, and since when it has been both.
    overdue: Option<(u64, Instant)>,
}

impl Sentinel {
    pub fn new(context: &Context, board: Arc<Board>) -> Sentinel {
        Sentinel { index: context.index, board, doomed: HashMap::new(), overdue: None }
    }

    /// Returns when the board is closed and empty.
    pub fn run(mut self) {
        loop {
            let mut state = self.board.state.lock();
            self.board.changed.wait_while(&mut state, |state| state.pending.is_empty() && !state.closed);
            if state.pending.is_empty() {
                return;
            }
            drop(state);
            std::thread::sleep(TICK);
            self.review();
        }
    }

    fn review(&mut self) {
        // Dropping the last reference to a buffer or an event calls CUDA, so this thread takes none.
        let state = self.board.state.lock();
        // Work without a communicator waits for no member, and is still here if the launcher is blocked.
        let mut tickets = state.pending.iter().map(|work| &work.ticket);
        let oldest = tickets.find(|ticket| ticket.communicator.is_some() || ticket.is_broken());
        let broken = oldest.filter(|ticket| ticket.is_broken()).map(|ticket| ticket.number);
        let live = state.pending.iter().filter(|work| !work.ticket.is_broken());
        let live: Vec<_> = live
            .map(|work| (work.ticket.number, work.ticket.communicator.clone(), work.launch.doom.clone(), work.since))
            .collect();
        let patience = state.abort_patience;
        drop(state);

        self.watch_abort(broken, patience);
        self.doomed.retain(|number, _| live.first().is_some_and(|(first, ..)| number >= first));
        for (number, communicator, doom, since) in live {
            let Some(communicator) = communicator else { continue };
            if let Some(Err(problem)) = communicator.health() {
                self.fail(number, Error::Device(problem));
            } else if doom(since.elapsed()) && self.doomed.entry(number).or_insert_with(Instant::now).elapsed() > GRACE
            {
                let (index, age) = (self.index, since.elapsed());
                tracing::warn!("cuda:{index}: a collective has waited {age:.0?} for other members, and is broken off");
                self.fail(number, Error::Interrupted);
            }
        }
    }

    fn fail(&self, number: u64, cause: Error) {
        let mut state = self.board.state.lock();
        let ticket: Option<Arc<Ticket>> =
            state.pending.iter().find(|work| work.ticket.number == number).map(|work| work.ticket.clone());
        // The board still has the ticket when this reference is dropped.
        ticket.into_iter().for_each(|ticket| state.fail(&ticket, cause.clone()));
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
