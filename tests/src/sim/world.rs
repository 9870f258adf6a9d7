//! The simulated job: its workers and leaders, the connections between them, the store and the clock.

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use reknit_coordinator::core::{Action, JobCore, LinkId, Time};
use reknit_coordinator::{Fate, Record};
use reknit_protocol::{Complaint, Policy, Term, Timeouts, ToCoordinator, ToWorker, ViewChange, ViewId};
use reknit_worker::core::link::DialError;

use super::control::{ADDRESSES, Control};
use super::ledger::Ledger;
use super::peers::Peers;
use super::process::{Program, Turn};
use super::program;
use super::worker::Worker;

pub const TIMEOUTS: Timeouts = Timeouts { silence: Duration::from_secs(5), step: Duration::from_secs(60) };
const TICK: Duration = Duration::from_secs(1);
/// A job that needs more events than this to get anywhere is in a livelock.
const MOST_EVENTS: usize = 100_000;

/// One thing that can happen next.
#[derive(Clone, Copy, Debug)]
pub enum Move {
    /// A worker's program takes its next turn.
    Run(usize),
    /// A worker's try to connect to the address with this index is answered.
    Answer { worker: usize, address: usize },
    /// A worker's probe of its peers ends.
    Probe(usize),
    /// The next message on a worker's connection reaches the leader.
    Up { worker: usize, connection: usize },
    /// The next message from its leader reaches a worker.
    Down(usize),
    /// A leader's write reaches the store, or the store's answer reaches the leader.
    Store(usize),
}

/// The leader with the number `n` has the term `n + 1`, and listens at the address `n % ADDRESSES.len()`.
struct Leader {
    core: JobCore,
    life: Life,
    /// The write in flight, and whether the store has taken it.
    write: Option<(Record, bool)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Life {
    Leading,
    /// It knows that it has been replaced, and is a standby.
    Deposed,
    Crashed,
}

/// `None` in a queue is the end of the stream.
struct Connection {
    worker: usize,
    leader: usize,
    up: VecDeque<Option<ToCoordinator>>,
    down: VecDeque<Option<ToWorker>>,
}

/// The threads of a worker that is alive.
struct Threads {
    program: Program,
    control: Control,
    connection: Option<usize>,
}

pub struct Sim {
    pub workers: Vec<Worker>,
    pub ledger: Ledger,
    /// The stored record. Only the latest leader may write it.
    pub record: Record,
    /// By the worker's number.
    threads: BTreeMap<usize, Threads>,
    peers: Peers,
    leaders: Vec<Leader>,
    /// By their numbers. One is removed once nothing on it can arrive any more.
    connections: BTreeMap<usize, Connection>,
    connection_count: usize,
    policy: Policy,
    /// Whether workers have a checkpoint directory.
    durable: bool,
    /// How many workers keep each piece of sharded state; 0 if there is none.
    copies: usize,
    /// Whether the store is away.
    outage: bool,
    /// Decides where programs are interrupted between their waits. Without it they never are.
    interruptions: Option<Rng>,
    now: Time,
    turn: usize,
}

fn term_of(leader: usize) -> Term {
    Term(leader as u64 + 1)
}

impl Sim {
    /// A job of `steps` steps whose `founders` have been started, under a first leader.
    pub fn new(founders: &[&str], steps: u64) -> Sim {
        Sim::with_checkpoints(founders, steps, false)
    }

    pub fn with_checkpoints(founders: &[&str], steps: u64, durable: bool) -> Sim {
        Sim::sharded(founders, steps, durable, 0)
    }

    pub fn sharded(founders: &[&str], steps: u64, durable: bool, copies: usize) -> Sim {
        Sim::with_interruptions(founders, steps, durable, copies, None)
    }

    pub(super) fn with_interruptions(
        founders: &[&str],
        steps: u64,
        durable: bool,
        copies: usize,
        interruptions: Option<Rng>,
    ) -> Sim {
        let mut sim = Sim {
            workers: Vec::new(),
            ledger: Ledger::new(steps),
            record: Record::default(),
            threads: BTreeMap::new(),
            peers: Peers::default(),
            leaders: Vec::new(),
            connections: BTreeMap::new(),
            connection_count: 0,
            policy: Policy { start: founders.len() as u32, ..Policy::default() },
            durable,
            copies,
            outage: false,
            interruptions,
            now: Time::ZERO,
            turn: 0,
        };
        sim.elect();
        founders.iter().for_each(|name| _ = sim.start(name));
        sim
    }

