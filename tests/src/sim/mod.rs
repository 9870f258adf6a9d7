//! The real cores on a simulated network, store and clock.
//!
//! Nothing happens unless [`Sim::perform`] is told to do it, so a scenario can place a fault between any two messages,
//! and a seed replays a random run. [`Ledger`] checks the promises at every event.

mod ledger;
mod program;
mod random;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

pub use ledger::Ledger;
pub use program::Worker;
pub use random::{Ending, run_seed};
use reknit_coordinator::core::{Action, JobCore, LinkId, Time};
use reknit_coordinator::{Fate, Record};
use reknit_protocol::{Dismissal, Incarnation, Policy, Term, Timeouts, ToCoordinator, ToWorker, ViewChange, ViewId};

pub const TIMEOUTS: Timeouts = Timeouts { silence: Duration::from_secs(5), step: Duration::from_secs(60) };
const TICK: Duration = Duration::from_secs(1);

/// One thing that can happen next.
#[derive(Clone, Copy, Debug)]
pub enum Move {
    /// A worker's program takes its next turn.
    Run(usize),
    /// A worker without a link, or with a silent one, finds a leader.
    Connect {
        worker: usize,
        leader: usize,
    },
    Up(usize),
    Down(usize),
    /// A leader's write reaches the store, or the store's answer reaches the leader.
    Store(usize),
}

struct Leader {
    core: JobCore,
    term: Term,
    alive: bool,
    /// The write in flight, and whether the store has taken it.
    write: Option<(Record, bool)>,
}

/// A connection. `None` in a queue is the end of the stream.
struct Link {
    worker: usize,
    leader: usize,
    up: VecDeque<Option<ToCoordinator>>,
    down: VecDeque<Option<ToWorker>>,
}

pub struct Sim {
    pub workers: Vec<Worker>,
    pub ledger: Ledger,
    /// The stored record, and the term that may write it.
    pub record: Record,
    term: Term,
    leaders: Vec<Leader>,
    links: Vec<Link>,
    policy: Policy,
    /// Whether workers have a checkpoint directory.
    durable: bool,
    /// Whether the store is away.
    outage: bool,
    now: Time,
    turn: usize,
}

impl Sim {
    /// A job of `steps` steps whose `founders` have been started, under a first leader.
    pub fn new(founders: &[&str], steps: u64) -> Sim {
        Sim::with_checkpoints(founders, steps, false)
    }

    pub fn with_checkpoints(founders: &[&str], steps: u64, durable: bool) -> Sim {
        let mut sim = Sim {
            workers: Vec::new(),
            ledger: Ledger::new(steps),
            record: Record::default(),
            term: Term(0),
            leaders: Vec::new(),
            links: Vec::new(),
            policy: Policy { start: founders.len() as u32, ..Policy::default() },
            durable,
            outage: false,
            now: Time::ZERO,
            turn: 0,
        };
        sim.elect();
        founders.iter().for_each(|name| _ = sim.start(name));
        sim
    }

    /// Starts a worker with fresh weights of its own, and returns its number.
    pub fn start(&mut self, name: &str) -> usize {
        let checkpoints = self.durable.then_some(!self.ledger.checkpoints.is_empty());
        self.workers.push(Worker::new(name, Incarnation(self.workers.len() as u64 + 1), self.policy, checkpoints));
        self.workers.len() - 1
    }

    /// A new leader takes its term and then reads the store. The one before goes on until it is fenced.
    pub fn elect(&mut self) {
        self.term.0 += 1;
        let core = JobCore::new("job", self.term, TIMEOUTS, self.record.clone(), self.now).with_invariant_checks();
        self.leaders.push(Leader { core, term: self.term, alive: true, write: None });
    }

    /// Takes the store away, or brings it back. Leaders have not always `noticed` that it is away.
    pub fn set_outage(&mut self, outage: bool, noticed: bool) {
        self.outage = outage;
        for leader in (0..self.leaders.len()).filter(|_| noticed || !outage) {
            self.leaders[leader].core.handle_store_reachable(!outage);
            self.flush_leader(leader);
        }
    }

    /// Ends the latest leader. What it has sent may still arrive.
    pub fn crash_leader(&mut self) {
        self.stop_leader(self.leaders.len() - 1);
    }

    fn stop_leader(&mut self, leader: usize) {
        self.leaders[leader].alive = false;
        self.links.iter_mut().filter(|link| link.leader == leader).for_each(|link| link.down.push_back(None));
    }

