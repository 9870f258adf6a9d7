//! Step loops, and the training state that Python holds.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use pyo3::prelude::*;
use reknit_worker::{self as worker, MicroBatch, Nested, Result, Stream, Tensor};

use crate::arrays::{Array, Placer, to_value};
use crate::calls::{Own, blocking, raise_later, to_python, usage};

#[pyclass(frozen, module = "reknit._native")]
pub struct Loop(pub worker::Loop);

#[pymethods]
impl Loop {
    /// `numbers` are the settings that were given, by name.
    #[new]
    fn new(numbers: BTreeMap<String, u64>, required: BTreeMap<String, String>) -> Loop {
        let mut settings =
            numbers.get("samples").map_or(worker::Loop::plain(0), |&samples| worker::Loop::over(samples));
        for (name, number) in numbers {
            settings = match &name[..] {
                "global_batch" => settings.global_batch(number),
                "micro_batch" => settings.micro_batch(number),
                "epochs" => settings.epochs(number),
                "steps" => settings.steps(number),
                "seed" => settings.seed(number),
                "exact" => settings.exact(number != 0),
                "shuffle" => settings.shuffle(number != 0),
                "drop_last" => settings.drop_last(number != 0),
                _ => settings,
            };
        }
        Loop(required.into_iter().fold(settings, |settings, (name, value)| settings.require(&name, value)))
    }

    fn total(&self) -> PyResult<u64> {
        self.0.total().map_err(to_python)
    }
}

/// A `reknit._places.Site`.
#[derive(FromPyObject)]
pub struct Site(String, String, String, bool, bool, bool);

impl From<Site> for worker::core::Site {
    fn from(Site(name, path, round, is_in_branch, is_exhaustive, is_named): Site) -> Self {
        worker::core::Site { name, path, round, is_in_branch: Some(is_in_branch), is_exhaustive, is_named }
    }
}

/// A `reknit._state.State`, for one call during which the program leaves it alone.
pub struct State {
    /// For its GPU.
    world: worker::Group,
    stream: Stream,
    object: Py<PyAny>,
    fingerprint: String,
    saved: OnceLock<Vec<(String, Array)>>,
}

impl State {
    pub fn new(py: Python<'_>, world: worker::Group, object: Py<PyAny>, fingerprint: String) -> PyResult<State> {
        let stream = Placer::new(py, world.gpu())?.stream;
        Ok(State { world, stream, object, fingerprint, saved: OnceLock::new() })
    }

    /// The named arrays that `method` gives.
    fn arrays(&self, method: &str) -> Result<Vec<(String, Array)>> {
        let arrays = Python::attach(|py| {
            let mut placer = Placer::new(py, self.world.gpu())?;
            let read = |pair: PyResult<Bound<'_, PyAny>>| {
                let (name, array): (String, Bound<'_, PyAny>) = pair?.extract()?;
                Array::of(&array).and_then(|mut array| placer.place(py, &mut array).map(|()| (name, array)))
            };
            self.object.bind(py).call_method0(method)?.try_iter()?.map(read).collect::<PyResult<_>>()
        });
        arrays.map_err(raise_later)
    }
}

impl worker::State for State {
    fn save(&self) -> BTreeMap<String, Tensor<'_>> {
        self.try_save().unwrap_or_default()
    }

    fn try_save(&self) -> Result<BTreeMap<String, Tensor<'_>>> {
        let arrays = self.arrays("save")?;
        self.saved.get_or_init(|| arrays).iter().map(|(name, array)| Ok((name.clone(), array.tensor()?))).collect()
    }

    fn homes(&self) -> Result<BTreeMap<String, Tensor<'static>>> {
        Ok(self.arrays("homes")?.into_iter().filter_map(|(name, array)| Some((name, array.placed?))).collect())
    }

    fn lend(&self) -> Result<BTreeMap<String, Tensor<'static>>> {
        let mut tensors = BTreeMap::new();
        for (name, array) in self.arrays("lend")? {
            let descriptor = array.descriptor.clone();
            tensors.insert(name, Tensor::from_shared(Arc::new(array), descriptor)?);
        }
        Ok(tensors)
    }

    fn load(&mut self, tensors: BTreeMap<String, Tensor<'static>>) -> Result<()> {
        self.saved.take();
        let arrays = Nested::map(tensors);
        Python::attach(|py| self.object.bind(py).call_method1("load", (to_value(py, arrays, None)?,)).map(drop))
            .map_err(raise_later)
    }

    fn on_restore(&mut self) -> Result<()> {
        self.saved.take();
        Python::attach(|py| self.object.bind(py).call_method0("restored").map(drop)).map_err(raise_later)
    }

    fn stream(&self) -> Stream {
        self.stream
    }

    fn fingerprint(&self) -> String {
        self.fingerprint.clone()
    }
}

/// The lock is never held while Python code may run, so a signal handler or another thread cannot block on it.
#[pyclass(frozen, module = "reknit._native")]
pub struct Steps(Own<Mutex<Option<(worker::Steps, worker::Group)>>>);