    /// Starts a worker with fresh weights of its own, and returns its number.
    pub fn start(&mut self, name: &str) -> usize {
        let (number, checkpoints) = (self.workers.len(), self.durable.then_some(!self.ledger.checkpoints.is_empty()));
        let mut worker = Worker::new(name, number, self.policy, checkpoints, self.copies);
        let program = Program::start(number, self.interruptions.as_mut().map(Rng::fork), program::main);
        let control = Control::start(&mut worker, self.now);
        self.workers.push(worker);
        self.threads.insert(number, Threads { program, control, connection: None });
        number
    }

    /// A new leader takes its term and then reads the store. The one before goes on until it is fenced.
    pub fn elect(&mut self) {
        let number = self.leaders.len();
        if let Some(at_same_address) = number.checked_sub(ADDRESSES.len()) {
            self.stop_leader(at_same_address, Life::Deposed);
        }
        let core =
            JobCore::new("job", term_of(number), TIMEOUTS, self.record.clone(), self.now).with_invariant_checks();
        self.leaders.push(Leader { core, life: Life::Leading, write: None });
    }

    /// How many leaders there have been.
    pub(super) fn leader_count(&self) -> usize {
        self.leaders.len()
    }

    /// Has every leader but the latest find out that it has been replaced.
    pub(super) fn depose_earlier_leaders(&mut self) {
        (0..self.leaders.len() - 1).for_each(|earlier| self.stop_leader(earlier, Life::Deposed));
    }

    pub(super) fn has_outage(&self) -> bool {
        self.outage
    }

    /// Takes the store away, or brings it back. Leaders have not always `noticed` that it is away.
    pub fn set_outage(&mut self, outage: bool, noticed: bool) {
        self.outage = outage;
        if noticed || !outage {
            self.tell_leaders(|core| core.handle_store_reachable(!outage));
        }
    }

    /// Ends the latest leader. What it has sent may still arrive. Unless [`elect`](Self::elect) is called, a standby
    /// takes over on a worker's complaint, or at the next tick.
    pub fn crash_leader(&mut self) {
        self.stop_leader(self.leaders.len() - 1, Life::Crashed);
    }

    fn stop_leader(&mut self, leader: usize, life: Life) {
        if self.leaders[leader].life == Life::Leading {
            self.leaders[leader].life = life;
            self.connections.values_mut().filter(|one| one.leader == leader).for_each(|one| one.down.push_back(None));
        }
    }

    fn lacks_leader(&self) -> bool {
        self.leaders.last().is_none_or(|latest| latest.life != Life::Leading)
    }

    /// Kills a worker. With `notice`, its supervisor tells the leaders at once.
    pub fn kill(&mut self, worker: usize, notice: bool) {
        let id = self.workers[worker].core.own();
        self.workers[worker].alive = false;
        self.close_connection(worker);
        self.threads.remove(&worker);
        self.peers.close_links_of(id);
        if notice {
            self.tell_leaders(|core| core.handle_death(id));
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
        if self.close_connection(worker) {
            let control = &mut self.threads.get_mut(&worker).expect("it had a connection").control;
            control.handle_closed(&mut self.workers[worker], self.now);
            self.flush_worker(worker);
        }
    }

    /// Closes the worker's end of its connection, and says whether it had one.
    fn close_connection(&mut self, worker: usize) -> bool {
        let Some(number) = self.threads.get_mut(&worker).and_then(|threads| threads.connection.take()) else {
            return false;
        };
        let connection = self.connections.get_mut(&number).expect("a worker's connection is kept");
        if self.leaders[connection.leader].life == Life::Leading {
            connection.up.push_back(None);
        } else {
            self.connections.remove(&number);
        }
        true
    }

    pub(super) fn is_connected(&self, worker: usize) -> bool {
        self.threads.get(&worker).is_some_and(|threads| threads.connection.is_some())
    }

    /// From now on these two workers cannot reach each other.
    pub fn break_link(&mut self, one: usize, other: usize) {
        self.peers.break_link(self.workers[one].core.own(), self.workers[other].core.own());
    }

    pub fn mend_links(&mut self) {
        self.peers.mend_links();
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
        self.connection_of(worker).expect("the worker is connected").up.push_back(Some(message));
    }

    fn connection_of(&mut self, worker: usize) -> Option<&mut Connection> {
        self.connections.get_mut(&self.threads.get(&worker)?.connection?)
    }

    pub fn members(&self) -> Vec<&str> {
        self.record.view.members.iter().map(|member| member.name()).collect()
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.record.fate, Fate::Complete | Fate::Lost(_) | Fate::Failed(_))
    }

