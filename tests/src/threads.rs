//! Workers as threads of this process, with a real coordinator and real links between them.

use std::panic::resume_unwind;
use std::thread;

use reknit_coordinator::{Coordinator, Options};
use reknit_worker::{Config, Job};

pub struct Threads {
    pub coordinator: Coordinator,
}

impl Default for Threads {
    fn default() -> Threads {
        Threads::with(Options::default())
    }
}

impl Threads {
    pub fn with(options: Options) -> Threads {
        Threads { coordinator: Coordinator::start(options).expect("the coordinator starts") }
    }

    /// The settings of the worker `r<number>`, in a job that starts with `founders`.
    pub fn config(&self, number: usize, founders: usize) -> Config {
        let mut config = Config::default();
        (config.coordinators, config.name) = (vec![self.coordinator.listen().to_string()], format!("r{number}"));
        (config.start_workers, config.drain_on_sigterm) = (Some(founders as u32), false);
        config
    }

    /// Runs `program` on `size` founders, each given its number, and returns what they return.
    pub fn run<T: Send>(&self, size: usize, program: impl Fn(usize, &Job) -> T + Sync) -> Vec<T> {
        self.run_with(size, |_, _| {}, program)
    }

    pub fn run_with<T: Send>(
        &self,
        size: usize,
        adjust: impl Fn(usize, &mut Config) + Sync,
        program: impl Fn(usize, &Job) -> T + Sync,
    ) -> Vec<T> {
        let worker = |number| {
            let mut config = self.config(number, size);
            adjust(number, &mut config);
            let job = Job::join_with(config).expect("the job starts");
            let returned = program(number, &job);
            // A worker that the test has had dismissed cannot finish, and its program has checked why.
            let _ = job.finish();
            returned
        };
        thread::scope(|scope| {
            let workers: Vec<_> = (0..size).map(|number| scope.spawn(move || worker(number))).collect();
            workers.into_iter().map(|worker| worker.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
        })
    }

    pub fn metric(&self, name: &str) -> u64 {
        crate::cluster::metric(&self.coordinator.http().to_string(), name)
    }
}
