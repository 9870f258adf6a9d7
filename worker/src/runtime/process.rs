//! A worker's process as the host of its program: the core, the links to peers, the GPU, and the clock.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, ThreadId};
use std::time::Instant;

use actix::System;
use parking_lot::Mutex;
use reknit_collectives::{Gpu, Mesh};
use reknit_protocol::{Effort, Incarnation, Spent, Timeouts};

use super::actor::{Actor, Address};
use super::core_lock::{CoreLock, INTERRUPTED};
use super::disk_watch::DiskWatch;
use super::linked_core::{LinkedCore, Uplink};
use super::news::News;
use super::supervisor::Supervisor;
use crate::config::Config;
use crate::core::link::Settings;
use crate::core::{Core, Wait};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::lockstep::Lockstep;
use crate::metrics::{Metrics, Stopwatch};
use crate::random::random;

/// What a worker opens before it asks to join, so that a mistake in its settings disturbs nobody.
pub(crate) struct Resources {
    pub gpu: Option<Gpu>,
    pub metrics: Option<Metrics>,
    /// The checkpoint directory, and whether it had any checkpoints.
    pub disk: Option<(Arc<DiskWatch>, bool)>,
    /// A digest of the state, if the program has one by now.
    pub first_state: Option<u64>,
    /// The way to the other ranks of its replica, if there are any.
    pub lockstep: Option<Lockstep>,
}

pub(crate) struct Runtime {
    config: Config,
    own: Incarnation,
    core: CoreLock,
    mesh: Mesh,
    gpu: Option<Gpu>,
    metrics: Option<Metrics>,
    news: News,
    lockstep: Option<Mutex<Lockstep>>,
    /// Where the link runs.
    system: System,
    supervisor: Arc<Supervisor>,
    stopwatch: Mutex<Stopwatch>,
    /// The first of the program's threads to have waited.
    program: OnceLock<ThreadId>,
    waits_for_one: AtomicBool,
}

impl Runtime {
    pub(super) fn new(config: Config, resources: Resources, system: System) -> Arc<Runtime> {
        let Resources { gpu, metrics, disk, first_state, lockstep } = resources;
        let (own, (disk, had_checkpoints)) = (Incarnation(random()), disk.unzip());
        let core = Core::new(own, config.policy(), had_checkpoints).with_first_state(first_state);
        let (name, addresses) = (config.name.clone(), config.coordinators.clone());
        let linked = LinkedCore::new(
            core,
            Settings { name, addresses, connect_timeout: config.connect_timeout },
            Instant::now(),
        );
        Arc::new_cyclic(|runtime: &Weak<Runtime>| {
            // Other members would wait in vain for the calls of an actor that has failed, so this worker leaves.
            let runtime = runtime.clone();
            let leave = move |error| drop(runtime.upgrade().map(|runtime| runtime.fail(error)));
            Runtime {
                own,
                core: CoreLock::new(linked),
                mesh: Mesh::new(own, config.transport),
                config,
                gpu,
                metrics,
                news: News::new(disk),
                lockstep: lockstep.map(Mutex::new),
                supervisor: Supervisor::new("reknit-lane", "asynchronous calls", Some(system.arbiter().clone()), leave),
                system,
                stopwatch: Mutex::default(),
                program: OnceLock::new(),
                waits_for_one: AtomicBool::new(false),
            }
        })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// This worker's name.
    pub fn name(&self) -> &str {
        &self.config.name
    }

    pub fn own(&self) -> Incarnation {
        self.own
    }

    pub fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    pub fn gpu(&self) -> Option<&Gpu> {
        self.gpu.as_ref()
    }

    pub fn metrics(&self) -> Option<&Metrics> {
        self.metrics.as_ref()
    }

    pub fn news(&self) -> &News {
        &self.news
    }

    pub(super) fn lockstep(&self) -> Option<&Mutex<Lockstep>> {
        self.lockstep.as_ref()
    }

    pub fn timeouts(&self) -> Timeouts {
        self.with_link(|linked| linked.timeouts())
    }

    /// Starts an actor that talks to peers. If it fails, this worker leaves the job.
    pub fn spawn<A: Actor>(&self, actor: A) -> Address<A> {
        Address::new(actor, self.supervisor.clone())
    }

    /// [`with`](Host::with), with the way to the coordinator.
    pub(super) fn with_link<T>(&self, action: impl FnOnce(&mut LinkedCore) -> T) -> T {
        self.core.with(action)
    }

    /// [`update`](Host::update), with the way to the coordinator.
    pub(super) fn update_link<T>(&self, action: impl FnOnce(&mut LinkedCore) -> T) -> T {
        let outcome = self.core.with(action);
        self.announce_change();
        outcome
    }

    fn announce_change(&self) {
        self.core.notify();
        self.mesh.wake();
    }

    /// Has every thread that waits on the core look at it again.
    pub fn notify(&self) {
        self.core.notify();
    }

    /// Marks the calling thread as waiting for `wait`, until the guard is dropped.
    pub fn waiting(&self, wait: Wait) -> Waiting<'_> {
        let caller = thread::current().id();
        self.with(|core| {
            if *self.program.get_or_init(|| caller) != caller {
                core.note_second_thread();
            }
            core.begin_wait(wait);
        });
        self.stopwatch.lock().block(Instant::now());
        Waiting(self)
    }

