//! A simulated worker's process: blocking code on a coroutine, which runs only when it is given a turn.
//!
//! Everything that the code can touch is moved into the coroutine for its turn, and comes back out afterwards.

use std::cell::RefCell;
use std::time::Duration;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use fastrand::Rng;
use reknit_protocol::{Effort, Incarnation, Policy, Spent};
use reknit_worker::Result;
use reknit_worker::core::{Core, Wait};
use reknit_worker::host::Host;

use super::ledger::Ledger;
use super::peers::Peers;
use super::worker::Worker;

/// It has room for a panic's backtrace too.
const STACK_BYTES: usize = 512 << 10;

thread_local! {
    /// The stacks of programs that have ended. Mapping a new one takes longer than most programs run.
    static SPARE_STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

/// What a program is lent for one turn.
pub(super) struct Turn {
    pub workers: Vec<Worker>,
    pub ledger: Ledger,
    pub peers: Peers,
    pub now: Duration,
    /// Whether the program has got anywhere in this turn.
    pub has_moved: bool,
}

/// A program as the simulation holds it. Dropping it kills it.
pub(super) struct Program(Option<Coroutine<Turn, Turn, Turn>>);

impl Program {
    /// With `interruptions`, any access to the core may end a turn, as the link's thread may take the lock first.
    pub fn start(worker: usize, interruptions: Option<Rng>, main: fn(&Process<'_>)) -> Program {
        let stack = SPARE_STACKS.with_borrow_mut(Vec::pop);
        let stack = stack.unwrap_or_else(|| DefaultStack::new(STACK_BYTES).expect("there is memory for a stack"));
        Program(Some(Coroutine::with_stack(stack, move |yielder, turn| {
            let (turn, interruptions) = (RefCell::new(Some(turn)), RefCell::new(interruptions));
            let process = Process { yielder, worker, turn, interruptions };
            main(&process);
            Turn { has_moved: true, ..process.turn.take().expect("it is this program's turn") }
        })))
    }

    /// Gives the turn back, and says whether the program has ended.
    pub fn resume(&mut self, turn: Turn) -> (Turn, bool) {
        match self.0.as_mut().expect("it is there until it is dropped").resume(turn) {
            CoroutineResult::Yield(turn) => (turn, false),
            CoroutineResult::Return(turn) => (turn, true),
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if let Some(mut coroutine) = self.0.take() {
            coroutine.force_unwind();
            SPARE_STACKS.with_borrow_mut(|stacks| stacks.push(coroutine.into_stack()));
        }
    }
}

/// The process as its program sees it.
pub(super) struct Process<'a> {
    yielder: &'a Yielder<Turn, Turn>,
    worker: usize,
    /// `None` between turns, and while a program that has been killed is unwound.
    turn: RefCell<Option<Turn>>,
    interruptions: RefCell<Option<Rng>>,
}

impl Process<'_> {
    /// Reads or changes this worker, and the world around it.
    pub fn touch<T>(&self, action: impl FnOnce(&mut Worker, &mut Ledger, &mut Peers) -> T) -> T {
        self.in_turn(|turn| action(&mut turn.workers[self.worker], &mut turn.ledger, &mut turn.peers))
    }

    /// Ends the turn, and then polls once a turn until there is an answer. `poll` is told how long it has waited.
    pub fn wait<T>(&self, mut poll: impl FnMut(&mut Worker, &mut Ledger, &mut Peers, Duration) -> Option<T>) -> T {
        let start = self.in_turn(|turn| turn.now);
        self.end_turn(true);
        loop {
            let waited = self.in_turn(|turn| turn.now - start);
            match self.touch(|worker, ledger, peers| poll(worker, ledger, peers, waited)) {
                Some(answer) => return answer,
                None => self.end_turn(false),
            }
        }
    }

    fn in_turn<T>(&self, action: impl FnOnce(&mut Turn) -> T) -> T {
        action(self.turn.borrow_mut().as_mut().expect("it is this program's turn"))
    }

    fn end_turn(&self, has_moved: bool) {
        let turn = self.turn.take().expect("it is this program's turn");
        self.turn.replace(Some(self.yielder.suspend(Turn { has_moved, ..turn })));
    }
}

impl Host for Process<'_> {
    fn with<T>(&self, action: impl FnOnce(&mut Core) -> T) -> T {
        if std::thread::panicking() {
            // A killed process runs no destructors, so what these do must have no effect.
            return action(&mut Core::new(Incarnation::default(), Policy::default(), None));
        }
        if self.interruptions.borrow_mut().as_mut().is_some_and(|random| random.u8(..8) == 0) {
            self.end_turn(true);
        }
        self.touch(|worker, _, _| action(&mut worker.core))
    }

    fn update<T>(&self, action: impl FnOnce(&mut Core) -> T) -> T {
        self.with(action)
    }

    fn block<T>(&self, mut poll: impl FnMut(&mut Core) -> Option<T>, lasted: impl FnOnce(&mut Core)) -> T {
        let mut lasted = Some(lasted);
        self.wait(|worker, _, _, waited| {
            let answer = poll(&mut worker.core);
            if let Some(lasted) = lasted.take_if(|_| answer.is_none() && !waited.is_zero()) {
                lasted(&mut worker.core);
            }
            answer
        })
    }

    fn while_waiting<T>(&self, wait: Wait, blocked: impl FnOnce() -> T) -> T {
        self.with(|core| core.begin_wait(wait));
        let outcome = blocked();
        self.with(Core::end_wait);
        outcome
    }

    fn launches(&self) -> u64 {
        0
    }

    fn wait_for_gpu(&self, _since: u64) -> Result<()> {
        Ok(())
    }

    fn lap(&self) -> Spent {
        Spent::default()
    }

    fn count_attempt(&self, _committed: bool, _effort: &Effort) {}
}