    /// Everything that could happen next.
    pub fn moves(&self) -> Vec<Move> {
        let mut moves = Vec::with_capacity(32);
        for (&number, Threads { control, connection, .. }) in &self.threads {
            let worker = &self.workers[number];
            if worker.frozen {
                continue;
            }
            moves.push(Move::Run(number));
            moves.extend(control.is_probing().then_some(Move::Probe(number)));
            if !worker.cut && !worker.deaf {
                moves.extend(control.dialled().map(|address| Move::Answer { worker: number, address }));
                let has_mail = connection.is_some_and(|connection| !self.connections[&connection].down.is_empty());
                moves.extend(has_mail.then_some(Move::Down(number)));
            }
        }
        for (&connection, &Connection { worker, leader, ref up, .. }) in &self.connections {
            if !up.is_empty() && !self.workers[worker].cut && self.leaders[leader].life == Life::Leading {
                moves.push(Move::Up { worker, connection });
            }
        }
        let writing = self.leaders.iter().enumerate().filter(|(_, leader)| leader.write.is_some() && !self.outage);
        moves.extend(writing.map(|(leader, _)| Move::Store(leader)));
        moves
    }

    /// Says whether anything happened.
    pub fn perform(&mut self, next: Move) -> bool {
        match next {
            Move::Run(worker) => return self.run_program(worker),
            Move::Answer { worker, address } => self.answer(worker, address),
            Move::Probe(worker) => {
                let control = &mut self.threads.get_mut(&worker).expect("it is alive").control;
                control.end_probe(&mut self.workers[worker], &self.peers);
                self.flush_worker(worker);
            }
            Move::Up { connection, .. } => self.deliver_up(connection),
            Move::Down(worker) => match self.connection_of(worker).and_then(|one| one.down.pop_front()).flatten() {
                Some(message) => {
                    let control = &mut self.threads.get_mut(&worker).expect("it is alive").control;
                    control.handle_message(&mut self.workers[worker], message, self.now);
                    self.flush_worker(worker);
                }
                None => self.hang_up(worker),
            },
            Move::Store(leader) => self.advance_write(leader),
        }
        true
    }

    fn run_program(&mut self, number: usize) -> bool {
        let (Some(threads), worker) = (self.threads.get_mut(&number), &mut self.workers[number]) else { return false };
        if let Some((run, index)) = worker.writing.take_if(|_| worker.disk_delay == 0) {
            self.ledger.save(run, index);
        }
        let (workers, ledger, peers) = (take(&mut self.workers), take(&mut self.ledger), take(&mut self.peers));
        let (turn, has_ended) =
            threads.program.resume(Turn { workers, ledger, peers, now: self.now, has_moved: false });
        (self.workers, self.ledger, self.peers) = (turn.workers, turn.ledger, turn.peers);
        let has_sent = self.flush_worker(number);
        if has_ended {
            self.kill(number, false);
        }
        turn.has_moved || has_sent
    }

    /// Whoever is at `address` now answers the worker's try to connect.
    fn answer(&mut self, worker: usize, address: usize) {
        let leader = (address..self.leaders.len()).step_by(ADDRESSES.len()).next_back();
        let outcome = match leader.map(|leader| (term_of(leader), self.leaders[leader].life)) {
            Some((term, Life::Leading)) => Ok(ToWorker::Welcome { term, timeouts: TIMEOUTS }),
            Some((_, Life::Crashed)) => Err(DialError::Refused("connection refused".into())),
            Some((_, Life::Deposed)) | None => Ok(ToWorker::Standby),
        };
        let control = &mut self.threads.get_mut(&worker).expect("it is alive").control;
        let complaint = control.complaint(address).filter(|_| matches!(outcome, Ok(ToWorker::Standby)));
        let is_attached = control.handle_answer(&mut self.workers[worker], address, outcome, self.now);
        if let Some(leader) = leader.filter(|_| is_attached) {
            self.ledger.check_answer(self.workers[worker].core.own(), term_of(leader));
            self.open_connection(worker, leader);
        }
        self.flush_worker(worker);
        complaint.into_iter().for_each(|complaint| self.hear_complaint(complaint));
    }

    fn open_connection(&mut self, worker: usize, leader: usize) {
        self.close_connection(worker);
        self.connection_count += 1;
        let connection = Connection { worker, leader, up: VecDeque::new(), down: VecDeque::new() };
        self.connections.insert(self.connection_count, connection);
        self.threads.get_mut(&worker).expect("it is alive").connection = Some(self.connection_count);
    }