    /// Kills a worker. With `notice`, its supervisor tells the leaders at once.
    pub fn kill(&mut self, worker: usize, notice: bool) {
        self.workers[worker].alive = false;
        self.hang_up(worker);
        for leader in (0..self.leaders.len()).filter(|_| notice) {
            self.leaders[leader].core.handle_death(self.workers[worker].profile.id.incarnation);
            self.flush_leader(leader);
        }
    }

    /// Kills these workers one after another, each while the others are in the first of `batches` micro-batches.
    pub fn kill_in_turn(&mut self, victims: &[usize], batches: u64) {
        self.workers.iter_mut().for_each(|worker| worker.lingers = Some(batches));
        for &victim in victims {
            self.settle();
            self.kill(victim, true);
        }
        self.workers.iter_mut().for_each(|worker| worker.lingers = None);
    }

    /// Resets a worker's connection. What was on its way down is lost.
    pub fn hang_up(&mut self, worker: usize) {
        if let Some(link) = self.workers[worker].link.take() {
            self.links[link].down.clear();
            self.links[link].up.push_back(None);
            self.workers[worker].core.handle_disconnect();
        }
    }

    /// Writes a joiner into the store behind the leader's back, as one that admits joiners sooner would.
    pub fn store_joiner(&mut self, worker: usize) {
        let profile = self.workers[worker].profile.clone();
        self.record.joiners.insert(profile.id.incarnation);
        let change =
            ViewChange { id: ViewId(self.record.view.id.0 + 1), removed: Default::default(), added: vec![profile] };
        self.record.view = Arc::new(self.record.view.apply(&change));
    }

    /// Sends a message in a worker's name that its core would not send.
    pub fn forge(&mut self, worker: usize, message: ToCoordinator) {
        self.links[self.workers[worker].link.expect("the worker is connected")].up.push_back(Some(message));
    }

