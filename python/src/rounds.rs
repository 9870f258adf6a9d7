//! A loop of rounds, and one attempt at a round.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use reknit_worker::data::{self, Cursors, Mark};
use reknit_worker::{self as worker, Remains, Result};

use crate::calls::{blocking, to_python, usage};
use crate::cursors::{Cursor, Draft, Run, from_piece, to_demand, to_piece, to_reading};
use crate::process_local::ProcessLocal;
use crate::state::State;

/// The loop is taken out of the lock while Python code may run, so a signal handler or a thread cannot block on it.
#[pyclass(frozen, module = "reknit._native")]
pub struct Rounds(ProcessLocal<Mutex<Option<(worker::Steps, worker::Group)>>>);

impl Rounds {
    pub fn new(steps: worker::Steps, world: worker::Group) -> Rounds {
        Rounds(ProcessLocal::new(Mutex::new(Some((steps, world)))))
    }

    fn cursors(&self) -> PyResult<Cursors> {
        self.0.get()?.lock().as_ref().ok_or_else(over)?.0.rounds().cursors().map_err(to_python)
    }
}

#[pymethods]
impl Rounds {
    /// The loop's number and the cue for a warm-up, if this worker has prepared to join.
    fn prepare(&self, py: Python<'_>, state: Py<PyAny>, fingerprint: String) -> PyResult<Option<(u32, Vec<u8>)>> {
        let slot = self.0.get()?;
        let Some((mut steps, world)) = slot.lock().take() else { return Ok(None) };
        let mut state = State::new(py, world.clone(), state, fingerprint)?;
        let cue = blocking(py, || steps.rounds_mut().prepare(&mut state))?;
        let prepared = cue.map(|cue| (steps.rounds().number(), cue));
        *slot.lock() = Some((steps, world));
        Ok(prepared)
    }

    fn all_ranks_agree(&self, py: Python<'_>, is_yes: bool) -> PyResult<bool> {
        let slot = self.0.get()?;
        let (steps, world) = slot.lock().take().ok_or_else(over)?;
        blocking(py, || {
            let outcome = steps.rounds().all_ranks_agree(is_yes);
            *slot.lock() = Some((steps, world));
            outcome
        })
    }

    /// The next step, its epoch, and the position and the digest in an order of indices.
    fn place_in_order(&self) -> PyResult<(u64, u64, u64, u64)> {
        let cursors = self.cursors()?;
        Ok((cursors.step, cursors.epoch, cursors.lanes[0].at.position, cursors.lanes[0].at.digest))
    }

    /// All cursors, for `start_at`.
    fn saved_cursors(&self) -> PyResult<Vec<u8>> {
        Ok(self.cursors()?.encode())
    }

    /// Has the loop begin at `place`, as `place_in_order` gives it; or else at the `saved` cursors.
    fn start_at(&self, place: (u64, u64, u64, u64), saved: Option<&[u8]>) -> PyResult<()> {
        let (step, epoch, position, digest) = place;
        let mut cursors = Cursors::at_start(step, epoch, self.cursors()?.lanes.len());
        cursors.lanes[0].at = Mark { position, digest };
        let saved = saved.map(Cursors::decode).transpose();
        let cursors =
            saved.map_err(|why| usage(format!("the saved cursors cannot be used: {why}")))?.unwrap_or(cursors);
        self.0.get()?.lock().as_mut().ok_or_else(over)?.0.rounds_mut().start_at(&cursors).map_err(to_python)
    }

    fn draft(&self, demand: (u64, u64, Option<u64>), may_be_whole: bool) -> PyResult<Draft> {
        Ok(Draft(data::Draft::new(self.cursors()?, to_demand(demand).map_err(to_python)?, may_be_whole)))
    }

    /// Says what has become of the sums of the attempt that was aborted last, as a position in `Remains`.
    fn set_remains(&self, remains: usize) -> PyResult<()> {
        let remains = [Remains::Whole, Remains::Mixed, Remains::Lost, Remains::Wrong].get(remains);
        let mut slot = self.0.get()?.lock();
        slot.iter_mut().zip(remains).for_each(|((steps, _), &remains)| steps.rounds_mut().set_remains(remains));
        Ok(())
    }

    fn begin(
        &self,
        py: Python<'_>,
        state: Py<PyAny>,
        fingerprint: String,
        width: u64,
        lockstep: bool,
    ) -> PyResult<Option<Round>> {
        let slot = self.0.get()?;
        let Some((mut steps, world)) = slot.lock().take() else { return Ok(None) };
        let mut state = State::new(py, world.clone(), state, fingerprint)?;
        let mut round = blocking(py, || steps.begin_round(&mut state, width))?;
        round.iter_mut().filter(|_| lockstep).for_each(worker::Round::keep_in_lockstep);
        let loop_number = steps.rounds().number();
        *slot.lock() = Some((steps, world));
        Ok(round.map(|round| Round {
            index: round.index(),
            loop_number,
            is_retry: round.is_retry(),
            portion: round.portion().clone(),
            reading_share: round.reading_share(),
            has_siblings: round.has_siblings(),
            round: ProcessLocal::new(Mutex::new(Some(round))),
        }))
    }

