//! A loop of rounds, and one attempt at a round.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use pyo3::prelude::*;
use reknit_worker::{self as worker, Result};

use crate::calls::{blocking, to_python, usage};
use crate::process_local::ProcessLocal;
use crate::state::State;

/// The loop is taken out of the lock while Python code may run, so a signal handler or a thread cannot block on it.
#[pyclass(frozen, module = "reknit._native")]
pub struct Rounds(ProcessLocal<Mutex<Option<(worker::Steps, worker::Group)>>>);

impl Rounds {
    pub fn new(steps: worker::Steps, world: worker::Group) -> Rounds {
        Rounds(ProcessLocal::new(Mutex::new(Some((steps, world)))))
    }
}

#[pymethods]
impl Rounds {
    fn begin(&self, py: Python<'_>, state: Py<PyAny>, fingerprint: String, width: u64) -> PyResult<Option<Round>> {
        let slot = self.0.get()?;
        let Some((mut steps, world)) = slot.lock().take() else { return Ok(None) };
        let mut state = State::new(py, world.clone(), state, fingerprint)?;
        let round = blocking(py, || steps.begin_round(&mut state, width))?;
        let loop_number = steps.rounds().number();
        *slot.lock() = Some((steps, world));
        Ok(round.map(|round| Round {
            index: round.index(),
            loop_number,
            share: round.share(),
            has_siblings: round.has_siblings(),
            round: ProcessLocal::new(Mutex::new(Some(round))),
        }))
    }

    /// Saves if the program is leaving the loop because its coordinators are gone.
    fn rescue(&self, py: Python<'_>, state: Py<PyAny>, is_whole: bool, breaks: bool) -> PyResult<()> {
        let Some(slot) = self.0.here() else { return Ok(()) };
        let Some((steps, world)) = slot.lock().take() else { return Ok(()) };
        let state = State::new(py, world.clone(), state, String::new())?;
        blocking(py, || {
            if breaks && !is_whole {
                steps.rounds().break_off(&state)
            } else {
                steps.rounds().rescue(&state, is_whole)
            }
            *slot.lock() = Some((steps, world));
            Ok(())
        })
    }

    fn close(&self) {
        self.0.here().map(|steps| steps.lock().take());
    }
}

#[pyclass(frozen, module = "reknit._native")]
pub struct Round {
    #[pyo3(get)]
    index: u64,
    #[pyo3(get)]
    loop_number: u32,
    share: reknit_protocol::Share,
    has_siblings: bool,
    /// `None` once it has been committed or aborted.
    round: ProcessLocal<Mutex<Option<worker::Round>>>,
}

fn over() -> PyErr {
    usage("this step is over")
}

impl Round {
    fn with<T>(&self, action: impl FnOnce(&mut worker::Round) -> Result<T>) -> PyResult<T> {
        let outcome = self.round.get()?.lock().as_mut().map(action);
        outcome.ok_or_else(over)?.map_err(to_python)
    }

    /// [`with`](Self::with) for an action that waits for the other ranks of a replica, if there are any.
    fn with_siblings<T: Send>(&self, py: Python<'_>, action: fn(&mut worker::Round) -> T) -> PyResult<T> {
        if !self.has_siblings {
            return self.with(|round| Ok(action(round)));
        }
        let slot = self.round.get()?;
        let mut round = slot.lock().take().ok_or_else(over)?;
        blocking(py, || {
            let outcome = action(&mut round);
            *slot.lock() = Some(round);
            Ok(outcome)
        })
    }
}

#[pymethods]
impl Round {
    /// The start and the end of this worker's part of `count` micro-batches.
    fn part_of(&self, count: u64) -> (u64, u64) {
        let run = self.share.of(count);
        (run.start, run.end)
    }

    fn split(&self, count: u64) -> PyResult<()> {
        self.with(|round| round.split_into_passes(count))
    }

    fn next_batch(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        self.with_siblings(py, worker::Round::next_batch)
    }

    fn goes_on(&self, py: Python<'_>) -> PyResult<bool> {
        self.with_siblings(py, worker::Round::goes_on)
    }

    fn count_samples(&self, samples: u64) -> PyResult<()> {
        self.with(|round| round.count_samples(samples))
    }

    fn weight(&self, weight: f64) -> PyResult<()> {
        self.with(|round| round.weight(weight))
    }

    fn weight_at(&self, position: usize, weight: f64) -> PyResult<()> {
        self.with(|round| round.weight_at(position, weight))
    }

    /// Each value has the position of its micro-batch among this worker's, and a name.
    fn record(&self, values: Vec<(usize, String, f64)>) -> PyResult<()> {
        self.with(|round| {
            values.iter().for_each(|(position, name, mean)| round.record_at(*position, name, *mean));
            Ok(())
        })
    }

    fn is_doomed(&self) -> PyResult<bool> {
        self.with(|round| Ok(round.is_doomed()))
    }

    /// The total weight and the metrics, if the round has committed.
    fn commit(&self, py: Python<'_>) -> PyResult<Option<(f64, BTreeMap<String, f64>)>> {
        let round = self.round.get()?.lock().take().ok_or_else(over)?;
        blocking(py, || Ok(round.commit()?.map(|commit| (commit.weight(), commit.metrics().clone()))))
    }

    /// Does nothing once the round is over.
    fn abort(&self, py: Python<'_>) -> PyResult<Option<String>> {
        let round = self.round.here().and_then(|round| round.lock().take());
        blocking(py, || Ok(round.and_then(worker::Round::abort)))
    }
}
