//! The job, and its end when the process exits.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use reknit_worker::{self as worker, Config, Members};

use crate::arrays::Array;
use crate::calls::{Own, blocking, to_python, usage};
use crate::group::Group;
use crate::steps::{Loop, Site, State, Steps};
use crate::{allocator, exit};

/// `None` once the job has been finished or left.
type Slot = Own<Mutex<Option<worker::Job>>>;

#[pyclass(frozen, module = "reknit._native")]
pub struct Job {
    slot: Arc<Slot>,
    attending: Own<Mutex<Option<worker::Attending>>>,
    #[pyo3(get)]
    name: String,
    #[pyo3(get)]
    worker: String,
    /// Whether this is a job of one worker, with no coordinator.
    #[pyo3(get)]
    alone: bool,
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
        checkpoint_dir: Option<PathBuf>,
        checkpoint_every: Option<u64>,
        sample: Vec<(String, Bound<'_, PyAny>)>,
    ) -> PyResult<Job> {
        worker::log_as_configured();
        let mut config = Config::from_env().map_err(to_python)?;
        config.device = device.parse().map_err(|problem: String| usage(problem))?;
        config.checkpoint_dir = checkpoint_dir.or(config.checkpoint_dir);
        config.checkpoint_every = checkpoint_every.or(config.checkpoint_every);
        let (name, worker, alone) = (config.job.clone(), config.name.clone(), config.coordinators.is_empty());
        let arrays =
            sample.into_iter().map(|(name, array)| Ok((name, Array::of(&array)?))).collect::<PyResult<Vec<_>>>()?;
        let job = blocking(py, || {
            let sample = arrays.iter().map(|(name, array)| Ok((name.clone(), array.tensor()?)));
            worker::Job::join_holding(config, Some(&sample.collect::<worker::Result<_>>()?).filter(|_| !alone))
        })?;
        job.gpu().into_iter().for_each(allocator::install);
        let slot = Arc::new(Own::new(Mutex::new(Some(job))));
        if !alone {
            let slot = slot.clone();
            exit::at_exit(move |ended_well| end_job(&slot, ended_well));
        }
        Ok(Job { slot, attending: Own::new(Mutex::default()), name, worker, alone })
    }

    fn world(&self) -> PyResult<Group> {
        self.with(|job| Ok(Group(Own::new(job.world().clone()))))
    }

    fn group(
        &self,
        name: &str,
        names: Option<Vec<String>>,
        labels: Option<BTreeMap<String, String>>,
    ) -> PyResult<Group> {
        let members = names.map(Members::named).or(labels.map(Members::Labelled)).unwrap_or(Members::All);
        self.with(|job| Ok(Group(Own::new(job.group(name, members)?))))
    }

    /// All members, on a lane of the package's own that may be used inside the micro-batch loop.
    fn gradient_group(&self) -> PyResult<Group> {
        self.with(|job| Ok(Group(Own::new(job.group("reknit:gradients", Members::All)?.usable_in_batches()))))
    }

    fn steps(&self, settings: &Loop, site: Site) -> PyResult<Steps> {
        self.with(|job| Ok(Steps::new(job.steps(settings.0.clone().at(site.into()))?, job.world().clone())))
    }

    /// `settings` are the number of samples, the batch, and whether to show progress.
    fn map<'py>(
        &self,
        py: Python<'py>,
        settings: (u64, u64, bool),
        site: Site,
        state: (Py<PyAny>, String),
        work: Py<PyAny>,
    ) -> PyResult<Option<Vec<Bound<'py, PyAny>>>> {
        let world = self.with(|job| Ok(job.world().clone()))?;
        let map = worker::Map::over(settings.0).batch(settings.1).progress(settings.2).at(site.into());
        crate::map::run(py, &world, map, State::new(py, world.clone(), state.0, state.1)?, &work)
    }

    fn save(&self, py: Python<'_>, state: Py<PyAny>, site: &str) -> PyResult<()> {
        let world = self.with(|job| Ok(job.world().clone()))?;
        let mut state = State::new(py, world.clone(), state, String::new())?;
        blocking(py, || world.save(&mut state, site))
    }

    /// Why the program must not end now, if it has not come to the job's loop.
    fn astray(&self) -> Option<String> {
        Some(self.slot.here()?.lock().as_ref()?.astray()?.to_string())
    }

    /// Says whose `once` the members wait for, or that they wait for none.
    fn attend(&self, runner: Option<&str>) -> PyResult<()> {
        let attending = self.attending.get()?;
        attending.lock().take();
        *attending.lock() = runner.map(|runner| self.with(|job| Ok(job.world().attend_once(runner)))).transpose()?;
        Ok(())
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