    fn audit_if_last(&self, py: Python<'_>, round: &Round, state: Py<PyAny>) -> PyResult<()> {
        let slot = self.0.get()?;
        let Some((steps, world)) = slot.lock().take() else { return Ok(()) };
        let state = State::new(py, world.clone(), state, String::new())?;
        round.waiting(py, |round| {
            let outcome = steps.rounds().audit_if_last(round, &state);
            *slot.lock() = Some((steps, world));
            outcome
        })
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
    #[pyo3(get)]
    is_retry: bool,
    portion: worker::Portion,
    reading_share: reknit_protocol::Share,
    #[pyo3(get)]
    has_siblings: bool,
    /// `None` once it has been committed or aborted.
    round: ProcessLocal<Mutex<Option<worker::Round>>>,
}

type Committed = (f64, BTreeMap<String, f64>, bool);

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
        self.waiting(py, |round| Ok(action(round)))
    }

    /// [`with`](Self::with) for an action that waits.
    fn waiting<T: Send>(
        &self,
        py: Python<'_>,
        action: impl FnOnce(&mut worker::Round) -> Result<T> + Send,
    ) -> PyResult<T> {
        let slot = self.round.get()?;
        let mut round = slot.lock().take().ok_or_else(over)?;
        blocking(py, || {
            let outcome = action(&mut round);
            *slot.lock() = Some(round);
            outcome
        })
    }
}

#[pymethods]
impl Round {
    /// The runs of micro-batches that this worker computes in this attempt, if the step has `count`.
    fn runs_of(&self, count: u64) -> Vec<(u64, u64)> {
        self.portion.of(count).into_iter().map(|run| (run.start, run.end)).collect()
    }

    /// The start and the end of its part of a step of which nothing is kept.
    fn part_of(&self, count: u64) -> (u64, u64) {
        let run = self.portion.share().of(count);
        (run.start, run.end)
    }

    /// The same of the micro-batches whose lanes it reads.
    fn reading_part_of(&self, count: u64) -> (u64, u64) {
        let run = self.reading_share.of(count);
        (run.start, run.end)
    }

    /// How many equal shares there are, in lockstep.
    #[getter]
    fn shares(&self) -> u32 {
        self.portion.share().total
    }

    /// Gives whether this worker keeps work from an earlier attempt; and if any member does, whether sums are mixed.
    fn split(&self, count: u64) -> PyResult<(bool, Option<bool>)> {
        self.with(|round| round.split_into_passes(count).map(|()| (round.has_work(), round.resumes())))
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

    /// The weight of each micro-batch that this worker has taken, and the metrics by position and name.
    fn set_results(&self, weights: Vec<f64>, metrics: Vec<(usize, String, f64)>) -> PyResult<()> {
        self.with(|round| round.set_results(&weights, &metrics))
    }

    fn allow_collectives(&self) -> PyResult<()> {
        self.with(|round| {
            round.allow_collectives();
            Ok(())
        })
    }

    fn is_doomed(&self) -> PyResult<bool> {
        self.with(|round| Ok(round.is_doomed()))
    }

    /// The total weight, the metrics and whether any member skips, if the round has committed. `skips` is as for
    /// [`set_skips`](worker::Round::set_skips).
    fn commit(&self, py: Python<'_>, skips: Option<bool>) -> PyResult<Option<Committed>> {
        let mut round = self.round.get()?.lock().take().ok_or_else(over)?;
        skips.into_iter().for_each(|skips| round.set_skips(skips));
        blocking(py, || {
            Ok(round.commit()?.map(|commit| (commit.weight(), commit.metrics().clone(), commit.is_skipped())))
        })
    }

    /// The epoch, and the position and the digest in an order of indices.
    fn place_in_order(&self) -> PyResult<(u64, u64, u64)> {
        let cursors = self.with(|round| round.feed()?.cursors())?;
        Ok((cursors.epoch, cursors.lanes[0].at.position, cursors.lanes[0].at.digest))
    }

    fn share_order(&self, py: Python<'_>, samples: u64, position: u64, digest: u64, ends_epoch: bool) -> PyResult<()> {
        self.waiting(py, |round| round.feed()?.share_order(samples, Mark { position, digest }, ends_epoch))
    }

    fn draft(&self, demand: (u64, u64, Option<u64>), may_be_whole: bool) -> PyResult<Draft> {
        self.with(|round| round.feed()?.draft(to_demand(demand)?, may_be_whole)).map(Draft)
    }

    fn report_reading(&self, lane: u64, lanes: u64) -> PyResult<()> {
        self.with(|round| round.feed().map(|feed| feed.report_reading(Some((lane, lanes)))))
    }

    fn share_readings(
        &self,
        py: Python<'_>,
        draft: &mut Draft,
        readings: BTreeMap<u64, (Cursor, bool)>,
        wants: Vec<Run>,
    ) -> PyResult<Option<Vec<Vec<Run>>>> {
        let readings = readings.into_iter().map(|(lane, reading)| to_reading(lane, reading)).collect();
        let wants = self.waiting(py, |round| {
            round.feed()?.share(&mut draft.0, readings, wants.into_iter().map(to_piece).collect())
        })?;
        Ok(wants.map(|wants| wants.into_iter().map(|own| own.into_iter().map(from_piece).collect()).collect()))
    }

    /// Each member's part has pieces with their samples as bytes, or without any if they cannot be sent.
    fn deliver(
        &self,
        py: Python<'_>,
        parts: Vec<Vec<(Run, Option<PyBackedBytes>)>>,
    ) -> PyResult<Vec<(Run, Option<Vec<u8>>)>> {
        let copy = |part: &Vec<(Run, Option<PyBackedBytes>)>| {
            Vec::from_iter(part.iter().map(|(piece, bytes)| (*piece, bytes.as_deref().map(<[u8]>::to_vec))))
        };
        self.waiting(py, |round| round.feed()?.deliver(&Vec::from_iter(parts.iter().map(copy))))
    }

    /// Does nothing once the round is over.
    fn abort(&self, py: Python<'_>) -> PyResult<Option<String>> {
        let round = self.round.here().and_then(|round| round.lock().take());
        blocking(py, || Ok(round.and_then(worker::Round::abort)))
    }
}
