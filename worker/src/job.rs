//! A worker's handle on its job.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::Location;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::JoinHandle;

use reknit_collectives::{Device, Gpu};

use crate::checkpoint::Checkpoints;
use crate::control;
use crate::group::MOST_GROUPS;
use crate::metrics::Metrics;
use crate::station::{Outfit, Station, Uplink};
use crate::steps::Digests;
use crate::{Config, Error, Group, Loop, Map, Members, Nested, Result, State, Steps, Tensor, logs};

type Failure = Box<dyn std::error::Error>;

/// This process's part in a job. Dropping it without [`finish`](Job::finish) leaves the job, as a crash would.
pub struct Job {
    station: Arc<Station>,
    world: Group,
    thread: Option<JoinHandle<()>>,
}

/// Runs a worker's whole program: joins the job that the environment names, calls `program`, and finishes.
///
/// The exit code is 0 if the job finished or this worker was [released](Error::Released). Otherwise the error is
/// printed. Logs go to stderr unless a `tracing` subscriber is installed.
pub fn run(program: impl FnOnce(&Job) -> Result<(), Box<dyn std::error::Error>>) -> ExitCode {
    run_with(|_| {}, program)
}

/// [`run`], with the environment's settings as `adjust` leaves them.
pub fn run_with(adjust: impl FnOnce(&mut Config), program: impl FnOnce(&Job) -> Result<(), Failure>) -> ExitCode {
    logs::log_as_configured();
    let work = || {
        let mut config = Config::from_env()?;
        adjust(&mut config);
        let job = Job::join_with(config)?;
        program(&job)?;
        Ok::<_, Box<dyn std::error::Error>>(job.finish()?)
    };
    match work() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if matches!(error.downcast_ref(), Some(Error::Released(_))) => {
            logs::log_release(&error.to_string());
            ExitCode::SUCCESS
        }
        Err(error) => {
            logs::print_error(&error);
            ExitCode::FAILURE
        }
    }
}

impl Job {
    /// Joins the job that the `REKNIT_*` variables name. Without them, this is a job of one worker.
    pub fn join() -> Result<Job> {
        Job::join_with(Config::from_env()?)
    }

    /// Returns when the job starts. If it has started already, this worker is a joiner: it is a non-member of every
    /// group until a step loop admits it.
    pub fn join_with(config: Config) -> Result<Job> {
        Job::join_holding(config, None)
    }

    /// [`join_with`](Self::join_with) for a binding that has the state by now, or a sample of it on the host.
    #[doc(hidden)]
    pub fn join_holding(config: Config, state: Option<&BTreeMap<String, Tensor<'_>>>) -> Result<Job> {
        let first_state = state.map(Digests::of_tensors).transpose()?.map(|digests| digests.whole());
        config.check()?;
        let gpu = if let Device::Cuda(index) = config.device { Some(Gpu::open(index)?) } else { None };
        logs::identify(&config.job, &config.name);
        let security = config.security()?;
        let metrics = Metrics::serve(&config, &security)?;
        let outfit =
            Outfit { checkpoints: Checkpoints::open(&config, metrics.as_ref())?, security, gpu, metrics, first_state };
        let (station, thread) = control::start(config, outfit)?;
        let job = Job { world: Group::new(station.clone(), "world", Members::All), station, thread: Some(thread) };
        job.station
            .block(|core| crate::station::ending(core).map(Err).or(core.is_placed().then_some(Ok(()))), |_| {})?;
        Ok(job)
    }

    /// The job's name.
    #[allow(clippy::misnamed_getters)]
    pub fn name(&self) -> &str {
        &self.station.config.job
    }

    /// This worker's name.
    pub fn worker(&self) -> &str {
        &self.station.config.name
    }

    /// This worker's GPU, if it was given one. Collectives take the tensors that it uploads or wraps.
    pub fn gpu(&self) -> Option<&Gpu> {
        self.station.gpu.as_ref()
    }

    /// The group of all members.
    pub fn world(&self) -> &Group {
        &self.world
    }

    /// The members that `members` selects. This involves no other worker, and opens no link.
    pub fn group(&self, name: &str, members: Members) -> Result<Group> {
        reknit_protocol::check_name("group's name", name).map_err(Error::Invalid)?;
        if self.station.groups.load(SeqCst) >= MOST_GROUPS {
            return Err(Error::Invalid(format!(
                "a worker may have {MOST_GROUPS} groups at once; drop some, or reuse them"
            )));
        }
        Ok(Group::new(self.station.clone(), name, members))
    }

