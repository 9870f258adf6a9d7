//! Which worker gets which GPU.

use std::str::FromStr;

use anyhow::{Result, anyhow, ensure};
use reknit_worker::launch::Variables;
use reknit_worker::{Config, Device, Gpu};

#[derive(Clone, Copy)]
pub enum Choice {
    Auto,
    OneEach,
    All(Device),
}

impl FromStr for Choice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Choice, &'static str> {
        match text {
            "auto" => Ok(Choice::Auto),
            "cuda" => Ok(Choice::OneEach),
            _ => text.parse().map(Choice::All).map_err(|_| "expected auto, cpu, cuda or cuda:N"),
        }
    }
}

/// Finds a missing driver or GPU once, before any worker starts. Only the worker can find NCCL, which may be torch's.
fn check(device: Device) -> Result<()> {
    let Device::Cuda(index) = device else { return Ok(()) };
    let count = Gpu::count().map_err(|problem| anyhow!("cannot use {device}: {problem}"))?;
    ensure!((index as usize) < count, "cannot use {device}: this process sees {count} GPUs, numbered from 0");
    Ok(())
}

impl Choice {
    /// Each worker's device, and the variables that go with it. Workers that are the whole job need no network.
    pub fn assign(self, workers: u32, is_whole_job: bool) -> Result<Vec<(Device, Variables)>> {
        let variable = |name: &str, value: String| (name.to_owned(), value);
        let offers = match self {
            Choice::Auto => match Gpu::count().unwrap_or(0) as u32 {
                gpus if (1..workers).contains(&gpus) => {
                    tracing::warn!("{gpus} GPUs are too few for {workers} workers, so none is given one; see --device");
                    false
                }
                gpus => gpus > 0,
            },
            Choice::OneEach => check(Device::Cuda(0)).and(check(Device::Cuda(workers - 1))).map(|()| false)?,
            Choice::All(device) => check(device).map(|()| false)?,
        };
        let one = |number: u32| match self {
            Choice::OneEach => (Device::Cuda(number), Vec::new()),
            // NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
            Choice::All(device @ Device::Cuda(_)) if workers > 1 => {
                let host = variable("NCCL_HOSTID", format!("reknit-{}-{number}", Config::default().name));
                let local = [variable("NCCL_SOCKET_IFNAME", "lo".into()), variable("NCCL_IB_DISABLE", "1".into())];
                (device, local.into_iter().filter(|_| is_whole_job).chain([host]).collect())
            }
            Choice::All(device) => (device, vec![variable("REKNIT_DEVICE", device.to_string())]),
            Choice::Auto => {
                (Device::Cpu, offers.then(|| variable("REKNIT_OFFERED_GPU", number.to_string())).into_iter().collect())
            }
        };
        Ok((0..workers).map(one).collect())
    }
}
