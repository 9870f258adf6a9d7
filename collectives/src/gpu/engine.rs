//! The actor that owns a GPU's communicators: one thread with a mailbox, and the only one that uses them.
//!
//! Invariants:
//! - It blocks in NCCL only to stop kernels, and then under the watchdog.
//! - Launched work keeps its buffers until the stream has passed it, broken off or not.
//! - It watches launched work by itself, so a program that is blocked on its own stream is freed when a member is lost.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, channel};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use reknit_protocol::Seat;
use serde::{Deserialize, Serialize};

use super::api::Nccl;
use super::communicator::Communicator;
use super::cuda::{Context, Event};
use super::program::Instruction;
use super::{ABORT_HUNG, Doom};
use crate::{Error, Result};

/// How many communicators are kept. Each holds device memory.
const MOST_COMMUNICATORS: usize = 16;
/// After this many errors from NCCL in a row, NCCL is taken to be unusable here.
const STRIKES: u32 = 3;

/// What a member says of the communicator that it has for a group.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Standing {
    /// The same on all members that made it together.
    pub id: u64,
    /// A digest of its members.
    pub team: u64,
    /// Members that have made different numbers of launches would pair the wrong calls. `None` once it is revoked.
    pub launches: Option<u64>,
}

/// How a launch comes by its communicator. All members have agreed on it.
pub(super) enum Setup {
    /// A team of one needs none.
    Alone,
    Reuse(u64),
    Shrink {
        parent: u64,
        id: u64,
    },
    Init {
        unique: Vec<u8>,
        id: u64,
    },
}

pub(super) struct Launch {
    pub group: u64,
    pub team: u64,
    pub seats: Vec<Seat>,
    pub rank: usize,
    pub setup: Setup,
    pub ready: Arc<Event>,
    pub instructions: Vec<Instruction>,
    pub doom: Doom,
    /// Told when the work is on the stream or has been given up, with the number of launches up to this one.
    pub reply: SyncSender<(u64, Result<()>)>,
}

/// What other threads may know of the engine.
#[derive(Default)]
pub(super) struct Board {
    pub state: Mutex<BoardState>,
    pub changed: Condvar,
}

#[derive(Default)]
pub(super) struct BoardState {
    pub standings: HashMap<u64, (Standing, Vec<Seat>)>,
    /// How many launches are on the stream, have left it, and had been put on it when work was last broken off.
    pub launched: u64,
    pub finished: u64,
    pub broken: u64,
    pub latest: Option<Arc<Event>>,
    /// Why this GPU cannot be used any more.
    pub fatal: Option<Error>,
    pub abort_patience: Duration,
}

struct Pending {
    group: u64,
    done: Arc<Event>,
    doom: Doom,
    since: Instant,
    broken: bool,
    _instructions: Vec<Instruction>,
}

pub(super) struct Engine {
    context: Arc<Context>,
    nccl: &'static Nccl,
    board: Arc<Board>,
    /// By group, with when each was last used.
    communicators: HashMap<u64, (Communicator, Instant)>,
    /// Those that wait to be aborted. An abort waits for the device, so it is not done while work is pending.
    retired: Vec<Communicator>,
    pending: VecDeque<Pending>,
    strikes: u32,
}

impl Engine {
    pub fn run(context: Arc<Context>, nccl: &'static Nccl, board: Arc<Board>, mailbox: &Receiver<Launch>) {
        let (communicators, retired, pending) = Default::default();
        let mut engine = Engine { context: context.clone(), nccl, board, communicators, retired, pending, strikes: 0 };
        context.with(|_| {
            loop {
                let next = match engine.pending.front() {
                    Some(oldest) => mailbox.recv_timeout(pause(oldest.since)),
                    None => mailbox.recv().map_err(|_| RecvTimeoutError::Disconnected),
                };
                match next {
                    Ok(launch) => engine.launch(launch),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => break,
                }
                if let Err(error) = engine.review() {
                    engine.break_off(None, &error);
                } else if engine.pending.is_empty() && !engine.retired.is_empty() {
                    let retired = std::mem::take(&mut engine.retired);
                    engine.watched(|| abort_all(nccl, retired));
                }
            }
            let all: Vec<_> =
                engine.communicators.drain().map(|(_, (one, _))| one).chain(engine.retired.drain(..)).collect();
            engine.watched(|| abort_all(nccl, all));
        });
    }

