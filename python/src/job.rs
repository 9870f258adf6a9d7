//! The job, and its end when the process exits.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use reknit_worker::{self as worker, Config, Members};

use crate::calls::{blocking, raise_later, to_python, usage};
use crate::group::Group;
use crate::process_local::ProcessLocal;
use crate::rounds::Rounds;
use crate::schedule::Loop;
use crate::site::Site;
use crate::state::State;
use crate::values::array_of;
use crate::{allocator, exit};

/// `None` once the job has been finished or left.
type Slot = ProcessLocal<Mutex<Option<worker::Job>>>;

#[pyclass(frozen, module = "reknit._native")]
pub struct Job {
    slot: Arc<Slot>,
    #[pyo3(get)]
    name: String,
    #[pyo3(get)]
    worker: String,
    /// Whether this is a job of one worker, with no coordinator.
    #[pyo3(get)]
    alone: bool,
}

/// The name of this process's replica, its rank there and that one's size, if a supervisor has started it in one.
#[pyfunction]
pub fn given_replica() -> PyResult<Option<(String, u32, u32)>> {
    Ok(Config::from_env().map_err(to_python)?.replica.map(|own| (own.name, own.rank, own.size)))
}

/// An exit with status 0 finishes the job, and any other leaves it.
fn end_job(slot: &Slot, ended_well: bool) -> worker::Result<()> {
    let job = slot.here().and_then(|job| job.try_lock()?.take());
    job.filter(|_| ended_well).map_or(Ok(()), worker::Job::finish)
}

impl Job {
    fn with<T>(&self, action: impl FnOnce(&worker::Job) -> worker::Result<T>) -> PyResult<T> {
        let outcome = self.slot.get()?.lock().as_ref().map(action);
        outcome.ok_or_else(|| usage("this worker has finished or left the job"))?.map_err(to_python)
    }
}

