//! The supervisor of blocking actors. It lends each a thread while that has messages, and hears of every failure.
//!
//! A collective holds its thread while it waits for other members, so actors that wait for a thread may be the very ones
//! that those members wait for. The limit on threads therefore doubles whenever no waiting actor has got one for a while.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use actix::ArbiterHandle;
use parking_lot::{Mutex, MutexGuard};

use crate::error::Error;

const FIRST_LIMIT: usize = 128;
const GROW_AFTER: Duration = Duration::from_secs(1);
/// A thread ends when it has had no work for this long.
const LINGER: Duration = Duration::from_secs(2);

/// An actor that has messages, whatever their type.
pub(super) trait Supervised: Send + Sync {
    /// Returns when none is left.
    fn handle_messages(&self, on_panic: &dyn Fn(String));

    fn drop_messages(&self);
}

pub(crate) struct Supervisor {
    thread_name: &'static str,
    /// What its actors are for, in an error message.
    purpose: &'static str,
    /// Runs the timer for the limit on threads. A supervisor of a few actors needs none.
    clock: Option<ArbiterHandle>,
    on_failure: Box<dyn Fn(Error) + Send + Sync>,
    pool: Mutex<Pool>,
}

#[derive(Default)]
struct Pool {
    waiting: VecDeque<Arc<dyn Supervised>>,
    threads: usize,
    /// The threads that run no actor.
    free: usize,
    /// Those of them that sleep. A condition variable of parking_lot's would list them in a table of the whole process,
    /// which is then corrupt in a forked child that starts a job of its own.
    sleeping: Vec<Thread>,
    doublings: u32,
    /// When a waiting actor last got a thread.
    last_served: Option<Instant>,
    is_watched: bool,
}

impl Pool {
    fn lacks_threads(&self) -> bool {
        self.waiting.len() > self.free
    }
}

impl Supervisor {
    /// `on_failure` is called when a handler panics, or the system denies a thread that is needed.
    pub fn new(
        thread_name: &'static str,
        purpose: &'static str,
        clock: Option<ArbiterHandle>,
        on_failure: impl Fn(Error) + Send + Sync + 'static,
    ) -> Arc<Supervisor> {
        Arc::new(Supervisor { thread_name, purpose, clock, on_failure: Box::new(on_failure), pool: Mutex::default() })
    }

    pub(super) fn schedule(self: &Arc<Self>, actor: Arc<dyn Supervised>) {
        let mut pool = self.pool.lock();
        pool.waiting.push_back(actor);
        pool.sleeping.pop().iter().for_each(Thread::unpark);
        if pool.threads == 0 {
            pool.doublings = 0;
        }
        self.add_threads(pool, false);
    }

    /// Starts threads up to the limit. It is a failure if the system denies the first, or one that is `needed`.
    fn add_threads(self: &Arc<Self>, mut pool: MutexGuard<'_, Pool>, needed: bool) {
        while pool.lacks_threads() && pool.threads < FIRST_LIMIT << pool.doublings {
            let supervisor = self.clone();
            match thread::Builder::new().name(self.thread_name.into()).spawn(move || supervisor.serve()) {
                Ok(_) => (pool.threads, pool.free) = (pool.threads + 1, pool.free + 1),
                Err(error) if needed || pool.threads == 0 => return self.report_no_thread(pool, &error),
                Err(_) => break,
            }
        }
        if let Some(clock) = &self.clock
            && pool.lacks_threads()
            && !std::mem::replace(&mut pool.is_watched, true)
        {
            let weak = Arc::downgrade(self);
            clock.spawn(async move {
                tokio::time::sleep(GROW_AFTER).await;
                weak.upgrade().iter().for_each(Self::review_limit);
            });
        }
    }

    fn review_limit(self: &Arc<Self>) {
        let mut pool = self.pool.lock();
        pool.is_watched = false;
        let is_stuck = pool.lacks_threads() && pool.last_served.is_none_or(|last| last.elapsed() >= GROW_AFTER);
        if is_stuck && pool.threads >= FIRST_LIMIT << pool.doublings {
            pool.doublings += 1;
        }
        self.add_threads(pool, is_stuck);
    }

    /// If there is no thread at all, nothing would ever handle the waiting messages, so they are dropped.
    fn report_no_thread(&self, mut pool: MutexGuard<'_, Pool>, error: &std::io::Error) {
        let actors = pool.threads - pool.free + pool.waiting.len();
        let stranded = if pool.threads == 0 { std::mem::take(&mut pool.waiting) } else { VecDeque::new() };
        drop(pool);
        let advice = match actors {
            1 => "raise `ulimit -u` or the memory limit".into(),
            _ => format!("{actors} groups have calls in flight, so wait for some before starting more"),
        };
        (self.on_failure)(Error::system(&format!("start a thread for {}", self.purpose), format!("{error}; {advice}")));
        stranded.iter().for_each(|actor| actor.drop_messages());
    }

    fn serve(&self) {
        let mut pool = self.pool.lock();
        loop {
            let since = Instant::now();
            while pool.waiting.is_empty()
                && let Some(left) = LINGER.checked_sub(since.elapsed())
            {
                pool.sleeping.push(thread::current());
                MutexGuard::unlocked(&mut pool, || thread::park_timeout(left));
                pool.sleeping.retain(|other| other.id() != thread::current().id());
            }
            pool.free -= 1;
            let Some(actor) = pool.waiting.pop_front() else { break };
            pool.last_served = Some(Instant::now());
            let on_panic = |text| (self.on_failure)(Error::System(text));
            MutexGuard::unlocked(&mut pool, move || actor.handle_messages(&on_panic));
            pool.free += 1;
        }
        pool.threads -= 1;
    }
}
