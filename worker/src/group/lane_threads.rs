//! The threads that a worker's lanes share. A lane has one only while it has work.
//!
//! A call holds its thread while it waits for other members, so lanes that wait for a thread may be the very ones that
//! those members wait for. The limit on threads therefore doubles whenever no waiting lane has got one for a while.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::Error;
use crate::station::Station;

const FIRST_LIMIT: usize = 128;
const GROW_AFTER: Duration = Duration::from_secs(1);
/// A thread ends when it has had no work for this long.
const LINGER: Duration = Duration::from_secs(2);

pub(super) type Work = Box<dyn FnOnce() + Send>;

/// One lane's work in order, and whether the lane has a thread or waits for one.
#[derive(Default)]
pub(super) struct Mailbox(Mutex<(VecDeque<Work>, bool)>);

impl Mailbox {
    /// Adds `work`, and says whether the lane must now be given to [`LaneThreads::schedule`].
    pub fn push(&self, work: Work) -> bool {
        let (queue, is_scheduled) = &mut *self.0.lock();
        queue.push_back(work);
        !std::mem::replace(is_scheduled, true)
    }

    fn pop(&self) -> Option<Work> {
        let (queue, is_scheduled) = &mut *self.0.lock();
        *is_scheduled = !queue.is_empty();
        queue.pop_front()
    }
}

#[derive(Default)]
pub(crate) struct LaneThreads {
    state: Mutex<State>,
    work_has_come: Condvar,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Arc<Mailbox>>,
    threads: usize,
    /// The threads that run no lane.
    free: usize,
    doublings: u32,
    /// When a waiting lane last got a thread.
    last_served: Option<Instant>,
    is_watched: bool,
}

impl State {
    fn lacks_threads(&self) -> bool {
        self.waiting.len() > self.free
    }
}

impl LaneThreads {
    pub(super) fn schedule(station: &Arc<Station>, lane: Arc<Mailbox>) {
        let mut state = station.lane_threads.state.lock();
        state.waiting.push_back(lane);
        station.lane_threads.work_has_come.notify_one();
        if state.threads == 0 {
            state.doublings = 0;
        }
        Self::add_threads(station, state, false);
    }

    /// Starts threads up to the limit. If the system denies one that is `needed`, this worker leaves the job.
    fn add_threads(station: &Arc<Station>, mut state: MutexGuard<'_, State>, needed: bool) {
        while state.lacks_threads() && state.threads < FIRST_LIMIT << state.doublings {
            let pool = station.lane_threads.clone();
            match std::thread::Builder::new().name("reknit-lane".into()).spawn(move || pool.serve()) {
                Ok(_) => (state.threads, state.free) = (state.threads + 1, state.free + 1),
                Err(error) if needed || state.threads == 0 => return Self::give_up(station, state, &error),
                Err(_) => break,
            }
        }
        if state.lacks_threads() && !std::mem::replace(&mut state.is_watched, true) {
            let weak = Arc::downgrade(station);
            station.system.arbiter().spawn(async move {
                tokio::time::sleep(GROW_AFTER).await;
                weak.upgrade().iter().for_each(Self::review);
            });
        }
    }

    fn review(station: &Arc<Station>) {
        let has_ended = station.with(|core| core.end().is_some());
        let mut state = station.lane_threads.state.lock();
        state.is_watched = false;
        let is_stuck = state.lacks_threads() && state.last_served.is_none_or(|last| last.elapsed() >= GROW_AFTER);
        if is_stuck && state.threads >= FIRST_LIMIT << state.doublings {
            state.doublings += 1;
        }
        if !has_ended {
            Self::add_threads(station, state, is_stuck);
        }
    }

    /// Ends this worker's part in the job, which frees the threads that it has. They then fail all waiting work.
    fn give_up(station: &Station, mut state: MutexGuard<'_, State>, error: &std::io::Error) {
        let lanes = state.threads - state.free + state.waiting.len();
        let stranded = if state.threads == 0 { std::mem::take(&mut state.waiting) } else { VecDeque::new() };
        drop(state);
        let advice = match lanes {
            1 => "raise `ulimit -u` or the memory limit".into(),
            _ => format!("{lanes} groups have calls in flight, so wait for some before starting more"),
        };
        let error = Error::system("start a thread for asynchronous calls", format!("{error}; {advice}"));
        station.update(|state| state.core.fail(error));
        stranded.iter().for_each(|lane| std::iter::from_fn(|| lane.pop()).for_each(drop));
    }

    fn serve(&self) {
        let mut state = self.state.lock();
        loop {
            self.work_has_come.wait_while_for(&mut state, |state| state.waiting.is_empty(), LINGER);
            state.free -= 1;
            let Some(lane) = state.waiting.pop_front() else { break };
            state.last_served = Some(Instant::now());
            MutexGuard::unlocked(&mut state, || std::iter::from_fn(|| lane.pop()).for_each(|work| work()));
            state.free += 1;
        }
        state.threads -= 1;
    }
}