    /// Begins to count the program's time, unless it is counted already.
    pub fn start_stopwatch(&self) {
        self.stopwatch.lock().start(Instant::now());
    }

    /// A call to which all members had come at `met` has ended.
    pub fn count_communication(&self, met: Instant, end: Instant) {
        self.stopwatch.lock().communicated(met, end);
    }

    /// The members wait for work that one does for all, until the guard is dropped. That one says what it is `doing`.
    pub fn wait_for_one(&self, doing: Option<&str>) -> WaitForOne<'_> {
        doing.into_iter().for_each(|doing| self.with(|core| core.set_busy(Some(doing.into()))));
        self.waits_for_one.store(true, Relaxed);
        WaitForOne { runtime: self, is_busy: doing.is_some() }
    }

    /// Leaves a job that lacks pieces of its sharded state, and that the coordinator has not ended for that.
    pub fn fail_for_lost_pieces(&self) -> Error {
        self.fail(Error::StateLost(
            "pieces of the sharded state have no keeper left: a worker has finished its program while the others still \
             needed them, or that state has been out of the job for a time"
                .into(),
        ))
    }

    /// Whether the program waits for one member's work, for which there is no deadline.
    pub fn waits_for_one(&self) -> bool {
        self.waits_for_one.load(Relaxed)
    }

    /// Leaves the job if a binding says that the program has been interrupted.
    pub fn check_interrupt(&self) {
        if INTERRUPTED.get().is_some_and(|interrupted| interrupted()) {
            self.leave();
        }
    }

    /// Ends this worker's part in the job, as a crash would.
    pub fn leave(&self) {
        self.fail(Error::Invalid("this worker has left the job".into()));
    }

    /// Closes the control link, and ends its thread.
    pub fn stop(&self) {
        self.update_link(|linked| linked.set_uplink(Uplink::Down));
        self.system.stop();
    }
}

impl Host for Runtime {
    fn with<T>(&self, action: impl FnOnce(&mut Core) -> T) -> T {
        self.core.with(|linked| action(linked.core()))
    }

    fn update<T>(&self, action: impl FnOnce(&mut Core) -> T) -> T {
        self.update_link(|linked| action(linked.core()))
    }

    fn block<T>(&self, poll: impl FnMut(&mut Core) -> Option<T>, lasted: impl FnOnce(&mut Core)) -> T {
        self.core.block(poll, lasted, || self.check_interrupt())
    }

    fn read_until<T>(&self, poll: impl FnMut(&mut Core) -> Option<T>) -> Option<T> {
        self.core.read_until(poll, || self.announce_change())
    }

    /// The message leaves within the wait, so that this thread is the one to read the answer.
    fn tell_and_ask<T>(
        &self,
        tell: impl FnOnce(&mut Core),
        mut poll: impl FnMut(&mut Core) -> Option<Result<T>>,
    ) -> Result<T> {
        let mut tell = Some(tell);
        self.ask(|core| {
            tell.take().into_iter().for_each(|tell| tell(core));
            poll(core)
        })
    }

    fn while_waiting<T>(&self, wait: Wait, blocked: impl FnOnce() -> T) -> T {
        let _waiting = self.waiting(wait);
        blocked()
    }

    fn launches(&self) -> u64 {
        self.gpu().map_or(0, Gpu::launches)
    }

    fn wait_for_gpu(&self, since: u64) -> Result<()> {
        match self.gpu().map(|gpu| gpu.wait(since, |_| self.check_interrupt())) {
            Some(Err(reknit_collectives::Error::Interrupted)) => Err(Error::StepAborted),
            other => Ok(other.unwrap_or(Ok(()))?),
        }
    }

    fn lap(&self) -> Spent {
        self.stopwatch.lock().lap(Instant::now())
    }

    fn count_attempt(&self, committed: bool, effort: &Effort) {
        self.metrics.iter().for_each(|metrics| metrics.count_attempt(committed, effort));
    }
}

/// A wait for work that one member does for all.
pub(crate) struct WaitForOne<'a> {
    runtime: &'a Runtime,
    is_busy: bool,
}

impl Drop for WaitForOne<'_> {
    fn drop(&mut self) {
        self.runtime.waits_for_one.store(false, Relaxed);
        if self.is_busy {
            self.runtime.with(|core| core.set_busy(None));
        }
    }
}

pub(crate) struct Waiting<'a>(&'a Runtime);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.stopwatch.lock().unblock(Instant::now());
        self.0.with(Core::end_wait);
    }
}