    /// Lets go of the work that has finished. Fails if other work has to be broken off.
    fn review(&mut self) -> Result<()> {
        while let Some(oldest) = self.pending.front() {
            // After a fault on the device no event passes, and nothing runs any more either.
            let passed = oldest.done.has_passed().unwrap_or_else(|fault| {
                self.board.state.lock().fatal = Some(fault);
                true
            });
            // A kernel that has met a network error ends as if it had succeeded.
            let health =
                self.communicators.get(&oldest.group).filter(|_| !oldest.broken).map(|(one, _)| one.is_ready());
            health.transpose().map_err(Error::Device)?;
            if !passed {
                break;
            }
            if self.pending.pop_front().is_some_and(|finished| !finished.broken) {
                self.strikes = 0;
            }
            self.board.state.lock().finished += 1;
            self.board.changed.notify_all();
        }
        let doomed = self.pending.iter().any(|work| !work.broken && (work.doom)(work.since.elapsed()));
        if doomed { Err(Error::Interrupted) } else { Ok(()) }
    }

    fn launch(&mut self, launch: Launch) {
        let outcome = if (launch.doom)(Duration::ZERO) { Err(Error::Interrupted) } else { self.enqueue(&launch) };
        let Launch { group, instructions, doom, reply, .. } = launch;
        // Part of it may be on the stream even if it has failed.
        let done = Event::record(&self.context, self.context.stream).map(Arc::new);
        if let Ok(done) = &done {
            let (done, since) = (done.clone(), Instant::now());
            self.pending.push_back(Pending {
                group,
                done: done.clone(),
                doom,
                since,
                broken: false,
                _instructions: instructions,
            });
            let mut board = self.board.state.lock();
            (board.launched, board.latest) = (board.launched + 1, Some(done));
        }
        let outcome = outcome.and(done.map(drop)).map_err(|error| self.break_off(Some(group), &error));
        let _ = reply.send((self.board.state.lock().launched, outcome));
    }

    fn enqueue(&mut self, launch: &Launch) -> Result<()> {
        self.set_up(launch)?;
        launch.ready.hold_back(self.context.stream)?;
        for instruction in &launch.instructions {
            match instruction {
                Instruction::Copy { to, from } => self.context.copy(to, from, self.context.stream)?,
                Instruction::Kernel { function, to, from, rest } => {
                    let [a, b, c, d] = rest.map(|argument| argument as u64);
                    self.context.launch(*function, [to.address(), from.address(), a, b, c, d])?;
                }
                Instruction::Group(transfers) => {
                    self.communicators[&launch.group].0.begin(transfers, self.context.stream).map_err(Error::Device)?;
                    self.wait_for(launch, |engine| engine.communicators[&launch.group].0.is_ready())?;
                }
            }
        }
        Ok(())
    }

    /// Polls NCCL, and meanwhile keeps watching the work that is on the stream.
    fn wait_for(&mut self, launch: &Launch, is_done: impl Fn(&Engine) -> Result<bool, String>) -> Result<()> {
        let start = Instant::now();
        while !is_done(self).map_err(Error::Device)? {
            if start.elapsed() < Duration::from_micros(300) {
                thread::yield_now();
                continue;
            }
            self.review()?;
            if (launch.doom)(start.elapsed()) {
                return Err(Error::Interrupted);
            }
            thread::sleep(pause(start));
        }
        Ok(())
    }

    fn set_up(&mut self, launch: &Launch) -> Result<()> {
        let Launch { group, team, ref seats, rank, .. } = *launch;
        let held = self.board.state.lock().standings.get(&group).cloned();
        let id = match (&launch.setup, held) {
            (Setup::Alone, _) => return Ok(()),
            (Setup::Reuse(id), Some((standing, _))) if standing.id == *id && standing.launches.is_some() => *id,
            (&Setup::Shrink { parent, id }, Some((standing, before))) if standing.id == parent => {
                let lost: Vec<_> = (0..before.len()).filter(|&rank| !seats.contains(&before[rank])).collect();
                self.replace(group);
                let at = self.retired.len() - 1;
                self.watched(|| self.communicators[&group].0.begin_shrink(&self.retired[at], &lost))
                    .map_err(Error::Device)?;
                self.wait_for(launch, |engine| {
                    Ok(engine.retired[at].is_ready()? && engine.communicators[&group].0.is_ready()?)
                })?;
                tracing::debug!("cuda:{}: shrank a communicator to {} ranks", self.context.index, seats.len());
                id
            }
            (Setup::Init { unique, id }, _) => {
                self.replace(group);
                self.communicators[&group].0.begin_init(unique, rank, seats.len()).map_err(Error::Device)?;
                self.wait_for(launch, |engine| engine.communicators[&group].0.is_ready())?;
                tracing::debug!("cuda:{}: made a communicator of {} ranks", self.context.index, seats.len());
                *id
            }
            // It has been broken off or evicted since the members agreed.
            _ => return Err(Error::Interrupted),
        };
        self.communicators.entry(group).and_modify(|(_, used)| *used = Instant::now());
        let mut board = self.board.state.lock();
        let (standing, _) =
            board.standings.entry(group).or_insert_with(|| (Standing { id, team, launches: Some(0) }, seats.clone()));
        standing.launches = standing.launches.map(|launches| launches + 1);
        Ok(())
    }

