//! How blocking code reaches a worker's core. The runtime is one host, and the simulation is the other.

use reknit_protocol::{Dismissal, Effort, Spent};

use crate::core::{Core, Wait};
use crate::error::{Error, Result};

/// The process that a worker's program runs in. It sends whatever the core has to say after each access.
pub trait Host {
    /// Reads or changes the core in a way that no other thread waits for.
    fn with<T>(&self, action: impl FnOnce(&mut Core) -> T) -> T;

    /// Changes the core, and has every waiting thread and running call look at it again.
    fn update<T>(&self, action: impl FnOnce(&mut Core) -> T) -> T;

    /// Blocks until `poll` gives an answer. `lasted` is called once if that takes long enough to report.
    fn block<T>(&self, poll: impl FnMut(&mut Core) -> Option<T>, lasted: impl FnOnce(&mut Core)) -> T;

    /// Begins a wait for the coordinator, by reading its messages on this thread. `None` leaves the rest of the wait to
    /// [`block`](Self::block).
    fn read_until<T>(&self, _poll: impl FnMut(&mut Core) -> Option<T>) -> Option<T> {
        None
    }

    /// Runs `blocked`, during which the program counts as waiting for `wait`.
    fn while_waiting<T>(&self, wait: Wait, blocked: impl FnOnce() -> T) -> T;

    /// How many launches there have been on this worker's GPU.
    fn launches(&self) -> u64;

    /// Blocks until the GPU has left all collectives, and fails if any after the first `since` was broken off.
    fn wait_for_gpu(&self, since: u64) -> Result<()>;

    /// Where the program's time has gone since the last call.
    fn lap(&self) -> Spent;

    /// Counts an attempt that has had its verdict.
    fn count_attempt(&self, committed: bool, effort: &Effort);

    /// Blocks until `poll` gives an answer, or this worker's part in the job ends. The coordinator sets the deadlines
    /// on other workers, and the control link the one on the coordinator.
    fn ask<T>(&self, mut poll: impl FnMut(&mut Core) -> Option<Result<T>>) -> Result<T> {
        let mut answer = |core: &mut Core| {
            let answer = poll(core).or_else(|| ending(core).map(Err))?;
            // The answer moves the program on. A report made before the wait had ended would place it further still.
            core.end_wait();
            Some(answer)
        };
        self.while_waiting(Wait::Coordinator, || {
            self.read_until(&mut answer).unwrap_or_else(|| self.block(answer, Core::wait_has_lasted))
        })
    }

    /// [`with`](Self::with), and then [`ask`](Self::ask) for the answer to what `tell` has sent.
    fn tell_and_ask<T>(
        &self,
        tell: impl FnOnce(&mut Core),
        poll: impl FnMut(&mut Core) -> Option<Result<T>>,
    ) -> Result<T> {
        self.with(tell);
        self.ask(poll)
    }

    /// Blocks until every call that was started in the background has ended.
    fn join_lanes(&self) {
        if !self.with(|core| core.lanes_are_idle()) {
            self.while_waiting(Wait::AllLanes, || self.block(|core| core.lanes_are_idle().then_some(()), |_| {}));
        }
    }

    /// Ends this worker's part in the job, and hands the error back for the program.
    fn fail(&self, error: Error) -> Error {
        self.update(|core| core.fail(error.clone()));
        error
    }
}

/// The error for a program that goes on after its worker's part in the job has ended.
pub(crate) fn ending(core: &Core) -> Option<Error> {
    core.end().map(|end| end.clone().err().unwrap_or_else(|| Dismissal::Finished.into()))
}