    /// Opens the next top-level loop of steps. Every worker must open the same loops in the same order.
    ///
    /// A joiner or a resumed job knows the loop by this call, and by how often the program has come to it. A function
    /// that opens loops for several callers needs `#[track_caller]`, or [`Loop::name`].
    #[track_caller]
    pub fn steps(&self, settings: Loop) -> Result<Steps> {
        Steps::new(self.station.clone(), self.world.clone(), settings, false, Location::caller())
    }

    /// Runs `work` on each batch's samples, and gives every member all results in order: each once, whoever dies.
    ///
    /// Outside a step loop this is one of the job's loops: joiners get `state` and help, and one that comes after it
    /// gets `None`. Between a loop's steps it runs on the members, and one that is dropped meanwhile gets `None`.
    ///
    /// A worker whose `work` fails gets its error once the others have finished. If the batch fails on a second worker,
    /// all get an error.
    #[track_caller]
    pub fn map<S: State>(
        &self,
        settings: Map,
        state: &mut S,
        work: impl FnMut(&S, Range<u64>) -> Result<Nested<Tensor<'static>>, Failure>,
    ) -> Result<Option<Vec<Nested<Tensor<'static>>>>, Failure> {
        settings.run(&self.world, state, work)
    }

    /// Runs `action` on one member, and on the next if that one dies or fails first. All members must call this.
    ///
    /// The one that ran it gets its outcome, and the others `None`. A worker that dies just after `action` has returned
    /// leaves it to be run again.
    pub fn once<T>(&self, action: impl FnOnce() -> Result<T, Failure>) -> Result<Option<T>, Failure> {
        self.world.once(action)
    }

    /// Writes a checkpoint now, and returns when it is on disk. All members must call this, outside a step.
    ///
    /// In a loop, call it last in a step: the job resumes at the next one. Between loops, a resumed job runs the code
    /// since the last loop again. If the checkpoint cannot be written, all members get [`Error::System`], and can go on.
    pub fn save(&self, state: &dyn State) -> Result<()> {
        if crate::steps::save(&self.station, state, "")?.is_some() {
            let refusal = Error::Refused(
                "the job has resumed from this save(), and the code between it and the loop before has changed the \
                 state a second time. Move that change after save(), or into the loop"
                    .into(),
            );
            self.station.update(|state| state.core.fail(refusal.clone()));
            return Err(refusal);
        }
        Ok(())
    }

    /// The error that a program gets if it ends now, because it has not come to the job's loop.
    #[doc(hidden)]
    pub fn astray(&self) -> Option<Error> {
        self.station.with(|core| core.astray())
    }

    /// How many of this worker's all-gathers have had to exchange shapes. One whose shapes were all pushed or given
    /// does not count.
    pub fn shape_exchanges(&self) -> u64 {
        self.station.shape_exchanges.load(SeqCst)
    }

    /// What this worker's calls have cost so far.
    #[doc(hidden)]
    pub fn counters(&self) -> BTreeMap<&'static str, u64> {
        BTreeMap::from([
            ("rounds_before_launch", self.station.rounds_before_data.load(SeqCst)),
            ("launches", self.station.launches()),
            ("device_waits", self.gpu().map_or(0, Gpu::waits)),
        ])
    }

    /// Asks to leave at the next commit, with no abort. The step loop then ends with [`Error::Released`].
    pub fn drain(&self) {
        self.station.update(|state| state.core.drain());
    }

    /// Says that the program has ended well, which completes the job. Call it last, after saving any results.
    pub fn finish(self) -> Result<()> {
        if self.station.with(|core| core.in_step() && core.end().is_none()) {
            return Err(Error::Invalid("finish() was called inside a step; call commit() first".into()));
        }
        self.astray().map_or(Ok(()), Err)?;
        if self.station.with(|core| core.itinerary.trail().saved_at.is_some()) {
            tracing::warn!(
                "the job has resumed from a save(), and has ended without coming to it again. If the code \
                 before that call changes the state, it has done so twice"
            );
        }
        self.station.join_lanes();
        let completes = self.station.with(|core| core.end().is_none() && core.view().is_some());
        self.station.checkpoints.iter().for_each(|one| one.close(completes));
        self.station.update(|state| state.core.finish());
        match self.station.block(|core| core.end().cloned(), |_| {}) {
            Err(Error::Released(_)) => Ok(()),
            end => end,
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.station.leave();
        self.station.checkpoints.iter().for_each(|checkpoints| checkpoints.close(false));
        self.station.update(|state| state.uplink = Uplink::Down);
        self.station.system.stop();
        self.thread.take().map(JoinHandle::join);
        self.station.gpu.iter().for_each(Gpu::close);
    }
}