impl Steps {
    pub fn new(steps: worker::Steps, world: worker::Group) -> Steps {
        Steps(Own::new(Mutex::new(Some((steps, world)))))
    }
}

#[pymethods]
impl Steps {
    fn next(&self, py: Python<'_>, state: Py<PyAny>, fingerprint: String) -> PyResult<Option<Step>> {
        let slot = self.0.get()?;
        let Some((mut steps, world)) = slot.lock().take() else { return Ok(None) };
        let mut state = State::new(py, world, state, fingerprint)?;
        let step = blocking(py, || steps.next(&mut state))?;
        *slot.lock() = Some((steps, state.world));
        Ok(step.map(|step| Step {
            index: step.index(),
            epoch: step.epoch(),
            ends_epoch: step.ends_epoch(),
            samples: step.samples(),
            seed: step.seed(),
            step: Own::new(Mutex::new(Some(step))),
        }))
    }

    fn number(&self) -> PyResult<Option<u32>> {
        Ok(self.0.get()?.lock().as_ref().map(|(steps, _)| steps.number()))
    }

    /// Saves if the program is leaving the loop because its coordinators are gone.
    fn rescue(&self, py: Python<'_>, state: Py<PyAny>, is_whole: bool, breaks: bool) -> PyResult<()> {
        let Some(slot) = self.0.here() else { return Ok(()) };
        let Some((steps, world)) = slot.lock().take() else { return Ok(()) };
        let state = State::new(py, world, state, String::new())?;
        blocking(py, || {
            if breaks && !is_whole {
                steps.break_off(&state)
            } else {
                steps.rescue(&state, is_whole)
            }
            *slot.lock() = Some((steps, state.world));
            Ok(())
        })
    }

    fn close(&self) {
        self.0.here().map(|steps| steps.lock().take());
    }
}

#[pyclass(frozen, module = "reknit._native")]
pub struct Step {
    #[pyo3(get)]
    index: u64,
    #[pyo3(get)]
    epoch: u64,
    #[pyo3(get)]
    ends_epoch: bool,
    #[pyo3(get)]
    samples: u64,
    #[pyo3(get)]
    seed: u64,
    step: Own<Mutex<Option<worker::Step>>>,
}

/// A micro-batch's number, samples and seed.
type Batch = (u64, Vec<u64>, u64);

fn batch(MicroBatch { index, samples, seed, .. }: MicroBatch) -> Batch {
    (index, samples, seed)
}

fn over() -> PyErr {
    usage("this step is over")
}

impl Step {
    fn with<T>(&self, action: impl FnOnce(&mut worker::Step) -> Result<T>) -> PyResult<T> {
        let outcome = self.step.get()?.lock().as_mut().map(action);
        outcome.ok_or_else(over)?.map_err(to_python)
    }
}

#[pymethods]
impl Step {
    fn share(&self) -> PyResult<Share> {
        self.with(|step| Ok(Share(Own::new(step.share()))))
    }

    fn next_batch(&self) -> PyResult<Option<Batch>> {
        self.with(|step| Ok(step.next_batch().map(batch)))
    }

    fn weight(&self, weight: f64) -> PyResult<()> {
        self.with(|step| step.weight(weight))
    }

    fn weight_at(&self, position: usize, weight: f64) -> PyResult<()> {
        self.with(|step| step.weight_at(position, weight))
    }

    /// Each value has the position of its micro-batch among this worker's, and a name.
    fn record(&self, values: Vec<(usize, String, f64)>) -> PyResult<()> {
        self.with(|step| {
            values.iter().for_each(|(position, name, mean)| step.record_at(*position, name, *mean));
            Ok(())
        })
    }

    fn is_doomed(&self) -> PyResult<bool> {
        self.with(|step| Ok(step.is_doomed()))
    }

    /// The total weight and the metrics, if the step has committed.
    fn commit(&self, py: Python<'_>) -> PyResult<Option<(f64, BTreeMap<String, f64>)>> {
        let step = self.step.get()?.lock().take().ok_or_else(over)?;
        blocking(py, || Ok(step.commit()?.map(|commit| (commit.weight(), commit.metrics().clone()))))
    }

    /// Does nothing once the step is over.
    fn abort(&self, py: Python<'_>) -> PyResult<Option<String>> {
        let step = self.step.here().and_then(|step| step.lock().take());
        blocking(py, || Ok(step.and_then(worker::Step::abort)))
    }
}

#[pyclass(frozen, module = "reknit._native")]
pub struct Share(Own<worker::Share>);

#[pymethods]
impl Share {
    fn of(&self, step: u64) -> PyResult<(u64, u64)> {
        let run = self.0.get()?.of(step);
        Ok((run.start, run.end))
    }

    fn micro_batch(&self, step: u64, index: u64) -> PyResult<Option<Batch>> {
        Ok(self.0.get()?.micro_batch(step, index).map(batch))
    }
}

/// A checkpoint's arrays, by name.
#[pyfunction]
pub fn load(py: Python<'_>, path: std::path::PathBuf) -> PyResult<Bound<'_, PyAny>> {
    worker::log_as_configured();
    to_value(py, Nested::map(blocking(py, || worker::load(path))?), None)
}
