//! A loop's settings, and the samples and seeds that they give each step.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use reknit_worker::{self as worker, data};

use crate::calls::usage;

#[pyclass(frozen, module = "reknit._native")]
pub struct Loop(worker::Loop);

impl Loop {
    pub fn settings(&self) -> worker::Loop {
        self.0.clone()
    }
}

#[pymethods]
impl Loop {
    /// `numbers` are the settings that were given, by name.
    #[new]
    fn new(numbers: BTreeMap<String, u64>, required: BTreeMap<String, String>, shards: Option<Vec<u64>>) -> Loop {
        let without_samples =
            if numbers.contains_key("streamed") { worker::Loop::streamed() } else { worker::Loop::plain(0) };
        let settings = numbers.get("samples").map_or(without_samples, |&samples| worker::Loop::over(samples));
        let mut settings = shards.into_iter().fold(settings, worker::Loop::shuffle_by_shard);
        for (name, number) in numbers {
            settings = match &name[..] {
                "global_batch" => settings.global_batch(number),
                "micro_batch" => settings.micro_batch(number),
                "epochs" => settings.epochs(number),
                "steps" => settings.steps(number),
                "seed" => settings.seed(number),
                "exact" => settings.exact(number != 0),
                "keep_work" => settings.keep_work(number != 0),
                "shuffle" => settings.shuffle(number != 0),
                "drop_last" => settings.drop_last(number != 0),
                "replacement" => settings.replacement(number != 0),
                "lanes" => settings.lanes(number),
                _ => settings,
            };
        }
        Loop(required.into_iter().fold(settings, |settings, (name, value)| settings.require(&name, value)))
    }

    /// `None` for the epochs of a stream. It fails if the settings are unusable.
    fn total(&self) -> PyResult<Option<u64>> {
        Ok(self.schedule(0)?.0.steps())
    }

    fn schedule(&self, loop_number: u32) -> PyResult<Schedule> {
        data::Schedule::new(self.settings(), loop_number).map(Schedule).map_err(usage)
    }
}

#[pyclass(frozen, module = "reknit._native")]
pub struct Schedule(data::Schedule);

#[pymethods]
impl Schedule {
    #[getter]
    fn loop_number(&self) -> u32 {
        self.0.loop_number()
    }

    #[getter]
    fn has_cursors(&self) -> bool {
        self.0.stream().is_some()
    }

    fn epoch(&self, step: u64) -> u64 {
        self.0.epoch(step)
    }

    fn ends_epoch(&self, step: u64) -> bool {
        self.0.ends_epoch(step)
    }

    /// The start and the end of what it covers in its epoch.
    fn positions(&self, step: u64) -> (u64, u64) {
        let positions = self.0.positions(step);
        (positions.start, positions.end)
    }

    fn seed(&self, step: u64) -> u64 {
        self.0.step_seed(step)
    }

    fn micro_batch_seed(&self, step: u64, number: u64) -> u64 {
        self.0.micro_batch_seed(step, number)
    }

    fn lane_seed(&self, epoch: u64, lane: u64) -> u64 {
        self.0.lane_seed(epoch, lane)
    }

    /// The samples from `start` to `end` of the global batch that covers these `positions` of an epoch.
    fn indices(&self, epoch: u64, positions: (u64, u64), start: u64, end: u64) -> Vec<u64> {
        self.0.indices(epoch, positions.0..positions.1, start..end)
    }
}

#[pyfunction]
pub fn even_part(samples: u64, count: u64, index: u64) -> (u64, u64) {
    let part = data::even_part(samples, count, index);
    (part.start, part.end)
}
