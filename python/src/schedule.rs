//! A loop's settings, and the samples and seeds that they give each step.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use reknit_worker as worker;

use crate::calls::{to_python, usage};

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

    fn schedule(&self, loop_number: u32) -> PyResult<Schedule> {
        worker::Schedule::new(self.settings(), loop_number).map(Schedule).map_err(usage)
    }
}

#[pyclass(frozen, module = "reknit._native")]
pub struct Schedule(worker::Schedule);

#[pymethods]
impl Schedule {
    fn epoch(&self, step: u64) -> u64 {
        self.0.epoch(step)
    }

    fn ends_epoch(&self, step: u64) -> bool {
        self.0.ends_epoch(step)
    }

    fn samples(&self, step: u64) -> u64 {
        self.0.samples(step)
    }

    fn seed(&self, step: u64) -> u64 {
        self.0.step_seed(step)
    }

    /// 0 past the loop's end.
    fn micro_batches(&self, step: u64) -> u64 {
        if step < self.0.steps() { self.0.micro_batches(step) } else { 0 }
    }

    /// Its samples and its seed.
    fn micro_batch(&self, step: u64, number: u64) -> (Vec<u64>, u64) {
        let batch = self.0.micro_batch(step, number);
        (batch.samples, batch.seed)
    }
}