    /// Gives `group` a communicator that does not exist yet. Its old one, if any, is the last of the retired.
    fn replace(&mut self, group: u64) {
        let idle = self
            .communicators
            .iter()
            .filter(|(other, _)| **other != group && self.pending.iter().all(|work| work.group != **other));
        let oldest = idle.min_by_key(|(_, (_, used))| *used).map(|(other, _)| *other);
        for gone in oldest.filter(|_| self.communicators.len() >= MOST_COMMUNICATORS).into_iter().chain([group]) {
            self.retire(gone);
        }
        self.communicators.insert(group, (Communicator::new(self.nccl), Instant::now()));
    }

    fn retire(&mut self, group: u64) {
        self.board.state.lock().standings.remove(&group);
        self.retired.extend(self.communicators.remove(&group).map(|(one, _)| one));
    }

    /// Stops all work on the stream, since whatever is behind a stuck kernel cannot finish either. `launching` is the
    /// group whose launch has failed. Returns what to tell its caller.
    fn break_off(&mut self, launching: Option<u64>, cause: &Error) -> Error {
        let mut groups: Vec<_> =
            self.pending.iter().filter(|work| !work.broken).map(|work| work.group).chain(launching).collect();
        groups.sort_unstable_by_key(|&group| (Some(group) == launching, group));
        groups.dedup();
        self.pending.iter_mut().for_each(|work| work.broken = true);
        let mut board = self.board.state.lock();
        board.broken = board.launched;
        if *cause != Error::Interrupted {
            tracing::warn!("cuda:{}: a collective has failed: {cause}", self.context.index);
            self.strikes += 1;
            board.fatal = board.fatal.take().or((self.strikes >= STRIKES).then(|| cause.clone()));
        }
        let (reply, known) = (
            board.fatal.clone().unwrap_or(Error::Interrupted),
            groups.iter().all(|group| board.standings.contains_key(group)),
        );
        drop(board);

        let (patience, index) = (self.board.state.lock().abort_patience, self.context.index);
        watched(patience, index, || match groups[..] {
            [only] if known && self.retired.is_empty() && self.revoke(only) => {}
            _ => {
                groups.iter().for_each(|&group| self.retire(group));
                abort_all(self.nccl, std::mem::take(&mut self.retired));
            }
        });
        reply
    }

    /// Stops a group's kernels and keeps its communicator to be shrunk. False if that has not worked.
    fn revoke(&mut self, group: u64) -> bool {
        let Some((communicator, _)) = self.communicators.get_mut(&group) else { return false };
        if !communicator.revoked && !communicator.begin_revoke() {
            return false;
        }
        let start = Instant::now();
        while communicator.is_ready() == Ok(false) {
            thread::sleep(pause(start));
        }
        self.board.state.lock().standings.entry(group).and_modify(|(standing, _)| standing.launches = None);
        communicator.is_ready() == Ok(true)
    }

    fn watched<T>(&self, work: impl FnOnce() -> T) -> T {
        let patience = self.board.state.lock().abort_patience;
        watched(patience, self.context.index, work)
    }
}

/// How long to sleep between two looks at something that began at `start`.
fn pause(start: Instant) -> Duration {
    (start.elapsed() / 16).clamp(Duration::from_micros(10), Duration::from_micros(500))
}

/// All at once, because each abort waits for the device, and so for the others' kernels to be stopped. Before 2.26,
/// NCCL keeps a call in progress with the thread that began it, so there they are aborted here, the latest first.
fn abort_all(nccl: &Nccl, communicators: Vec<Communicator>) {
    if nccl.version < 22600 {
        return communicators.into_iter().rev().for_each(Communicator::abort);
    }
    thread::scope(|scope| communicators.into_iter().for_each(|one| drop(scope.spawn(|| one.abort()))));
}

/// Ends the process if `work` takes longer than `patience`. Nothing short of that frees a GPU whose abort hangs.
fn watched<T>(patience: Duration, index: u32, work: impl FnOnce() -> T) -> T {
    let (_alive, ended) = channel::<()>();
    thread::spawn(move || {
        if ended.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
            eprintln!("error: cuda:{index}: NCCL's abort has hung for {patience:?}, so this worker ends itself");
            // SAFETY: exit handlers would wait for the same device.
            unsafe { libc::_exit(ABORT_HUNG) };
        }
    });
    work()
}