    pub fn members(&self) -> Vec<&str> {
        self.record.view.members.iter().map(|member| member.name()).collect()
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.record.fate, Fate::Complete | Fate::Lost(_) | Fate::Failed(_))
    }

    /// Everything that could happen next.
    pub fn moves(&self) -> Vec<Move> {
        let mut moves = Vec::new();
        for (number, worker) in self.workers.iter().enumerate().filter(|(_, worker)| worker.alive && !worker.frozen) {
            moves.push(Move::Run(number));
            if !worker.cut && worker.may_connect {
                let leaders = self.leaders.iter().enumerate();
                let leaders = leaders.filter(|(_, leader)| leader.alive && worker.core.accepts(leader.term));
                moves.extend(leaders.map(|(leader, _)| Move::Connect { worker: number, leader }));
            }
        }
        for (number, link) in self.links.iter().enumerate().filter(|(_, link)| !self.workers[link.worker].cut) {
            let worker = &self.workers[link.worker];
            let listening = worker.link == Some(number) && !worker.deaf && !worker.frozen;
            moves.extend((!link.up.is_empty() && self.leaders[link.leader].alive).then_some(Move::Up(number)));
            moves.extend((!link.down.is_empty() && listening).then_some(Move::Down(number)));
        }
        let writing = self.leaders.iter().enumerate().filter(|(_, leader)| leader.write.is_some() && !self.outage);
        moves.extend(writing.map(|(leader, _)| Move::Store(leader)));
        moves
    }

    /// Says whether anything happened.
    pub fn perform(&mut self, next: Move) -> bool {
        match next {
            Move::Run(worker) => {
                let moved = self.workers[worker].run(&mut self.ledger);
                return self.flush_worker(worker) || moved;
            }
            Move::Connect { worker, leader } => {
                self.hang_up(worker);
                let term = self.leaders[leader].term;
                self.links.push(Link { worker, leader, up: VecDeque::new(), down: VecDeque::new() });
                let Worker { link, heard, may_connect, core, profile, .. } = &mut self.workers[worker];
                (*link, *heard, *may_connect) = (Some(self.links.len() - 1), self.now, false);
                self.ledger.check_answer(profile.id.incarnation, term);
                core.handle_welcome(term, profile.clone());
                self.flush_worker(worker);
            }
            Move::Up(link) => {
                let (leader, id) = (self.links[link].leader, LinkId(link as u64));
                match self.links[link].up.pop_front().flatten() {
                    Some(message) => {
                        self.ledger.note_vote(self.workers[self.links[link].worker].profile.id.incarnation, &message);
                        self.leaders[leader].core.handle_message(id, message, self.now);
                    }
                    None => self.leaders[leader].core.handle_close(id),
                }
                self.flush_leader(leader);
            }
            Move::Down(link) => {
                let worker = self.links[link].worker;
                match self.links[link].down.pop_front().flatten() {
                    Some(ToWorker::Dismiss(Dismissal::NameInUse(_))) => self.hang_up(worker),
                    Some(message) => {
                        self.workers[worker].is_condemned |= message == ToWorker::Diverged;
                        self.workers[worker].heard = self.now;
                        self.workers[worker].core.handle_message(message);
                        self.flush_worker(worker);
                    }
                    None => {
                        self.hang_up(worker);
                        self.workers[worker].may_connect = true;
                    }
                }
            }
            Move::Store(leader) => self.advance_write(leader),
        }
        true
    }

    /// A write lands even if its leader has died meanwhile, unless a later term fences it.
    fn advance_write(&mut self, leader: usize) {
        match self.leaders[leader].write.take() {
            Some((_, true)) => {
                self.leaders[leader].core.handle_stored();
                self.flush_leader(leader);
            }
            Some((record, false)) if self.leaders[leader].term == self.term => {
                self.ledger.check_record(&record);
                self.record = Record::decode(&record.encode()).expect("a record can be read back");
                self.leaders[leader].write = Some((record, true));
            }
            _ => self.stop_leader(leader),
        }
    }

    fn flush_worker(&mut self, worker: usize) -> bool {
        let Worker { core, link, .. } = &mut self.workers[worker];
        let messages: Vec<_> = std::iter::from_fn(|| core.poll_transmit()).map(Some).collect();
        let any = !messages.is_empty();
        link.iter().for_each(|&link| self.links[link].up.extend(messages.clone()));
        if core.end().is_some() && self.workers[worker].alive {
            self.kill(worker, false);
        }
        any
    }

    fn flush_leader(&mut self, leader: usize) {
        let Leader { core, alive, write, .. } = &mut self.leaders[leader];
        while let Some(action) = core.poll_action(self.now).filter(|_| *alive) {
            match action {
                Action::Send(link, message) => {
                    self.ledger.check_message(&message);
                    self.links[link.0 as usize].down.push_back(Some(message));
                }
                Action::Close(link) => self.links[link.0 as usize].down.push_back(None),
                Action::Store(record) => assert!(write.replace((record, false)).is_none(), "two writes at once"),
                Action::Note(_) => {}
            }
        }
    }

    /// A second passes.
    pub fn tick(&mut self) {
        self.now += TICK;
        for worker in self.workers.iter_mut().filter(|worker| worker.alive && !worker.frozen) {
            worker.disk_delay = worker.disk_delay.saturating_sub(1);
            worker.may_connect = worker.link.is_none() || self.now - worker.heard > TIMEOUTS.silence;
            worker.link.iter().for_each(|&link| self.links[link].up.push_back(Some(ToCoordinator::Heartbeat)));
        }
        for leader in 0..self.leaders.len() {
            self.leaders[leader].core.handle_tick(self.now);
            self.flush_leader(leader);
        }
    }

    /// Does one thing that can be done, taking turns fairly. False if there is none.
    fn step(&mut self) -> bool {
        self.turn += 1;
        let mut moves = self.moves();
        let first = self.turn % moves.len().max(1);
        moves.rotate_left(first);
        moves.into_iter().any(|next| self.perform(next))
    }

    /// Goes on until nothing more can happen without time passing.
    pub fn settle(&mut self) {
        while self.step() {}
    }

    /// Goes on, letting time pass when nothing else can happen, and stops the moment that `reached` holds.
    #[track_caller]
    pub fn run_until(&mut self, reached: impl Fn(&Sim) -> bool) {
        for _ in 0..100_000 {
            if reached(self) {
                return;
            }
            if !self.step() {
                self.tick();
            }
        }
        let alive: Vec<_> = self.workers.iter().filter(|worker| worker.alive).map(|worker| &worker.core).collect();
        panic!("no progress\n{:?}\n{alive:?}", self.leaders.last().map(|leader| &leader.core));
    }

    pub fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        self.run_until(|sim| sim.now >= end);
    }
}