    /// A standby takes over on one worker's word that the latest leader is gone, so that word must be true.
    fn hear_complaint(&mut self, Complaint { worker, term, gone }: Complaint) {
        if gone && term == term_of(self.leaders.len() - 1) {
            assert!(self.lacks_leader(), "{worker:?} says that the leader of {term:?} is gone, and it is not");
            self.elect();
        }
    }

    fn deliver_up(&mut self, number: usize) {
        let connection = self.connections.get_mut(&number).expect("it has a message");
        let (leader, id) = (connection.leader, LinkId(number as u64));
        match connection.up.pop_front().flatten() {
            Some(message) => {
                self.ledger.note_vote(self.workers[connection.worker].core.own(), &message);
                self.leaders[leader].core.handle_message(id, message, self.now);
            }
            None => {
                self.connections.remove(&number);
                self.leaders[leader].core.handle_close(id);
            }
        }
        self.flush_leader(leader);
    }

    /// A write lands even if its leader has died meanwhile, unless a later term fences it.
    fn advance_write(&mut self, leader: usize) {
        match self.leaders[leader].write.take() {
            Some((_, true)) => {
                self.leaders[leader].core.handle_stored();
                self.flush_leader(leader);
            }
            Some((record, false)) if leader == self.leaders.len() - 1 => {
                self.ledger.check_record(&record);
                self.record = Record::decode(&record.encode()).expect("a record can be read back");
                self.leaders[leader].write = Some((record, true));
            }
            _ => self.stop_leader(leader, Life::Deposed),
        }
    }

    /// Sends what the worker's core has queued, and says whether there was anything.
    fn flush_worker(&mut self, worker: usize) -> bool {
        let Some(threads) = self.threads.get_mut(&worker) else { return false };
        let (is_closing, mut has_sent) = (threads.control.take_closing(), false);
        while let Some(message) = self.workers[worker].core.poll_transmit() {
            if let Some(connection) = threads.connection.and_then(|number| self.connections.get_mut(&number)) {
                connection.up.push_back(Some(message));
            }
            has_sent = true;
        }
        if is_closing {
            self.close_connection(worker);
        }
        has_sent
    }

    fn flush_leader(&mut self, leader: usize) {
        let Leader { core, life: Life::Leading, write } = &mut self.leaders[leader] else { return };
        while let Some(action) = core.poll_action(self.now) {
            let (link, message) = match action {
                Action::Send(link, message) => (link, Some(message)),
                Action::Close(link) => (link, None),
                Action::Store(record) => {
                    assert!(write.replace((record, false)).is_none(), "two writes at once");
                    continue;
                }
                Action::Note(_) => continue,
            };
            message.iter().for_each(|message| self.ledger.check_message(message));
            if let Some(connection) = self.connections.get_mut(&(link.0 as usize)) {
                connection.down.push_back(message);
            }
        }
    }

    fn tell_leaders(&mut self, event: impl Fn(&mut JobCore)) {
        for leader in 0..self.leaders.len() {
            if self.leaders[leader].life == Life::Leading {
                event(&mut self.leaders[leader].core);
                self.flush_leader(leader);
            }
        }
    }

    /// A second passes.
    pub fn tick(&mut self) {
        self.now += TICK;
        let now = self.now;
        for number in 0..self.workers.len() {
            let worker = &mut self.workers[number];
            if let Some(threads) = self.threads.get_mut(&number).filter(|_| !worker.frozen) {
                worker.disk_delay = worker.disk_delay.saturating_sub(1);
                threads.control.run(worker, now - TICK..now);
                self.flush_worker(number);
            }
        }
        self.tell_leaders(|core| core.handle_tick(now));
        if self.lacks_leader() {
            self.elect();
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
        self.settle_unless(|_| false);
    }

    /// [`settle`](Self::settle), but it stops the moment that `reached` holds.
    pub(super) fn settle_unless(&mut self, reached: impl Fn(&Sim) -> bool) {
        let has_stopped = (0..MOST_EVENTS).any(|_| reached(self) || !self.step());
        assert!(has_stopped, "events go on without end, and no time passes");
    }

    /// Goes on, letting time pass when nothing else can happen, and stops the moment that `reached` holds.
    #[track_caller]
    pub fn run_until(&mut self, reached: impl Fn(&Sim) -> bool) {
        for _ in 0..MOST_EVENTS {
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
