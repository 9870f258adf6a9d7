//! Single requests to a coordinator, from something that is not a worker.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use reknit_protocol::{Hello, Incarnation, Intent, Security, ToWorker};
use tokio::task::JoinSet;

use crate::config::Config;
use crate::control_socket::Socket;
use crate::error::{Error, Result};

/// How long a coordinator may take to answer, and how long a standby is asked again, since it may be about to take over.
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(50);

fn run<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build();
    let runtime = runtime.map_err(|error| Error::system("contact the coordinator", error))?;
    let outcome = runtime.block_on(work);
    // A name lookup that hangs must not hold up the caller.
    runtime.shutdown_background();
    outcome
}

/// Puts `intent` to every coordinator at once, and returns the leader's answer.
fn request(coordinators: &[String], security: &Security, job: &str, intent: Intent) -> Result<()> {
    let (start, refused) = (Instant::now(), Arc::new(AtomicBool::new(false)));
    run(async {
        let mut tries = JoinSet::new();
        for address in coordinators {
            let (address, security, hello) = (address.clone(), security.clone(), Hello::new(job, intent.clone()));
            let refused = refused.clone();
            tries.spawn(async move {
                loop {
                    match Socket::open(&address, &security, hello.clone(), PATIENCE).await.map(|(_, answer)| answer) {
                        Ok(ToWorker::Standby) if start.elapsed() < PATIENCE && !refused.load(Relaxed) => {}
                        answer => return answer,
                    }
                    tokio::time::sleep(PAUSE).await;
                }
            });
        }
        let (mut problem, mut refusal) = ("no address was given".to_owned(), None);
        while let Some(answer) = tries.join_next().await {
            // A name lookup panics if its thread cannot be started.
            problem = match answer.unwrap_or_else(|panic| Err(std::io::Error::other(panic).into())) {
                Ok(ToWorker::Done(Ok(()))) => return Ok(()),
                // While the lead changes hands, another coordinator may yet do it.
                Ok(ToWorker::Done(Err(reason))) => refusal.insert(reason).clone(),
                Ok(_) => "it is a standby".into(),
                Err(error) => error.to_string(),
            };
            refused.store(refusal.is_some(), Relaxed);
        }
        let problem = format!("cannot reach a leading coordinator at {}: {problem}", coordinators.join(","));
        Err(refusal.map_or(Error::Unreachable(problem), Error::Refused))
    })
}

/// Tells a job's coordinators of the death of one of its workers.
#[derive(Clone)]
pub(crate) struct DeathNotice {
    coordinators: Vec<String>,
    security: Security,
    job: String,
}

impl DeathNotice {
    pub fn new(config: &Config) -> Result<DeathNotice> {
        Ok(DeathNotice {
            coordinators: config.coordinators.clone(),
            security: config.security()?,
            job: config.job.clone(),
        })
    }

    /// A notice that gets nowhere does no harm: the leader sees the worker's socket close.
    pub fn send(&self, dead: Incarnation) {
        let _ = request(&self.coordinators, &self.security, &self.job, Intent::Died(dead));
    }
}

/// Removes the record of a job that has no workers, so that its name can be used afresh.
pub fn forget(coordinators: &[String], security: &Security, job: &str) -> Result<()> {
    request(coordinators, security, job, Intent::Forget)
}

/// Has `worker` leave at the next commit. Without a `job`, it is looked for in all.
pub fn drain(coordinators: &[String], security: &Security, job: Option<&str>, worker: &str) -> Result<()> {
    request(coordinators, security, job.unwrap_or_default(), Intent::Drain(worker.into()))
}

/// Whether the coordinator at `address` leads. It disturbs no job.
pub fn probe(address: &str, security: &Security) -> Result<bool> {
    // The death of a worker that never was changes nothing.
    let hello = Hello::new("reknit-doctor", Intent::Died(Incarnation(0)));
    run(async {
        let opened = Socket::open(address, security, hello, Duration::from_secs(5)).await;
        opened.map(|(_, answer)| answer != ToWorker::Standby).map_err(|error| Error::Unreachable(error.to_string()))
    })
}