#[pymethods]
impl Job {
    #[new]
    fn join(
        py: Python<'_>,
        device: &str,
        checkpointing: (Option<PathBuf>, Option<u64>, Option<u64>, Option<u64>),
        sample: Vec<(String, Bound<'_, PyAny>)>,
    ) -> PyResult<Job> {
        worker::log_as_configured();
        let mut config = Config::from_env().map_err(to_python)?;
        config.device = device.parse().map_err(|problem: String| usage(problem))?;
        let (directory, every, keep, keep_every) = checkpointing;
        config.checkpoint_dir = directory.or(config.checkpoint_dir);
        config.checkpoint_every = every.or(config.checkpoint_every);
        config.checkpoint_keep = keep.map(|keep| keep.try_into().unwrap_or(u32::MAX)).or(config.checkpoint_keep);
        config.checkpoint_keep_every = keep_every.or(config.checkpoint_keep_every);
        let (name, worker, alone) = (config.job.clone(), config.name.clone(), config.coordinators.is_empty());
        let arrays =
            sample.into_iter().map(|(name, array)| Ok((name, array_of(&array)?))).collect::<PyResult<Vec<_>>>()?;
        let job = blocking(py, || {
            let sample = arrays.iter().map(|(name, array)| Ok((name.clone(), array.tensor()?)));
            worker::Job::join_holding(config, Some(&sample.collect::<worker::Result<_>>()?).filter(|_| !alone))
        })?;
        job.gpu().into_iter().for_each(allocator::install);
        let slot = Arc::new(ProcessLocal::new(Mutex::new(Some(job))));
        if !alone {
            let slot = slot.clone();
            exit::at_exit(move |ended_well| end_job(&slot, ended_well));
        }
        Ok(Job { slot, name, worker, alone })
    }

    fn world(&self) -> PyResult<Group> {
        self.with(|job| Ok(Group::new(job.world().clone())))
    }

    fn group(
        &self,
        name: &str,
        names: Option<Vec<String>>,
        labels: Option<BTreeMap<String, String>>,
    ) -> PyResult<Group> {
        let members = names.map(Members::named).or(labels.map(Members::Labelled)).unwrap_or(Members::All);
        self.with(|job| Ok(Group::new(job.group(name, members)?)))
    }

    /// All members, for calls that do not count as the program's.
    fn own_world(&self) -> PyResult<Group> {
        self.with(|job| Ok(Group::new(job.world().usable_in_batches())))
    }

    /// This worker's counterparts, on a lane of the package's own that may be used inside the micro-batch loop.
    fn gradient_group(&self) -> PyResult<Group> {
        self.with(|job| Ok(Group::new(job.group("reknit:gradients", job.counterparts())?.usable_in_batches())))
    }

    /// The same for the members that have these `ranks` in their replicas.
    fn data_group(&self, ranks: BTreeSet<usize>) -> PyResult<Group> {
        self.with(|job| Ok(Group::new(job.group("reknit:data", Members::AtRanks(ranks))?.usable_in_batches())))
    }

    fn rounds(&self, settings: &Loop, site: Site) -> PyResult<Rounds> {
        self.with(|job| Ok(Rounds::new(job.steps(settings.settings().at(site.into()))?, job.world().clone())))
    }

    /// `settings` are the number of samples or lanes, the batch, whether to show progress, and this rank's place in a pass.
    /// A stream has a `reading`: how many lanes to read at a time, whether it may know nothing of lanes, and what workers
    /// must agree on.
    fn map<'py>(
        &self,
        py: Python<'py>,
        settings: (u64, u64, bool, (u64, u64, bool)),
        reading: Option<(u64, bool, BTreeMap<String, String>)>,
        site: Site,
        state: (Py<PyAny>, String),
        work: Py<PyAny>,
    ) -> PyResult<Option<Vec<Bound<'py, PyAny>>>> {
        let loops = self.with(|job| Ok(job.loops().clone()))?;
        let (count, batch, progress, (width, index, reports)) = settings;
        let map = reading.as_ref().map_or(worker::Map::over(count), |(at_a_time, may_be_whole, required)| {
            let map = worker::Map::streamed(count).reading(*at_a_time, *may_be_whole);
            required.iter().fold(map, |map, (name, value)| map.require(name, value))
        });
        let map =
            (map.batch(batch).progress(progress).abreast(width, index, reports).at(site.into()), reading.is_some());
        crate::map::run(py, &loops, map, State::new(py, loops.world().clone(), state.0, state.1)?, &work)
    }

    fn save(&self, py: Python<'_>, state: Py<PyAny>, site: &str) -> PyResult<()> {
        let loops = self.with(|job| Ok(job.loops().clone()))?;
        let mut state = State::new(py, loops.world().clone(), state, String::new())?;
        blocking(py, || loops.save(&state, site)?.map_or(Ok(()), |saved| worker::State::load(&mut state, saved)))
    }

    /// Why the program must not end now, if it has not come to the job's loop.
    fn missed_loop(&self) -> Option<String> {
        Some(self.slot.here()?.lock().as_ref()?.missed_loop()?.to_string())
    }

    /// Calls `action` on one member, or on all ranks of one replica. Those get its value or its exception, and the others
    /// `None`.
    fn once(&self, py: Python<'_>, action: Py<PyAny>, on_all_ranks: bool) -> PyResult<Option<Py<PyAny>>> {
        let (world, mut outcome) = (self.with(|job| Ok(job.world().clone()))?, None);
        let run = || {
            Python::attach(|py| match action.call0(py) {
                // Ctrl-C and `sys.exit` do not wait for the others.
                Err(error) if !error.is_instance_of::<PyException>(py) => Err(raise_later(error)),
                result => Ok(outcome.insert(result).is_ok()),
            })
        };
        blocking(py, || match worker::run_once(&world, on_all_ranks, run) {
            // The step's commit reports the abort.
            Err(worker::Error::StepAborted) => Ok(()),
            other => other,
        })?;
        outcome.transpose()
    }

    fn start_workers(&self) -> PyResult<u32> {
        self.with(|job| Ok(job.start_workers()))
    }

    fn shape_exchanges(&self) -> PyResult<u64> {
        self.with(|job| Ok(job.shape_exchanges()))
    }

    fn counters(&self) -> PyResult<BTreeMap<&'static str, u64>> {
        self.with(|job| Ok(job.counters()))
    }

    fn drain(&self) -> PyResult<()> {
        self.slot.get()?.lock().iter().for_each(worker::Job::drain);
        Ok(())
    }

    /// Whether this process is in the job.
    fn is_open(&self) -> bool {
        self.slot.here().is_some_and(|job| job.lock().is_some())
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        let job = self.slot.get()?.lock().take();
        blocking(py, || job.map_or(Ok(()), worker::Job::finish))
    }

    fn leave(&self, py: Python<'_>) {
        let job = self.slot.here().and_then(|job| job.lock().take());
        py.detach(|| drop(job));
    }
}
