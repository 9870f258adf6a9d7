//! The workers that one command starts on this machine, each by itself or in replicas.

use anyhow::{Result, ensure};
use reknit_worker::launch::{Variables, unless_set};
use reknit_worker::{Config, Device};

use crate::devices::Choice;
use crate::launch::Launcher;

pub struct Machine {
    /// Each worker's number, with its device.
    devices: Vec<(u32, (Device, Variables))>,
    replica_size: Option<u32>,
}

impl Machine {
    /// The workers' `numbers` ascend, and say which GPU is whose.
    pub fn new(numbers: Vec<u32>, replica_size: Option<u32>, device: Choice, is_whole_job: bool) -> Result<Machine> {
        let (size, workers) = (replica_size.unwrap_or(1), numbers.len() as u32);
        ensure!(
            workers.is_multiple_of(size),
            "--replica-size {size} does not divide -n {workers}; all workers of a replica run on one machine"
        );
        let all = (0..).zip(device.assign(numbers.last().map_or(0, |last| last + 1), is_whole_job)?);
        Ok(Machine { devices: all.filter(|(number, _)| numbers.contains(number)).collect(), replica_size })
    }

    /// `name` and `replica_name` are given the number of a worker, and of a replica. `variables` gives a worker's own.
    pub fn start(
        self,
        launcher: &mut Launcher,
        config: &Config,
        (name, replica_name): (impl Fn(u32) -> String, impl Fn(u32) -> String),
        variables: impl Fn(u32) -> Variables,
    ) -> Result<()> {
        let (count, has_company) = (self.devices.len(), self.devices.len() > 1 || self.replica_size.is_some());
        let worker = |(number, (device, of_device)): (u32, (Device, Variables))| {
            let mut own = config.clone();
            (own.name, own.device) = (name(number), device);
            own.metrics = config.metrics.as_deref().map(|first| shift_port(first, number));
            let local = [("LOCAL_RANK".into(), number.to_string()), ("LOCAL_WORLD_SIZE".into(), count.to_string())];
            let local = local.into_iter().chain(unless_set("OMP_NUM_THREADS", "1")).filter(|_| has_company);
            (own, local.chain(of_device).chain(variables(number)).collect())
        };
        let numbers = Vec::from_iter(self.devices.iter().map(|(number, _)| *number));
        let workers: Vec<(Config, Variables)> = self.devices.into_iter().map(worker).collect();
        let Some(size) = self.replica_size else {
            return workers.into_iter().try_for_each(|(config, variables)| launcher.start(config, variables));
        };
        let mut replicas =
            numbers.iter().step_by(size as usize).map(|first| first / size).zip(workers.chunks(size as usize));
        replicas.try_for_each(|(number, ranks)| launcher.start_replica(replica_name(number), ranks))
    }
}

/// Adds `by` to the port of `address`. Port 0, which means any free port, is kept.
fn shift_port(address: &str, by: u32) -> String {
    match address.rsplit_once(':').map(|(host, port)| (host, port.parse::<u32>())) {
        Some((host, Ok(port @ 1..))) => format!("{host}:{}", port + by),
        _ => address.into(),
    }
}
