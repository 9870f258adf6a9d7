//! A worker's settings, and the `REKNIT_*` variables that carry them from a supervisor to its command.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use reknit_collectives::{Device, Transport};
use reknit_protocol::{Endpoint, Incarnation, Policy, Profile, WorkerId, check_name};

use crate::{Error, Result};

/// How a worker finds and joins its job. Each field has a flag of `reknit worker` and a `REKNIT_*` variable.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// Every coordinator replica, as `HOST:PORT`. With none, this is a job of one worker.
    pub coordinators: Vec<String>,
    pub job: String,
    /// Unique among the job's live workers. The default is the host's name and the process id.
    pub name: String,
    pub labels: BTreeMap<String, String>,
    /// The job begins when this many are present. The default is `min_workers`.
    pub start_workers: Option<u32>,
    /// The job pauses below this many.
    pub min_workers: u32,
    /// Workers above this many wait as spares.
    pub max_workers: Option<u32>,
    pub transport: Transport,
    /// A GPU is opened before the worker asks to join.
    pub device: Device,
    /// The address at which other workers reach this one. The default is the one that it reaches the coordinator from.
    pub advertise: Option<IpAddr>,
    /// How long to keep trying to reach a coordinator at the start.
    pub connect_timeout: Duration,
    /// Whether SIGTERM drains this worker. Turn it off to handle the signal yourself, and call `Job::drain`.
    pub drain_on_sigterm: bool,
}

impl Default for Config {
    fn default() -> Config {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Config {
            coordinators: Vec::new(),
            job: "default".into(),
            name: format!("{host}-{}", std::process::id()),
            labels: BTreeMap::new(),
            start_workers: None,
            min_workers: 1,
            max_workers: None,
            transport: Transport::Auto,
            device: Device::Cpu,
            advertise: None,
            connect_timeout: Duration::from_secs(60),
            drain_on_sigterm: true,
        }
    }
}

/// The value of `REKNIT_<name>`, unless it is unset or blank.
fn variable<T: FromStr<Err: Display>>(name: &str) -> Result<Option<T>> {
    let Some(text) = std::env::var_os(format!("REKNIT_{name}")) else { return Ok(None) };
    let text = text.to_string_lossy();
    let parse = |text: &str| text.parse().map_err(|error| Error::Invalid(format!("REKNIT_{name}={text:?}: {error}")));
    Some(text.trim()).filter(|text| !text.is_empty()).map(parse).transpose()
}

fn items(list: Option<String>) -> Vec<String> {
    list.iter()
        .flat_map(|list| list.split(','))
        .map(|item| item.trim().to_owned())
        .filter(|item| !item.is_empty())
        .collect()
}

impl Config {
    /// The settings in the `REKNIT_*` variables, and defaults for the rest.
    pub fn from_env() -> Result<Config> {
        let default = Config::default();
        let labels = items(variable("LABEL")?).into_iter().map(|label| Config::parse_label(&label));
        let connect_timeout = variable::<humantime::Duration>("CONNECT_TIMEOUT")?;
        let config = Config {
            coordinators: items(variable("COORDINATOR")?),
            job: variable("JOB")?.unwrap_or(default.job),
            name: variable("NAME")?.unwrap_or(default.name),
            labels: labels
                .collect::<Result<_, _>>()
                .map_err(|error| Error::Invalid(format!("REKNIT_LABEL: {error}")))?,
            start_workers: variable("START_WORKERS")?,
            min_workers: variable("MIN_WORKERS")?.unwrap_or(default.min_workers),
            max_workers: variable("MAX_WORKERS")?,
            transport: variable("TRANSPORT")?.unwrap_or(default.transport),
            device: variable("DEVICE")?.unwrap_or(default.device),
            advertise: variable("ADVERTISE")?,
            connect_timeout: connect_timeout.map_or(default.connect_timeout, Into::into),
            ..default
        };
        match std::env::var("WORLD_SIZE").ok().and_then(|size| size.trim().parse::<u32>().ok()) {
            Some(size @ 2..) if config.coordinators.is_empty() => Err(Error::Invalid(format!(
                "WORLD_SIZE is {size} but REKNIT_COORDINATOR is not set, so each process would train alone; \
                 start the program with `reknit run -n {size} --` or `reknit worker`"
            ))),
            _ => Ok(config),
        }
    }

    /// The variables from which [`Config::from_env`] makes this again. A blank one counts as unset.
    pub(crate) fn to_env(&self) -> impl Iterator<Item = (String, String)> {
        fn text(value: Option<impl ToString>) -> String {
            value.as_ref().map(ToString::to_string).unwrap_or_default()
        }
        let labels: Vec<_> = self.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let variables = [
            ("COORDINATOR", self.coordinators.join(",")),
            ("JOB", self.job.clone()),
            ("NAME", self.name.clone()),
            ("LABEL", labels.join(",")),
            ("START_WORKERS", text(self.start_workers)),
            ("MIN_WORKERS", self.min_workers.to_string()),
            ("MAX_WORKERS", text(self.max_workers)),
            ("TRANSPORT", self.transport.to_string()),
            ("DEVICE", text(Some(self.device).filter(|&device| device != Device::Cpu))),
            ("ADVERTISE", text(self.advertise)),
            ("CONNECT_TIMEOUT", humantime::format_duration(self.connect_timeout).to_string()),
        ];
        variables.into_iter().map(|(name, value)| (format!("REKNIT_{name}"), value))
    }

    /// Reads `KEY=VALUE`.
    #[doc(hidden)]
    pub fn parse_label(label: &str) -> Result<(String, String), String> {
        let (key, value) = label.split_once('=').ok_or_else(|| format!("expected KEY=VALUE, not {label:?}"))?;
        Ok((key.trim().into(), value.trim().into()))
    }

    pub(crate) fn policy(&self) -> Policy {
        let start = self.start_workers.unwrap_or(self.min_workers);
        Policy { start, min: self.min_workers, max: self.max_workers.unwrap_or(u32::MAX) }
    }

    pub(crate) fn profile(&self, incarnation: Incarnation, endpoint: Endpoint) -> Profile {
        Profile { id: WorkerId { name: self.name.clone(), incarnation }, labels: self.labels.clone(), endpoint }
    }

    /// Finds the mistakes that no amount of waiting would mend.
    pub fn check(&self) -> Result<()> {
        let policy = self.policy();
        let has_port = |address: &&String| {
            address.rsplit_once(':').is_some_and(|(host, port)| {
                !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok_and(|port| port > 0)
            })
        };
        let problem = if let Some(address) = self.coordinators.iter().find(|address| !has_port(address)) {
            Err(format!("the coordinator's address {address:?} is not HOST:PORT"))
        } else if self.coordinators.is_empty() && policy.start > 1 {
            Err(format!("a job of {} workers needs a coordinator; set REKNIT_COORDINATOR", policy.start))
        } else if let Some(ip) = self.advertise.filter(IpAddr::is_unspecified) {
            Err(format!("--advertise {ip} is not an address that other workers can connect to"))
        } else {
            let profile = self.profile(Incarnation(0), Endpoint::default());
            check_name("job's name", &self.job).and(profile.check()).and(policy.check())
        };
        problem.map_err(Error::Invalid)
    }
}
